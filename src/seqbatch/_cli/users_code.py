"""Load the dataset or the training step that `module:name` or `file.py:name` names."""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from seqbatch._base.messages import printable
from seqbatch._samples.structure import shapes_in


def is_name(text: str) -> bool:
    return re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", text) is not None


def load_dataset(text: str) -> Any:
    with _importing(text, "a dataset, or a function without arguments that returns one") as found:
        is_factory = isinstance(found, type) or not hasattr(found, "__getitem__")
        dataset = found() if is_factory and callable(found) else found
    if dataset is None:
        raise ValueError(f"{printable(text)} gives None instead of a dataset.")
    return dataset


def load_step(text: str) -> Callable[[Any], None]:
    from seqbatch._base.accelerators import is_out_of_memory  # `plan` must not import torch

    if not is_name(text):
        raise ValueError(f"--step must be file.py:name or module:name, but is {printable(text)}.")
    with _importing(text, "a function that trains on one batch") as step:
        if not callable(step):
            raise TypeError(f"it is a {type(step).__name__}")

    def run(batch: Any) -> None:
        try:
            step(batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # The command shows no traceback. After this frame comes the user's, if there is one.
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]
            raise ValueError(
                f"{printable(text)} failed in {frame.filename}, line {frame.lineno}: "
                f"{type(error).__name__}: {error}. It got a batch from PadCollator, with "
                f"{shapes_in(batch)}."
            ) from error

    return run


@contextmanager
def _importing(text: str, expected: str) -> Iterator[Any]:
    """Gives what `text` names. An error, also in the block, says what it should have named."""
    module, _, name = text.rpartition(":")
    folder = os.getcwd()
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module[:-3]))
    sys.path.insert(0, folder)
    try:
        yield attrgetter(name)(importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"Cannot load {printable(text)}: {type(error).__name__}: {error}. It must name "
            f"{expected}."
        ) from None
