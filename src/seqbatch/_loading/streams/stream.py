"""`BucketStream` and `BinPackStream`, which keep their epoch, and save and load their place."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal

from torch.utils.data import IterableDataset, get_worker_info

from seqbatch._base.arguments import require_choice, require_int, require_positive
from seqbatch._base.pickling import Pickled, Values
from seqbatch._frameworks.dataloader import callers, is_starting_a_worker
from seqbatch._frameworks.torchdata import batches_restored
from seqbatch._loading.board import has_other_ranks, own_address
from seqbatch._loading.position import Position
from seqbatch._loading.ranks import has_process_group, own_rank
from seqbatch._loading.streams.batching import Batching
from seqbatch._loading.streams.iterator import StreamIterator
from seqbatch._loading.streams.peers import Peers
from seqbatch._loading.streams.share import post_early
from seqbatch._loading.streams.source import Source
from seqbatch._loading.streams.state import Progress, StreamPlace, read_place
from seqbatch._loading.workers import SharedState, worker_place
from seqbatch._plan.cost import require_cost_function
from seqbatch._plan.options import make_plan_options
from seqbatch._plan.planning import CostFunction, MaxTokens, Oversize, check_rank
from seqbatch._samples.scan.measure import Key, Measurer

_made = Counter[str]()  # this process's streams, from before and after its process group


class Stream(Pickled, IterableDataset[list[Any]]):
    _ENCODED = ("_batching", "_shared", "_resumed", "_progress", "_given", "_name", "_inherited")
    _FILLS_BINS: ClassVar[bool] = False

    def __init__(
        self,
        source: Any,
        max_tokens: MaxTokens,
        key: Key,
        axis: int,
        buffer_size: int,
        seed: int,
        oversize: Any,
        cost: CostFunction = None,
        batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        planned = "error" if self._FILLS_BINS and oversize == "split" else oversize
        options = make_plan_options(batch_size, max_tokens=max_tokens, seed=seed, oversize=planned)
        measured = Source(source, Measurer(key, axis), options.max_tokens is not None)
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
        self._batching = Batching(measured, options, oversize, buffer_size, cost, self._FILLS_BINS)
        self._shared = SharedState()
        self._resumed: StreamPlace | None = None  # until its pass begins
        self._progress: Progress | None = None  # of the newest pass in this process
        self._given = check_rank(rank, world_size)
        self._name = ""  # by which the ranks know that they speak of the same stream
        self._inherited: Peers | None = None  # by a spawned worker, which has no process group

    def _take_name(self) -> None:
        """Each rank makes the same streams in the same order, so they can be counted."""
        if None in self._given:
            # One that was made before the group may come from the process that spawned the ranks.
            kind = f"stream {has_process_group()}"
            _made[kind] += 1
            self._name = f"{kind} {_made[kind]}"
            if has_other_ranks():
                post_early(self._batching.source, self._peers())

    def _peers(self) -> Peers:
        rank, world_size = self._given
        if rank is not None and world_size is not None:
            return Peers(rank, world_size)
        if self._inherited is not None and get_worker_info() is not None:
            return self._inherited
        found = own_rank(rank, world_size)
        is_prepared = any(call.is_in("accelerate") for call in callers(self))  # which shards it
        if is_prepared or self._shared.is_of_one_worker or not has_other_ranks():
            return Peers()
        return Peers(*found, own_address(), self._name)

    def _arguments(self) -> Values:
        batching = self._batching
        return {
            "source": batching.source.iterable,
            "batch_size": batching.options.batch_size,
            "max_tokens": batching.options.max_tokens,
            "key": batching.source.measurer.key,
            "axis": batching.source.measurer.axis,
            "buffer_size": batching.buffer_size,
            "seed": batching.options.seed,
            "oversize": batching.oversize,
            "cost": batching.cost,
            "rank": self._given[0],
            "world_size": self._given[1],
        }

    def _encode(self) -> Values:
        return {
            "arguments": self._arguments(),
            "shared": self._shared.encode(),
            "resumed": self._resumed and vars(self._resumed),
            "position": self._progress and vars(self._progress.place),
            "reset_state": self._batching.source.reset_state,
            "name": self._name,
            "peers": self._peers() if is_starting_a_worker(self) else None,
        }

    def _decode(self, values: Values) -> None:
        Stream.__init__(self, **values["arguments"])
        self._shared.decode(values["shared"])
        self._resumed = values["resumed"] and StreamPlace(**values["resumed"])
        self._progress = values["position"] and Progress(StreamPlace(**values["position"]))
        self._batching.source.reset_state = values.get("reset_state")
        self._name = values.get("name", "")
        self._inherited = values.get("peers")
        if not self._name:
            self._take_name()

    @property
    def _position(self) -> Position[StreamPlace]:
        return self._shared.position(self._resumed)

    def _move_to(self, position: Position[StreamPlace]) -> None:
        self._shared.set_epoch(position.epoch)
        self._resumed = position.resumed
        self._progress = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop, also in persistent workers and in the source.

        Args:
            epoch: its number, from 0. After `load_state_dict`, start at the state's epoch.
        """
        epoch = require_int("epoch", epoch, least=0)
        self._move_to(self._position.set_epoch(epoch))
        self._batching.source.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[Any]]:
        loaded = self._resumed
        self._resumed = None
        position = self._shared.begin_pass(loaded)
        is_worker = get_worker_info() is not None
        # Workers may share the source's epoch. One whose part was finished must not move it on.
        epoch = loaded.epoch if loaded and is_worker else position.epoch
        with self._shared.one_at_a_time():  # `datasets` sets it by a `+=`, which is not atomic
            self._batching.source.set_epoch(epoch)
        # With the state of release 0.1.0, which had none, StatefulDataLoader has only a count.
        restored = 0 if loaded or is_worker else batches_restored(self)
        read = None if restored else 0
        start = StreamPlace(position.epoch, False, restored, read, *worker_place())
        self._progress = Progress(position.resumed or start)
        return StreamIterator(self._batching, self._shared, self._peers(), self._progress)

    def state_dict(self) -> dict[str, Any]:
        """The position in the latest loop, as a JSON-able dict of some tens of KiB."""
        if self._shared.is_read_elsewhere() and not get_worker_info():
            raise ValueError(
                "DataLoader workers are reading this stream, so its position is not known here. "
                "Use torchdata's StatefulDataLoader and its state_dict, or num_workers=0."
            )
        progress = self._progress or Progress(self._resumed or StreamPlace(self._position.epoch))
        return progress.state(self._batching.identity)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next loop go on from a saved position, with the very same batches.

        If the source has `state_dict` and `load_state_dict`, only its last few buffers are read
        again. Otherwise the source is read from the epoch's start. That also happens if the
        source's state is over 1 MiB, holds more than numbers, strings, arrays and containers, or
        cannot be checked because all lengths are alike. A source that can never forget a loaded
        state is an error, as its later epochs would lose samples.

        Args:
            state: what `state_dict` returned on this rank, for a stream with the same arguments
                and the same order of samples. The samples' contents may be augmented at random.
        """
        self._move_to(Position.resuming(read_place(state, self._batching.identity)))

    def _is_finished_on_resuming(self) -> bool | None:
        """None if it has no state waiting for its next pass."""
        return None if self._resumed is None or self._position.has_begun else self._resumed.finished


class BucketStream(Stream):
    """Lists of samples of similar length, from any iterable. Each sample comes out once.

    Use it as `DataLoader(stream, batch_size=None, collate_fn=PadCollator())`. Workers and ranks
    that read the same samples take a share each. A source that you have sharded is left alone.

    Workers begin a stream together, so chain several sources in one stream, not several streams.
    A stream that is built inside a worker does not shard. To look at a batch, look on every rank,
    unless the source has an index or you have passed `rank` and `world_size`.

    Args:
        source: the samples, as any iterable. If it has an index, a process reads only its share.
        batch_size: the most samples in a batch.
        max_tokens: the most that count × longest may be. Give this, `batch_size` or both.
        key: the field to measure, or a function of the sample, as in `scan_lengths`. By default,
            the field is chosen from the first 20 samples.
        axis: that field's length axis.
        buffer_size: the most samples that each worker holds, plus up to 64 as a pass begins.
        seed: with the epoch, it decides the batches.
        oversize: for a sample over `max_tokens`: an "error", a batch "alone", or "skip". The logger
            "seqbatch" reports a pass's first such sample at INFO.
        cost: a function from n lengths to n costs, which `max_tokens` then counts instead.
        rank: this process's rank, by default that of `torch.distributed`.
        world_size: the number of processes, by default that of `torch.distributed`. With `rank`,
            it shards without comparing the ranks' samples. 1 never shards among ranks.

    Examples:
        >>> stream = BucketStream([[1], [2, 2, 2], [3], [4, 4, 4]], batch_size=2)
        >>> sorted(sorted(batch) for batch in stream)
        [[[1], [3]], [[2, 2, 2], [4, 4, 4]]]
    """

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
        cost: CostFunction = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(
            *(source, max_tokens, key, axis, buffer_size, seed, oversize, cost, batch_size),
            rank=rank,
            world_size=world_size,
        )
        self._take_name()


class BinPackStream(Stream):
    """Lists of samples whose lengths sum to at most `max_tokens`, from any iterable.

    It is for a collator that does not pad, such as `hf.FlatCollator`. Epochs, sharding and
    resuming are as in `BucketStream`.

    `source`, `key`, `axis`, `buffer_size`, `seed`, `cost`, `rank` and `world_size` are as in
    `BucketStream`.

    Args:
        max_tokens: the most that a batch's lengths may sum to.
        oversize: for a sample over `max_tokens`: an "error", a batch "alone", "skip", or "split"
            into several that fit. Every array or list with an axis as long as the measured one is
            cut on that axis, and each piece keeps the other fields. An ambiguous axis is an error.

    Examples:
        >>> stream = BinPackStream([[1, 2, 3, 4, 5, 6], [7, 8]], max_tokens=4, oversize="split")
        >>> sorted(sorted(batch) for batch in stream)
        [[[1, 2, 3, 4]], [[5, 6], [7, 8]]]
    """

    _FILLS_BINS = True

    def __init__(
        self,
        source: Iterable[Any],
        *,
        max_tokens: float,
        key: Key = None,
        axis: int = 0,
        buffer_size: int = 10_000,
        seed: int = 0,
        oversize: Oversize | Literal["split"] = "error",
        cost: CostFunction = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        require_choice("oversize", oversize, ("error", "alone", "skip", "split"))
        max_tokens = require_positive("max_tokens", max_tokens)
        super().__init__(
            *(source, max_tokens, key, axis, buffer_size, seed, oversize, cost),
            rank=rank,
            world_size=world_size,
        )
        self._take_name()
