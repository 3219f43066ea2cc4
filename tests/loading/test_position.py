import dataclasses

import pytest

from seqbatch._loading.position import Place, Position

pytestmark = pytest.mark.filterwarnings("error")

MIDWAY = Place(3)
FINISHED = Place(3, finished=True)


def next_pass(position):
    return position.next_epoch, position.next_place


def test_each_pass_is_of_the_next_epoch_unless_one_is_set():
    first = Position().begin()
    assert (first.epoch, first.next_epoch, first.begin().epoch) == (0, 1, 1)
    assert first.set_epoch(0).begin() == first
    assert first.set_epoch(7).begin().next_epoch == 8


def test_a_position_never_changes():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Position().epoch = 1


def test_a_resumed_place_is_kept_by_its_own_epoch():
    position = Position.resuming(MIDWAY)
    assert next_pass(position) == next_pass(position.set_epoch(3)) == (3, MIDWAY)
    assert next_pass(position.begin()) == (4, None)


@pytest.mark.parametrize(("place", "epoch"), [(MIDWAY, 0), (MIDWAY, 5), (FINISHED, 0)])
def test_an_epoch_that_would_lose_or_repeat_samples_is_refused(place, epoch):
    with pytest.raises(ValueError, match=rf"set_epoch\({epoch}\) would discard"):
        Position.resuming(place).set_epoch(epoch)


def test_any_later_epoch_may_follow_a_finished_one():
    assert next_pass(Position.resuming(FINISHED).set_epoch(5)) == (5, None)


def test_a_place_whose_pass_has_begun_is_left_without_a_warning():
    begun = Position.resuming(MIDWAY).begin()
    assert begun.set_epoch(9) == Position(9)
    assert begun.begin() == Position(4, has_begun=True)


def test_a_place_lasts_until_it_is_used_up():
    begun = Position.resuming(MIDWAY).begin()
    assert next_pass(begun.set_epoch(3)) == (3, MIDWAY)
    assert next_pass(begun.use_up().set_epoch(3)) == (3, None)


def test_a_finished_epoch_resumes_at_the_next_and_is_never_repeated():
    position = Position.resuming(FINISHED)
    assert position.epoch == 4
    assert next_pass(position) == next_pass(position.set_epoch(4)) == (4, None)
    assert next_pass(position.set_epoch(3)) == (3, FINISHED)
    assert next_pass(position.set_epoch(3).begin()) == (4, None)
