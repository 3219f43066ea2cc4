"""What both streams do: keep their epoch, begin passes, and save and load a position."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from seqbatch._base.arguments import require_int
from seqbatch._base.messages import warn
from seqbatch._base.pickling import Pickled, Values
from seqbatch._frameworks.loaders import batches_restored
from seqbatch._loading.streams.batching import Batching
from seqbatch._loading.streams.config import StreamConfig
from seqbatch._loading.streams.iterator import StreamIterator
from seqbatch._loading.streams.source import Source
from seqbatch._loading.streams.state import Progress, StreamPosition, read_position, worker_place
from seqbatch._loading.streams.workers import SharedState
from seqbatch._plan.cost import require_cost_function
from seqbatch._plan.options import PlanOptions
from seqbatch._plan.planning import CostFunction
from seqbatch._samples.scan.measure import Measurer


class Stream(Pickled, IterableDataset[list[Any]]):
    _ENCODED = ("_config", "_shared", "_resumed", "_progress")

    def __init__(
        self,
        source: Any,
        batching: Callable[[PlanOptions, CostFunction], Batching],
        options: PlanOptions,
        measurer: Measurer,
        buffer_size: int,
        cost: CostFunction,
        splits: bool = False,
    ) -> None:
        if not hasattr(source, "__iter__") and not hasattr(source, "__getitem__"):
            raise TypeError(
                f"source must be an iterable of samples, but is a {type(source).__name__}."
            )
        buffer_size = require_int("buffer_size", buffer_size)
        if buffer_size < (options.batch_size or 1):
            raise ValueError(
                f"buffer_size={buffer_size} cannot hold one batch of "
                f"batch_size={options.batch_size}. Raise it to at least that, and ideally to a few "
                "hundred batches."
            )
        if cost is not None:
            require_cost_function(cost, options)
        self._config = StreamConfig(
            source=Source(source, measurer),
            batching=batching(options, cost),
            options=options,
            measurer=measurer,
            buffer_size=buffer_size,
            cost=cost,
            splits=splits,
        )
        self._shared = SharedState()
        self._resumed: StreamPosition | None = None  # until its pass begins
        self._progress: Progress | None = None  # of the newest pass in this process

    def _arguments(self) -> Values:
        """Those that both public classes take."""
        config = self._config
        return {
            "source": config.source.iterable,
            "key": config.measurer.key,
            "axis": config.measurer.axis,
            "buffer_size": config.buffer_size,
            "seed": config.options.seed,
            "oversize": config.oversize,
            "cost": config.cost,
        }

    def _encode(self) -> Values:
        return {
            "arguments": self._arguments(),
            "shared": self._shared.encode(),
            "resumed": self._resumed and vars(self._resumed),
            "position": self._progress and vars(self._progress.position),
            "reset_state": self._config.source.reset_state,
        }

    def _decode(self, values: Values) -> None:
        """After the public class has built itself from the arguments."""
        self._shared.decode(values["shared"])
        self._resumed = values["resumed"] and StreamPosition(**values["resumed"])
        self._progress = values["position"] and Progress(StreamPosition(**values["position"]))
        self._config.source.reset_state = values.get("reset_state")

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, here, in running workers and in the source.

        Args:
            epoch: its number, from 0. That of a state that was just loaded keeps its position.
        """
        epoch = require_int("epoch", epoch, least=0)
        if self._resumed is not None and epoch != self._resumed.epoch:
            if not self._shared.has_begun() and epoch != self._shared.epoch:
                warn(
                    f"set_epoch({epoch}) discards the position that was just resumed in epoch "
                    f"{self._shared.epoch}. Start your loop at that epoch."
                )
            self._resumed = None
        self._shared.set_epoch(epoch)
        self._config.source.set_epoch(epoch)
        self._progress = None

    def __iter__(self) -> Iterator[list[Any]]:
        epoch = self._shared.begin_pass()
        position = self._resumed
        # Workers may share the source's epoch. One whose part was finished must not move it on.
        self._config.source.set_epoch(position.epoch if position and get_worker_info() else epoch)
        # With the state of release 0.1.0, which had none, StatefulDataLoader has only a count.
        restored = 0 if position or get_worker_info() else batches_restored(self)
        if position is None or position.epoch != epoch:
            read = None if restored else 0
            position = StreamPosition(epoch, restored, False, read, *worker_place())
        self._resumed = None
        self._progress = Progress(position)
        return StreamIterator(self._config, self._shared, self._progress)

    def state_dict(self) -> dict[str, Any]:
        """A small JSON-able checkpoint, after the batches that the newest iterator has given."""
        if self._shared.is_read_elsewhere() and not get_worker_info():
            raise ValueError(
                "DataLoader workers are reading this stream, so its position is not known here. "
                "Use torchdata's StatefulDataLoader and its state_dict, or num_workers=0."
            )
        progress = self._progress or Progress(self._resumed or StreamPosition(self._shared.epoch))
        return progress.state(self._config.identity)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on with the very same batches.

        If the source has `state_dict` and `load_state_dict`, only its last few buffers are read
        again. Otherwise it is read from the epoch's start.

        Args:
            state: what `state_dict` returned, for a stream with the same arguments.
        """
        self._resumed = read_position(state, self._config.identity)
        self._progress = None
        epoch = self._resumed.epoch
        self._shared.set_epoch(epoch + 1 if self._resumed.finished else epoch)

    def _is_finished_on_resuming(self) -> bool | None:
        """None if it has no state waiting for its next pass."""
        return None if self._resumed is None or self._shared.has_begun() else self._resumed.finished
