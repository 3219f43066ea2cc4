"""What counts as a dataset, and one pass over it that keeps a summary of each sample."""

import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

from seqbatch._base.arguments import Array, require_int
from seqbatch._base.messages import first_few, progress
from seqbatch._base.random_state import host_generators_as_found, next_draws, seed_host
from seqbatch._plan.lengths import MAX_SAMPLES

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_MOST_IN_CHUNK = 256


def count_samples(dataset: Any) -> int:
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    streamed = is_torchs(dataset, "IterableDataset")
    keyed = isinstance(dataset, dict) and 0 not in dataset
    if not indexed or streamed or keyed or isinstance(dataset, str | bytes):
        raise TypeError(
            "dataset must have __len__ and __getitem__ for the indices from 0, but is a "
            f"{type(dataset).__name__}. For data without an index, use BucketStream."
        )
    if len(dataset) == 0:
        raise ValueError("dataset is empty: it has no samples to read.")
    if len(dataset) > MAX_SAMPLES:
        raise ValueError(
            f"dataset has {len(dataset):,} samples, and the limit is {MAX_SAMPLES:,}. Split it, or "
            "use BucketStream."
        )
    return len(dataset)


def is_torchs(dataset: Any, name: str) -> bool:
    """Whether its class derives from that one of `torch.utils.data`, which is not imported here."""
    return issubclass(type(dataset), getattr(sys.modules.get("torch.utils.data"), name, ()))


def wraps(dataset: Any, name: str) -> bool:
    """Whether `dataset` is torch's `Subset` or `ConcatDataset`, with its samples unchanged."""
    base = getattr(sys.modules.get("torch.utils.data"), name, None)
    return base is not None and getattr(type(dataset), "__getitem__", None) is base.__getitem__


def start_loader(loader: "DataLoader[Any]") -> Iterator[Any]:
    """Begin a pass of a DataLoader of ours. It draws a seed, but not from the user's state."""
    import torch

    loader.generator = loader.generator or torch.Generator()
    with torch.device("cpu"):  # torch draws it on the default device, and the generator is here
        return iter(loader)


@contextmanager
def summaries(
    summarise: Callable[[int], Any], indices: Array, num_workers: int, label: str
) -> Iterator[Iterator[Any]]:
    """`summarise(index)` for each of `indices` in order, with a progress bar.

    If that draws random numbers, it does so under `seed_host(index)`.
    """
    workers = require_int("num_workers", num_workers, least=0)
    total = len(indices)
    size = max(1, min(_MOST_IN_CHUNK, total // (8 * max(workers, 1))))
    starts: Any = range(0, total, size)
    read: Any = _Chunks(summarise, indices, size)
    source: Iterator[Any] = (read(start) for start in starts)
    if workers:
        from torch.utils.data import DataLoader

        try:
            source = start_loader(DataLoader(starts, None, num_workers=workers, collate_fn=read))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"Workers are spawned here, so the dataset and key must be pickled ({error}). Use "
                "a function at the top level of a module instead of a lambda, or num_workers=0."
            ) from error

    def shown(chunk: list[Any]) -> list[Any]:
        bar.update(len(chunk))
        return chunk

    with host_generators_as_found(), progress(label, total, unit=" samples") as bar:
        yield chain.from_iterable(map(shown, source))


class _Chunks:
    """Seeding takes longer than most samples do, so it begins once a chunk is seen to draw."""

    def __init__(self, summarise: Callable[[int], Any], indices: Array, size: int) -> None:
        self._summarise = summarise
        self._indices = indices
        self._size = size
        self._undisturbed: Any = None  # what follows the seed 0
        self._draws = False

    def __call__(self, start: int) -> list[Any]:
        indices = self._indices[start : start + self._size].tolist()
        if self._undisturbed is None:
            seed_host(0)
            self._undisturbed = next_draws()
        if not self._draws:
            seed_host(0)
            chunk = [self._summarise(index) for index in indices]
            if next_draws() == self._undisturbed:
                return chunk
            self._draws = True
        return [self._under_seed(index) for index in indices]

    def _under_seed(self, index: int) -> Any:
        seed_host(index)
        return self._summarise(index)


class Rows:
    """A mapping of columns as a dataset."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = dict(columns)
        sizes = {
            name: None if isinstance(column, str) or not hasattr(column, "__len__") else len(column)
            for name, column in self._columns.items()
        }
        first, *others = set(sizes.values())
        if first is None or others:
            found = [f"{name} has {size or 'none'}" for name, size in sizes.items()]
            raise ValueError(
                f"dataset is a mapping, so each of its columns must have a row for every sample, "
                f"but {first_few(found, 12)}. Leave out what is no column."
            )
        self._size = first

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self._columns.items()}
