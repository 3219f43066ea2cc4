"""`map_batches` and `map_stream`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from seqbatch._base.arguments import require_bool, require_int
from seqbatch._base.messages import ignoring, progress
from seqbatch._base.random_state import seeded
from seqbatch._batch.collate.collator import Collate, PadCollator
from seqbatch._loading.duplicates import all_alike, all_ranks_hold, digest_of
from seqbatch._loading.loops.rows import Runner
from seqbatch._loading.ranks import Ranks
from seqbatch._loading.samplers.samplers import BucketSampler
from seqbatch._loading.streams.oversize import Oversize
from seqbatch._loading.streams.source import Source
from seqbatch._plan.options import make_plan_options
from seqbatch._plan.planning import MaxTokens, plan_batches
from seqbatch._plan.schedule import RepeatedSamplesWarning
from seqbatch._samples.reading import Rows, count_samples, refuse_table, start_loader
from seqbatch._samples.scan.measure import Key, Length, Measurer
from seqbatch._samples.values import comes_from

_BATCH_SIZE = 32
_SAMPLES_COMPARED = 16  # between the ranks


def map_batches(
    fn: Callable[[Any], Any],
    dataset: Any,
    *,
    batch_size: int | None = None,
    max_tokens: MaxTokens = None,
    lengths: Any = None,
    key: Key = None,
    axis: int = 0,
    collate_fn: Collate | None = None,
    device: Any = None,
    num_workers: int = 0,
    shard: bool = True,
    group: Any = None,
    allow_training: bool = False,
) -> list[Any]:
    """Run `fn` on sorted batches, without gradients, and get each sample's result in dataset order.

    Results are on the CPU, and a `Padded`'s rows have no padding. A transformers model's cache
    becomes None. If `fn` repeats each sample with `repeat_interleave`, as `generate` does for
    `num_return_sequences`, a sample's result has all of its rows.

    Args:
        fn: from a batch to a tensor, a `Padded`, a list or a structure of them, with one row for
            each sample.
        dataset: the samples, or a mapping of columns, such as a tokenizer's result. A pandas
            `Series` is read by position.
        batch_size: the most samples in a batch; 32 if neither cap is given.
        max_tokens: the cap on a batch's count × longest length. A longer sample goes alone.
        lengths: each sample's length; by default `scan_lengths(dataset, key=key, axis=axis)`.
        key: the field to measure, as in `scan_lengths`.
        axis: the length axis of that field.
        collate_fn: makes a batch of a list of samples; by default `PadCollator()`.
        device: where each batch is moved to.
        num_workers: the DataLoader's worker processes.
        shard: in a process group, the ranks share the work on one dataset, and each gets every
            result. With False, this rank does all of its own.
        group: the data-parallel process group, by default all ranks.
        allow_training: let dropout and batch norm run in training mode, as for Monte Carlo dropout.
            Otherwise that is an error, which the first batch is watched for.

    Examples:
        >>> map_batches(lambda batch: batch.with_data(2 * batch.data), [[1], [2, 3]])
        [tensor([2]), tensor([4, 6])]
    """
    dataset = _by_position(dataset)
    runner = Runner(fn, collate_fn or PadCollator(axis=axis or None), device, allow_training)
    ranks = Ranks(group) if require_bool("shard", shard) else None
    options = _options(batch_size, max_tokens)
    options["rank"] = ranks.rank if ranks else 0
    options["world_size"] = ranks.size if ranks else 1
    is_empty = isinstance(dataset, Sized) and not len(dataset)
    samples = 0 if is_empty else count_samples(dataset)
    if ranks and ranks.size > 1:
        _require_one_dataset(ranks, dataset)
    if is_empty:
        return []
    with ignoring(RepeatedSamplesWarning):  # they are dropped again below
        if lengths is None:
            options.update(key=key, axis=axis, num_workers=num_workers)
            sampler = BucketSampler.from_dataset(dataset, **options)
        else:
            sampler = BucketSampler(lengths, **options)
    if ranks and ranks.size > 1 and not all_ranks_hold(ranks, sampler.lengths):
        raise _other_samples("their samples' lengths")
    if len(sampler.lengths) != samples:
        raise ValueError(
            f"lengths has {len(sampler.lengths):,} entries, but dataset has {samples:,} samples."
        )
    results = _share_of(runner, dataset, sampler, num_workers, is_quiet=options["rank"] > 0)
    # On all ranks or on none, as `fn` may communicate.
    if any(ranks.objects(runner.is_in_doubt)) if ranks else runner.is_in_doubt:
        runner.settle_doubt(dataset[samples - 1])
    return sampler.gather(results, group=group)


def _share_of(
    runner: Runner, dataset: Any, sampler: BucketSampler, num_workers: int, is_quiet: bool
) -> list[Any]:
    """This rank's results, in the order of its batches."""
    loader = DataLoader(
        dataset, batch_sampler=sampler, collate_fn=runner.collate, num_workers=num_workers
    )
    sizes = map(len, sampler.plan())
    batches = zip(start_loader(loader), sizes, strict=True)
    shown = progress("Mapping", len(sampler), iterable=batches, unit=" batches", disable=is_quiet)
    return [row for batch, count in shown for row in runner.rows(batch, count)]


