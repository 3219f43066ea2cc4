"""`StepSampler`."""

from typing import Any

from seqbatch._base.arguments import require_int
from seqbatch._base.pickling import Values
from seqbatch._loading.samplers.base import EpochSampler
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import make_plan_options
from seqbatch._plan.planner import make_planner
from seqbatch._plan.planning import CostFunction
from seqbatch._plan.steps import StepSchedule


class StepSampler(EpochSampler):
    """A `batch_sampler` with no bucketing bias: each optimizer step is a plain random sample.

    A step is the next `step_size` samples of a shuffle, whatever the world size. Each step's
    samples are then sorted, and cut into `micro_batches` for each rank. A last step that is too
    small for that joins the step before. `len` and `state_after` count micro-batches. Epochs, ranks
    and resuming are as in `BucketSampler`, and a resume gives the same steps on any ranks.

    Args:
        lengths: shape (N,), or (N, k) for pairs; integers or floats.
        step_size: the samples in an optimizer step, on all ranks together.
        micro_batches: the batches that each rank accumulates in a step.
        cost: a function from n lengths to n costs, by which the micro-batches are balanced.
        shuffle: False takes the steps in dataset order.
        seed: with the epoch, it decides the order. Use the same on every rank.
        drop_last: leave out a last step that is short.
        rank: this process's rank, by default that of `torch.distributed`.
        world_size: the number of processes, by default that of `torch.distributed`.

    Examples:
        >>> sampler = StepSampler([9, 1, 1, 1, 2, 2, 8, 8], 4, micro_batches=2, shuffle=False)
        >>> list(sampler)
        [[0], [1, 2, 3], [6, 7], [4, 5]]
    """

    _FOR_GATHERING = None  # which would cut its optimizer steps anew

    def __init__(
        self,
        lengths: Any,
        step_size: int,
        *,
        micro_batches: int = 1,
        cost: CostFunction = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        size = require_int("step_size", step_size)
        micro_batches = require_int("micro_batches", micro_batches)
        options = make_plan_options(
            size,
            micro_batches=micro_batches,
            num_buckets=1,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
        )
        planner = make_planner(as_lengths(lengths), options, cost=cost)
        if size < micro_batches:
            StepSchedule(planner, 1)  # which explains it
        super().__init__(planner, rank, world_size)

    @property
    def _micro_batches(self) -> int:
        return self._planner.options.micro_batches or 1

    def _decode(self, values: Values) -> None:
        if "micro_batches" in values:  # up to 0.3.0, they were not among the options
            values["planner"]["options"]["micro_batches"] = values["micro_batches"]
        super()._decode(values)

    def state_after(self, steps: int) -> dict[str, Any]:
        """The position in the epoch, as a JSON-able dict to save and later give to `resume`.

        Args:
            steps: how many micro-batches this rank has trained on since its loop over the loader
                began. Save only after a whole optimizer step.
        """
        state = super().state_after(steps)
        if not state["finished"] and state["steps"] % self._micro_batches:
            raise ValueError(
                f"steps={steps} is inside an optimizer step of {self._micro_batches} batches, "
                "whose gradients a restart would lose. Save after a whole step."
            )
        return state
