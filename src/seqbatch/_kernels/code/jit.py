"""The ways to define a function of a kernel."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import intrinsic

from seqbatch._frameworks.numba import WITHOUT_WRAPPERS, instruction_helpers

cgutils = instruction_helpers()

Matrix = tuple[int, int, int]  # an address, and the floats to the next row and the next column
Function = TypeVar("Function", bound=Callable[..., Any])

MATRIX = types.UniTuple(types.int64, 3)
_TYPES = {int: types.int64, bool: types.boolean, Matrix: MATRIX}
_OPTIONS = {"error_model": "numpy", **WITHOUT_WRAPPERS}


def type_of_job(job_type: Any) -> Any:
    """Numba's type for a named tuple of integers."""
    return types.NamedUniTuple(types.int64, len(job_type._fields), job_type)


def compiled(function: Function) -> Function:
    """Compile once, for the annotated types. Otherwise Numba compiles for each constant."""
    annotated = [kind for name, kind in function.__annotations__.items() if name != "return"]
    kinds = [_TYPES.get(kind) or type_of_job(kind) for kind in annotated]
    return cast(Function, numba.njit(tuple(kinds), **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    return cast(Function, numba.njit(function, forceinline=True, **_OPTIONS))


def merged(function: Function) -> Function:
    """Pasted into its one caller, which saves compiling it twice."""
    return cast(Function, numba.njit(function, inline="always"))


def instructions(result: Any, *parameters: Any) -> Callable[[Any], Callable[..., Any]]:
    """Define a function by the LLVM instructions that `emit(builder, *arguments)` writes."""

    def define(emit: Any) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            typed = zip(arguments, signature.args, parameters, strict=True)
            value = emit(builder, *(context.cast(builder, *conversion) for conversion in typed))
            return context.get_dummy_value() if value is None else value

        @wraps(emit)  # Numba reads the parameters' names from it
        def choose_types(_: Any, *given: Any) -> Any:
            return result(*given), generate

        return cast(Callable[..., Any], intrinsic(choose_types))

    return define
