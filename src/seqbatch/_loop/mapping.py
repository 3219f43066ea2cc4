"""`map_batches`."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader

from seqbatch._collate.collator import PadCollator
from seqbatch._messages import progress
from seqbatch._padded.device import to_device
from seqbatch._padded.packing import unpack
from seqbatch._padded.padded import Padded
from seqbatch._padded.transfer import to_host
from seqbatch._plan.planning import MaxTokens
from seqbatch._samples import structure
from seqbatch._samples.reading import count_samples, start_loader
from seqbatch._sampling.ranks import has_process_group
from seqbatch._sampling.samplers import BucketSampler
from seqbatch._scan.measure import Key

_BATCH_SIZE = 32


def map_batches(
    fn: Callable[[Any], Any],
    dataset: Any,
    *,
    batch_size: int | None = None,
    max_tokens: MaxTokens = None,
    lengths: Any = None,
    key: Key = None,
    axis: int = 0,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    device: Any = None,
    num_workers: int = 0,
) -> list[Any]:
    """Run `fn` on sorted batches, without gradients, and get each sample's result in dataset order.

    `fn` returns a tensor, a `Padded`, a list or a structure of them, with one row for each sample.
    Results are on the CPU, and a `Padded`'s rows have no padding. In a process group, the ranks
    share the work, and each gets every result. Without a cap, batches hold 32 samples. Without
    `lengths`, `key` and `axis` find them as in `scan_lengths`.

    >>> map_batches(lambda batch: batch.with_data(2 * batch.data), [[1], [2, 3]])
    [tensor([2]), tensor([4, 6])]
    """
    samples, is_shared = count_samples(dataset), has_process_group()
    options: dict[str, Any] = {
        "batch_size": _BATCH_SIZE if batch_size is None and max_tokens is None else batch_size,
        "max_tokens": max_tokens,
        "shuffle": False,
        "oversize": "alone",
        "rank": distributed.get_rank() if is_shared else 0,
        "world_size": distributed.get_world_size() if is_shared else 1,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* will be repeated")  # and dropped again below
        if lengths is None:
            options.update(key=key, axis=axis, num_workers=num_workers)
            sampler = BucketSampler.from_dataset(dataset, **options)
        else:
            sampler = BucketSampler(lengths, **options)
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
    results: list[Any] = []
    shown = {"unit": " batches", "disable": options["rank"] > 0}
    with torch.no_grad(), progress("Mapping", len(sampler), **shown) as bar:
        for batch, indices in zip(start_loader(loader), sampler.plan(), strict=True):
            output = fn(batch if device is None else to_device(batch, device))
            results += _rows(output, len(indices), ())
            bar.update()
    return sampler.gather(results)


def _rows(value: Any, count: int, path: structure.FieldPath) -> list[Any]:
    value = unpack(value) if isinstance(value, PackedSequence) else value
    kind = structure.kind_of(value) if not isinstance(value, list | Padded) else None
    if kind in structure.CONTAINERS and len(path) < structure.MAX_DEPTH:
        fields = structure.children(value, kind).items()
        columns = {name: _rows(part, count, (*path, name)) for name, part in fields}
        rows = ({name: column[row] for name, column in columns.items()} for row in range(count))
        return [structure.rebuild(value, kind, row) for row in rows]
    if value is None and path:
        return [None] * count
    if isinstance(value, Padded | Tensor):
        value = to_device(value, "cpu")
        value = value.unbind() if isinstance(value, Padded) else value
    has_rows = isinstance(value, list) or (isinstance(value, Tensor | np.ndarray) and value.ndim)
    if not has_rows or len(value) != count:
        found = f"{len(value):,} rows" if has_rows else f"no rows, being {value!r:.40}"
        raise ValueError(
            f"fn must give one row for each of the batch's {count:,} samples, but "
            f"{structure.label(path) if path else 'its result'} has {found}. Return results batch "
            "first, and not summed or averaged."
        )
    entries = list(value)
    arrived = iter(to_host([tensor.detach() for tensor in structure.tensors_in(entries)]))
    # Copies, or each row would keep its whole batch in memory.
    return list(structure.map_tensors(entries, lambda _: next(arrived).clone()))
