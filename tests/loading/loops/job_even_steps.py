"""Three ranks. Each runs every scenario, and checks its own results."""

import copy
import random
import warnings
from collections import Counter
from itertools import islice
from unittest import TestCase

import pytest
import torch
import torch.distributed as distributed
from loading.loops.job_same_answers import Tagger, labelled, make_samples
from sources import Seekable
from support import flat, spread_lengths
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

from seqbatch import (
    BucketSampler,
    BucketStream,
    PadCollator,
    SeqbatchWarning,
    even_steps,
    map_batches,
    with_loss_weights,
)

SIZES = [5, 2, 3]


def own_batches(rank):
    return [{"id": 10 * rank + step} for step in range(SIZES[rank])]


def a_rank_that_runs_out_starts_again(rank):
    steps = even_steps(own_batches(rank))
    seen = [batch["id"] for batch in steps]
    assert seen == [10 * rank + step % SIZES[rank] for step in range(5)]
    assert [batch["id"] for batch in steps] == seen


def no_sample_of_shards_of_900_and_800_batches_comes_thrice(rank):
    samples = [[rank, n] for n in range([900, 800, 850][rank])]
    stream = BucketStream(samples, 1, buffer_size=50)
    for epoch in range(2):  # which the stream counts by itself
        counts = Counter(sample[1] for [sample] in even_steps(stream))
        assert (len(counts), counts.total()) == (len(samples), 900)
        assert max(counts.values()) <= 2
        assert stream.state_dict()["epoch"] == epoch


def a_loader_that_is_read_once_gives_its_latest_batches_again(rank):
    def once(sizes):
        return even_steps({"id": 100 * rank + step} for step in range(sizes[rank]))

    seen = [batch.pop("id") % 100 for batch in once([5, 3, 4])]
    assert seen == [[0, 1, 2, 3, 4], [0, 1, 2, 2, 1], [0, 1, 2, 3, 3]][rank]
    with pytest.raises(ValueError if rank == 1 else RuntimeError, match="read only once"):
        list(once([9, 3, 9]))


def ranks_stop_with_the_first(rank):
    with TestCase().assertLogs("seqbatch") as log:
        assert list(even_steps(own_batches(rank), end="stop")) == own_batches(rank)[:2]
    assert "after 2 batches, and 2 of 3 had more" in log.output[0]
    steps = with_loss_weights(even_steps(own_batches(rank), end="stop"), len, accumulate=4)
    assert [rest for _, *rest in steps] == [[0.5, False], [0.5, True]]


def the_same_batches_on_all_ranks_are_an_error(rank):
    for size in (9, 90):
        stream = BucketStream([[n] * (1 + n % 3) for n in range(size)], 4, world_size=1)
        for steps in (even_steps(stream), with_loss_weights(stream, len)):
            stream.set_epoch(0)
            with pytest.raises(ValueError, match="given the same batches"):
                list(steps)
    assert len(list(even_steps([[0], [rank], [0]]))) == 3
    assert len(list(even_steps(range(20)))) == 20


def a_rank_without_a_batch_is_an_error_on_all(rank):
    for end in ("repeat", "stop"):
        with pytest.raises(ValueError, match="Rank 1 has no batch at all"):
            list(even_steps([] if rank == 1 else [rank], end=end))
    assert list(even_steps([])) == []


def an_error_on_one_rank_ends_all(rank):
    batches = (rank + 1 / (step - 2 if rank == 1 else 9) for step in range(5))
    error = ZeroDivisionError if rank == 1 else RuntimeError
    with pytest.raises(error, match="division by zero"):
        [distributed.barrier() for _ in even_steps(batches)]  # as DDP's backward pass would wait
    with pytest.raises(error, match="division by zero"):
        list(with_loss_weights([[rank], [rank, 0]], lambda batch: 1 / (rank != 1 or batch[-1])))


def each_update_is_that_of_one_large_batch(rank):
    samples = make_samples(30)
    shares = [
        [samples[3 * step + 10 * own :][:2] for step in range(SIZES[own])] for own in range(3)
    ]
    collate = PadCollator()
    for accumulate in (1, 2, 4, 9):
        model = DistributedDataParallel(Tagger())
        alone = Tagger()
        start = 0
        loader = map(collate, shares[rank])
        for batch, weight, last in with_loss_weights(loader, labelled, accumulate=accumulate):
            (weight * model(batch)).backward()
            if last:
                new = flat(flat(share[start : start + accumulate] for share in shares))
                alone(collate(new)).backward()
                for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
                    torch.testing.assert_close(found.grad, expected.grad)
                model.zero_grad()
                alone.zero_grad()
                start += accumulate
        assert start >= 5


def ranks_may_accumulate_differently(rank):
    steps = with_loss_weights([[rank]] * (2 + 2 * rank), len, accumulate=1 + rank)
    assert [weight for _, weight, _ in steps] == [0.5] * (2 + 2 * rank)


