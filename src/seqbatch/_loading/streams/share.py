"""Give each rank and worker its share of a source, unless the source has done so by itself.

Workers always share out a source that has an index. In every other case the processes compare
their first samples, and take every nth sample only where those agree. At the end of a pass they
compare again, in case the first samples misled them. Workers talk through shared memory, and ranks
through the process group's store.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, compress, count, cycle
from typing import Any, NamedTuple

from seqbatch._loading.board import Address, Board, wait_until
from seqbatch._loading.duplicates import Summary, all_alike, any_alike, digest_of
from seqbatch._loading.streams.look import UNSTEADY, Look
from seqbatch._loading.streams.source import Source
from seqbatch._loading.streams.state import Share
from seqbatch._loading.workers import SharedState, Topic, worker_place

_SPACING = 16  # of the samples whose lengths show that processes have read the same sequence
_FAILED = -1  # in place of a share, from a worker whose source has raised an error
_WORKERS_TIMEOUT = 1800  # seconds, as for a process group
_FOR_EVER = -1  # in place of the epoch for which a verdict on the ranks holds

Exchange = Callable[[Topic, int], list[int]]  # gives every process's value for this one's


class Peers(NamedTuple):
    """The ranks among which a stream may be shared."""

    rank: int = 0
    size: int = 1
    address: Address | None = None  # of their store; without one, the user has said to share
    name: str = ""  # of the stream, which is the same on every rank


class Sharing:
    """For one pass. `share` is None until its first samples have been compared."""

    def __init__(
        self, source: Source, shared: SharedState, peers: Peers, epoch: int, share: Share | None
    ) -> None:
        self._source = source
        self._shared = shared
        self._peers = peers
        self._epoch = epoch
        self.share = share
        self._held: deque[Any] = deque()  # read for the look, and not yet passed on
        self._checks: set[str] = set()  # "workers" and "ranks", where they are compared at the end
        self._own = Summary()
        self._sequence = 0  # a digest of all that was read, the others' samples too
        if share is not None:
            shared.post("share", _encode(share))

    @property
    def is_ahead(self) -> bool:
        """Whether the source has been read further than the samples that were passed on."""
        return bool(self._held)

    def samples(self, is_continued: bool) -> Iterator[Any]:
        """This process's own. With `is_continued`, the source is just past one of them."""
        source = self._source
        every = source.samples()
        if self.share is None:
            self.share = self._decide(Look(source, every, self._held))
        index, total = self.share.part(*worker_place())
        if total > 1 and source.has_index:
            return source.samples(index, total)
        if self._held:
            every = chain((self._held.popleft() for _ in range(len(self._held))), every)
        if total == 1:
            return every
        if self._checks:
            every = map(self._note_in_sequence, every, count())
        first = total - 1 if is_continued else index
        return compress(every, cycle(place == first for place in range(total)))

    def see(self, sample: Any, length: Any) -> None:
        if self._checks:
            self._own.add(sample, length)

    def finish(self) -> None:
        """It never waits. Of two processes, the one that ends later finds what is wrong."""
        share = self.share
        if share is not None and "workers" in self._checks:
            self._shared.post("end", self._summary(share.splits_workers))
            self._check_end("DataLoader workers", share.splits_workers, self._shared.posted("end"))
        if share is not None and "ranks" in self._checks:
            board = self._board
            worker = worker_place()[0]
            key = f"{self._peers.name} end {worker}"
            board.write(f"{key} {board.rank}", [self._epoch, self._summary(share.splits_ranks)])
            near = {(board.rank + step) % board.size for step in (-1, 0, 1)}
            ends = filter(None, (board.read(f"{key} {rank}") for rank in near))
            summaries = [summary for epoch, summary in ends if epoch == self._epoch]
            self._check_end("ranks", share.splits_ranks, summaries)
        self._checks.clear()

    def _decide(self, look: Look) -> Share:
        peers = self._peers
        splits_workers = worker_place()[1] > 1 and not self._shared.is_of_one_worker
        if splits_workers and not self._source.has_index:
            try:
                splits_workers = self._agree(look, self._among_workers, "DataLoader workers")
            except _AlreadyDecidedError as decided:
                return Share(peers.rank, peers.size, *map(bool, divmod(decided.args[0], 2)))
            except BaseException:
                self._shared.post("share", _FAILED)  # so that the others do not wait
                raise
            self._checks.add("workers")
        splits_ranks = peers.size > 1
        if peers.address is not None:
            splits_ranks = self._ranks_agree(look, 0 if splits_workers else worker_place()[0])
        return Share(peers.rank, peers.size, splits_ranks, splits_workers)

    def _agree(self, look: Look, exchange: Exchange, who: str) -> bool:
        lengths = exchange("lengths", look.lengths)
        if all_alike(exchange("contents", look.contents)):
            return look.is_telling
        if not (all_alike(lengths) and look.has_telling_lengths):
            return False
        # They may be the same samples, augmented at random.
        again = exchange("second look", look.again())
        if UNSTEADY in again:
            raise ValueError(
                f"The {who} read samples of the same lengths from this {self._source.name}, but "
                "their contents change at random, so we cannot tell whether they are the same "
                "samples. Augment them in the collate function, or draw from the global generators "
                "of torch, NumPy or random in an object whose __iter__ starts afresh."
            )
        return all_alike(again)

    def _among_workers(self, topic: Topic, value: int) -> list[int]:
        shared = self._shared
        shared.post(topic, value)

        def all_values() -> list[int] | None:
            if len(values := shared.posted(topic)) == worker_place()[1]:
                return values
            if _FAILED in (decided := shared.posted("share")):
                raise RuntimeError(
                    f"Another DataLoader worker could not read this {self._source.name}. To see "
                    "its error, try num_workers=0."
                )
            if decided:
                raise _AlreadyDecidedError(decided[0])
            return None

        for_what = (
            "the other DataLoader workers to read their first samples from a stream. They must "
            "begin it together, so chain several sources in one stream, and not several streams."
        )
        values: list[int] = wait_until(all_values, _WORKERS_TIMEOUT, for_what)
        return values

    @cached_property
    def _board(self) -> Board:
        assert self._peers.address is not None
        return Board.at(self._peers.address)

    def _ranks_agree(self, look: Look, worker: int) -> bool:
        """Each epoch of a shared source is compared anew, so no rank can make a pass alone."""
        workers, epoch, agree = self._shared.memory
        if workers == worker_place()[1] and epoch in (self._epoch, _FOR_EVER):
            return bool(agree)
        try:
            agree = self._agree(look, partial(self._among_ranks, worker), "ranks")
        except _AlreadyDecidedError as decided:
            agree = bool(decided.args[0])
            self._checks.discard("ranks")
        self._shared.memory[:] = worker_place()[1], self._epoch if agree else _FOR_EVER, agree
        return bool(agree)

    def _among_ranks(self, worker: int, topic: Topic, value: int) -> list[int]:
        board = self._board
        prefix = _key(self._peers, self._epoch, topic, worker)
        board.write(f"{prefix} {board.rank}", value)

        def all_values() -> list[int] | None:
            if values := board.read_all([f"{prefix} {rank}" for rank in range(board.size)]):
                return values
            if (decided := board.read(_key(self._peers, self._epoch, "share", worker))) is not None:
                raise _AlreadyDecidedError(decided)
            return None

        for_what = (
            f"the other ranks to begin epoch {self._epoch} of a stream, to see whether they read "
            "the same samples. Build the same streams on every rank, and call set_epoch before "
            "each pass. For a stream that one rank reads alone, pass world_size=1."
        )
        values: list[int] = wait_until(all_values, board.timeout, for_what)
        board.erase(f"{_key(self._peers, self._epoch - 1, topic, worker)} {board.rank}")
        self._checks.add("ranks")
        if any_alike(values) and not all_alike(values):  # tensor-parallel ranks have one shard
            self._checks.discard("ranks")
        return values

    def _note_in_sequence(self, sample: Any, place: int) -> Any:
        self._sequence += 1
        if not place % _SPACING:
            with suppress(Exception):  # the process that owns a bad sample reports it
                self._sequence = hash((self._sequence, self._source.measurer(sample, "")))
        return sample

    def _summary(self, is_split: bool) -> int:
        """Equal in processes that split one sequence, and unequal in those with their own."""
        return digest_of(self._sequence) if is_split else self._own.digest()

    def _check_end(self, who: str, is_split: bool, summaries: list[int]) -> None:
        name = self._source.name
        if is_split and not all_alike(summaries):
            raise ValueError(
                f"The {who} began with the same samples from this {name}, and so took a share "
                "each. But they went on differently, so samples were lost or repeated. Let its "
                "order and lengths depend only on the epoch, or shard it yourself."
            )
        if not is_split and any_alike(summaries):
            raise ValueError(
                f"The {who} read the same samples from this {name} in different orders, so each "
                "came several times. Let its order depend only on the epoch, through a seed and a "
                "set_epoch method, or shard it yourself."
            )


class _AlreadyDecidedError(Exception):
    """Another process has resumed from a state, which says how the pass is shared."""


def _encode(share: Share) -> int:
    return 2 * share.splits_ranks + share.splits_workers


def _key(peers: Peers, epoch: int, topic: Topic, worker: int) -> str:
    return f"{peers.name} {epoch} {topic} {worker}"


def announce(share: Share, shared: SharedState, peers: Peers, epoch: int) -> None:
    """For a share from a state. Another rank's state may be from before its first sample.

    This rank may also start that epoch again by itself, as it does under `even_steps`.
    """
    worker, workers = worker_place()
    shared.memory[:] = workers, epoch, share.splits_ranks
    if peers.address is not None:
        key = _key(peers, epoch, "share", 0 if share.splits_workers else worker)
        Board.at(peers.address).write(key, share.splits_ranks)
