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
from seqbatch._hf.stream.peek import unchanged
from seqbatch._loading.streams.base import Stream
from seqbatch._loading.streams.state import worker_place

FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Position:
    epoch: int = 0
    turn: int = 0  # the worker whose batch comes next
    states: dict[int, Any] = field(default_factory=dict)  # of the workers that have given a batch


class _Delivery(NamedTuple):
    batch: Any
    worker: int
    state: dict[str, Any]  # of its stream, after this batch


class _Pass(IterableDataset[_Delivery | None]):
    """What each worker runs."""

    def __init__(self, stream: Stream, collate: Collate, start: _Position, seed: int) -> None:
        self._stream = stream
        self._collate = collate
        self._start = start
        self._seed = seed

    def __iter__(self) -> Iterator[_Delivery | None]:
        worker = worker_place()[0]
        batches: Any = iter(self._stream)
        if worker in self._start.states:
            batches.load_state_dict(self._start.states[worker])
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
        self._position = _Position()
        self._is_in_pass = False

    def __iter__(self) -> Iterator[Any]:
        if self._is_in_pass:
            self._position = _Position(self._position.epoch + 1)
        self._is_in_pass = True
        return self._batches(self._position)

    def _batches(self, start: _Position) -> Iterator[Any]:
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
            states = {**self._position.states, worker: state}
            self._position = replace(start, turn=(worker + 1) % self._workers, states=states)
            yield batch
        self._position = _Position(start.epoch + 1)
        self._is_in_pass = False

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        return {
            "format_version": FORMAT_VERSION,
            "epoch": position.epoch,
            "turn": position.turn,
            "workers": [position.states.get(worker) for worker in range(self._workers)],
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
        self._position = _Position(state["epoch"], state["turn"], states)
        self._is_in_pass = False