def loader_of(rank):
    stream = BucketStream(
        Seekable(spread_lengths(4 * SIZES[rank], rank)), 4, key="x", buffer_size=8
    )
    return StatefulDataLoader(
        stream, batch_size=None, collate_fn=lambda batch: [rank, *(one["index"] for one in batch)]
    )


def a_restart_at_every_step_gives_the_same_batches(rank):
    for end in ("repeat", "stop"):
        unbroken = even_steps(loader_of(rank), end=end)
        epochs = [list(unbroken), list(unbroken)]
        steps = even_steps(loader_of(rank), end=end)
        for expected in [*epochs[0], None, *epochs[1]]:
            assert next(iter(steps), None) == expected
            states = [steps.state_dict()]
            distributed.broadcast_object_list(states)  # rank 0's serves all
            steps = even_steps(loader_of(rank), end=end)
            steps.load_state_dict(states[0])


def a_rank_whose_state_is_from_before_its_only_batch_resumes(rank):
    def steps():
        own = [[rank, n] for n in range(4 if rank else 1)]
        return even_steps(BucketStream(own, 1))

    first = steps()
    batches = with_loss_weights(first, len)
    list(islice(batches, 3))
    again = steps()
    again.load_state_dict(first.state_dict())
    assert list(batches) == list(with_loss_weights(again, len))


def loss_weights_resume_from_each_loaders_own_state(rank):
    def new_batches(loader, most=None):
        steps = islice(with_loss_weights(loader, len), most)
        return [batch if weight else None for batch, weight, _ in steps]

    unbroken = loader_of(rank)
    epochs = [new_batches(unbroken), new_batches(unbroken)]
    for stop in range(1, 5):
        loader = loader_of(rank)
        new_batches(loader, stop)
        again = loader_of(rank)
        again.load_state_dict(copy.deepcopy(loader.state_dict()))
        assert [new_batches(again), new_batches(again)] == [epochs[0][stop:], epochs[1]]


def first_values(batch):
    return batch.data[:, 0].tolist()


class Augmented:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return [float(index), self.draw()]


def ranks_with_samples_of_their_own_are_told(rank):
    own = [[rank] * (1 + n) for n in range(4 + rank)]
    assert map_batches(first_values, own, shard=False) == [rank] * (4 + rank)
    with pytest.raises(ValueError, match="shard=False"):
        map_batches(first_values, own)
    for others in (own[:4], own[:rank], [[0], [rank], [0], [0], [0]]):
        with pytest.raises(ValueError, match="shard=False"):
            map_batches(first_values, others)
    assert map_batches(first_values, []) == []
    torch.manual_seed(rank)
    for draw in (lambda: float(torch.rand(())), random.SystemRandom().random):
        assert map_batches(first_values, Augmented(draw), lengths=[2] * 7) == list(range(7))
    # Only one rank has a batch whose list could be several results.
    assert map_batches(lambda batch: batch.data.tolist(), [[1, 2]] * 4) == [[1, 2]] * 4


def only_the_group_communicates(rank):
    distributed.new_group([0, 1])  # so that ranks 0 and 2 are in different numbers of groups
    group = [distributed.new_group([0, 2]), distributed.new_group([1])][rank % 2]
    assert len(list(even_steps(own_batches(rank), group=group))) == (2 if rank == 1 else 5)
    weights = [
        weight for _, weight, _ in with_loss_weights([[rank] * (1 + rank)], len, group=group)
    ]
    assert weights == [[0.5, 1, 1.5][rank]]
    samples = [[n + rank % 2] * (1 + n) for n in range(7)]
    expected = [n + rank % 2 for n in range(7)]
    assert map_batches(first_values, samples, batch_size=2, group=group) == expected
    place = {"rank": distributed.get_rank(group), "world_size": distributed.get_world_size(group)}
    sampler = BucketSampler(range(8), 2, **place)
    assert sampler.gather([n + rank % 2 for n in flat(sampler)], group=group)[:7] == expected


SCENARIOS = [
    a_rank_that_runs_out_starts_again,
    no_sample_of_shards_of_900_and_800_batches_comes_thrice,
    a_loader_that_is_read_once_gives_its_latest_batches_again,
    ranks_stop_with_the_first,
    the_same_batches_on_all_ranks_are_an_error,
    a_rank_without_a_batch_is_an_error_on_all,
    an_error_on_one_rank_ends_all,
    each_update_is_that_of_one_large_batch,
    ranks_may_accumulate_differently,
    a_restart_at_every_step_gives_the_same_batches,
    a_rank_whose_state_is_from_before_its_only_batch_resumes,
    loss_weights_resume_from_each_loaders_own_state,
    ranks_with_samples_of_their_own_are_told,
    only_the_group_communicates,
]

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    warnings.filterwarnings("error", category=SeqbatchWarning)
    for scenario in SCENARIOS:
        scenario(distributed.get_rank())
    distributed.barrier()
    distributed.destroy_process_group()
