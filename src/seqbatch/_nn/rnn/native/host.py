"""Whether Numba is there, and the CPU that it compiles for."""

import sys
from functools import cache


@cache
def why_no_numba() -> str | None:
    try:
        import numba
    except Exception as error:  # a Numba that does not suit this NumPy raises all sorts
        return f"needs Numba, seqbatch's `native` extra ({error}): run pip install numba"
    if numba.config.DISABLE_JIT:
        return "needs Numba's compiler, which NUMBA_DISABLE_JIT switches off"
    if sys.maxsize < 2**32:
        return "needs a 64-bit Python"
    return None


def describe() -> tuple[str, str, str]:
    """The platform, the CPU's name and its features."""
    from numba.core.registry import cpu_target

    platform, name, features = cpu_target.target_context.codegen().magic_tuple()
    return platform, name, features


def is_x86() -> bool:
    return describe()[0].startswith("x86_64")


def vector_width() -> int:
    features = describe()[2].split(",")
    return 16 if "+avx512f" in features else 8 if "+avx" in features else 4
