"""Give each rank and worker its share of a source, where their first samples are the same."""

import copy
import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from seqbatch._base.messages import warn
from seqbatch._base.random_state import seeded
from seqbatch._hf.fields import copied
from seqbatch._hf.loader import loader_options
from seqbatch._loading.duplicates import all_alike, all_ranks_hold, digest_of
from seqbatch._loading.position import has_state, pass_on_epoch
from seqbatch._loading.ranks import Ranks
from seqbatch._loading.workers import worker_place
from seqbatch._samples.values import shape_of

SAMPLES = 64


@dataclass(frozen=True)
class Peek:
    samples: list[Any]  # the same on all ranks
    ranks_agree: bool  # they read the same samples, so each must take its share
    workers_agree: bool


@dataclass(frozen=True)
class _Look:
    """The first samples that one worker reads."""

    samples: list[Any]
    repeats: bool  # a second look gave samples of the same shapes


class _Looking(IterableDataset[_Look]):
    def __init__(self, source: Any, rank: int) -> None:
        self._source = source
        self._rank = rank

    def __iter__(self) -> Iterator[_Look]:
        # Each look has another random state, as each rank and worker will have in training.
        seed = 2 * (self._rank * worker_place()[1] + worker_place()[0])
        samples = self._first_samples(seed)
        again = self._first_samples(seed + 1)
        yield _Look(samples, _shapes(samples) == _shapes(again))

    def _first_samples(self, seed: int) -> list[Any]:
        with seeded(seed):
            source = copy.copy(self._source)  # so that its own position stays where it is
            return [*map(copied, islice(source, SAMPLES))]  # it may fill one dict again and again


def _shapes(samples: list[Any]) -> list[list[Any]]:
    fields = (sample.values() if isinstance(sample, Mapping) else [sample] for sample in samples)
    return [[shape_of(value) for value in values] for values in fields]


def unchanged(value: Any) -> Any:
    return value


def peek(source: Any, args: Any) -> Peek:
    """Collective. `args` are the `TrainingArguments`."""
    if isinstance(source, Iterator):
        raise TypeError(
            f"trainer.train_dataset, a {type(source).__name__}, is an iterator, which can be read "
            "only once. Pass an object whose __iter__ starts afresh."
        )
    ranks = Ranks(None)
    options: Any = loader_options(args) | {"pin_memory": False, "persistent_workers": False}
    loader = DataLoader(
        _Looking(source, ranks.rank),
        batch_size=None,
        collate_fn=unchanged,
        generator=torch.Generator(),
        **options,
    )
    own: list[_Look] = []

    def look() -> bool:
        own.extend(loader)
        return any(one.samples for one in own)

    have_samples = ranks.results_of(look)
    if not any(have_samples):
        raise ValueError("trainer.train_dataset has no samples.")
    by_worker = [one.samples for one in own]
    lender = have_samples.index(True)
    lent = [*chain(*by_worker)][:SAMPLES], all_alike(map(digest_of, by_worker))
    samples, workers_agree = ranks.objects(lent if ranks.rank == lender else None)[lender]
    found = Peek(samples, all_ranks_hold(ranks, by_worker), workers_agree)
    if not all(one.repeats for one in own):
        _doubt_unsteady(source)
    elif not found.ranks_agree:
        logging.getLogger("seqbatch").info(
            "The ranks read different samples, so trainer.train_dataset is taken to shard itself."
        )
    return found


def _doubt_unsteady(source: Any) -> None:
    """For a source that begins with other samples each time that it is read."""
    if iter(source) is iter(source):
        raise TypeError(
            "trainer.train_dataset always gives the same iterator, so it can be read only once. "
            "Let its __iter__ start afresh."
        )
    warn(
        "trainer.train_dataset begins with other samples each time that it is read, so it is taken "
        "for a random source, which each rank and worker draws from by itself. For passes that "
        "give each sample once, let its __iter__ start afresh, with a seed and a set_epoch method."
    )


def share_of(source: Any, found: Peek, args: Any) -> Any:
    rank = args.process_index if found.ranks_agree else 0
    ranks = args.world_size if found.ranks_agree else 1
    splits_workers = found.workers_agree and args.dataloader_num_workers > 1
    if ranks == 1 and not splits_workers:
        return source
    datasets = sys.modules.get("datasets")
    if datasets is not None and isinstance(source, datasets.IterableDataset):
        from datasets.distributed import split_dataset_by_node

        # It gives each rank whole files where it can, and shares them among the workers.
        return split_dataset_by_node(source, rank, ranks)
    return (_StatefulShare if has_state(source) else _Share)(source, rank, ranks, splits_workers)


class _Share:
    """Every nth sample."""

    def __init__(self, source: Any, rank: int, ranks: int, splits_workers: bool) -> None:
        self._source = source
        self._rank = rank
        self._ranks = ranks
        self._splits_workers = splits_workers
        self._read = 0  # samples of the source, in this pass
        self._start = 0  # the same, where the next pass begins

    def set_epoch(self, epoch: int) -> None:
        pass_on_epoch(self._source, epoch)

    def __iter__(self) -> Iterator[Any]:
        self._read = self._start
        self._start = 0
        return self._own(iter(self._source))

    def _own(self, samples: Iterator[Any]) -> Iterator[Any]:
        worker, workers = worker_place() if self._splits_workers else (0, 1)
        for sample in samples:
            is_own = self._read % (self._ranks * workers) == worker * self._ranks + self._rank
            self._read += 1
            if is_own:
                yield sample
        self._read = 0


class _StatefulShare(_Share):
    def state_dict(self) -> dict[str, Any]:
        return {"source": self._source.state_dict(), "read": self._read}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source.load_state_dict(state.get("source", {}))
        self._start = state.get("read", 0)
        self._read = self._start
