"""`map_batches` and `map_stream`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from seqbatch._base.arguments import require_bool, require_int
from seqbatch._base.messages import ignoring, progress, warn
from seqbatch._batch.collate.collator import Collate, PadCollator
from seqbatch._batch.padded.device import to_device
from seqbatch._loading.duplicates import all_ranks_hold
from seqbatch._loading.loops.rows import may_list_fields, split_rows
from seqbatch._loading.ranks import Ranks
from seqbatch._loading.samplers.samplers import BucketSampler
from seqbatch._loading.streams.oversize import Oversize
from seqbatch._loading.streams.source import Source
from seqbatch._plan.options import make_plan_options
from seqbatch._plan.planning import MaxTokens, plan_batches
from seqbatch._plan.schedule import RepeatedSamplesWarning
from seqbatch._samples.reading import Rows, count_samples, start_loader
from seqbatch._samples.scan.measure import Key, Measurer

_BATCH_SIZE = 32
_OWN_SAMPLES = "If each rank has samples of its own, pass shard=False."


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
) -> list[Any]:
    """Run `fn` on sorted batches, without gradients, and get each sample's result in dataset order.

    Results are on the CPU, and a `Padded`'s rows have no padding.

    Args:
        fn: from a batch to a tensor, a `Padded`, a list or a structure of them, with one row for
            each sample.
        dataset: the samples, or a mapping of columns, such as a tokenizer's result.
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

    Examples:
        >>> map_batches(lambda batch: batch.with_data(2 * batch.data), [[1], [2, 3]])
        [tensor([2]), tensor([4, 6])]
    """
    if isinstance(dataset, Mapping) and dataset and all(isinstance(name, str) for name in dataset):
        dataset = Rows(dataset)
    ranks = Ranks(group) if require_bool("shard", shard) else None
    options = _options(batch_size, max_tokens)
    options["rank"] = ranks.rank if ranks else 0
    options["world_size"] = ranks.size if ranks else 1
    with ignoring(RepeatedSamplesWarning):  # they are dropped again below
        samples = count_samples(dataset)
        if lengths is None:
            options.update(key=key, axis=axis, num_workers=num_workers)
            sampler = BucketSampler.from_dataset(dataset, **options)
        else:
            sampler = BucketSampler(lengths, **options)
    if ranks and ranks.size > 1:
        _require_one_dataset(ranks, dataset, sampler)
    if len(sampler.lengths) != samples:
        raise ValueError(
            f"lengths has {len(sampler.lengths):,} entries, but dataset has {samples:,} samples."
        )
    loader = DataLoader(
        dataset,
        batch_sampler=sampler,
        collate_fn=collate_fn or PadCollator(axis=axis or None),
        num_workers=num_workers,
    )
    sizes = map(len, sampler.plan())
    batches = zip(start_loader(loader), sizes, strict=True)
    shown = {"unit": " batches", "disable": options["rank"] > 0}
    results = _run(fn, progress("Mapping", len(sampler), iterable=batches, **shown), device)
    return sampler.gather(results, group=group)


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
) -> Iterator[Any]:
    """`map_batches` for an iterable of any size. It yields each result in the source's order.

    Args:
        fn: from a batch to a tensor, a `Padded`, a list or a structure of them, with one row for
            each sample.
        source: the samples, which are never sharded.
        batch_size: the most samples in a batch; 32 if neither cap is given.
        max_tokens: the cap on a batch's count × longest length. A longer sample goes alone.
        buffer_size: the samples that are held, and sorted, at a time.
        key: the field to measure, as in `scan_lengths`.
        axis: the length axis of that field.
        collate_fn: makes a batch of a list of samples; by default `PadCollator()`.
        device: where each batch is moved to.

    Examples:
        >>> list(map_stream(lambda batch: batch.lengths.tolist(), iter([[1, 2], [3]])))
        [2, 1]
    """
    options = _options(batch_size, max_tokens)
    oversize = Oversize(make_plan_options(**options))
    buffer_size = require_int("buffer_size", buffer_size)
    measured = Source(source, Measurer(key, axis)).measured()
    collate = collate_fn or PadCollator(axis=axis or None)

    def of_next_buffer() -> list[Any]:
        buffer = list(islice(measured, buffer_size))
        if not buffer:
            return []
        for place, _, length in buffer:
            oversize.is_over(length, place)  # which logs the first, with its place in the stream
        plan = plan_batches([length for _, _, length in buffer], **options)
        batches = ((collate([buffer[at][1] for at in batch]), len(batch)) for batch in plan)
        return list(plan.restore(_run(fn, batches, device)))

    return (result for results in iter(of_next_buffer, []) for result in results)


def _options(batch_size: int | None, max_tokens: MaxTokens) -> dict[str, Any]:
    if batch_size is None and max_tokens is None:
        batch_size = _BATCH_SIZE
    return {
        "batch_size": batch_size,
        "max_tokens": max_tokens,
        "shuffle": False,
        "oversize": "alone",
    }


def _run(fn: Callable[[Any], Any], batches: Iterable[tuple[Any, int]], device: Any) -> list[Any]:
    """Each sample's result, in the order of the batches, which come with their sizes."""
    results = []
    is_unclear = True
    with torch.no_grad():
        for batch, count in batches:
            output = fn(batch if device is None else to_device(batch, device))
            results += split_rows(output, count)
            is_unclear = is_unclear and may_list_fields(output, count)
    if is_unclear:
        warn(
            "fn returns a list with as many items as the batch has samples, and each item has as "
            "many rows. It is taken for one item for each sample. If it is several results for "
            "the whole batch, return a tuple."
        )
    return results


def _require_one_dataset(ranks: Ranks, dataset: Any, sampler: BucketSampler) -> None:
    some = [dataset[index] for index in sorted({0, len(dataset) // 2, len(dataset) - 1})]
    if not all_ranks_hold(ranks, (len(dataset), sampler.lengths)):
        raise ValueError(
            "The ranks share the work on one dataset, but theirs differ in size or in their "
            f"samples' lengths. {_OWN_SAMPLES}"
        )
    if not all_ranks_hold(ranks, some):
        warn(
            "The ranks share the work on one dataset, but their samples differ, so each gets some "
            f"results of the others'. {_OWN_SAMPLES}"
        )
