"""The two batch samplers. Each is a way to draw batches, on the shared epoch machinery."""

import os
from collections.abc import Sequence
from inspect import signature
from typing import Any, TypedDict

from typing_extensions import Unpack

from seqbatch._base.arguments import Array, require_positive
from seqbatch._loading.samplers.base import EpochSampler
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import options_among
from seqbatch._plan.planner import make_planner
from seqbatch._plan.planning import CostFunction, MaxTokens, Oversize
from seqbatch._samples.scan.measure import Key, Measurer
from seqbatch._samples.scan.scan import find_lengths, scan_lengths


class CommonKeywords(TypedDict, total=False):
    """The types of the `**options` that go to either sampler, for editors and type checkers."""

    shuffle: bool
    seed: int
    weights: Any
    epoch_size: int | None
    keep_apart: Any
    cost: CostFunction
    heaviest_first: bool


class BatchingKeywords(CommonKeywords, total=False):
    """With those that `BucketSampler` alone takes. It leaves out the caps and the ranks."""

    bucket_size: int | None
    num_buckets: int | None
    boundaries: Sequence[float] | None
    drop_last: bool
    sort_within_batch: bool
    min_batch_size: int
    shapes: int | None


class BinPackKeywords(CommonKeywords, total=False):
    """For `BinPackSampler.from_dataset`."""

    oversize: Oversize
    rank: int | None
    world_size: int | None


class BucketKeywords(BatchingKeywords, BinPackKeywords, total=False):
    """For `BucketSampler.from_dataset`."""

    max_tokens: MaxTokens


class BucketSampler(EpochSampler):
    """A `batch_sampler` whose batches hold samples of similar length, fresh in each epoch.

    Args:
        lengths: shape (N,), or (N, k) for pairs; integers or floats.
        batch_size: the most samples in a batch.
        max_tokens: the most that count × longest may be; for pairs, one cap or one per column.
        bucket_size: the mean number of samples in a bucket, from `batch_size` (a full sort) to N
            (plain shuffling). The default gives about √(batches) buckets.
        num_buckets: the same setting, as a number of buckets.
        boundaries: instead, hard inclusive upper lengths, with an open last bucket.
        shuffle: False gives one sorted order, longest first, for evaluation.
        seed: with the epoch, it decides the order. Use the same on every rank.
        drop_last: leave out N mod (batch_size × world size) random samples in each epoch.
        oversize: what a sample over `max_tokens` gets: an "error", a batch "alone", or a "skip".
        sort_within_batch: list each batch longest first, as `pack_padded_sequence` expects.
        weights: how often each sample is drawn, in proportion. See `balanced_weights`.
        epoch_size: the draws in an epoch, by default N. Alone, it means equal weights.
        keep_apart: an id for each sample. A batch never has an id twice, nor a sample twice.
        cost: a function from n lengths to n costs, which `max_tokens` then counts instead.
        min_batch_size: the fewest samples in a batch. `drop_last` leaves out samples that cannot
            fill such a batch.
        shapes: the most different shapes that a rank's batches have, for `torch.compile` and the
            like. Give `sampler.shapes` to the collator.
        heaviest_first: begin each epoch with the steps that need most memory.
        rank: this process's rank. The default is looked up at each use, from accelerate or
            `torch.distributed`, so the sampler may be built before the process group. The logger
            "seqbatch" says at INFO where the rank came from.
        world_size: the number of ranks, with the same default. 1 never shards. Batches are split so
            that each rank gets as many, and too few samples for that are repeated, with a warning.
            Given both arguments, ranks do not check one another, so always call `set_epoch`.

    Examples:
        >>> sampler = BucketSampler([2, 2, 2, 2, 8, 8], max_tokens=8, shuffle=False)
        >>> len(sampler), list(sampler)
        (3, [[4], [5], [0, 1, 2, 3]])
    """

    def __init__(
        self,
        lengths: Any,
        batch_size: int | None = None,
        *,
        max_tokens: MaxTokens = None,
        bucket_size: int | None = None,
        num_buckets: int | None = None,
        boundaries: Sequence[float] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        oversize: Oversize = "error",
        sort_within_batch: bool = False,
        weights: Any = None,
        epoch_size: int | None = None,
        keep_apart: Any = None,
        cost: CostFunction = None,
        min_batch_size: int = 1,
        shapes: int | None = None,
        heaviest_first: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        lengths = as_lengths(lengths)
        options = options_among(locals())
        planner = make_planner(lengths, options, weights=weights, keep_apart=keep_apart, cost=cost)
        super().__init__(planner, rank, world_size)

    @property
    def shapes(self) -> list[tuple[int, int]] | None:
        """Every (count, width) that a batch can have, narrowest first. None without `shapes`."""
        shapes = self._planner.shapes
        return None if shapes is None else list(shapes)

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        batch_size: int | None = None,
        *,
        key: Key = None,
        axis: int = 0,
        cache: str | os.PathLike[str] | None = None,
        cache_key: str | None = None,
        num_workers: int = 0,
        **options: Unpack[BucketKeywords],
    ) -> "BucketSampler":
        """Measure `dataset` with `scan_lengths`, then build the sampler.

        Args:
            dataset: a map-style dataset, a pyarrow table or a Parquet file.
            batch_size: the most samples in a batch.
            key: a field's name, position or dotted path; a tuple of them; or a function of the
                sample. By default, `scan_lengths` chooses, and `max_tokens` also caps any longer
                field.
            axis: the field's length axis.
            cache: a file that keeps the lengths.
            cache_key: a name for this version of the data, as in `scan_lengths`.
            num_workers: processes that read the samples.
            options: any other arguments of `BucketSampler`, which describes them.

        Examples:
            >>> len(BucketSampler.from_dataset([[1, 2, 3], [4], [5, 6]], batch_size=2))
            2
        """
        _check_early(cls, batch_size=batch_size, **options)
        is_capped = options.get("max_tokens") is not None
        measurer = Measurer(key, axis)
        lengths = find_lengths(dataset, measurer, cache, cache_key, num_workers, is_capped)
        if any(options.get(name) is not None for name in ("cost", "boundaries", "shapes")):
            lengths = _one_for_each(lengths, measurer)
        return cls(lengths, batch_size, **options)


