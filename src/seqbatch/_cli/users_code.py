"""Load what `module:name` or `file.py:name` names."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from seqbatch._base.messages import printable


def is_name(text: str) -> bool:
    return re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", text) is not None


def import_name(text: str) -> Any:
    module, _, name = text.rpartition(":")
    folder = os.getcwd()
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module[:-3]))
    sys.path.insert(0, folder)
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


@contextlib.contextmanager
def explaining(text: str, expected: str) -> Iterator[None]:
    """Around the user's code. What it prints goes to standard error, away from the result."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"Cannot load {printable(text)}: {type(error).__name__}: {error}. It must name "
            f"{expected}."
        ) from None
