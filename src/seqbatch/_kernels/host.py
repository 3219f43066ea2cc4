"""Whether Numba is there, and the CPU that it compiles for."""

import sys
from functools import cache

from seqbatch._frameworks.numba import describe_target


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


def versions() -> str:
    import llvmlite
    import numba

    return f"Numba {numba.__version__} and llvmlite {llvmlite.__version__}"


def is_x86() -> bool:
    return describe_target()[0].startswith("x86_64")


def vector_width() -> int:
    """The floats in this CPU's widest vector."""
    features = describe_target()[2].split(",")
    if "+avx512f" in features:
        return 16
    return 8 if "+avx" in features else 4
