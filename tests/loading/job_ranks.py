"""Two ranks with samplers and streams. Each runs every scenario, and checks its own results."""

import random
import time
import warnings
import weakref
from datetime import timedelta
from itertools import islice
from unittest import TestCase, mock

import pytest
import torch
import torch.distributed as distributed
from loading.streams.test_share import Noisy, global_noise, indices
from sources import Source
from support import flat, spread_lengths
from torch.utils.data import DataLoader

from seqbatch import (
    BinPackSampler,
    BucketSampler,
    BucketStream,
    SeqbatchWarning,
    StepSampler,
    even_steps,
)
from seqbatch._frameworks.torch_distributed import gloo_twin, timeout_of
from seqbatch._loading import board
from seqbatch._loading.ranks import Ranks
from seqbatch._loading.samplers.roll_call import own_roll

LENGTHS = spread_lengths(48)
TIMEOUT = timedelta(hours=5)


def of_all_ranks(batches):
    return sorted(flat(Ranks(None).objects(flat(batches))))


def loader_of(sampler, workers=0):
    return DataLoader(range(99), batch_sampler=sampler, collate_fn=list, num_workers=workers)


def samplers_that_differ_are_an_error(rank):
    differing = {
        "seed": BucketSampler(LENGTHS, 4, seed=42 + rank),
        "options": BinPackSampler(LENGTHS, max_tokens=400 + 100 * rank),
        "lengths": StepSampler(LENGTHS + rank, 8, micro_batches=2),
        "lengths,": BucketSampler(LENGTHS[rank::2], 24 // (1 + rank), shuffle=bool(rank)),
    }
    for name, sampler in differing.items():
        with pytest.raises(ValueError, match=f"differ in their {name}"):
            list(loader_of(sampler))
        distributed.barrier()


def a_look_on_one_rank_needs_set_epoch(rank):
    for workers in (0, 1):
        sampler = BucketSampler(LENGTHS, 12, seed=workers)
        loader = loader_of(sampler, workers)
        if rank == 0:
            next(iter(loader))
        distributed.barrier()
        sampler.set_epoch(0)
        assert of_all_ranks(loader) == list(range(48))
    if rank == 0:
        next(iter(sampler))
    with pytest.raises(ValueError, match="differ in their epoch"):
        list(sampler)


def an_evaluation_on_one_rank_is_explained(rank):
    sampler = BucketSampler(LENGTHS, 32, shuffle=False)
    assert of_all_ranks(sampler) == list(range(48))
    if rank == 0:
        for workers in (0, 1):
            with (
                mock.patch.object(board, "PATIENCE", 0.05),
                mock.patch.object(own_roll().board, "timeout", 0.3),
                TestCase().assertLogs("seqbatch", "WARNING") as log,
                pytest.raises(RuntimeError, match="world_size=1"),
            ):
                list(loader_of(sampler, workers))
            assert "world_size=1" in log.output[0]
        assert len(flat(BucketSampler(LENGTHS, 4, world_size=1))) == 48
        assert len(flat(BucketSampler(LENGTHS, 4, rank=0, world_size=2))) == 24


def a_late_rank_several_samplers_and_early_ends_raise_no_alarm(rank):
    one, other, held_out = (BucketSampler(LENGTHS, 2, seed=seed) for seed in (5, 6, 7))
    time.sleep(rank)
    for _ in range(3):
        list(islice(held_out, 5))
        steps = [(*batches, list(held_out)) for batches in zip(one, other, strict=True)]
        assert of_all_ranks(batch for batch, _, _ in steps) == list(range(48))


def a_stream_gives_each_sample_once(rank):
    samples = list(Source(spread_lengths(150)))
    sources = [
        (samples, {}),
        (iter(samples), {}),
        (samples[rank::2], {}),
        (iter(samples[rank::2]), {}),
        (Noisy(spread_lengths(150), global_noise), {}),
        ([{**one, "x": [0] * (1 + at % 7)} for at, one in enumerate(samples[rank::2])], {}),
        (samples, {"num_workers": 2}),
        (Source(spread_lengths(150)), {"num_workers": 2}),
        (Source(spread_lengths(150), shards=False), {"num_workers": 2}),
        (samples, {"num_workers": 1, "multiprocessing_context": "spawn"}),
    ]
    for source, options in sources:
        loader = DataLoader(
            BucketStream(source, 4, key="x", seed=rank), None, collate_fn=indices, **options
        )
        assert of_all_ranks(loader) == list(range(150)), (source, options)
    if rank == 0:
        assert len(flat(BucketStream(samples, 4, key="x", world_size=1))) == 150


def a_shared_stream_stays_shared_and_leaves_the_store_as_it_was(rank):
    stream = BucketStream(Source(spread_lengths(30)), 4, key="x")
    sizes = []
    for _ in range(4):
        assert of_all_ranks(map(indices, stream)) == list(range(30))
        sizes.append(own_roll().board._store.num_keys())
        distributed.barrier()
    assert sizes[1] == sizes[-1]


def ranks_that_shuffle_one_source_differently_are_an_error(rank):
    torch.manual_seed(rank)
    batches = iter(BucketStream(Source(spread_lengths(99), shuffles=True), 4, buffer_size=8))
    next(batches)
    if rank == 0:
        list(batches)
    distributed.barrier()
    if rank == 1:
        with pytest.raises(ValueError, match="ranks read the same samples"):
            list(batches)


def workers_do_not_hide_that_ranks_read_the_same_samples(rank):
    samples = list(Source(spread_lengths(101)))
    random.Random(42 + rank).shuffle(samples)
    for source in (samples, iter(samples)):
        loader = DataLoader(BucketStream(source, 4), None, collate_fn=indices, num_workers=2)
        batches = iter(loader)
        failure = ""
        try:
            list(batches)
        except ValueError as error:
            failure = str(error)
        batches._shutdown_workers()
        assert "ranks read the same samples" in "".join(Ranks(None).objects(failure))


def one_rank_may_look_at_a_stream_with_an_index_but_not_read_it_alone(rank):
    samples = list(Source(spread_lengths(40)))
    for source in (samples[rank::2], samples):
        time.sleep(0.3 * rank)  # so that the look comes before the other rank has its stream
        stream = BucketStream(source, 4)
        if rank == 0:
            next(iter(stream))
        distributed.barrier()
        stream.set_epoch(0)
        assert of_all_ranks(map(indices, stream)) == list(range(40))
    if rank == 0:
        short = mock.patch.object(board, "timeout_of", return_value=timedelta(seconds=1))
        with short, pytest.raises(RuntimeError, match="world_size=1"):
            list(stream)


def a_state_from_the_start_of_a_repeat_leads_to_the_next_epoch(rank):
    def steps():
        own = Source(spread_lengths(8 if rank else 40, rank))
        return even_steps(BucketStream(own, 4))

    first = steps()
    first.set_epoch(0)
    batches = iter(first)
    list(islice(batches, 3))
    again = steps()
    again.load_state_dict(first.state_dict())
    assert [*map(indices, again)] == [*map(indices, batches)]
    assert [*map(indices, again)] == [*map(indices, first)]


def the_hosts_group_has_the_users_timeout(rank):
    twin = gloo_twin(None)
    distributed.barrier()  # to drop it sooner would cut off a rank that is still connecting
    assert timeout_of(twin) == TIMEOUT
    group = distributed.new_group([0, 1])
    failing = mock.patch.object(distributed, "ProcessGroupGloo", side_effect=RuntimeError("no way"))
    with failing, pytest.raises(RuntimeError, match=r"GLOO_SOCKET_IFNAME.*no way"):
        Ranks(group)


def results_do_not_go_through_the_users_group(rank):
    sampler = BucketSampler(LENGTHS, 4, seed=9)
    results = flat(sampler)
    before = distributed.group.WORLD._get_sequence_number_for_group()
    assert sampler.gather(results) == list(range(48))
    assert distributed.group.WORLD._get_sequence_number_for_group() == before


def gloo_has_no_tensor_to_free_while_workers_are_forked(rank):
    finalizers = []

    def gather(rows, own, *arguments, **options):
        finalizers.append(weakref.finalize(own, int))
        return all_gather(rows, own, *arguments, **options)

    all_gather = distributed.all_gather
    with mock.patch.object(distributed, "all_gather", gather):
        Ranks(None).numbers([rank])
    time.sleep(0.1)
    assert finalizers[0].alive


SCENARIOS = [
    samplers_that_differ_are_an_error,
    a_look_on_one_rank_needs_set_epoch,
    an_evaluation_on_one_rank_is_explained,
    a_late_rank_several_samplers_and_early_ends_raise_no_alarm,
    a_stream_gives_each_sample_once,
    a_shared_stream_stays_shared_and_leaves_the_store_as_it_was,
    ranks_that_shuffle_one_source_differently_are_an_error,
    workers_do_not_hide_that_ranks_read_the_same_samples,
    one_rank_may_look_at_a_stream_with_an_index_but_not_read_it_alone,
    a_state_from_the_start_of_a_repeat_leads_to_the_next_epoch,
    the_hosts_group_has_the_users_timeout,
    results_do_not_go_through_the_users_group,
    gloo_has_no_tensor_to_free_while_workers_are_forked,
]

if __name__ == "__main__":
    distributed.init_process_group("gloo", timeout=TIMEOUT)
    warnings.filterwarnings("error", category=SeqbatchWarning)
    for scenario in SCENARIOS:
        scenario(distributed.get_rank())
        distributed.barrier()
    distributed.destroy_process_group()
