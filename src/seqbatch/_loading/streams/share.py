"""Give each rank and worker its share of a source, unless the source has done so by itself.

Workers always share out a source that has an index. In every other case the processes compare
their first samples, and take every nth sample only where those agree. At the end of a pass they
compare again, in case the first samples misled them.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, compress, count, cycle
from typing import Any

from seqbatch._loading.board import unless_closed
from seqbatch._loading.duplicates import Summary, all_alike, any_alike, digest_of
from seqbatch._loading.streams.look import UNSTEADY, Look
from seqbatch._loading.streams.peers import AlreadyDecidedError, AmongRanks, AmongWorkers, Peers
from seqbatch._loading.streams.source import Source
from seqbatch._loading.streams.state import Share
from seqbatch._loading.workers import SharedState, Topic, worker_place

_SPACING = 16  # of the samples whose lengths show that processes have read the same sequence
_FOR_EVER = -1  # in place of the epoch for which a verdict on the ranks holds
_WORKERS = "DataLoader workers"

Exchange = Callable[[Topic, int], list[int]]  # gives every process's value for this one's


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
        self._workers = AmongWorkers(shared, source.name)
        self._ranks: AmongRanks | None = None  # if they are compared in this pass
        self._has_compared_workers = False
        self._held: deque[Any] = deque()  # read for the look, and not yet passed on
        self._own = Summary()
        self._sequence = 0  # a digest of all that was read, the others' samples too
        if share is not None:
            self._workers.announce(share)

    @property
    def is_ahead(self) -> bool:
        """Whether the source has been read further than the samples that were passed on."""
        return bool(self._held)

    @property
    def _is_checked(self) -> bool:
        return self._has_compared_workers or self._ranks is not None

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
        if self._is_checked:
            every = map(self._note_in_sequence, every, count())
        first = total - 1 if is_continued else index
        return compress(every, cycle(place == first for place in range(total)))

    def see(self, sample: Any, length: Any) -> None:
        if self._is_checked:
            self._own.add(sample, length)

    def finish_reading(self) -> None:
        """It never waits. Of two processes, the one that ends later finds what is wrong."""
        share = self.share
        if share is None or not self._is_checked:
            return
        sequence = digest_of(self._sequence)
        summaries = self._workers.at_end(self._own)
        if self._has_compared_workers and share.splits_workers:
            self._shared.post("sequence", sequence)
            self._require_one_sequence(_WORKERS, self._shared.posted("sequence"))
        elif self._has_compared_workers:
            self._require_own_samples(_WORKERS, [summary.digest() for summary in summaries])
        if self._ranks is None:
            return
        with unless_closed():
            if share.splits_ranks:
                self._require_one_sequence("ranks", self._ranks.at_end(worker_place()[0], sequence))
            elif len(summaries) == self._workers.count:
                of_rank = Summary.of_all(summaries).digest()
                self._require_own_samples("ranks", self._ranks.at_end(0, of_rank))

    def end_pass(self) -> None:
        """The last batch has been given. The rest of a shared source must be in other hands."""
        if self._ranks is not None and self.share is not None and self.share.splits_ranks:
            with unless_closed():
                self._ranks.wait_until_all_have_begun()

    def _decide(self, look: Look) -> Share:
        peers = self._peers
        splits_workers = self._workers.count > 1
        if splits_workers and not self._source.has_index:
            try:
                splits_workers = self._agree(look, self._workers.exchange, _WORKERS)
            except AlreadyDecidedError as decided:
                return Share(peers.rank, peers.size, *decided.args)
            except BaseException:
                self._workers.announce(None)
                raise
            self._has_compared_workers = True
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

    def _ranks_agree(self, look: Look, worker: int) -> bool:
        """Each epoch of a shared source is compared anew, so no rank can make a pass alone."""
        memory = self._shared.memory
        workers, epoch, agree = memory.tolist()
        if workers == worker_place()[1] and epoch in (self._epoch, _FOR_EVER):
            return bool(agree)
        ranks = AmongRanks(self._peers, self._epoch, worker)
        epoch = self._epoch
        try:
            agree = self._agree(look, ranks.exchange, "ranks")
        except AlreadyDecidedError as decided:  # for this epoch, as on the ranks that said so
            [agree] = decided.args
        else:
            self._ranks = None if ranks.are_in_groups else ranks
            epoch = epoch if agree else _FOR_EVER
        memory[:] = worker_place()[1], epoch, agree
        return bool(agree)

    def _note_in_sequence(self, sample: Any, place: int) -> Any:
        self._sequence += 1
        if not place % _SPACING:
            with suppress(Exception):  # the process that owns a bad sample reports it
                self._sequence = hash((self._sequence, self._source.measurer(sample, "")))
        return sample

    def _require_one_sequence(self, who: str, digests: list[int]) -> None:
        if not all_alike(digests):
            raise ValueError(
                f"The {who} began with the same samples from this {self._source.name}, and so took "
                "a share each. But they went on differently, so samples were lost or repeated. Let "
                "its order and lengths depend only on the epoch, or shard it yourself."
            )

    def _require_own_samples(self, who: str, digests: list[int]) -> None:
        if any_alike(digests):
            raise ValueError(
                f"The {who} read the same samples from this {self._source.name} in different "
                "orders, so each came several times. Let its order depend only on the epoch, "
                "through one seed and a set_epoch method, or shard it yourself."
            )


def announce(share: Share, shared: SharedState, peers: Peers, epoch: int) -> None:
    """For a share from a state. Another rank's state may be from before its first sample.

    This rank may also start that epoch again by itself, as it does under `even_steps`.
    """
    worker, workers = worker_place()
    shared.memory[:] = workers, epoch, share.splits_ranks
    if peers.address is not None:
        AmongRanks(peers, epoch, 0 if share.splits_workers else worker).announce(share.splits_ranks)


def post_early(source: Source, peers: Peers) -> None:
    """As a stream is made, so that one rank can look at a batch before the others begin.

    Only a source with an index can be read without changing it.
    """
    if source.has_index and peers.address is not None:
        with suppress(Exception):  # a pass will report it
            look = Look(source, iter(()), deque())
            AmongRanks(peers, 0, 0).post_early({"lengths": look.lengths, "contents": look.contents})
