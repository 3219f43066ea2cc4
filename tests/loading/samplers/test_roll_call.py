"""Many ranks in one process, each with a roll of its own on one store."""

from unittest.mock import Mock

import pytest
import torch.distributed as distributed

from seqbatch._loading.board import Address, Board
from seqbatch._loading.samplers.roll_call import Attendance, Roll, Subject


def rolls_of(store, size, timeout=0):
    return [Roll(Board(store, Address(rank, size, timeout, None))) for rank in range(size)]


def subject(epoch=0, **changes):
    plain = Subject("lengths", "options", 0, epoch, f"plan {epoch} {changes}")
    return plain._replace(**changes)


def begin(rolls, subjects, steps=20, is_epoch_set=True):
    pairs = zip(rolls, subjects, strict=True)
    return [Attendance(roll, one, steps, is_epoch_set) for roll, one in pairs]


def take(passes, steps):
    for step in range(1, steps + 1):
        for attendance in passes:
            attendance.take(step)


def whole_pass(rolls, epoch, steps=20):
    passes = begin(rolls, [subject(epoch)] * len(rolls), steps)
    take(passes, steps)
    for attendance in passes:
        attendance.finish()


def test_a_rank_reads_as_few_keys_among_1024_as_among_8():
    def reads_of_one_rank(size):
        rolls = rolls_of(distributed.HashStore(), size)
        board = rolls[3].board
        board._store = Mock(wraps=board._store)
        whole_pass(rolls, 0, steps=3)
        calls = board._store.mock_calls
        return sum(len(key) if isinstance(key, list) else 1 for _, (key, *_), _ in calls)

    assert 0 < reads_of_one_rank(1024) == reads_of_one_rank(8)


def test_the_store_does_not_grow_with_the_epochs():
    store = distributed.HashStore()
    rolls = rolls_of(store, 4)
    sizes = []
    for epoch in range(30):
        whole_pass(rolls, epoch)
        take(begin(rolls, [subject(epoch, options="left early")] * 4), 5)
        sizes.append(store.num_keys())
    assert sizes[-1] == sizes[3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": "other"}, "differ in their lengths"),
        ({"options": "other"}, "differ in their options"),
        ({"seed": 1}, r"differ in their seed \(\d and \d\)"),
        ({"epoch": 1}, "differ in their epoch"),
        ({"batches": "other"}, "from the same state"),
    ],
)
def test_every_rank_learns_what_one_of_them_does_differently(change, message):
    rolls = rolls_of(distributed.HashStore(), 5)
    passes = begin(rolls, [subject(**change) if rank == 3 else subject() for rank in range(5)])
    take(passes, 3)
    for attendance in passes[3:] + passes[:3]:
        if attendance is passes[3]:
            passes[0].take(4)
        with pytest.raises(ValueError, match=message):
            attendance.take(5)
    whole_pass(rolls, 0)  # and the mended program runs


def test_a_pass_that_one_rank_makes_alone_does_not_end():
    rolls = rolls_of(distributed.HashStore(), 3)
    whole_pass(rolls, 0)
    passes = begin(rolls[:2], [subject()] * 2)
    take(passes, 20)
    with pytest.raises(RuntimeError, match="world_size=1"):
        passes[0].finish()


def test_a_rank_may_be_many_unfinished_passes_ahead():
    ahead, late = rolls_of(distributed.HashStore(), 2)
    for roll in (ahead, late):
        for epoch in range(100):
            running = begin([roll], [subject(epoch)], is_epoch_set=False)
            take(running, 9)
    whole_pass([ahead, late], 100)


def test_a_look_at_a_few_batches_without_set_epoch_is_found():
    rolls = rolls_of(distributed.HashStore(), 2)
    take(begin(rolls[:1], [subject(0)], is_epoch_set=False), 3)
    with pytest.raises(ValueError, match="set_epoch"):
        take(begin(rolls, [subject(1), subject(0)], is_epoch_set=False), 8)


@pytest.mark.parametrize("survivors", [1, 2])
def test_a_restarted_job_is_not_misled_by_what_it_finds_in_the_store(survivors, monkeypatch):
    store = distributed.HashStore()
    boards = [Board(store, Address(rank, 2, 0, None)) for rank in range(2)]
    killed = begin(map(Roll, boards[:survivors]), [subject(0), subject(1)][:survivors])
    take(killed, 3)
    killed[0].take(9 + 7)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(2 - survivors))
    [first] = begin([Roll(boards[1])], [subject(0)])
    take([first], 20)
    with pytest.raises(RuntimeError, match="in vain"):
        first.finish()
    [second] = begin([Roll(boards[0])], [subject(0)])
    take([second], 20)
    second.finish()
    first.finish()


def test_only_a_pass_that_all_have_joined_ends_after_rank_0_has_closed_the_store():
    server = distributed.TCPStore("127.0.0.1", 0, is_master=True)
    rolls = rolls_of(distributed.TCPStore("127.0.0.1", server.port), 2)
    passes = begin(rolls, [subject()] * 2)
    take(passes, 2)
    passes[0].finish()
    del server
    take(passes[1:], 20)
    passes[1].finish()
    [alone] = begin(rolls[1:], [subject(1)])
    with pytest.raises(RuntimeError, match="end the job with a barrier"):
        alone.finish()
