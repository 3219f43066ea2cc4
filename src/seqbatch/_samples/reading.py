"""What counts as a dataset, and one pass over it that keeps a summary of each sample."""

import pickle
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

from seqbatch._base.arguments import Array, require_int
from seqbatch._base.messages import first_few, progress
from seqbatch._base.random_state import host_generators_as_found, next_draws, seed_host
from seqbatch._plan.lengths import MAX_SAMPLES
from seqbatch._samples.values import comes_from

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_MOST_IN_CHUNK = 256
_SAMPLES_OF_TABLE = (
    'Make a list of them: table.to_dict("records") has one for each row, and '
    '[rows[columns].to_numpy() for _, rows in table.groupby("id")] has one for each group.'
)


def count_samples(dataset: Any) -> int:
    require_positions(dataset)
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexed or is_torchs(dataset, "IterableDataset") or isinstance(dataset, str | bytes):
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


def refuse_table(table: Any) -> None:
    """Its `[i]` is a column, and a loop over it gives no rows."""
    name = type(table).__name__
    if comes_from(table, "pandas") and hasattr(type(table), "columns"):
        raise TypeError(f"A {name} gives its columns, and not samples. {_SAMPLES_OF_TABLE}")
    is_grouped = hasattr(type(table), "agg") and not hasattr(type(table), "iloc")
    if comes_from(table, "pandas") and is_grouped:
        raise TypeError(
            f"A {name} gives its groups' keys too, and not samples. {_SAMPLES_OF_TABLE}"
        )
    if comes_from(table, "pyarrow") and hasattr(table, "column_names"):
        raise TypeError(f"A {name} gives its columns, and not samples. Pass table.to_pylist().")


def require_positions(dataset: Any) -> None:
    """Refuse a container whose `[i]`, which a DataLoader reads, is not its i-th item."""
    _require_positions(dataset, set())


def _require_positions(dataset: Any, checked: set[int]) -> None:
    """It also looks inside torch's wrappers, at each dataset once."""
    if id(dataset) in checked:
        return
    checked.add(id(dataset))
    refuse_table(dataset)
    if comes_from(dataset, "pandas") and hasattr(type(dataset), "iloc"):
        if dataset.index.tolist() != list(range(len(dataset))):
            raise _by_label(dataset, dataset.index, "series.tolist()")
    elif isinstance(dataset, Mapping) and not is_torchs(dataset, "Dataset"):
        if set(dataset) != set(range(len(dataset))):
            raise _by_label(dataset, dataset, "a list of samples, such as list(mapping.values())")
    elif wraps(dataset, "Subset") and not isinstance(dataset.dataset, Mapping):  # it has the keys
        _require_positions(dataset.dataset, checked)
    elif wraps(dataset, "ConcatDataset") or wraps(dataset, "StackDataset"):
        parts = dataset.datasets
        for part in parts.values() if isinstance(parts, dict) else parts:
            _require_positions(part, checked)


def _by_label(dataset: Any, labels: Any, cure: str) -> TypeError:
    return TypeError(
        f"A DataLoader reads a {type(dataset).__name__} by label and not by position, and this "
        f"one's labels are not 0, 1, 2 and so on, but {first_few(labels, 3)}. Pass {cure}."
    )


def is_torchs(dataset: Any, name: str) -> bool:
    """Whether its class derives from that one of `torch.utils.data`, which is not imported here."""
    return issubclass(type(dataset), getattr(sys.modules.get("torch.utils.data"), name, ()))


def wraps(dataset: Any, name: str) -> bool:
    """Whether `dataset` is that wrapper of torch's, with its samples unchanged."""
    base = getattr(sys.modules.get("torch.utils.data"), name, None)
    return base is not None and getattr(type(dataset), "__getitem__", None) is base.__getitem__


def unwrapped(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset inside torch's `Subset` and `ConcatDataset` that has a sample, and its index."""
    if wraps(dataset, "Subset"):
        return unwrapped(dataset.dataset, dataset.indices[index])
    if wraps(dataset, "ConcatDataset"):
        index %= len(dataset)
        part = bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return unwrapped(dataset.datasets[part], index - start)
    return dataset, index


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
        # pandas reads by position only through `iloc`.
        self._columns = {name: getattr(column, "iloc", column) for name, column in columns.items()}
        sizes = {
            name: None if isinstance(column, str) or not hasattr(column, "__len__") else len(column)
            for name, column in columns.items()
        }
        first, *others = set(sizes.values())
        if first is None or others:
            found = [f"{name} has {size or 'none'}" for name, size in sizes.items()]
            raise ValueError(
                f"dataset is a mapping, so each of its columns must have a row for every sample, "
                f"but {first_few(found, 12)}. Remove the entries that are not columns."
            )
        self._size = first

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self._columns.items()}
