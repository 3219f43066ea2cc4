"""Keep `torch.compile` out of code that branches on lengths and works on raw memory."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from seqbatch._internals.torch import disable_compiler
from seqbatch._padded.capture import is_exporting

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def never_compiled(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    disabled: Callable[Arguments, Returned] = disable_compiler(function)

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Returned:
        may_be_compiling = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        chosen = disabled if may_be_compiling and not is_exporting() else function
        return chosen(*arguments, **options)

    return call
