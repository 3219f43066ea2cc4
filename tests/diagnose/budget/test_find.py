import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import python, spread_lengths, torchrun
from torch import nn

from seqbatch import BucketSampler, PadCollator, run_rnn
from seqbatch._diagnose.budget.costs import Costs
from seqbatch.bench import find_budget

LENGTHS = spread_lengths(1500)
MEMORY = 2_000_000


class Step:
    """Its batch is the lengths, and it takes the bytes that a function of their shape says."""

    def __init__(self, size, limit=np.inf):
        self.size = size
        self.limit = limit
        self.calls = 0

    def bytes_for(self, lengths):
        return int(self.size(len(lengths), *np.max(lengths, axis=0).reshape(-1).tolist()))

    def __call__(self, lengths):
        self.calls += 1
        if self.bytes_for(lengths) > self.limit:
            raise torch.OutOfMemoryError("out of memory")
        torch.empty(self.bytes_for(lengths), dtype=torch.uint8)


def attention(count, width):
    return 50_000 + count * (300 + 100 * width + width**2)


def find(step, lengths=LENGTHS, memory=MEMORY):
    return find_budget(list(lengths), step, memory=memory, lengths=lengths, collate_fn=list)


def heaviest(step, budget, **options):
    sampler = BucketSampler(
        budget.lengths, max_tokens=budget.max_tokens, cost=budget.cost, **options
    )
    return max(step.bytes_for(budget.lengths[batch]) for _ in range(3) for batch in sampler)


@settings(max_examples=25)
@given(
    st.sampled_from([0, 10_000, 700_000]),
    st.sampled_from([0, 500, 20_000]),
    st.sampled_from([30, 200, 900]),
    st.sampled_from([0, 0.05, 1]),
    st.integers(0, 5),
)
def test_epochs_fit_the_memory_and_nearly_fill_it(fixed, constant, linear, quadratic, seed):
    step = Step(lambda count, n: fixed + count * (constant + linear * n + quadratic * n**2))
    budget = find(step, np.minimum(spread_lengths(1500, seed), 600))
    assert step.calls <= 40
    assert 0.85 * MEMORY < heaviest(step, budget) <= MEMORY
    assert 0.85 * MEMORY < budget.peak_memory <= MEMORY
    assert budget.notes == []


@pytest.mark.parametrize(
    "size",
    [
        lambda count, n: count * max(100 * n, 2 * n**2),
        lambda count, n: count * 3000 * n**0.5,
        lambda count, n: count * 200 * n + 400 * count**2,
        lambda count, n: count * (100 * n + n**3 / 400),
        lambda count, n: count * 10_000,
        lambda count, n: count * 200 * n + 2 * n**2,
    ],
    ids=["two peaks", "concave", "contrastive", "cubic", "only the count", "one shared mask"],
)
def test_memory_that_no_cost_describes_still_fits(size):
    step = Step(size)
    budget = find(step)
    assert heaviest(step, budget) <= MEMORY
    assert heaviest(step, budget, num_buckets=1) <= MEMORY
    assert heaviest(step, budget) > 0.7 * MEMORY or "takes only" in budget.notes[0]


def test_running_out_of_memory_is_a_measurement():
    step = Step(attention, limit=0.6 * MEMORY)
    budget = find(step)
    assert 0.3 * MEMORY < heaviest(step, budget) <= step.limit
    assert "larger batches did not fit" in budget.notes[0]


