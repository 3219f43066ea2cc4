"""Look at a source's first samples on every rank and worker, to see who must shard it."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from seqbatch._base.messages import warn
from seqbatch._base.random_state import seeded
from seqbatch._base.ranks import Ranks
from seqbatch._frameworks.transformers import is_split_by_node
from seqbatch._hf.fields import copied
from seqbatch._hf.loader import loader_options
from seqbatch._loading.streams.state import worker_place
from seqbatch._samples.digest import digest_of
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
        yield _Look(samples, _each_field(shape_of, samples) == _each_field(shape_of, again))

    def _first_samples(self, seed: int) -> list[Any]:
        with seeded(seed):
            source = copy.copy(self._source)  # so that its own position stays where it is
            return [*map(copied, islice(source, SAMPLES))]  # it may fill one dict again and again


def _each_field(describe: Any, samples: list[Any]) -> list[list[Any]]:
    fields = (sample.values() if isinstance(sample, Mapping) else [sample] for sample in samples)
    return [[describe(value) for value in values] for values in fields]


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

    def look() -> list[list[list[Any]]]:
        own.extend(loader)
        return [_each_field(digest_of, one.samples) for one in own]

    digests = ranks.results_of(look)  # by rank and worker
    samples = [sample for one in own for sample in one.samples][:SAMPLES]
    lender = next((rank for rank, of_rank in enumerate(digests) if any(of_rank)), None)
    if lender is None:
        raise ValueError("trainer.train_dataset has no samples.")
    by_worker = digests[lender]
    found = Peek(
        samples=ranks.objects(samples if ranks.rank == lender else None)[lender],
        ranks_agree=all(of_rank == by_worker for of_rank in digests),
        workers_agree=all(of_worker == by_worker[0] for of_worker in by_worker),
    )
    _warn_of_doubts(source, found, all(one.repeats for one in own))
    return found


def _warn_of_doubts(source: Any, found: Peek, repeats: bool) -> None:
    if not repeats:
        warn(
            "trainer.train_dataset begins with other samples each time that it is read, so it "
            "cannot be sharded or resumed. If it shuffles, give it a seed and a set_epoch method. "
            f"If it can be read only once, {2 * SAMPLES} samples have been used up in trying it."
        )
    elif not found.ranks_agree and not is_split_by_node(source):
        warn(
            "The ranks read different samples from trainer.train_dataset, so it is taken to shard "
            "itself. If it only shuffles or augments them at random, every rank trains on all of "
            "them: give it the same seed on every rank."
        )
