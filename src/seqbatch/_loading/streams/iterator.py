"""One pass over a stream, from its start or from a saved place."""

from collections.abc import Iterator
from typing import Any

from seqbatch._base.messages import counted, warn
from seqbatch._loading.position import has_state
from seqbatch._loading.streams.batching import Batching
from seqbatch._loading.streams.peers import Peers
from seqbatch._loading.streams.reader import Snapshot
from seqbatch._loading.streams.rounds import Rounds
from seqbatch._loading.streams.share import Sharing, announce
from seqbatch._loading.streams.source import ChangedSourceError
from seqbatch._loading.streams.state import Progress, Share, StreamPlace, read_place
from seqbatch._loading.workers import SharedState, worker_place


class StreamIterator:
    def __init__(
        self, batching: Batching, shared: SharedState, peers: Peers, progress: Progress
    ) -> None:
        self._batching = batching
        self._shared = shared
        self._peers = peers
        self._progress = progress
        self._rounds: Rounds | None = None
        self._noted: tuple[int, int] | None = None  # the round that `progress` describes
        self._announce_share()

    def __iter__(self) -> "StreamIterator":
        return self

    def __next__(self) -> list[Any]:
        progress = self._progress
        if progress.finished:
            raise StopIteration
        if self._rounds is None:
            self._rounds = self._start(progress.place)
        rounds = self._rounds
        batch = rounds.next_batch()
        progress.batches = rounds.batches
        if batch is None or self._noted != (rounds.reader.count, rounds.released):
            self._note(rounds, is_finished=batch is None)
        if batch is None:
            self._refuse_a_spent_iterator(rounds)
            rounds.sharing.end_pass()
            raise StopIteration
        return batch

    def state_dict(self) -> dict[str, Any]:
        return self._progress.state(self._batching.identity)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """For StatefulDataLoader. Unlike the stream, this ends its epoch even with nothing left."""
        self._progress.move_to(read_place(state, self._batching.identity))
        self._shared.take_epoch(self._progress.place.epoch)
        self._rounds = None
        self._noted = None
        self._announce_share()

    def _saved_share(self) -> Share | None:
        """None if the pass has yet to decide. A pass of release 0.3.0 or earlier took no share."""
        place = self._progress.place
        if place.share is not None:
            return Share(*place.share)
        return Share(self._peers.rank, self._peers.size) if place.batches else None

    def _announce_share(self) -> None:
        if (share := self._saved_share()) is not None and share.world_size == self._peers.size:
            announce(share, self._shared, self._peers, self._progress.place.epoch)

    def _note(self, rounds: Rounds, is_finished: bool) -> None:
        worker, workers = worker_place()
        self._noted = rounds.reader.count, rounds.released
        place = StreamPlace(
            epoch=self._progress.place.epoch,
            batches=rounds.batches,
            finished=is_finished,
            read=rounds.reader.checksum,
            worker=worker,
            workers=workers,
            released=rounds.released,
            snapshot="" if is_finished else rounds.snapshot,
            share=rounds.sharing.share and list(rounds.sharing.share),
        )
        self._progress.move_to(place)

    def _start(self, place: StreamPlace) -> Rounds:
        worker, workers = worker_place()
        if place.batches and (place.worker, place.workers) != (worker, workers):
            raise ValueError(
                f"The state is from a pass with {counted(place.workers, 'worker')}, and this "
                f"one has {workers}. Resume with the same num_workers, under StatefulDataLoader."
            )
        share = self._saved_share()
        if share is not None and (share.rank, share.world_size) != self._peers[:2]:
            raise ValueError(
                f"The state is from rank {share.rank} of {share.world_size}, and this is rank "
                f"{self._peers.rank} of {self._peers.size}. Give each rank its own state, as "
                "even_steps does. On another number of ranks, start a new epoch instead."
            )
        snapshot = Snapshot.from_text(place.snapshot) if place.snapshot else None
        source = self._batching.source.iterable
        jumps = snapshot is not None and snapshot.mark.state is not None and has_state(source)
        if jumps:
            try:
                return self._resume(place, snapshot, jumps=True)
            except ChangedSourceError:
                raise
            except Exception:  # what is not the fault of its state comes again below
                warn(
                    f"The {type(source).__name__}'s own state does not lead to the same samples, "
                    "perhaps because it leaves out a shuffle buffer. So the epoch is read again "
                    "from its start. To resume quickly, shuffle only the shards."
                )
        return self._resume(place, snapshot, jumps=False)

    def _resume(self, place: StreamPlace, snapshot: Snapshot | None, jumps: bool) -> Rounds:
        source = self._batching.source
        sharing = Sharing(source, self._shared, self._peers, place.epoch, self._saved_share())
        rounds = Rounds(self._batching, sharing, place.epoch, snapshot, jumps)
        while rounds.batches < place.batches and rounds.next_batch() is not None:
            pass
        is_short = rounds.batches < place.batches
        has_same_lengths = place.read in (None, rounds.reader.checksum)
        has_same_batches = place.released in (None, rounds.released)
        if not has_same_lengths or (is_short and has_same_batches):
            raise ValueError(
                "The source gives other samples, or another order, than when the state was saved, "
                "so resuming would lose some. Its order must depend only on the epoch: give it a "
                "seed, and a set_epoch method. For a state from release 0.3.0, pass the first "
                "sequence's name as key."
            )
        if not has_same_batches:
            raise ValueError(
                "This stream makes other batches of the same samples than the one that saved the "
                "state. Resume with the same cost function and NumPy version, or start a new "
                "epoch with set_epoch."
            )
        return rounds

    def _refuse_a_spent_iterator(self, rounds: Rounds) -> None:
        epoch = self._progress.place.epoch
        source = self._batching.source.iterable
        if epoch and not rounds.reader.count and isinstance(source, Iterator):
            raise ValueError(
                f"source is an iterator with nothing left for epoch {epoch}. Pass an object whose "
                "__iter__ starts afresh, such as an IterableDataset."
            )
