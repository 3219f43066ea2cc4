"""Numba's compiler and machine code. `Kernel` falls back on other code if any of this raises."""

from typing import Any

# Options of `numba.njit` that save compiling ways in from Python and C, which a kernel never uses.
WITHOUT_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def instruction_helpers() -> Any:
    """`cgutils`, Numba's module of helpers for writing LLVM instructions."""
    from numba.core import cgutils

    return cgutils


def describe_target() -> tuple[str, str, str]:
    """The platform, the CPU's name and its features."""
    from numba.core.registry import cpu_target

    platform, name, features = cpu_target.target_context.codegen().magic_tuple()
    return platform, name, features


def object_code(function: Any) -> bytes:
    """The machine code of a function that `numba.cfunc` has compiled."""
    _, _, (code, _) = function._library.serialize_using_object_code()
    return bytes(code)


def load_runtime() -> None:
    """Make the functions of Numba's runtime, which its object code names, known to the linker."""
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys

    rtsys.initialize(cpu_target.target_context)
