import logging
import sys
from dataclasses import replace
from functools import cache
from itertools import accumulate, count, cycle, pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from support import NO_GPU

from seqbatch import BucketSampler
from seqbatch.bench import benchmark

LENGTHS = np.random.default_rng(0).lognormal(3.5, 0.9, 1000).astype(int) + 1
SIZES = [16, 32, 64, 125, 250, 500]


@pytest.fixture
def clock(monkeypatch):
    """Only the tests' datasets and steps spend time on it."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("seqbatch._diagnose.bench.timing.time", clock)
    return clock


@pytest.fixture
def run(clock):
    def run(cost, noise=lambda: 1, *, lengths=LENGTHS, loading=0, sample_cost=None, **options):
        def collate(batch):
            clock.now += loading * len(batch)
            return batch

        def step(batch):
            clock.now += cost(batch) * noise()

        options = {"batch_size": None if "max_tokens" in options else 16, "seconds": 5, **options}
        return benchmark(
            list(lengths), step, lengths=lengths, collate_fn=collate, cost=sample_cost, **options
        )

    return run


def padded(batch):
    return 2e-3 + 1e-5 * len(batch) * max(batch)


def cliff(batch):
    return padded(batch) * (4 if max(batch) > 120 else 1)


@cache
def true_speed(cost, size, **caps):
    sampler = BucketSampler(LENGTHS, bucket_size=size, **(caps or {"batch_size": 16}))
    batches = [batch for _ in range(12) for batch in sampler]
    return 12 * len(LENGTHS) / sum(cost(LENGTHS[batch]) for batch in batches)


def true_speedups(cost, result):
    speeds = np.array([true_speed(cost, row.bucket_size) for row in result.rows])
    return speeds / speeds[-1]


def stalls(seed):
    rng = np.random.default_rng(seed)
    return lambda: 10 if rng.random() < 1 / 8 else 1


def jitter(seed, size):
    rng = np.random.default_rng(seed)
    return lambda: rng.lognormal(-(size**2) / 2, size)


def noted(result, words):
    return any(words in note for note in result.notes)


@pytest.mark.parametrize("caps", [{"batch_size": 16}, {"max_tokens": 2500}])
def test_a_few_batches_predict_whole_epochs(run, clock, caps):
    result = run(padded, loading=1e-4, bucket_sizes=[64, 500], seconds=3, **caps)
    assert clock.now == pytest.approx(3, rel=0.05)
    assert [row.bucket_size for row in result.rows] == [64, 500, 1000]
    for row in result.rows:
        epoch = 1000 / true_speed(padded, row.bucket_size, **caps) + 0.1
        assert row.samples_per_second == pytest.approx(1000 / epoch, rel=0.01)
        assert row.tokens_per_second == pytest.approx(LENGTHS.sum() / epoch, rel=0.01)
        assert row.data_wait == pytest.approx(0.1 / epoch, rel=0.2)
        assert row.speedup == row.samples_per_second / result.rows[-1].samples_per_second
    assert result.notes == []


def test_stalls_change_neither_the_speedups_nor_the_advice(run):
    calm, steps = run(padded), count()
    for noise in (stalls(0), stalls(1), stalls(2), lambda: 1 if next(steps) % 8 else 10):
        result = run(padded, noise)
        speedups = [row.speedup for row in result.rows]
        assert speedups == pytest.approx(true_speedups(padded, result), rel=0.02)
        assert result.recommended.bucket_size == calm.recommended.bucket_size
        assert noted(result, "stalls")
        assert not noted(result, "own timings")


def test_the_truth_is_within_two_spreads_in_nine_runs_of_ten(run):
    errors = np.array(
        [
            (row.samples_per_second - true_speed(padded, row.bucket_size)) / row.spread
            for seed in range(20)
            for row in run(padded, jitter(seed, 0.15), bucket_sizes=[64], seconds=1).rows
        ]
    )
    assert np.mean(abs(errors) <= 2) >= 0.9
    assert errors.std() > 0.4  # nor is it wider than it need be


def test_a_step_that_ignores_its_batch_gets_plain_shuffling(run, clock):
    for noise in (lambda: 1, jitter(0, 0.1), stalls(0), lambda: 1 + clock.now / 10):
        result = run(lambda _: 0.01, noise)
        assert all(row.speedup == pytest.approx(1, abs=0.025) for row in result.rows)
        assert result.recommended.bucket_size == 1000
        assert noted(result, "gains nothing for this step, as its time hardly depends")


@pytest.mark.parametrize("noise", [lambda: 1, stalls(0)])
def test_a_cliff_is_reported_from_the_rows_own_timings(run, noise):
    result = run(cliff, noise, bucket_sizes=SIZES, seconds=20)
    speedups = [row.speedup for row in result.rows]
    assert speedups == pytest.approx(true_speedups(cliff, result), rel=0.05)
    assert noted(result, "own timings")


def compiling(delay, most=np.inf):
    """Each of the first `most` shapes takes that many seconds more at its first step."""
    seen = set()

    def cost(batch):
        is_new = (len(batch), max(batch)) not in seen and len(seen) < most
        seen.add((len(batch), max(batch)))
        return padded(batch) + delay * is_new

    return cost


@pytest.mark.parametrize("delay", [0.1, 1])
def test_where_a_new_shape_is_slow_the_figures_are_those_of_warm_steps(run, clock, delay):
    result = run(compiling(delay), bucket_sizes=[32, 125], seconds=30)
    assert clock.now < 40
    for row in result.rows:
        assert row.samples_per_second == pytest.approx(
            true_speed(padded, row.bucket_size), rel=0.01
        )
        assert noted(result, f"{row.shapes * delay:.1f} s for {row.bucket_size:,}")
    assert noted(result, "shapes=")
    assert not noted(result, "stalls")


def test_a_small_cost_for_each_new_shape_is_left_out_without_a_note(run):
    result = run(compiling(2e-3), bucket_sizes=[32], seconds=3)
    assert result.rows[0].speedup == pytest.approx(true_speedups(padded, result)[0], rel=0.01)
    assert not noted(result, "shapes=")


def test_the_error_allows_for_a_machine_that_slows_some_work_more(run, clock):
    def cost(batch):
        return 2e-3 + (padded(batch) - 2e-3) * (1 + 0.03 * clock.now)

    result = run(cost, bucket_sizes=[32])
    row = result.rows[0]
    assert 0.02 < row.speedup_spread / row.speedup < 0.05


def test_a_compiler_that_gives_up_after_eight_shapes_is_noted(run):
    assert noted(run(compiling(1, most=8), seconds=30), "shapes=")


def test_a_compiler_that_is_done_after_two_shapes_changes_nothing(run):
    result = run(compiling(1, most=2))
    assert result.notes == []
    assert [row.speedup for row in result.rows] == pytest.approx(
        true_speedups(padded, result), rel=0.01
    )


def test_noise_is_not_taken_for_slow_shapes(run):
    for noise in [*map(stalls, range(8)), *(jitter(seed, 0.4) for seed in range(8))]:
        assert not noted(run(padded, noise, bucket_sizes=[64], seconds=0.5), "shapes=")


def test_a_row_counts_the_shapes_of_its_epoch(run):
    for row in run(padded, max_tokens=2500, bucket_sizes=[64], seconds=0.1).rows:
        sampler = BucketSampler(LENGTHS, max_tokens=2500, bucket_size=row.bucket_size)
        assert row.shapes == len({(len(batch), LENGTHS[batch].max()) for batch in sampler})


def test_a_speedups_error_covers_the_truth_in_nine_runs_of_ten(run):
    errors = []
    for seed in range(20):
        result = run(padded, jitter(seed, 0.15), bucket_sizes=[64], seconds=1)
        row, plain = result.rows
        assert plain.speedup_spread == 0
        errors.append((row.speedup - true_speedups(padded, result)[0]) / row.speedup_spread)
    assert np.mean(np.abs(errors) <= 2) >= 0.9
    assert np.std(errors) > 0.4


def test_a_machine_that_slows_down_makes_speeds_unsure_but_not_speedups(run, clock):
    noise = jitter(0, 0.1)
    row, _ = run(padded, lambda: noise() * (1 + clock.now), bucket_sizes=[64]).rows
    assert row.spread / row.samples_per_second > 0.25
    assert row.speedup_spread / row.speedup < 0.06


def test_a_cost_shapes_the_batches_and_the_line_to_paste(run):
    def cost(n):
        return n + n**2 / 500

    seen = []
    options = {"max_tokens": 3000, "bucket_sizes": [64], "seconds": 20}
    result = run(lambda batch: seen.append(batch) or 0.1, sample_cost=cost, **options)
    assert max(len(batch) * cost(max(batch)) for batch in seen) <= 3000
    sampler = eval(str(result).splitlines()[-1], {**globals(), "result": result, "cost": cost})
    assert len(sampler) == result.recommended.batches
    with pytest.raises(ValueError, match="has cost"):
        run(padded, sample_cost=lambda n: 100 * n, **options)


@pytest.mark.parametrize(
    ("waits", "is_told"),
    [([2e-4], False), ([3e-5] * 999 + [5e-3], False), ([3e-5] * 30 + [5e-3], True)],
    ids=["slow to wake", "a rare stall", "a core is taken"],
)
def test_threads_that_wait_for_cores_are_noted(run, monkeypatch, waits, is_told):
    monkeypatch.setattr(
        "seqbatch._diagnose.bench.advice.perf_counter", accumulate(cycle(waits)).__next__
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert noted(run(padded, seconds=0.5), "lower OMP_NUM_THREADS") == is_told


def test_the_progress_bar_counts_the_seconds_and_guesses_none(run, capsys):
    run(padded, seconds=15)
    shown = capsys.readouterr().err
    assert "0 of 15 s" in shown
    assert "<" not in shown


def test_a_run_that_cannot_tell_the_rows_apart_gives_the_default(run):
    result = run(lambda _: 0.01, jitter(0, 0.4), seconds=0.3)
    assert result.recommended.bucket_size == 125
    assert noted(result, "to tell the best rows apart")
    assert noted(result, "noisy: steps of one size varied")
    assert "as the row nearest the default" in str(result)
    assert replace(result, source="mine").recommended is result.recommended


def test_slow_loading_is_named(run):
    assert noted(run(padded, loading=2e-3), "Loading is the bottleneck")


def test_odd_cases_give_a_table(run, clock):
    one, equal = run(padded, lengths=[5], seconds=0.1), run(padded, lengths=[5] * 200, seconds=0.5)
    assert one.recommended.speedup == 1
    assert noted(one, "nothing to compare")
    assert equal.recommended.bucket_size == 200
    assert noted(equal, "no padding on these lengths")
    assert run(padded, lengths=[0] * 40, seconds=0.1).recommended.speedup == pytest.approx(1)

    clock.now = 0
    slow = run(lambda _: 60, seconds=1)
    assert clock.now <= 60 * 13
    assert noted(slow, "too short")


def test_the_rows_are_about_twice_apart_and_twelve_at_most(run):
    sizes = [row.bucket_size for row in run(padded, seconds=0.1).rows]
    assert (sizes[0], sizes[-1]) == (16, 1000)
    assert 125 in sizes
    assert all(1.6 < after / before < 2.5 for before, after in pairwise(sizes))
    assert len(run(padded, lengths=np.arange(20_000), batch_size=2, seconds=0.1).rows) == 12


@pytest.mark.parametrize(
    "fails",
    [lambda batch: len(batch) * max(batch) ** 2 > 8e6, lambda batch: len(batch) > 150],
    ids=["longest", "most numerous"],
)
def test_the_batches_most_likely_to_run_out_of_memory_are_tried(run, fails):
    def cost(batch):
        if fails(batch):
            raise MemoryError
        return 1

    options = {"lengths": [*LENGTHS, 2900], "max_tokens": 3000, "bucket_sizes": [64], "seconds": 1}
    if fails([2900]):
        with pytest.raises(MemoryError, match="Every bucket size"):
            run(cost, **options)
    else:
        assert [row.out_of_memory for row in run(cost, **options).rows] == [True, False]


@pytest.mark.parametrize(("oversize", "samples"), [("skip", 1000), ("alone", 1001)])
def test_the_line_to_paste_works_as_printed(run, recwarn, caplog, oversize, samples):
    options = {"lengths": [*LENGTHS, 9000], "max_tokens": 3000, "bucket_sizes": [64]}
    with pytest.raises(ValueError, match="oversize="):
        run(padded, **options)
    caplog.set_level(logging.INFO, "seqbatch")
    result = run(lambda batch: 1e-3 * len(batch), oversize=oversize, **options)
    [told] = [*caplog.messages, *(str(warning.message) for warning in recwarn)]
    assert "sample 1000 has" in told
    assert result.recommended.samples_per_second == pytest.approx(1000)
    sampler = eval(str(result).splitlines()[-1], {**globals(), "result": result})
    assert sum(map(len, sampler)) == samples
    assert len(sampler) == result.recommended.batches


def test_fractional_lengths_are_not_called_tokens(run):
    assert "tokens" not in str(run(padded, lengths=LENGTHS / 7, seconds=0.1))


def test_pairs_have_terms_for_each_column(run):
    pairs = np.stack([LENGTHS, LENGTHS[::-1]], axis=1)

    def cost(batch):
        return padded(np.array(batch)[:, 1])

    result = run(cost, lengths=pairs, bucket_sizes=[64])
    sampler = BucketSampler(result.lengths, 16, bucket_size=64)
    seconds = sum(cost(pairs[batch]) for _ in range(12) for batch in sampler)
    assert result.rows[0].samples_per_second == pytest.approx(12_000 / seconds, rel=0.01)


def test_the_gpu_in_use_is_the_one_that_is_synchronised_and_read(run, monkeypatch):
    cuda = mock.Mock()
    cuda.device_count.return_value = 3
    cuda.memory_reserved = cuda.max_memory_allocated = lambda gpu: 512 * (gpu == 1)
    monkeypatch.setattr("seqbatch._base.accelerators.torch", SimpleNamespace(cuda=cuda))
    result = run(padded, bucket_sizes=[64], seconds=0.1)
    assert {call.args for call in cuda.synchronize.call_args_list} == {(1,)}
    assert [row.peak_memory for row in result.rows] == [512, 512]


@pytest.mark.parametrize("kind", ["xpu", "mps", "xla"])
def test_any_accelerator_is_waited_for(run, clock, monkeypatch, kind):
    queued = []

    def wait(*_, **__):
        clock.now += sum(queued)
        queued.clear()

    if kind == "xla":
        monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(sync=wait))
    else:
        api = mock.Mock(synchronize=wait, device_count=lambda: 1, max_memory_allocated=lambda _: 9)
        api.memory_reserved.side_effect = RuntimeError if kind == "mps" else None
        stand_in = SimpleNamespace(accelerator=api, cuda=SimpleNamespace(is_initialized=bool))
        monkeypatch.setattr("seqbatch._base.accelerators.torch", stand_in)
    row, _ = run(lambda batch: queued.append(padded(batch)) or 0, bucket_sizes=[64], seconds=1).rows
    assert row.samples_per_second == pytest.approx(true_speed(padded, 64), rel=0.01)
    assert row.peak_memory == (9 if kind == "xpu" else None)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_row_that_runs_out_of_memory_leaves_the_others(workers):
    def step(batch):
        if batch.lengths.max() > 2 * batch.lengths.min():
            raise torch.OutOfMemoryError("CUDA out of memory")

    dataset = [np.ones(50 + n) for n in range(160)]
    result = benchmark(
        dataset, step, batch_size=8, bucket_sizes=[8], seconds=0.2, num_workers=workers
    )
    assert [row.out_of_memory for row in result.rows] == [False, True]
    assert result.recommended is result.rows[0]
    assert "out of memory" in str(result)


@NO_GPU
@pytest.mark.gpu
def test_peak_memory_is_measured_on_cuda():
    dataset, gpu = [np.ones(1000 * n) for n in range(1, 9)], torch.cuda.device_count() - 1
    result = benchmark(dataset, lambda batch: batch.to(gpu).data.sum(), batch_size=2, seconds=0.1)
    assert all(row.peak_memory >= 64_000 for row in result.rows)


def test_other_errors_are_not_swallowed():
    with pytest.raises(ZeroDivisionError):
        benchmark([[1]], lambda _: 1 / 0, batch_size=1)
    with pytest.raises(ValueError, match="2 entries, but dataset has 1"):
        benchmark([[1]], print, lengths=[1, 2], batch_size=1)
