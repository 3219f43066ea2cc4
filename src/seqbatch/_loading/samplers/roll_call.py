"""Ranks make sure that they all make each pass, and make it by the same plan.

A pass is named by its lengths, its plan, and how often this rank has finished that plan before. A
rank joins a pass when its loop asks for a second batch, so a look at one batch takes no part. In
the store, a counter for each pass says how many have joined, and the pass ends only once all have.

Each rank also keeps one report there, of how far it has come in its latest passes. Ranks that run
one program make the same passes in the same order, so one of them can only be ahead of another.
Where each of two ranks is ahead in a pass of its own, their plans differ.

Keys begin with an era, which ends at an error, or when a restarted job finds the store in use.
"""

import math
import os
from collections import Counter
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch.distributed as distributed

from seqbatch._loading.board import Board, unless_closed, wait_until

_LEAD = 4  # steps by which a rank is ahead; a few fewer may be a look at some batches
_REPORTED = 64  # passes in a report
_KEPT = 2  # passes that this rank has left early, and that others may yet finish
_FINISHED = 1 << 32  # what a rank adds to a pass's counter when it is done with it

_CURES = {
    "lengths": "Give every rank the whole dataset, with the same lengths in the same order.",
    "options": "Build the sampler with the same arguments on every rank.",
    "seed": "Give the sampler the same seed on every rank.",
    "epoch": (
        "Call sampler.set_epoch(epoch) before each epoch, with the same number on every rank. "
        "Otherwise, taking a batch on one rank alone moves that rank on to the next epoch."
    ),
    "batches": (
        "Resume every rank from the same state, with the same weights and the same releases of "
        "seqbatch and NumPy."
    ),
}
_ALONE = "If a rank loops alone, or over samples of its own, give its sampler world_size=1."


class Subject(NamedTuple):
    """What a pass is made of. Its fields are in the order in which a difference is explained."""

    lengths: str
    options: str
    seed: int
    epoch: int
    batches: str


class _Standing(NamedTuple):
    """One rank's progress in a pass."""

    name: str
    subject: Subject
    steps: int
    lead: int
    is_waiting: bool


class Attendance:
    """This rank's part in one pass."""

    def __init__(self, roll: "Roll", subject: Subject, steps: int, is_epoch_set: bool) -> None:
        self._roll = roll
        self._plan = f"{subject.lengths} {subject.batches}"
        self._last_step = steps
        self._is_epoch_set = is_epoch_set
        self._have_all_joined = False
        self._is_closed = False  # the store
        name = f"{self._plan} {self._roll.times_finished[self._plan]}"
        self.standing = _Standing(name, subject, 0, max(min(steps, _LEAD), 2), False)

    def take(self, steps: int) -> None:
        """The loop asks for that many batches in all. It never waits."""
        if steps < 2 or steps > self._last_step or steps == self.standing.steps:
            return
        self._move(steps=steps)
        is_power_of_two = steps.bit_count() == 1
        if steps <= 2 * _LEAD or is_power_of_two or steps == self._last_step:
            self._compare()

    def finish(self) -> None:
        """The loop has reached the end. It waits until every rank has joined."""
        roll = self._roll
        self._move(steps=max(self._last_step, 2), is_waiting=True)
        for_what = (
            f"the other ranks to loop over the sampler too. Rank {roll.board.rank} has finished "
            f"its share of the samples, and they have the rest. {_ALONE}"
        )
        try:
            wait_until(lambda: self._compare() or self._is_closed, roll.board.timeout, for_what)
        finally:
            self._move(is_waiting=False)
        if not self._have_all_joined:
            raise RuntimeError(
                f"Rank 0 has ended its job before rank {roll.board.rank} could check that all "
                f"ranks loop over the sampler. If they do, end the job with a barrier. {_ALONE}"
            )
        roll.times_finished[self._plan] += 1
        if not self._is_closed:
            with unless_closed():
                roll.leave(self.standing.name, _FINISHED)

    def _compare(self) -> bool:
        if not self._is_closed:
            try:
                self._have_all_joined = self._roll.compare(self)
            except distributed.DistNetworkError:  # rank 0 may hold the store
                self._is_closed = True
        return self._have_all_joined

    def _move(self, **changes: Any) -> None:
        self.standing = self.standing._replace(**changes)
        # A rank that was told the epoch may leave it at any step, and is still in step.
        credit = math.inf if self._is_epoch_set else self.standing.steps
        steps = self._roll.steps
        steps[self.standing.name] = max(credit, steps.get(self.standing.name, 0))


