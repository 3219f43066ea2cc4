"""All that an epoch's batches depend on. The steps of planning are functions of it."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._plan.arithmetic import NATIVE, PORTABLE, Arithmetic, NativeArithmetic
from seqbatch._plan.bins import BinBatcher
from seqbatch._plan.buckets.batcher import BucketBatcher
from seqbatch._plan.cost import Cost, eligible_samples, users_costs
from seqbatch._plan.labels import as_weights, check_count, number_labels
from seqbatch._plan.minimum import Minimum
from seqbatch._plan.options import PlanOptions, refuse_beside_shapes
from seqbatch._plan.selection import Dues, Selection, WeightedSelection, work_out_dues
from seqbatch._plan.shapes import Shapes, choose_shapes

# Without and with fixed shapes. A name must change whenever its batches do.
PLANNERS = ("drawn-2", "shapes-2")
OLD_PLANNERS = ("drawn", "shapes")


@dataclass(frozen=True)
class RandomStreams:
    """Each stream depends on the seed and its own key, and on no other stream's draws.

    The keys decide every released batch, so they never change.
    """

    seed: int

    def first_shift(self) -> Generator:
        """Where the buckets' cuts start to move from."""
        return self._stream()

    def dues(self) -> Generator:
        """The order in which weighted samples take their turns."""
        return self._stream(0, 0, 0)

    def order(self, epoch: int) -> Generator:
        """An epoch's order of steps, and its batches' ranks."""
        return self._stream(epoch)

    def attempt(self, epoch: int, number: int) -> Generator:
        """One draw of an epoch's batches."""
        return self._stream(epoch, number)

    def apart_in_bounds(self, epoch: int) -> Generator:
        """Keeping sets apart, once the draws have been put into the bounding batches."""
        return self._stream(epoch, 0, 1)

    def repeats_in_rest(self, epoch: int) -> Generator:
        """The samples that come again, to fill the rest of a resumed epoch."""
        return self._stream(epoch, 0, 2)

    def apart_at_last(self, epoch: int) -> Generator:
        """Keeping sets apart in an epoch's final batches."""
        return self._stream(epoch, 0, 3)

    def one_width(self, epoch: int) -> Generator:
        """The swaps that give each step of fixed shapes one width."""
        return self._stream(epoch, 0, 4)

    def _stream(self, *key: int) -> Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))


