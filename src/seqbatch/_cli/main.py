"""Parse the command line, run a subcommand, and turn errors into messages."""

import argparse
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, NoReturn

from seqbatch import __version__
from seqbatch._base.atomic import user_path
from seqbatch._base.messages import printable

_SOURCE = "a folder of audio, a manifest, a file of lengths, or module:name for a dataset"
_FORMATS = "nemo, lhotse, kaldi, fairseq, speechbrain, espnet, commonvoice, ljspeech or table"
_COMMANDS = {
    "bench": "time training for each bucket size, and recommend one (default: on synthetic speech)",
    "plan": "show padding and repeat rate for each bucket size, without training",
    "check": "find the samples that would break or spoil a batch (exits 1 if there are any)",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 1 where `check` found problems, or 2 after an error."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    args = _parser().parse_args(arguments)
    out = sys.stdout
    if isinstance(out, io.TextIOWrapper):
        out.reconfigure(errors="backslashreplace")
    try:
        with _messages_on_stderr():
            status: int = importlib.import_module(f"seqbatch._cli.{args.command}").run(args, out)
        out.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())  # or exit flushes again
        return 141
    except Exception as error:  # Python's own exit status, 1, would mean "problems"
        _tell("error", _explain(error))
        return 2
    except KeyboardInterrupt:
        return 130
    return status


@contextmanager
def _messages_on_stderr() -> Iterator[None]:
    """Warnings, our log, and whatever is printed, so that standard output has only the result."""
    log = logging.getLogger("seqbatch")
    notes = _Notes()
    with warnings.catch_warnings(), redirect_stdout(sys.stderr), ExitStack() as undo:
        warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
        undo.callback(log.setLevel, log.level)
        undo.callback(log.removeHandler, notes)
        log.setLevel(logging.INFO)
        log.addHandler(notes)
        yield


class _Notes(logging.Handler):
    """Shows each message once, as Python does a warning."""

    def __init__(self) -> None:
        super().__init__()
        self._told: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._told:
            self._told.add(message)
            _tell("note", message)


def _explain(error: Exception) -> str:
    text = str(error).strip()
    kind = type(error).__name__
    if "Original Traceback" in text:  # torch wraps a worker's error in its traceback
        text = text.rpartition(f"{kind}: ")[2]
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    if text.startswith("DataLoader worker"):
        return f"{text.rstrip('.')}. It may have run out of memory. Try --workers 0."
    is_ours = isinstance(error, ValueError | TypeError | OSError | ImportError | MemoryError)
    return (text or kind) if is_ours else f"{kind}: {text}"


def _tell(kind: str, message: Any) -> None:
    text = "\n".join(map(printable, str(message).strip().split("\n")))
    print(f"seqbatch: {kind}: {text}", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("seqbatch", description="Batch variable-length samples.")
    parser.add_argument("--version", action="version", version=f"seqbatch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.set_defaults(column=None, axis=0)  # `check` has no such options
        add = command.add_argument
        add("source", metavar="SOURCE", nargs="?" if name == "bench" else None, help=_SOURCE)
        if name != "check":
            _add_table_options(command)
        if name == "bench":
            _add_bench_options(command)
        add("--format", type=str.lower, metavar="NAME", help=f"manifest format: {_FORMATS}")
        add("--root", metavar="FOLDER", help="the folder that a manifest's paths start from")
        add(
            "--columns",
            type=role_and_name,
            action="append",
            metavar="ROLE=NAME",
            help="a table's column for path, start, end, duration or channel, once for each; "
            "the path may be a template, like 'path=fold{fold}/{name}'",
        )
        add("--samplerate", type=int, metavar="HZ", help="resample audio to this rate")
        add("--workers", type=int, default=0, metavar="N", help="processes that read samples")
        add("--json", action="store_true", help="print one JSON object")
    return parser


def _add_bench_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--seconds", type=float, default=25, metavar="S", help="time to measure (default: 25)")
    add("--step", metavar="FILE.py:NAME", help="your function that trains on one batch")
    add(
        "--model",
        choices=("lstm", "gru", "transformer"),
        type=str.lower,
        help="the stand-in that is trained without --step (default: lstm)",
    )
    add(
        "--route",
        choices=("auto", "native", "dense", "packed"),
        type=str.lower,
        help="how the stand-in's recurrent layer runs (default: dense or packed)",
    )
    add("--device", help="such as cpu or cuda (default: cuda where there is one)")
    add("--cache", metavar="FOLDER", help="keep audio features here, filled before timing")


def _add_table_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--batch-size", type=int, metavar="N", help="default: 32, unless --max-tokens is given")
    add(
        "--max-tokens",
        type=number,
        metavar="N",
        help="cap on a batch's samples x its longest length, in the lengths' unit",
    )
    add(
        "--oversize",
        choices=("error", "alone", "skip"),
        default="error",
        type=str.lower,
        help="for a sample over --max-tokens: refuse, give it a batch of its own, or leave it out",
    )
    add(
        "--bucket-sizes",
        type=list_of_integers,
        metavar="A,B",
        help="the bucket sizes to compare (default: a range, from a full sort upward)",
    )
    add("--column", metavar="NAME", help="the column or field with the lengths; A,B for pairs")
    add("--axis", type=int, metavar="N", help="the length axis of a dataset's samples (default: 0)")
    add(
        "--output",
        type=user_path,
        metavar="FILE",
        help="also save a .csv, .json, .png, .svg or .pdf",
    )


# For a value that one of these refuses, argparse's message has the function's name.
def number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def list_of_integers(text: str) -> list[int]:
    return [int(size) for size in text.split(",")]


def role_and_name(text: str) -> tuple[str, str | None]:
    role, name = text.split("=", 1)
    return role, name or None
