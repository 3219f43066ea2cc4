"""One rank's and worker's share of a source that gives all of them the same samples."""

import sys
from collections.abc import Iterator
from typing import Any

from seqbatch._hf.stream.peek import Peek
from seqbatch._loading.streams.state import worker_place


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
    has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
    return (_StatefulShare if has_state else _Share)(source, rank, ranks, splits_workers)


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
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)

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
