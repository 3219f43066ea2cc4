"""Numba's target and machine code. `Kernel` falls back on other code if any of this raises."""

from typing import Any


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
