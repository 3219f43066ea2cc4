import json
import pickle
import warnings
from collections import Counter
from itertools import islice

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from set_ups import check_batch, on_ranks, set_ups
from support import flat, spread_lengths
from torch.utils.data import DataLoader

from seqbatch import BucketSampler

LENGTHS = spread_lengths(40)


class Job(RuleBasedStateMachine):
    """All ranks of a job that is stopped and restarted, beside a plain record of what it saw."""

    @initialize(set_up=set_ups(), world=st.integers(1, 3))
    def launch(self, set_up, world):
        self.catcher = warnings.catch_warnings(record=True)
        self.caught = self.catcher.__enter__()
        warnings.simplefilter("always")
        self.set_up, self.samplers = set_up, on_ranks(*set_up, world)
        self.epoch, self.before, self.passes = 0, Counter(), None

    def teardown(self):
        if hasattr(self, "catcher"):
            self.catcher.__exit__(None, None, None)

    def is_idle(self):
        return self.passes is None

    @precondition(is_idle)
    @rule()
    def peek(self):
        for sampler in self.samplers:
            sampler.set_epoch(self.epoch)
            if next(iter(sampler), None) is None:
                return self.finish_empty_pass()
        return None

    def finish_empty_pass(self):
        self.check_epoch(self.before)
        self.epoch, self.before = self.epoch + 1, Counter()

    @precondition(is_idle)
    @rule(epoch=st.integers(0, 30))
    def set_epoch(self, epoch):
        if epoch != self.epoch:  # a look at it, so that a resumed position may be discarded
            self.peek()
        for sampler in self.samplers:
            sampler.set_epoch(epoch)
        self.before = self.before if epoch == self.epoch else Counter()
        self.epoch = epoch

    @precondition(is_idle)
    @rule()
    def start_pass(self):
        for sampler in self.samplers:
            sampler.set_epoch(self.epoch)
        self.passes = [iter(sampler) for sampler in self.samplers]
        self.queues, self.steps, self.seen = [[] for _ in self.passes], 0, self.before.copy()

    @precondition(lambda self: not self.is_idle())
    @rule(steps=st.integers(0, 5) | st.just(99), ahead=st.integers(0, 4))
    def take(self, steps, ahead):
        for batches, queue in zip(self.passes, self.queues, strict=True):
            queue += islice(batches, steps + ahead + 1)
        assert len(set(map(len, self.queues))) == 1
        assert len(self.queues[0]) <= len(self.samplers[0])
        for batch in flat(queue[self.steps : self.steps + steps] for queue in self.queues):
            check_batch(batch, *self.set_up)
            self.seen.update(batch)
        self.steps = min(self.steps + steps, len(self.queues[0]))
        if self.steps == len(self.queues[0]):
            self.check_epoch(self.seen)
            self.epoch, self.before, self.passes = self.epoch + 1, Counter(), None
            for sampler in self.samplers:
                sampler.set_epoch(self.epoch)

    def check_epoch(self, seen):
        kind, lengths, options = self.set_up
        said = " ".join(str(warning.message) for warning in self.caught)
        due = Counter(flat(kind(lengths, **options).plan(self.epoch)))
        if not options.get("drop_last"):
            assert seen >= due if "repeated" in said else seen == due

    @precondition(lambda self: not self.is_idle())
    @rule(world=st.integers(1, 3), by_iterator=st.booleans())
    def restart(self, world, by_iterator):
        states = [sampler.state_after(self.steps) for sampler in self.samplers]
        assert all(state == states[0] for state in states)
        if by_iterator:  # as StatefulDataLoader saves it
            for sampler, batches in zip(self.samplers, self.passes, strict=True):
                batches.load_state_dict(batches.state_dict() | {"steps": states[0]["steps"]})
                assert states[0]["finished"] or sampler.state_after(0) == states[0]
        self.samplers = on_ranks(*self.set_up, world)
        for sampler in self.samplers:
            sampler.resume(json.loads(json.dumps(states[0])))
        self.before, self.passes = self.seen, None
        if states[0]["finished"]:
            self.finish_empty_pass()


TestJob = pytest.mark.slow(Job.TestCase)
TestJob.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=12)


