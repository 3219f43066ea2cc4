"""Measure an evaluation set, plan its batches, and load this rank's share of them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from seqbatch._base.arguments import Array
from seqbatch._base.random_state import seeded
from seqbatch._batch.collate.collator import Collate
from seqbatch._frameworks.transformers import loading
from seqbatch._hf.batching import Batching
from seqbatch._hf.counts import count_rows, is_flat
from seqbatch._hf.fields import collate_copies
from seqbatch._hf.loader import loader_options
from seqbatch._hf.measure import CollatedLength, has_target, measure
from seqbatch._loading.ranks import Ranks
from seqbatch._plan.planning import plan_batches

_WINDOW = 64  # a stream is sorted in windows of this many of the trainer's own steps


class Share(NamedTuple):
    """One rank's samples in one step, and where the collator puts them."""

    indices: Array  # empty if the rank has no samples left, and only keeps step with the others
    blocks: int  # each with a row of every sample, as DPO has two; 0 for any other layout
    pads_left: bool


class EvaluationSet:
    """A dataset, which is measured once, or a stream, which is measured as it is read."""

    def __init__(self, trainer: Any, source: Any, collator: Collate) -> None:
        self.source = source
        self.collator = collator
        self._trainer = trainer
        self._dataset, self._collate = loading(trainer, source, collator)
        self._options = {**loader_options(trainer.args), "collate_fn": self._collate}
        self._ranks = Ranks(None)
        self._lengths: Array = np.zeros((0, 1))
        self._layout = 0, False  # a share's `blocks` and `pads_left`
        self._loader: Any = None
        self._own: list[list[int]] = []  # this rank's batches, which the kept loader reads

    def load(self, batching: Batching | None, needs_rows: bool) -> tuple[Iterator[Any], int | None]:
        """Collective. Each step's `Share` and batch, and the number of steps if that is known.

        Without `batching`, the batches are the trainer's own. So they are if the results' rows are
        needed, and cannot be traced to their samples.
        """
        if isinstance(self.source, IterableDataset):
            return self._stream(batching, needs_rows), None
        if len(self._lengths) != len(self._dataset):
            self._measure(self._dataset)
            self._loader = DataLoader(self._dataset, batch_sampler=self._own, **self._options)
        shares, self._own[:] = self._deal(batching, needs_rows, 0)
        return zip(shares, self._loader, strict=True), len(shares)

    def _stream(self, batching: Batching | None, needs_rows: bool) -> Iterator[tuple[Share, Any]]:
        """The first rank reads it for all, as under the trainer's own loader."""
        ranks = self._ranks
        options = {**self._options, "pin_memory": False, "collate_fn": list}
        loader = DataLoader(self._dataset, self._trainer.args.eval_batch_size, **options)
        steps: Iterator[list[Any]] = iter(() if ranks.rank else loader)
        start = 0

        def read() -> list[Any]:
            return [sample for step in islice(steps, _WINDOW * ranks.size) for sample in step]

        while window := ranks.results_of(read)[0]:
            self._measure(window)
            for share, indices in zip(*self._deal(batching, needs_rows, start), strict=True):
                yield share, collate_copies(self._collate, [window[index] for index in indices])
            start += len(window)

    def _measure(self, samples: Any) -> None:
        """The first rank's findings hold for all, as a random crop would give each other ones."""
        with seeded(0):
            key = CollatedLength(self._collate, has_target(self._trainer, samples[0]))
            lengths = measure(samples, key)
            ends = [samples[index] for index in lengths[:, 0].argsort()[[0, -1]].tolist()]
            layout = _find_layout(self._collate, ends)
        self._lengths, self._layout = self._ranks.objects((lengths, layout))[0]

    def _deal(
        self, batching: Batching | None, needs_rows: bool, start: int
    ) -> tuple[list[Share], list[list[int]]]:
        """This rank's shares, whose indices count from `start`, and the batches that it runs."""
        lengths = self._lengths
        blocks, pads_left = self._layout
        if batching is None or (needs_rows and not blocks):
            size = self._trainer.args.eval_batch_size
            batches = np.split(np.arange(len(lengths)), range(size, len(lengths), size))
        else:
            cap = batching.max_tokens if lengths.shape[1] > 1 else batching.cap
            options: Any = {name: batching.options.get(name) for name in ("batch_size", "cost")}
            plan = plan_batches(lengths, max_tokens=cap, shuffle=False, oversize="alone", **options)
            batches = [*map(np.asarray, plan)]
        # Every rank takes every step, as a sharded model communicates.
        batches += [np.zeros(0, int)] * (-len(batches) % self._ranks.size)
        own = batches[self._ranks.rank :: self._ranks.size]
        shares = [Share(indices + start, blocks, pads_left) for indices in own]
        return shares, [indices.tolist() or [0] for indices in own]


def _find_layout(collate: Collate, ends: list[Any]) -> tuple[int, bool]:
    """A `Share`'s `blocks` and `pads_left`, from a batch of the shortest and the longest sample."""
    batches = [collate_copies(collate, some) for some in (ends, ends[:1], ends[1:])]
    together, first, last = map(_row_lengths, batches)
    in_blocks = [length for pair in zip(first, last, strict=False) for length in pair]
    is_traced = together == in_blocks and (len(first) == 1 or together != first + last)
    mask = batches[0].get("attention_mask")
    pads_left = mask is not None and mask.ndim == 2 and not mask[:, 0].all()
    return len(first) if is_traced else 0, pads_left


def _row_lengths(batch: Any) -> list[int]:
    if "attention_mask" in batch:
        return [int(row.count_nonzero()) for row in batch["attention_mask"]]
    return [0] * (len(batch["position_ids"]) if is_flat(batch) else int(count_rows(batch)))