@dataclass(frozen=True)
class Planner:
    lengths: Array
    options: PlanOptions
    cost: Cost
    selection: Selection
    minimum: Minimum
    sets: Array | None = None  # each sample's, under `keep_apart`; none spans two buckets
    shapes: Shapes | None = None  # the fixed ones, under `options.shapes`
    weights: Array | None = None  # 0 for a sample that is left out
    arithmetic: Arithmetic = PORTABLE
    world_size: int = 1

    @cached_property
    def batcher(self) -> BinBatcher | BucketBatcher:
        """Either can `draw` batches, and says whether every draw has the same number of them."""
        if self.cost.is_sum:
            return BinBatcher(self.cost, self.selection)
        return BucketBatcher(self.lengths, self.cost, self.selection, self.arithmetic)

    @property
    def is_old(self) -> bool:
        """Whether it makes the plans of releases up to 0.3.0, for their states and pickles."""
        return isinstance(self.arithmetic, NativeArithmetic)

    @property
    def name(self) -> str:
        """As states give it."""
        drawn, shapes = OLD_PLANNERS if self.is_old else PLANNERS
        return drawn if self.shapes is None else shapes

    @property
    def has_sets(self) -> bool:
        return self.sets is not None or self.selection.has_copies

    @property
    def is_weighted(self) -> bool:
        return self.selection.identity is not None

    @property
    def count_varies(self) -> bool:
        """Whether the number of batches differs from draw to draw."""
        options = self.options
        by_draws = self.is_weighted and (options.max_tokens or options.boundaries)
        by_sets = self.has_sets and options.max_tokens
        return not self.batcher.has_constant_count or (
            options.shuffle and bool(by_draws or by_sets)
        )

    @property
    def drops_to_full_steps(self) -> bool:
        """Otherwise `drop_last` leaves out only what the minimum has no place for."""
        options = self.options
        sizes_vary = options.max_tokens or options.boundaries
        return options.drop_last and not (self.minimum.applies and sizes_vary)

    @property
    def random(self) -> RandomStreams:
        return RandomStreams(self.options.seed)

    def whole_steps(self, batches: int) -> int:
        """Rounded up, so that every rank gets the same number."""
        return -(-batches // self.world_size) * self.world_size

    def to_drop(self, draws: int) -> int:
        full_step = (self.options.batch_size or 1) * self.world_size
        return draws % full_step if self.drops_to_full_steps else 0

    @property
    def epoch_size(self) -> int:
        return self.selection.size - self.to_drop(self.selection.size)


def make_planner(
    lengths: Array,
    options: PlanOptions,
    *,
    packed: bool = False,
    weights: Any = None,
    keep_apart: Any = None,
    cost: Any = None,
    arithmetic: Arithmetic = PORTABLE,
) -> Planner:
    if packed and lengths.shape[1] != 1:
        raise ValueError(
            f"BinPackSampler takes one length for each sample, but lengths has shape "
            f"{lengths.shape}. Pass their sum: numpy.sum(lengths, axis=1)."
        )
    if options.shapes is not None:
        refuse_beside_shapes(weights=weights, keep_apart=keep_apart)
    costs = Cost(lengths if cost is None else users_costs(cost, lengths, options), options, packed)
    minimum = _minimum(lengths, options)
    sets = None if keep_apart is None else _sets(keep_apart, len(lengths), minimum.buckets)
    if weights is not None:
        weights = as_weights(weights, len(lengths))
    eligible, dues = _select(costs, weights, minimum, "length" if cost is None else "cost")
    return _assemble(lengths, costs, minimum, sets, eligible, dues, weights, arithmetic)


def with_options(planner: Planner, options: PlanOptions, arithmetic: Arithmetic) -> Planner:
    """A planner of the same lengths, costs, weights and ids."""
    lengths = planner.lengths
    if options == planner.options:
        values = encode_planner(planner)
        return decode_planner({**values, "is_portable": arithmetic is PORTABLE})
    cost = replace(planner.cost, options=options)
    minimum = _minimum(lengths, options)
    sets = None if planner.sets is None else _within_buckets(planner.sets, minimum.buckets)
    weights = None if planner.weights is None else planner.weights.copy()
    eligible, dues = _select(cost, weights, minimum, "cost")
    return _assemble(lengths, cost, minimum, sets, eligible, dues, weights, arithmetic)


def encode_planner(planner: Planner) -> dict[str, Any]:
    """As plain values, for a pickle."""
    selection = planner.selection
    cost = planner.cost
    return {
        "lengths": planner.lengths,
        "options": asdict(planner.options),
        "fills_bins": cost.is_sum,
        "costs": None if cost.table is planner.lengths else cost.table,
        "sets": planner.sets,
        "eligible": selection.eligible,
        "dues": vars(selection.dues) if isinstance(selection, WeightedSelection) else None,
        "weights": planner.weights,
        "is_portable": not planner.is_old,
    }


def decode_planner(values: dict[str, Any]) -> Planner:
    lengths = values["lengths"]
    options = PlanOptions(**values["options"])
    table = lengths if values["costs"] is None else values["costs"]
    cost = Cost(table, options, values["fills_bins"])
    dues = values["dues"] and Dues(**values["dues"])
    minimum = _minimum(lengths, options)
    arithmetic = PORTABLE if values.get("is_portable") else NATIVE
    weights = values.get("weights")
    return _assemble(
        lengths, cost, minimum, values["sets"], values["eligible"], dues, weights, arithmetic
    )


def _assemble(
    lengths: Array,
    cost: Cost,
    minimum: Minimum,
    sets: Array | None,
    eligible: Array | None,
    dues: Dues | None,
    weights: Array | None,
    arithmetic: Arithmetic,
) -> Planner:
    if dues is None:
        selection = Selection(len(lengths), eligible)
    else:
        selection = WeightedSelection(dues, eligible, cost.keys, minimum.buckets)
    shapes = None
    if cost.options.shapes is not None:
        shapes = choose_shapes(lengths, cost, eligible, arithmetic)
    return Planner(
        lengths, cost.options, cost, selection, minimum, sets, shapes, weights, arithmetic
    )


def _minimum(lengths: Array, options: PlanOptions) -> Minimum:
    buckets = None
    if options.boundaries:
        buckets = np.searchsorted(options.boundaries, lengths[:, 0]).astype(np.int32)
    return Minimum(options.min_batch_size, options.drop_last, buckets)


def _select(
    cost: Cost, weights: Array | None, minimum: Minimum, noun: str
) -> tuple[Array | None, Dues | None]:
    """A mask of the samples that may be drawn, or None for all, and under weights their dues.

    It sets the weights of the other samples to 0.
    """
    options = cost.options
    samples = len(cost.table)
    if weights is None and options.epoch_size is not None:
        weights = np.ones(samples)
    eligible = eligible_samples(cost.table, options, None if weights is None else weights > 0, noun)
    if minimum.applies:
        eligible = minimum.with_room_for_others(cost.caps, eligible)
    if weights is None:
        return eligible, None
    weights *= eligible
    if not weights.any():
        raise ValueError(
            "Every sample that has a weight is left out, as it does not fit. Raise max_tokens."
        )
    rng = RandomStreams(options.seed).dues()
    dues = work_out_dues(weights, options.epoch_size or samples, cost.keys, minimum.buckets, rng)
    return None if weights.all() else weights > 0, dues


def _sets(keep_apart: Any, samples: int, buckets: Array | None) -> Array:
    sets = number_labels("keep_apart", keep_apart)[0]
    check_count("keep_apart", sets, samples)
    return _within_buckets(sets, buckets)


def _within_buckets(sets: Array, buckets: Array | None) -> Array:
    if buckets is not None:
        sets = np.unique(sets.astype(np.int64) << 32 | buckets, return_inverse=True)[1]
    return sets.astype(np.int32)
