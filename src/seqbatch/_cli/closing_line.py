"""The closing line of `seqbatch bench`: the usual recipe, timed against ours."""

import sys
from typing import Any

import torch

from seqbatch._base.messages import warn
from seqbatch._cli.models import Training
from seqbatch._diagnose.bench.benchmark import estimate_of
from seqbatch._diagnose.bench.bucket_sizes import BucketSizes
from seqbatch._diagnose.bench.result import Result
from seqbatch._diagnose.bench.threads import threads_wait
from seqbatch._diagnose.bench.timing import RowTimer, Runner, measure
from seqbatch._kernels.host import why_no_numba
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import PlanOptions


def closing_line(
    result: Result, options: PlanOptions, model: str, seconds: float, **loading: Any
) -> str:
    """`loading` has the `dataset`, `collate_fn` and `workers` that gave `result`."""
    has_kernel = why_no_numba() is None
    size = result.recommended.bucket_size
    compiling = " The kernel is compiled at its first use." if has_kernel else ""
    print(f"Timing the usual recipe against the recommended row.{compiling}", file=sys.stderr)
    lengths = as_lengths(vars(result)["lengths"])
    candidates = list(BucketSizes(lengths, options, [size]))
    timers = [
        RowTimer(
            candidate.plans,
            lengths,
            Runner(step=Training(model, torch.device("cpu"), route), **loading),
        )
        for candidate, route in [(candidates[-1], "packed"), (candidates[0], "auto")]
    ]
    measure(timers, seconds)
    if any(timer.out_of_memory for timer in timers):
        return "The usual recipe (shuffled and packed) could not be timed, for lack of memory."
    if threads_wait():
        warn(
            "torch's threads are waiting for cores, which can inflate the gain below many times "
            "over. Stop other programs, or lower OMP_NUM_THREADS."
        )
    usual, ours = (timer.mean_count / estimate_of([timer]).seconds[0] for timer in timers)
    kernel = "with the native kernel" if has_kernel else "without the `native` extra"
    return (
        f"Shuffled and packed: {usual:,.0f} samples/s. "
        f"Recommended, {kernel}: {ours:,.0f} samples/s, {ours / usual:.1f}x as fast."
    )