class Roll:
    """All of this rank's passes in one process group."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self.steps: dict[str, float] = {}  # in each pass, from the oldest
        self.times_finished: Counter[str] = Counter()
        self._joined: dict[str, ref[Attendance]] = {}
        self._peers = {0, (board.rank + 1) % board.size} - {board.rank}
        earlier = board.read(f"rank {board.rank}")
        # The count of restarts differs between nodes, so it cannot be the era by itself.
        restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        least = max(earlier["era"] + 1 if earlier else 0, restarts)
        while (era := board.add("era", 0)) < least:
            board.advance("era", era)
        self._era = era
        self._report()

    def compare(self, own: Attendance) -> bool:
        """Whether every rank has joined that pass. It is an error if one has taken another way."""
        self._follow_era()
        name = own.standing.name
        is_new = name not in self._joined
        self._joined[name] = ref(own)
        if is_new:
            left = [other for other, attendance in self._joined.items() if attendance() is None]
            for other in left[:-_KEPT]:
                self.leave(other, -1)
        self._report()
        if self.board.add(self._key(name), int(is_new)) % _FINISHED >= self.board.size:
            return True
        for peer in self._peers:
            self._compare_with(peer, own.standing)
        return False

    def leave(self, name: str, change: int) -> None:
        """The last rank to be done with a counter erases it."""
        if self._joined.pop(name, None) is None:
            return
        count = self.board.add(self._key(name), change)
        if count == 0 or count // _FINISHED >= self.board.size:
            self.board.erase(self._key(name))

    def _key(self, name: str) -> str:
        return f"{self._era} {name}"

    def _report(self) -> None:
        running = filter(None, (attendance() for attendance in self._joined.values()))
        report = {
            "era": self._era,
            "passes": len(self.steps),
            "steps": dict(islice(reversed(self.steps.items()), _REPORTED)),
            "running": [attendance.standing for attendance in running],
        }
        self.board.write(f"rank {self.board.rank}", report)

    def _compare_with(self, peer: int, own: _Standing) -> None:
        report = self.board.read(f"rank {peer}")
        if report is None or report["era"] != self._era:
            return
        if report["passes"] - len(self.steps) > _REPORTED // 2:
            return  # it is so far ahead that this pass may have dropped out of its report
        own_lead = own.steps - report["steps"].get(own.name, 0)
        for name, subject, *progress in report["running"]:
            other = _Standing(name, Subject(*subject), *progress)
            other_lead = other.steps - self.steps.get(name, 0)
            are_apart = own_lead >= own.lead and other_lead >= other.lead
            are_stuck = own.is_waiting and other.is_waiting
            if are_apart and (are_stuck or _is_one_sampler(own.subject, other.subject)):
                failure = _explain(self.board.rank, own.subject, peer, other.subject)
                self.board.write(self._key("failure"), failure)
                self.board.advance("era", self._era)
                self._follow_era()

    def _follow_era(self) -> None:
        """If the era has ended in a failure, this raises it."""
        era = self.board.add("era", 0)
        if era == self._era:
            return
        failure = self.board.read(self._key("failure"))
        self._era = era
        self._joined.clear()
        if failure:
            self.steps.clear()
            self.times_finished.clear()
            self._report()
            raise ValueError(failure)


_rolls: "WeakKeyDictionary[Any, Roll]" = WeakKeyDictionary()


def own_roll() -> Roll:
    world = distributed.group.WORLD
    if world not in _rolls:
        _rolls[world] = Roll(Board.of_this_process())
    return _rolls[world]


def _is_one_sampler(one: Subject, other: Subject) -> bool:
    """Samplers with other lengths and other options too are more likely two, as for validation."""
    return one.lengths == other.lengths or one.options == other.options


def _explain(rank: int, own: Subject, peer: int, other: Subject) -> str:
    fields = zip(Subject._fields, own, other, strict=True)
    differences = [(name, one, two) for name, one, two in fields if one != two]
    if not differences:
        return f"Ranks {rank} and {peer} have made different numbers of passes. {_ALONE}"
    name, one, two = differences[0]
    values = f" ({one} and {two})" if isinstance(one, int) else ""
    return (
        f"The samplers on ranks {rank} and {peer} differ in their {name}{values}, so samples would "
        f"be lost and repeated. {_CURES[name]} {_ALONE}"
    )
