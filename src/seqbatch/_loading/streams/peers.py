"""How the processes that read a stream compare notes.

Workers use shared memory. Ranks use the process group's store, which their workers can reach.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from seqbatch._loading.board import Address, Board, wait_until
from seqbatch._loading.duplicates import Summary, all_alike, any_alike
from seqbatch._loading.streams.state import Share
from seqbatch._loading.workers import SharedState, Topic, worker_place

_FAILED = -1  # in place of a share, from a worker whose source has raised an error
_WORKERS_TIMEOUT = 1800  # seconds, as for a process group
_OF_SUMMARY: tuple[Topic, ...] = ("sum of lengths", "longest", "sum of digests")


class Peers(NamedTuple):
    """The ranks among which a stream may be shared."""

    rank: int = 0
    size: int = 1
    address: Address | None = None  # of their store; without one, the user has said to share
    name: str = ""  # of the stream, which is the same on every rank


class AlreadyDecidedError(Exception):
    """Another process knows how the pass is shared, as from a state. The arguments say how."""


class AmongWorkers:
    def __init__(self, shared: SharedState, source_name: str) -> None:
        self._shared = shared
        self._source_name = source_name
        self.count = 1 if shared.is_of_one_worker else worker_place()[1]

    def announce(self, share: Share | None) -> None:
        """So that no other worker waits for this one's samples. None says that it has failed."""
        code = _FAILED if share is None else 2 * share.splits_ranks + share.splits_workers
        self._shared.post("share", code)

    def exchange(self, topic: Topic, value: int) -> list[int]:
        self._shared.post(topic, value)
        for_what = (
            "the other DataLoader workers to read their first samples from a stream. They must "
            "begin it together, so chain several sources in one stream, and not several streams."
        )
        values: list[int] = wait_until(lambda: self._of_all(topic), _WORKERS_TIMEOUT, for_what)
        return values

    def _of_all(self, topic: Topic) -> list[int] | None:
        if len(values := self._shared.posted(topic)) == self.count:
            return values
        if _FAILED in (decided := self._shared.posted("share")):
            raise RuntimeError(
                f"Another DataLoader worker could not read this {self._source_name}. To see its "
                "error, try num_workers=0."
            )
        if decided:
            raise AlreadyDecidedError(*map(bool, divmod(decided[0], 2)))
        return None

    def at_end(self, own: Summary) -> list[Summary]:
        """Those of the workers that have ended, this one included."""
        for topic, value in zip(_OF_SUMMARY, own.values(), strict=True):
            self._shared.post(topic, value)
        return [Summary(*values) for values in self._shared.posted_together(_OF_SUMMARY)]


class AmongRanks:
    """For one epoch, among each rank's worker of one number."""

    def __init__(self, peers: Peers, epoch: int, worker: int) -> None:
        assert peers.address is not None
        self._board = Board.at(peers.address)
        self._name = peers.name
        self._epoch = epoch
        self._worker = worker
        self._unconfirmed: dict[Topic, int] = {}  # what was compared only with early posts
        self.are_in_groups = False  # some agree and others do not, as under tensor parallelism

    def _key(self, topic: Topic, epochs_ago: int = 0) -> str:
        return f"{self._name} {self._epoch - epochs_ago} {topic} {self._worker}"

    def _of_each_rank(self, prefix: str) -> list[str]:
        return [f"{prefix} {rank}" for rank in range(self._board.size)]

    def announce(self, agree: bool) -> None:
        self._board.write(self._key("share"), agree)

    def post_early(self, values: dict[Topic, int]) -> None:
        for topic, value in values.items():
            self._board.write(f"{self._name} early {topic} {self._board.rank}", value)

    def exchange(self, topic: Topic, value: int) -> list[int]:
        board = self._board
        board.write(f"{self._key(topic)} {board.rank}", value)

        def early_values() -> list[int] | None:
            """Another rank may make its stream only while this one is waiting."""
            values = board.read_all(self._of_each_rank(f"{self._name} early {topic}"))
            if not values or values[board.rank] != value:
                return None
            self._unconfirmed[topic] = value
            return values

        values = self._wait(lambda: early_values() or self._of_all(topic))
        self.are_in_groups = any_alike(values) and not all_alike(values)
        return values

    def wait_until_all_have_begun(self) -> None:
        while self._unconfirmed:
            topic, value = self._unconfirmed.popitem()
            try:
                values = self._wait(partial(self._of_all, topic))
            except AlreadyDecidedError:
                return
            if topic == "lengths" and not all_alike([value, *values]):
                raise ValueError(
                    "A stream's source was the same on all ranks when the stream was made, but is "
                    "not now, so samples were lost. Shard the source before you make the stream."
                )

    def _of_all(self, topic: Topic) -> list[int] | None:
        board = self._board
        if values := board.read_all(self._of_each_rank(self._key(topic))):
            board.erase(f"{self._key(topic, epochs_ago=1)} {board.rank}")
            return values
        if (decided := board.read(self._key("share"))) is not None:
            raise AlreadyDecidedError(decided)
        return None

    def _wait(self, find: Callable[[], list[int] | None]) -> list[int]:
        for_what = (
            f"the other ranks to begin epoch {self._epoch} of a stream, in order to shard it. Make "
            "the same streams on every rank, and call set_epoch before each pass. To look at a "
            "batch, look on every rank. If one rank reads the stream alone, pass world_size=1."
        )
        values: list[int] = wait_until(find, self._board.timeout, for_what)
        return values

    def at_end(self, worker: int, value: int) -> list[int]:
        """This rank's value, and those of its two neighbours if they have ended this epoch."""
        board = self._board
        prefix = f"{self._name} end {worker}"
        board.write(f"{prefix} {board.rank}", [self._epoch, value])
        near = {(board.rank + step) % board.size for step in (-1, 0, 1)}
        ends = filter(None, (board.read(f"{prefix} {rank}") for rank in near))
        return [value for epoch, value in ends if epoch == self._epoch]
