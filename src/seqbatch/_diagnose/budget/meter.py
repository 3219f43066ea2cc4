"""The most memory that one step takes, beyond what was in use before it."""

import math
import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from seqbatch._base.accelerators import Accelerators, accelerators_in_use, unless_out_of_memory
from seqbatch._base.arguments import Array
from seqbatch._base.messages import warn
from seqbatch._frameworks.torch import memory_events
from seqbatch._kernels.arrays import allocating_by
from seqbatch._samples.structure import shapes_in, tensors_in


class Meter:
    def __init__(self, batch_of: Callable[[Array], Any], step: Callable[[Any], Any]) -> None:
        """`batch_of` collates the samples with those indices."""
        self._batch_of = batch_of
        self._step = step
        self.accelerators = Accelerators()  # whose memory is measured, or with none the CPU's
        self.has_seen_memory = False  # of the step's own, and not only its batch

    def warm_up(self, indices: Array) -> None:
        """The first step makes what stays, and a second shows whether it uses an accelerator."""
        self.peak(indices)  # under the profiler, which sees freed only what it saw allocated
        self.has_seen_memory = False
        self.accelerators = accelerators_in_use()
        if self.accelerators.is_unreported:
            warn(
                "torch reports no memory in use on this machine's accelerator, so find_budget "
                "measures only the CPU's. The budget holds only if step runs on the CPU."
            )
        if self.accelerators.indices:
            self.peak(indices)
        if not self.has_seen_memory:
            self.accelerators = Accelerators()

    def peak(self, indices: Array) -> float:
        """In bytes, with the batch itself. It is infinite if the step runs out of memory."""
        peak = unless_out_of_memory(lambda: self._measure(self._batch_of(indices)))
        if peak is None:
            self.has_seen_memory = True
            return math.inf
        return peak

    def _measure(self, batch: Any) -> int:
        is_on_cpu = not self.accelerators.indices
        there = [part for part in tensors_in(batch) if part.is_cpu == is_on_cpu]
        given = sum(part.numel() * part.element_size() for part in there)
        own = self._on_cpu(batch) if is_on_cpu else self._on_accelerators(batch)
        self.has_seen_memory |= own > 0
        return given + own

    def _on_accelerators(self, batch: Any) -> int:
        before = self.accelerators.allocated()
        self.accelerators.reset_peaks()
        self._run(batch)
        return max(peak - was for peak, was in zip(self.accelerators.peaks(), before, strict=True))

    def _on_cpu(self, batch: Any) -> int:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints two lines for each step
        # The profiler sees only torch's memory, so meanwhile our kernels take theirs from torch.
        with (
            allocating_by(_from_torch),
            torch.autograd.profiler.profile(profile_memory=True) as run,
        ):
            self._run(batch)
        return max(accumulate(memory_events(run), initial=0))

    def _run(self, batch: Any) -> None:
        note = f"find_budget gave step a batch with {shapes_in(batch)}."  # step may change it
        try:
            self._step(batch)
        except Exception as error:
            if hasattr(error, "add_note"):
                error.add_note(note)
            else:  # Python 3.10
                error.args = (*error.args, note)
            raise


def _from_torch(shape: tuple[int, ...]) -> Array:
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()