def map_stream(
    fn: Callable[[Any], Any],
    source: Iterable[Any],
    *,
    batch_size: int | None = None,
    max_tokens: MaxTokens = None,
    buffer_size: int = 10_000,
    key: Key = None,
    axis: int = 0,
    collate_fn: Collate | None = None,
    device: Any = None,
    allow_training: bool = False,
) -> Iterator[Any]:
    """`map_batches` for an iterable of any size. It yields each result in the source's order.

    Args:
        fn: from a batch to a tensor, a `Padded`, a list or a structure of them, with one row for
            each sample.
        source: the samples, which are never sharded, or a mapping of columns.
        batch_size: the most samples in a batch; 32 if neither cap is given.
        max_tokens: the cap on a batch's count × longest length. A longer sample goes alone.
        buffer_size: the samples that are held, and sorted, at a time.
        key: the field to measure, as in `scan_lengths`.
        axis: the length axis of that field.
        collate_fn: makes a batch of a list of samples; by default `PadCollator()`.
        device: where each batch is moved to.
        allow_training: let dropout and batch norm run in training mode, as for Monte Carlo dropout.
            Otherwise that is an error, which the first batch is watched for.

    Examples:
        >>> list(map_stream(lambda batch: batch.lengths.tolist(), iter([[1, 2], [3]])))
        [2, 1]
    """
    options = _options(batch_size, max_tokens)
    oversize = Oversize(make_plan_options(**options))
    buffer_size = require_int("buffer_size", buffer_size)
    measured = Source(_by_position(source), Measurer(key, axis), max_tokens is not None).measured()
    runner = Runner(fn, collate_fn or PadCollator(axis=axis or None), device, allow_training)

    def of_next_buffer() -> list[Any]:
        samples = {}  # by their place in the stream
        lengths = {}
        for place, sample, length in islice(measured, buffer_size):
            samples[place] = sample
            lengths[place] = length
        results: dict[int, Any] = {}
        for places in _stream_batches(lengths, oversize, options):
            batch = runner.collate([samples[place] for place in places])
            results.update(zip(places, runner.rows(batch, len(places)), strict=True))
        if runner.is_in_doubt:
            runner.settle_doubt(samples[place])
        return [results[place] for place in samples]

    return (result for results in iter(of_next_buffer, []) for result in results)


def _stream_batches(
    lengths: dict[int, Length], oversize: Oversize, options: dict[str, Any]
) -> Iterator[list[int]]:
    """Each batch's places. The planner sees no oversize sample, or it would log each buffer's."""
    fitting = []
    for place, length in lengths.items():
        if oversize.is_over(length, place):
            yield [place]
        else:
            fitting.append(place)
    if fitting:
        for batch in plan_batches([lengths[place] for place in fitting], **options):
            yield [fitting[at] for at in batch]


def _options(batch_size: int | None, max_tokens: MaxTokens) -> dict[str, Any]:
    if batch_size is None and max_tokens is None:
        batch_size = _BATCH_SIZE
    return {
        "batch_size": batch_size,
        "max_tokens": max_tokens,
        "shuffle": False,
        "oversize": "alone",
    }


def _by_position(samples: Any) -> Any:
    """The samples, such that `[i]` is the i-th of them, and so is the i-th step of a loop."""
    if isinstance(samples, Mapping) and samples and all(isinstance(name, str) for name in samples):
        return Rows(samples)
    refuse_table(samples)
    is_series = comes_from(samples, "pandas") and hasattr(samples, "iloc")
    return list(samples.array) if is_series else samples


def _require_one_dataset(ranks: Ranks, dataset: Any) -> None:
    """Collective. A sample that differs each time that it is read proves nothing."""
    size = len(dataset)
    digests = []
    for index in range(0, size, 1 + size // _SAMPLES_COMPARED):
        first, again = (_seeded_digest(dataset, index) for _ in range(2))
        digests.append(first if first == again else None)
    sizes, found = zip(*ranks.objects((size, digests)), strict=True)
    if not all_alike(sizes):
        raise _other_samples("size")
    if not all(None in column or all_alike(column) for column in zip(*found, strict=True)):
        raise _other_samples("their samples")


def _seeded_digest(dataset: Any, index: int) -> int:
    with seeded(index):  # so that random augmentation is the same on every rank
        return digest_of(dataset[index])


def _other_samples(difference: str) -> ValueError:
    return ValueError(
        f"The ranks share the work on one dataset, but theirs differ in {difference}. If each rank "
        "has samples of its own, pass shard=False."
    )
