"""The most memory that one step takes, beyond what was in use before it."""

import math
import os
from collections.abc import Callable
from itertools import accumulate
from operator import sub
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from seqbatch._base.accelerators import Accelerators, accelerators_in_use, unless_out_of_memory
from seqbatch._base.arguments import Array
from seqbatch._base.messages import add_to
from seqbatch._frameworks.torch import memory_events
from seqbatch._kernels.arrays import allocating_by
from seqbatch._samples.structure import shapes_in, tensors_in

# An optimizer makes its state at its first update. GradScaler skips updates for as long as it
# halves its scale, which starts at 2**16.
_SETTLING_STEPS = 20
_STAYS = 0.02  # the share of its peak that a step may leave behind and still count as typical


class Meter:
    def __init__(self, batch_of: Callable[[Array], Any], step: Callable[[Any], Any]) -> None:
        """`batch_of` collates the samples with those indices."""
        self._batch_of = batch_of
        self._step = step
        self.accelerators = Accelerators()  # whose memory is measured, or with none the CPU's
        self.has_seen_memory = False  # of the step's own, and not only its batch

    def warm_up(self, indices: Array, *, until_settled: bool) -> None:
        """The first step makes what stays, and a second shows whether it uses an accelerator.

        With `until_settled`, more steps follow there, so that its free memory is that of training.
        """
        self.peak(indices)  # under the profiler, which sees freed only what it saw allocated
        self.has_seen_memory = False
        self.accelerators = accelerators_in_use()
        if self.accelerators.is_unreported:
            self._require_cpu(indices)
        if self.accelerators.indices:
            for _ in range(_SETTLING_STEPS if until_settled else 1):
                self.peak(indices)
        if not self.has_seen_memory:
            self.accelerators = Accelerators()

    def _require_cpu(self, indices: Array) -> None:
        with _DevicesUsed() as used:
            unless_out_of_memory(lambda: self._run(self._batch_of(indices)))
        if others := used.types - {"cpu", "meta"}:
            raise ValueError(
                f"step runs on {min(others)}, whose memory torch does not report, so find_budget "
                "cannot measure it. Choose max_tokens yourself, and give the sampler "
                "heaviest_first=True, so that too large a value fails in the first steps."
            )

    def peak(self, indices: Array) -> float:
        """In bytes, with the batch itself. It is infinite if the step runs out of memory."""
        peak = unless_out_of_memory(lambda: self._typical_peak(indices))
        if peak is None:
            self.has_seen_memory = True
            return math.inf
        return peak

    def _typical_peak(self, indices: Array) -> int:
        """A step that made something to stay, such as an optimizer's state, is run again."""
        peak, left = self._measure(self._batch_of(indices))
        return self._measure(self._batch_of(indices))[0] if left > _STAYS * peak else peak

    def _measure(self, batch: Any) -> tuple[int, int]:
        """The step's peak, and the bytes that it leaves behind."""
        is_on_cpu = not self.accelerators.indices
        there = [part for part in tensors_in(batch) if part.is_cpu == is_on_cpu]
        given = sum(part.numel() * part.element_size() for part in there)
        own, left = self._on_cpu(batch) if is_on_cpu else self._on_accelerators(batch)
        self.has_seen_memory |= own > 0
        return given + own, left

    def _on_accelerators(self, batch: Any) -> tuple[int, int]:
        before = self.accelerators.allocated()
        self.accelerators.reset_peaks()
        self._run(batch)
        peaks = map(sub, self.accelerators.peaks(), before)
        return max(peaks), max(map(sub, self.accelerators.allocated(), before))

    def _on_cpu(self, batch: Any) -> tuple[int, int]:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints two lines for each step
        # The profiler sees only torch's memory, so meanwhile our kernels take theirs from torch.
        with (
            allocating_by(_from_torch),
            torch.autograd.profiler.profile(profile_memory=True) as run,
        ):
            self._run(batch)
        in_use = list(accumulate(memory_events(run), initial=0))
        return max(in_use), in_use[-1]

    def _run(self, batch: Any) -> None:
        note = f"find_budget gave step a batch with {shapes_in(batch)}."  # step may change it
        try:
            self._step(batch)
        except Exception as error:
            add_to(error, note)
            raise


class _DevicesUsed(TorchFunctionMode):
    """Notes the type of device of every tensor that a function of torch returns."""

    def __init__(self) -> None:
        super().__init__()
        self.types: set[str] = set()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.types.add(result.device.type)
        return result


def _from_torch(shape: tuple[int, ...]) -> Array:
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()
