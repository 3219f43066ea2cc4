"""Fill bins, by the kernel where the samples are many. Either way gives the same bins."""

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._kernels.arrays import address_of
from seqbatch._kernels.kernel import Kernel, require_close
from seqbatch._kernels.threads import Worker
from seqbatch._plan.bins.loop import Job, fill_bins
from seqbatch._plan.lengths import MAX_LENGTH

_LEAST_FOR_KERNEL = 300_000  # fewer samples take less time than importing Numba


def fill(values: Array, budget: float, shuffled: Array, reserve: float) -> tuple[Array, Array]:
    """Open each bin with the longest sample left, add random ones, close with the best fits.

    Random samples stop while `reserve` is still free, so that an exact fit is likely to exist.
    Takes ascending `values`; returns their ranks in bin order, and the bins' edges.
    """
    is_worth_it = len(values) >= _LEAST_FOR_KERNEL and budget <= MAX_LENGTH  # so float64 is exact
    worker = KERNEL.worker if is_worth_it and KERNEL.why_not() is None else None
    return fill_by(worker, values, budget, shuffled, reserve)


def fill_by(
    worker: Worker | None, values: Array, budget: float, shuffled: Array, reserve: float
) -> tuple[Array, Array]:
    """Without a worker, in Python."""
    count = len(values)
    below = np.arange(count + 1, dtype=np.int32)
    taken = np.empty(count, np.int32)
    sizes = np.zeros(count, np.int32)
    if worker is None:
        fill_bins(values.data, budget, shuffled.data, reserve, below.data, taken.data, sizes.data)
    else:
        if len(shuffled) and not 0 <= shuffled.min() <= shuffled.max() < count:
            raise ValueError("The bin-packing kernel needs ranks of the values to take in turn.")
        floats = np.ascontiguousarray(values, np.float64)
        limits = np.array([budget, reserve], np.float64)
        job = Job(
            values_count=count,
            shuffled_count=len(shuffled),
            values=address_of(floats, np.float64, count),
            limits=address_of(limits, np.float64, 2),
            shuffled=address_of(shuffled, np.int64, len(shuffled)),
            below=address_of(below, np.int32, count + 1),
            taken=address_of(taken, np.int32, count),
            sizes=address_of(sizes, np.int32, count),
        )
        worker.run([job])
    return taken, np.concatenate([[0], sizes[: np.count_nonzero(sizes)].cumsum(dtype=np.int64)])


def _check(worker: Worker) -> None:
    case = np.arange(40) // 3, 20, np.arange(40, dtype=np.int64) * 7 % 40, 2.0
    for found, expected in zip(fill_by(worker, *case), fill_by(None, *case), strict=True):
        require_close(found, expected, 0)


KERNEL = Kernel("bin-packing", Job, "seqbatch._plan.bins.kernel.build", _check)