class BinPackSampler(EpochSampler):
    """A `batch_sampler` that fills each batch until the *sum* of its lengths nears `max_tokens`.

    It is for collators that do not pad, such as `seqbatch.hf.FlatCollator`. Epochs, ranks and
    resuming work as they do for `BucketSampler`.

    `seed`, `oversize`, `weights`, `epoch_size`, `keep_apart`, `cost`, `heaviest_first`, `rank` and
    `world_size` are as in `BucketSampler`.

    Args:
        lengths: shape (N,); integers or floats.
        max_tokens: the most that a batch's lengths may sum to.
        shuffle: False gives one fixed order, for evaluation.

    Examples:
        >>> sorted(sorted(batch) for batch in BinPackSampler([7, 3, 6, 4], max_tokens=10))
        [[0, 1], [2, 3]]
    """

    def __init__(
        self,
        lengths: Any,
        *,
        max_tokens: float,
        shuffle: bool = True,
        seed: int = 0,
        oversize: Oversize = "error",
        weights: Any = None,
        epoch_size: int | None = None,
        keep_apart: Any = None,
        cost: CostFunction = None,
        heaviest_first: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        require_positive("max_tokens", max_tokens)  # which may be neither None nor a pair here
        options = options_among(locals())
        lengths = as_lengths(lengths)
        planner = make_planner(
            lengths, options, packed=True, weights=weights, keep_apart=keep_apart, cost=cost
        )
        super().__init__(planner, rank, world_size)

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        *,
        max_tokens: float,
        key: Key = None,
        axis: int = 0,
        cache: str | os.PathLike[str] | None = None,
        cache_key: str | None = None,
        num_workers: int = 0,
        **options: Unpack[BinPackKeywords],
    ) -> "BinPackSampler":
        """Measure `dataset` with `scan_lengths`, then build the sampler.

        Args:
            dataset: a map-style dataset, a pyarrow table or a Parquet file.
            max_tokens: the most that a batch's lengths may sum to.
            key: a field's name, position or dotted path; a tuple of them; or a function of the
                sample. By default, `scan_lengths` chooses, and `max_tokens` also caps any longer
                field.
            axis: the field's length axis.
            cache: a file that keeps the lengths.
            cache_key: a name for this version of the data, as in `scan_lengths`.
            num_workers: processes that read the samples.
            options: any other arguments of `BinPackSampler`, which describes them.

        Examples:
            >>> len(BinPackSampler.from_dataset([[1, 2, 3], [4], [5, 6]], max_tokens=3))
            2
        """
        _check_early(cls, max_tokens=max_tokens, **options)
        measurer = Measurer(key, axis)
        lengths = find_lengths(dataset, measurer, cache, cache_key, num_workers, is_capped=True)
        return cls(_one_for_each(lengths, measurer), max_tokens=max_tokens, **options)


def _one_for_each(lengths: Array, measurer: Measurer) -> Array:
    """Of several fields that were chosen for the user, the longest stands for all."""
    return lengths if measurer.chosen is None else lengths.reshape(len(lengths), -1).max(axis=1)


def _check_early(sampler: Any, **arguments: Any) -> None:
    """A mistake in the options should not wait for the end of a long scan."""
    own = signature(sampler).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
    if not takes_any and (unknown := [name for name in arguments if name not in own]):
        known = [*own][1:] + [*signature(scan_lengths).parameters][1:]
        raise TypeError(
            f"{sampler.__name__}.from_dataset has no argument {unknown[0]!r}. It takes: "
            f"{', '.join(known)}."
        )
    options_among(arguments)
