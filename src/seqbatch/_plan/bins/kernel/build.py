"""Give the loop its arrays, from a job's addresses."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import overload

from seqbatch._kernels.code.jit import inlined, instructions
from seqbatch._kernels.code.vector import emit_pointer
from seqbatch._plan.bins.loop import Job, fill_bins


@instructions(types.voidptr, types.int64)
def _pointer(builder: Any, address: Any) -> Any:
    return builder.bitcast(emit_pointer(builder, address), cgutils.voidptr_t)


def _bisect_right(values: Any, limit: Any) -> Any:
    def by_numpy(values: Any, limit: Any) -> Any:
        return np.searchsorted(values, limit, side="right")

    return by_numpy


def build() -> Callable[[Job], None]:
    overload(bisect_right)(_bisect_right)
    fill = inlined(fill_bins)

    def run(job: Job) -> None:
        limits = numba.carray(_pointer(job.limits), 2, np.float64)
        fill(
            numba.carray(_pointer(job.values), job.values_count, np.float64),
            limits[0],
            numba.carray(_pointer(job.shuffled), job.shuffled_count, np.int64),
            limits[1],
            numba.carray(_pointer(job.below), job.values_count + 1, np.int32),
            numba.carray(_pointer(job.taken), job.values_count, np.int32),
            numba.carray(_pointer(job.sizes), job.values_count, np.int32),
        )

    return run
