from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import flat

from seqbatch._plan.evaluation import InIndexOrder, SameSizes
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import make_plan_options
from seqbatch._plan.planner import make_planner
from seqbatch._plan.planning import make_schedule
from seqbatch._plan.schedule import plan_of

pytestmark = pytest.mark.filterwarnings("error::seqbatch._plan.schedule.RepeatedSamplesWarning")
MANY = settings(max_examples=3 * settings().max_examples)


def planner_of(lengths, packed=False, weights=None, keep_apart=None, **options):
    options = make_plan_options(**{"shuffle": False, **options})
    arrays = {"weights": weights, "keep_apart": keep_apart}
    return make_planner(as_lengths(lengths), options, packed=packed, **arrays)


@st.composite
def set_ups(draw):
    lengths = draw(st.lists(st.integers(0, 20), min_size=2, max_size=60))
    size = {"batch_size": draw(st.integers(1, 6))}
    budget = {"max_tokens": draw(st.integers(20, 70))}
    ids = {"keep_apart": [index // 2 for index in range(len(lengths))]}
    choices = [
        size,
        size | budget,
        budget | {"sort_within_batch": True},
        {"max_tokens": 12, "oversize": "alone"},
        budget | {"shapes": draw(st.integers(2, 5))},
        budget | {"packed": True},
        budget | ids,
        budget | {"weights": [1 + length % 3 for length in lengths]},
        {"batch_size": 6, "min_batch_size": 2},
        {"batch_size": 12, "micro_batches": 2},
    ]
    return lengths, draw(st.sampled_from(choices)), draw(st.integers(1, 4))


def fits(batch, lengths, options, planner, ranks):
    own = [lengths[index] for index in batch]
    if planner.shapes:
        widths = [width for count, width in planner.shapes if count == len(batch)]
        width = max(widths or [planner.shapes[-1][1]])
        return max(own) <= width and len(batch) * width <= options["max_tokens"]
    most = options.get("batch_size", np.inf)
    if "micro_batches" in options:
        most = -(-most // (options["micro_batches"] * ranks))
    cost = sum(own) if "packed" in options else len(own) * max(own)
    return len(batch) == 1 or (len(batch) <= most and cost <= options.get("max_tokens", np.inf))


def steps_in(epoch):
    return [list(epoch.batches.as_lists(step)) for step in epoch.table]


@MANY
@given(set_ups())
def test_in_index_order_gives_each_sample_once_in_as_few_steps_as_a_plain_loop(set_up):
    lengths, options, ranks = set_up
    planner = planner_of(lengths, **options)
    schedule = InIndexOrder(planner, ranks)
    plans = [list(plan_of(schedule, 3, rank)) for rank in range(ranks)]
    last = len(lengths) - 1
    assert flat(flat(plans)) == [min(index, last) for index in range(max(last + 1, ranks))]
    assert all(fits(batch, lengths, options, planner, ranks) for batch in flat(plans))
    counts = [len(plan) for plan in plans]
    assert counts == [schedule.steps_of(rank) for rank in range(ranks)]
    assert len(schedule) == counts[0] >= counts[-1] >= max(counts[0] - 1, 1)
    if planner.shapes:
        return
    plain = [[0]]
    for index in range(1, len(lengths)):
        if fits([*plain[-1], index], lengths, options, planner, ranks):
            plain[-1].append(index)
        else:
            plain.append([index])
    assert len(schedule) == -(-len(plain) // ranks)
    assert counts[0] == counts[-1] or len(lengths) < counts[0] * ranks
    assert ranks > 1 or plans[0] == plain


def test_in_index_order_ignores_what_would_leave_a_sample_out():
    options = {"max_tokens": 8, "oversize": "skip", "weights": [0, 1, 1, 1, 1], "shuffle": True}
    schedule = InIndexOrder(planner_of([2, 3, 50, 4, 4], **options), 1)
    assert list(plan_of(schedule, 7, 0)) == [[0, 1], [2], [3, 4]]
    assert steps_in(schedule.epoch(0, np.array([1, 0, 0, 2, 0]))) == [[[1]], [[2]], [[4]]]
    assert len(schedule.epoch(0, schedule.all_done(0))) == 0


def test_in_index_order_splits_fixed_shapes_into_counts_that_the_collator_accepts():
    planner = planner_of([2] * 20 + [10] * 2, max_tokens=20, shapes=3)
    schedule = InIndexOrder(planner, 4)
    assert len({schedule.steps_of(rank) for rank in range(4)}) == 1
    assert set(schedule.epoch(0).batches.sizes) <= {1, 2, 10}


def test_in_index_order_refuses_a_sample_that_no_shape_holds():
    with pytest.raises(ValueError, match=r"sample 1 has length 50.*Raise max_tokens"):
        InIndexOrder(planner_of([2, 50], max_tokens=8, shapes=2, oversize="skip"), 2)


def plain_sizes(order, ranks, is_fine):
    """Try every size, up to the one that ends the epoch."""
    sizes = []
    while order:
        for size in range(-(-len(order) // ranks), 0, -1):
            filled = order + order[-1:] * size * ranks
            if all(is_fine(filled[rank * size :][:size]) for rank in range(ranks)):
                break
        sizes.append(size)
        order = order[size * ranks :]
    return sizes


@pytest.mark.filterwarnings("ignore:.*too many to be sure")
@MANY
@given(set_ups(), st.integers(0, 3))
def test_same_sizes_gives_one_ranks_samples_in_even_steps_with_repeats_last(set_up, stop):
    lengths, options, ranks = set_up
    planner = planner_of(lengths, **options)
    schedule = SameSizes(planner, ranks)
    alone = flat(plan_of(make_schedule(planner, 1), 0, 0))

    def real_samples(epoch):
        steps = steps_in(epoch)
        for step in steps:
            assert len({len(batch) for batch in step}) == 1
            assert len(step[0]) >= options.get("min_batch_size", 1)
            assert all(fits(batch, lengths, options, planner, ranks) for batch in step)
        for batch in flat(steps) if planner.has_sets else ():
            assert len(set(batch if planner.sets is None else planner.sets[batch])) == len(batch)
        return flat(flat(steps[:-1])) + flat(flat(steps[-1:]))[: epoch.real_in_last_step]

    whole = schedule.epoch(2)
    steps = steps_in(whole)
    assert list(zip(*(plan_of(schedule, 0, rank) for rank in range(ranks)), strict=True)) == [
        tuple(step) for step in steps
    ]
    assert whole.real_in_last_step > 0
    order = real_samples(whole)
    assert order == (alone if planner.has_sets else sorted(alone, key=lambda i: -lengths[i]))
    seen = flat(flat(steps[:-1][:stop]))
    rest = real_samples(schedule.epoch(0, planner.selection.tally(None, np.array(seen, int))))
    assert Counter(seen + rest) == Counter(alone)
    assert len(schedule.epoch(0, schedule.all_done(0))) == 0
    if not (planner.has_sets or planner.shapes or {"packed", "min_batch_size"} & options.keys()):
        sizes = plain_sizes(order, ranks, lambda b: fits(b, lengths, options, planner, ranks))
        assert [len(step[0]) for step in steps] == sizes


@pytest.mark.parametrize("count", range(60, 66))
def test_same_sizes_keeps_ids_apart_in_batches_of_the_minimum_size(count):
    ids = np.arange(count) // 3
    planner = planner_of(ids + 5, max_tokens=110, min_batch_size=3, keep_apart=ids)
    epoch = SameSizes(planner, 3).epoch(0)
    batches = flat(steps_in(epoch))
    assert all(len(set(ids[batch])) == len(batch) >= 3 for batch in batches)
    assert sorted(flat(batches)[: len(flat(batches)) - epoch.repeats]) == list(range(count))
