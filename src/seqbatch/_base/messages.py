"""Warnings, progress bars and the escaping of users' text."""

import inspect
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

_NOT_USERS = ("seqbatch", "functools", "contextlib", "torch")
_warned_of: set[str] = set()


class SeqbatchWarning(UserWarning):
    """The category of every warning that seqbatch gives, by which you can filter them.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", SeqbatchWarning)
    """


def warn(message: str, category: type[SeqbatchWarning] = SeqbatchWarning) -> None:
    """Warn at the user's line."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_USERS:
        level += 1
        frame = frame.f_back
    warnings.warn(message, category, stacklevel=level)


def warn_once(subject: str, message: str) -> None:
    """Only the first warning about `subject` in this process is given."""
    if subject not in _warned_of:
        _warned_of.add(subject)
        warn(message)


@contextmanager
def ignoring(category: type[SeqbatchWarning] = SeqbatchWarning) -> Iterator[None]:
    """For our own calls, whose warnings of that category do not concern the user."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", category)
        yield


def add_to(error: Exception, words: str) -> None:
    """Add a line to an error of any class: to its message, if it has a plain one."""
    if error.args == (str(error),):
        error.args = (f"{error}\n{words}",)
    elif sys.version_info >= (3, 11):
        error.add_note(words)
    else:
        error.args = (*error.args, words)


def progress(label: str, total: float, *, delay: float = 1.0, **options: Any) -> Any:
    """A bar on standard error, which work that ends within `delay` seconds never shows."""
    from tqdm import tqdm

    in_log = not getattr(sys.stderr, "isatty", bool)() and "ipykernel" not in sys.modules
    options["mininterval"] = 5 if in_log else 0.1
    return tqdm(desc=label, total=total, delay=delay, leave=False, **options)


def printable(text: object) -> str:
    r"""Spell out control characters, so that a file name cannot steer a terminal.

    >>> print(printable("a\x1b[2Jb"))
    a\x1b[2Jb
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def first_few(items: Collection[Any], most: int = 5) -> str:
    """The first few items, and a count of the rest.

    >>> first_few(range(8), most=3)
    '0, 1, 2 and 5 more'
    """
    shown = ", ".join(printable(item) for item in islice(items, most))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(number: int, noun: str, plural_ending: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural_ending}"