def test_pairs_get_a_cap_for_each_column_that_holds_with_both_at_their_longest():
    step = Step(
        lambda count, source, target: count * (50 * source + 400 * target + source * target)
    )
    budget = find(step, np.stack([LENGTHS, LENGTHS[::-1] // 3], axis=1))
    assert step.calls <= 40
    assert (budget.cost, len(budget.max_tokens)) == (None, 2)
    assert 0.5 * MEMORY < heaviest(step, budget, num_buckets=1) <= MEMORY
    assert heaviest(step, budget) <= MEMORY


def test_the_printed_line_and_a_pickle_give_the_same_batches():
    budget = find(Step(attention))
    assert budget.cost(np.array([0, 100])) == pytest.approx([3, 203], rel=0.01)
    printed = eval(str(budget).splitlines()[-1], {**globals(), "budget": budget})
    copy = pickle.loads(pickle.dumps(budget))
    assert list(printed) == list(
        BucketSampler(copy.lengths, max_tokens=copy.max_tokens, cost=copy.cost)
    )


def test_lengths_may_be_seconds():
    step = Step(lambda count, seconds: attention(count, 100 * seconds))
    assert 0.85 * MEMORY < heaviest(step, find(step, LENGTHS / 100)) <= MEMORY


@pytest.mark.parametrize("lengths", [[5], [0, 0, 0], [0, 3, 9], [7] * 20])
def test_a_small_dataset_fits_in_one_batch(lengths):
    budget = find(Step(attention), lengths)
    assert len(BucketSampler(lengths, max_tokens=budget.max_tokens, cost=budget.cost)) == 1
    assert "All samples fit in one batch" in str(budget)


def test_a_sample_that_is_too_long_alone_says_which_lengths_fit():
    fitting = max(n for n in LENGTHS if attention(1, n) <= 150_000)
    with pytest.raises(
        ValueError, match=f"sample {LENGTHS.argmax()},.*Lengths up to {fitting} fit"
    ):
        find(Step(attention), memory=150_000)
    with pytest.raises(ValueError, match="No sample fits"):
        find(Step(attention), memory=1000)
    with pytest.raises(ValueError, match=r"alone runs out of memory\. No sample fits"):
        find(Step(attention, limit=0))


def test_a_step_that_takes_no_memory_is_refused():
    with pytest.raises(ValueError, match="step takes no memory"):
        find_budget([np.ones(3), np.ones(9)], lambda batch: None, memory=MEMORY)


@pytest.mark.slow
def test_the_search_prints_nothing():
    code = "import seqbatch; seqbatch.bench.find_budget([[1], [2, 3]], sum_of, memory=1e6)"
    assert python("-c", f"sum_of = lambda batch: batch.data.sum(); {code}").stderr == ""


def test_a_cpu_has_no_default_memory():
    with pytest.raises(ValueError, match="memory has no default"):
        find(Step(attention), memory=None)


def test_the_steps_own_error_arrives_with_the_batchs_shape():
    with pytest.raises(KeyError) as caught:
        find_budget([np.ones((3, 4)), np.ones((9, 4))], lambda _: {}["ids"], memory=MEMORY)
    assert "(2, 9, 4)" in str(getattr(caught.value, "__notes__", caught.value.args))


def test_what_stays_between_steps_is_not_counted():
    model = nn.Linear(500, 500)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step(batch):
        optimizer.zero_grad(set_to_none=False)
        model(batch.data).sum().backward()
        optimizer.step()

    dataset = [np.ones((1 + n % 9, 500), np.float32) for n in range(300)]
    # The weights, their gradient and their momentum take a million bytes each.
    assert find_budget(dataset, step, memory=2_000_000).max_tokens > 100


def test_an_optimizers_state_is_not_counted_in_the_step_that_makes_it():
    def budget_with(skipped):
        inner = Step(attention)
        state = []

        def step(batch):
            inner(batch)
            if inner.calls == skipped + 1:
                state.append(torch.empty(2 * MEMORY, dtype=torch.uint8))

        return str(find(step))

    assert {budget_with(skipped) for skipped in range(1, 14)} == {str(find(Step(attention)))}


def rounding_up(round_up):
    return lambda samples: torch.zeros(len(samples), round_up(max(map(len, samples))))


@pytest.mark.parametrize(
    ("collate", "unit"),
    [
        (PadCollator(multiple_of=64, output="tensor"), 1),
        (PadCollator(multiple_of=8, output="tensor"), 1),
        (PadCollator(multiple_of=64, output="tensor"), 0.01),
        (rounding_up(lambda n: 1 << n.bit_length()), 1),
        (rounding_up(lambda n: -(-(n + 2) // 100) * 100), 1),
    ],
    ids=["64", "8", "seconds", "powers of two", "two more tokens"],
)
@pytest.mark.parametrize("quadratic", [0, 1])
def test_the_budget_holds_where_the_collator_rounds_widths_up(collate, unit, quadratic):
    def size(batch):
        return batch.numel() * (200 + quadratic * batch.shape[1])

    def step(batch):
        torch.empty(size(batch) - batch.nbytes, dtype=torch.uint8)

    lengths = np.minimum(LENGTHS, 600)
    dataset = [np.ones(length, np.float32) for length in lengths]
    budget = find_budget(dataset, step, memory=MEMORY, lengths=lengths * unit, collate_fn=collate)
    # A sample may be the longest in a batch that is as full as its own cost allows.
    counts = budget.max_tokens // budget.cost(budget.lengths)
    counts = np.minimum(counts, np.searchsorted(np.sort(lengths), lengths, "right"))
    longest = dict(zip(lengths.tolist(), counts.astype(int).tolist(), strict=True))
    sizes = [size(collate([np.ones(length)] * count)) for length, count in longest.items()]
    assert 0.85 * MEMORY < max(sizes) <= MEMORY


def test_a_collators_few_widths_are_all_tried():
    def size(count, width):
        return count * width * (200 + width)

    def step(batch):
        torch.empty(size(*batch.shape) - batch.nbytes, dtype=torch.uint8)

    lengths = np.minimum(np.random.default_rng(3).lognormal(4.5, 1, 3000).astype(int) + 1, 600)
    dataset = [np.ones(length, np.float32) for length in lengths]
    collate = PadCollator(multiple_of=128, output="tensor")
    budget = find_budget(dataset, step, memory=8e6, collate_fn=collate)
    sampler = BucketSampler(lengths, max_tokens=budget.max_tokens, cost=budget.cost)
    widths = -(-lengths // 128) * 128
    assert max(size(len(batch), widths[batch].max()) for batch in sampler) <= 8e6


def test_batch_norm_never_gets_one_sample_where_two_fit():
    norm = nn.BatchNorm1d(8)
    dataset = [np.ones((length, 8), np.float32) for length in LENGTHS]
    assert find_budget(dataset, lambda batch: norm((2 * batch.data).sum(1)), memory=2e5).notes == []


def test_the_memory_of_our_kernel_is_counted(needs_numba):
    lstm = nn.LSTM(4, 32)
    dataset = [np.ones((length, 4), np.float32) for length in LENGTHS]

    def step(batch):
        run_rnn(lstm, batch, route="native")[0].data.sum().backward()

    budget = find_budget(dataset, step, memory=4_000_000)
    sampler = BucketSampler(
        LENGTHS, max_tokens=budget.max_tokens, cost=budget.cost, heaviest_first=True
    )
    batch = PadCollator()([dataset[index] for index in next(iter(sampler))])
    tracemalloc.start()
    step(batch)
    from_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2_000_000 < from_numpy < 4_000_000


@pytest.mark.slow
def test_all_ranks_get_one_budget_or_all_fail():
    torchrun(2, Path(__file__).parent / "job_ranks.py")


def test_a_pairs_caps_are_rounded_down_to_stay_within_the_budget():
    assert Costs(longest=(10.0, 7.0)).max_tokens(2.55) == (25, 17)
