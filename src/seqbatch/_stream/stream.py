"""`BucketStream`: its arguments and its epochs."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from seqbatch._arguments import require_int
from seqbatch._messages import warn
from seqbatch._pickling.base import Pickled, Values, public_in
from seqbatch._plan.options import make_plan_options
from seqbatch._plan.planning import MaxTokens, Oversize
from seqbatch._sampling.loader import batches_restored
from seqbatch._scan.measure import Key, Measurer
from seqbatch._stream.iterator import Progress, StreamConfig, StreamIterator
from seqbatch._stream.state import StreamPosition, read_position, worker_place, write_position
from seqbatch._stream.workers import SharedState


@public_in("seqbatch")
class BucketStream(Pickled, IterableDataset[list[Any]]):
    """Lists of samples of similar length, from any iterable. Each sample comes out once.

    Use it as `DataLoader(stream, batch_size=None, collate_fn=PadCollator())`. It holds at most
    `buffer_size` samples. Sharding among workers and ranks is the source's job. `batch_size`,
    `max_tokens`, `oversize` and `seed` are as in `BucketSampler`, and `key` and `axis` as in
    `scan_lengths`.

    >>> stream = BucketStream([[1], [2, 2, 2], [3], [4, 4, 4]], batch_size=2)
    >>> sorted(sorted(batch) for batch in stream)
    [[[1], [3]], [[2, 2, 2], [4, 4, 4]]]
    """

    _ENCODED = ("_config", "_shared", "_resumed", "_progress")

    def __init__(
        self,
        source: Iterable[Any],
        batch_size: int | None = None,
        *,
        max_tokens: MaxTokens = None,
        key: Key = None,
        axis: int = 0,
        buffer_size: int = 10_000,
        seed: int = 0,
        oversize: Oversize = "error",
    ) -> None:
        if not hasattr(source, "__iter__") and not hasattr(source, "__getitem__"):
            raise TypeError(
                f"source must be an iterable of samples, but is a {type(source).__name__}."
            )
        options = make_plan_options(batch_size, max_tokens=max_tokens, seed=seed, oversize=oversize)
        buffer_size = require_int("buffer_size", buffer_size)
        if buffer_size < (options.batch_size or 1):
            raise ValueError(
                f"buffer_size={buffer_size} cannot hold one batch of batch_size={batch_size}. "
                "Raise it to at least that, and ideally to a few hundred batches."
            )
        self._config = StreamConfig(source, options, Measurer(key, axis), buffer_size)
        self._shared = SharedState()
        self._resumed: StreamPosition | None = None  # until its pass begins
        self._progress: Progress | None = None  # of the newest pass in this process

    def _encode(self) -> Values:
        config = self._config
        return {
            "arguments": {
                "source": config.source,
                "batch_size": config.options.batch_size,
                "max_tokens": config.options.max_tokens,
                "key": config.measurer.key,
                "axis": config.measurer.axis,
                "buffer_size": config.buffer_size,
                "seed": config.options.seed,
                "oversize": config.options.oversize,
            },
            "shared": self._shared.encode(),
            "resumed": self._resumed and vars(self._resumed),
            "position": self._progress and vars(self._progress.position),
        }

    def _decode(self, values: Values) -> None:
        BucketStream.__init__(self, **values["arguments"])
        self._shared.decode(values["shared"])
        self._resumed = values["resumed"] and StreamPosition(**values["resumed"])
        self._progress = values["position"] and Progress(StreamPosition(**values["position"]))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, here, in running workers and in the source.

        The epoch of a state that was just loaded keeps its position.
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
        self._config.tell_source(epoch)
        self._progress = None

    def __iter__(self) -> Iterator[list[Any]]:
        epoch, resumed = self._shared.begin_pass(), self._resumed
        # With the state of release 0.1.0, which had none, StatefulDataLoader has only a count.
        restored = 0 if resumed or get_worker_info() else batches_restored()
        if resumed is None or resumed.epoch != epoch:
            resumed = StreamPosition(
                epoch, restored, False, None if restored else 0, *worker_place()
            )
        self._config.tell_source(epoch)
        self._resumed, self._progress = None, Progress(resumed)
        return StreamIterator(self._config, self._shared, self._progress)

    def state_dict(self) -> dict[str, Any]:
        """A small JSON-able checkpoint, after the batches that the newest iterator has given."""
        if self._shared.has_begun() and not (self._shared.is_own_pass() or get_worker_info()):
            raise ValueError(
                "DataLoader workers are reading this stream, so its position is not known here. "
                "Use torchdata's StatefulDataLoader and its state_dict, or num_workers=0."
            )
        position = self._progress.position if self._progress else self._resumed
        return write_position(position or StreamPosition(self._shared.epoch), self._config.settings)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on with the very same batches, by replaying the source."""
        self._resumed, self._progress = read_position(state, self._config.settings), None
        self._shared.set_epoch(self._resumed.epoch + self._resumed.finished)
