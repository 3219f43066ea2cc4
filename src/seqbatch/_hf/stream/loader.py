"""A stream's collated batches, with a state that covers all its workers."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from seqbatch._base.random_state import seeded
from seqbatch._base.states import check_fields, check_version
from seqbatch._batch.collate.collator import Collate
from seqbatch._hf.stream.shard import unchanged
from seqbatch._loading.position import Place, Position
from seqbatch._loading.streams.stream import Stream
from seqbatch._loading.workers import worker_place

FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Place(Place):
    turn: int = 0  # the worker whose batch comes next
    states: dict[int, Any] = field(default_factory=dict)  # of the workers that have given a batch


class _Delivery(NamedTuple):
    batch: Any
    worker: int
    state: dict[str, Any]  # of its stream, after this batch


class _Pass(IterableDataset[_Delivery | None]):
    """What each worker runs."""

    def __init__(self, stream: Stream, collate: Collate, start: _Place, seed: int) -> None:
        self._stream = stream
        self._collate = collate
        self._start = start
        self._seed = seed

    def __iter__(self) -> Iterator[_Delivery | None]:
        worker = worker_place()[0]
        batches: Any = iter(self._stream)
        if worker in self._start.states:
            try:
                batches.load_state_dict(self._start.states[worker])
            except ValueError as error:
                raise ValueError(
                    "The checkpoint's place in the stream cannot be found again. Resume with the "
                    "same cap and options, or set ignore_data_skip=True to begin the data again."
                ) from error
        if worker < self._start.turn:
            yield None  # a loader always begins with its first worker
        for samples in batches:
            state = batches.state_dict()
            # A collator that masks at random then does the same after a resume.
            with seeded(zlib.crc32(b"%d %d" % (worker, state["batches"]), self._seed)):
                batch = self._collate(samples)
            yield _Delivery(batch, worker, state)


class StreamLoader:
    """Each pass is of the next epoch, unless a state has just been loaded."""

    def __init__(
        self, stream: Stream, collate: Collate, seed: str, options: dict[str, Any]
    ) -> None:
        self._stream = stream
        self._collate = collate
        self._seed = seed
        # Persistent workers would miss each new position.
        self._options: Any = options | {"persistent_workers": False}
        self._workers = max(options["num_workers"], 1)
        self._place = _Place(0)  # after the last batch that was given
        self._position = Position.resuming(self._place)

    def __iter__(self) -> Iterator[Any]:
        self._position = self._position.begin()
        self._place = self._position.resumed or _Place(self._position.epoch)
        return self._batches(self._place)

    def _batches(self, start: _Place) -> Iterator[Any]:
        self._stream.set_epoch(start.epoch)
        seed = zlib.crc32(f"{self._seed} {start.epoch}".encode())
        loader = DataLoader(
            _Pass(self._stream, self._collate, start, seed),
            batch_size=None,
            collate_fn=unchanged,
            generator=torch.Generator().manual_seed(seed),  # so that it draws from no other
            **self._options,
        )
        for batch, worker, state in filter(None, loader):
            states = {**self._place.states, worker: state}
            self._place = replace(start, turn=(worker + 1) % self._workers, states=states)
            yield batch
        self._place = _Place(self._position.next_epoch)

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "epoch": self._place.epoch,
            "turn": self._place.turn,
            "workers": [self._place.states.get(worker) for worker in range(self._workers)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version(state, FORMAT_VERSION)
        check_fields(state, {"epoch": int, "turn": int, "workers": list})
        states = {worker: one for worker, one in enumerate(state["workers"]) if one is not None}
        if states and len(state["workers"]) != self._workers:
            raise ValueError(
                f"The checkpoint is from a run with dataloader_num_workers={len(state['workers'])}"
                ". Resume with as many, or set ignore_data_skip=True to begin the data again."
            )
        self._place = _Place(state["epoch"], turn=state["turn"], states=states)
        self._position = Position.resuming(self._place)
