"""`--step`: the user's own training step."""

import traceback
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from seqbatch._base.accelerators import is_out_of_memory
from seqbatch._base.messages import printable
from seqbatch._cli.users_code import explaining, import_name, is_name
from seqbatch._samples.structure import shapes_in


def load_step(args: Namespace) -> Callable[[Any], None]:
    text = printable(args.step)
    for flag in ("model", "route", "device"):
        if getattr(args, flag) is not None:
            raise ValueError(f"--{flag} is for the stand-in, which --step replaces. Leave it out.")
    if not is_name(args.step):
        raise ValueError(f"--step must be file.py:name or module:name, but is {text}.")
    with explaining(args.step, "a function that trains on one batch"):
        step = import_name(args.step)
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
                f"{text} failed in {frame.filename}, line {frame.lineno}: {type(error).__name__}: "
                f"{error}. It got a batch from PadCollator, with {shapes_in(batch)}."
            ) from error

    return run