def test_the_rest_of_an_epoch_fits_in_len():
    lengths = [3, 7, 3, 2, 8, 6, 9, 9, 5, 3, 1]
    first = BucketSampler(lengths, max_tokens=18)
    seen = next(iter(first))
    for rank in range(2):
        sampler = BucketSampler(lengths, max_tokens=18, rank=rank, world_size=2)
        sampler.resume(first.state_after(1))
        seen += flat(batches := list(sampler))
        assert len(batches) <= len(sampler) == 2
    assert sorted(seen) == list(range(11))


def test_a_rest_that_is_all_dropped_gives_a_finished_state():
    sampler = BucketSampler([1, 2, 3], 1, drop_last=True, rank=0, world_size=2)
    sampler.resume(BucketSampler([1, 2, 3], 1, drop_last=True).state_after(2))
    assert sampler.state_after(0)["finished"]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [8, 9])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_look_at_a_resumed_epoch_does_not_use_it_up(steps, workers, persistent):
    sampler = BucketSampler(LENGTHS, 4)
    sampler.resume(sampler.state_after(steps))
    options = {"num_workers": workers, "persistent_workers": persistent, "collate_fn": list}
    loader = DataLoader(range(40), batch_sampler=sampler, **options)
    next(iter(loader))
    assert pickle.loads(pickle.dumps(sampler)).epoch == 0
    sampler.set_epoch(0)
    assert list(loader) == list(sampler.plan())[steps:]
    sampler.set_epoch(0)
    assert list(loader) == list(sampler.plan())


@pytest.mark.slow
def test_a_state_from_mid_epoch_is_refused_if_batches_came_out_of_order():
    sampler = BucketSampler(LENGTHS, 4)
    list(DataLoader(range(40), batch_sampler=sampler, num_workers=1, in_order=False))
    assert sampler.state_after(10)["finished"]
    with pytest.raises(ValueError, match="in_order=False"):
        sampler.state_after(3)


@pytest.mark.filterwarnings("error")
def test_a_resumed_epoch_that_was_set_late_ends_without_a_warning():
    sampler = BucketSampler(LENGTHS, 4)
    sampler.resume(sampler.state_after(3))
    batches = iter(sampler)
    next(batches)
    sampler.set_epoch(0)  # as Lightning does, once its loader has begun
    list(batches)
    sampler.set_epoch(1)


def test_a_plan_taken_before_a_later_pass_refuses_to_restore():
    sampler = BucketSampler(LENGTHS, 4)
    assert sampler.plan().restore(flat(sampler)) == list(range(40))
    early, results = sampler.plan(), flat(sampler)
    assert sampler.plan().restore(results) == list(range(40))
    with pytest.raises(ValueError, match="epoch 0, but the sampler has since begun epoch 1"):
        early.restore(results)


def test_a_sampler_in_the_wrong_argument_names_the_right_one():
    sampler = BucketSampler(LENGTHS, 4)
    loader = DataLoader(list(range(40)), sampler=sampler)
    with pytest.raises(TypeError, match="batch_sampler=sampler"):
        list(loader)
    with pytest.raises(TypeError, match="batch_sampler=sampler"):
        next(iter(DataLoader(LENGTHS, sampler=sampler)))
    assert next(iter(DataLoader(LENGTHS, sampler=sampler, batch_size=None))).shape == (4,)


class CountingLoader:
    """Sets each pass's epoch by its own count from 0, as accelerate's and Fabric's loaders do."""

    def __init__(self, sampler):
        self.sampler = sampler
        self.passes = 0

    def __iter__(self):
        self.sampler.set_epoch(self.passes)
        self.passes += 1
        return iter(self.sampler)


def test_a_loader_that_counts_from_zero_goes_on_from_the_resumed_epoch(monkeypatch):
    monkeypatch.setattr("seqbatch._frameworks.dataloader._FRAMEWORKS", [__name__.partition(".")[0]])
    stopped = BucketSampler(LENGTHS, 4)
    stopped.set_epoch(5)
    before = list(islice(stopped, 3))
    restarted = BucketSampler(LENGTHS, 4)
    restarted.resume(stopped.state_after(3))
    loader = CountingLoader(restarted)
    assert before + list(loader) == list(stopped.plan(5))
    assert list(loader) == list(stopped.plan(6))
    assert list(loader) == list(stopped.plan(7))
