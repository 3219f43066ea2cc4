"""`find_budget` and `benchmark`, on an accelerator whose memory is limited."""

from itertools import count

import numpy as np
import pytest
import simulated_device
import torch
from support import spread_lengths

from seqbatch import BucketSampler, PadCollator
from seqbatch.bench import benchmark, find_budget

MIB = 2**20
DATASET = [np.ones((length, 8), np.float32) for length in spread_lengths(600)]


@pytest.fixture
def limit(accelerator, monkeypatch):
    """The bytes that may be allocated, beyond those in use."""
    if accelerator.type != "cuda":
        for name, function in simulated_device.memory.as_torch_functions().items():
            monkeypatch.setattr(torch.accelerator, name, function, raising=False)
        monkeypatch.setattr(
            simulated_device.memory, "limit", simulated_device.memory.used + 64 * MIB
        )
        yield 64 * MIB
        return
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 512 * MIB) / total)
    yield 512 * MIB
    torch.cuda.set_per_process_memory_fraction(1.0)


def stepper(accelerator, limit):
    def step(batch):
        data = batch.data.to(accelerator)
        return data.repeat(1, 1, limit // MIB).exp()

    return step


def peak_of_an_epoch(step, budget):
    sampler = BucketSampler(budget.lengths, max_tokens=budget.max_tokens, cost=budget.cost)
    api = torch.cuda if torch.cuda.is_available() else torch.accelerator
    api.reset_peak_memory_stats(0)
    for batch in sampler:
        step(PadCollator()([DATASET[index] for index in batch]))
    return api.max_memory_allocated(0) - api.memory_allocated(0)


def test_a_budget_fills_the_memory_that_is_given(accelerator, limit):
    step = stepper(accelerator, limit)
    budget = find_budget(DATASET, step, memory=limit / 2)
    assert 0.85 * limit / 2 < peak_of_an_epoch(step, budget) <= limit / 2


@pytest.mark.parametrize("memory", [None, 2**40])
def test_a_budget_never_runs_out_of_memory(accelerator, limit, memory):
    step = stepper(accelerator, limit)
    budget = find_budget(DATASET, step, memory=memory)
    is_known = memory is None and accelerator.type != "cuda"  # CUDA's free memory ignores a limit
    least, most = (0.85 * 0.9, 0.9) if is_known else (0.4, 1)
    assert least * limit < peak_of_an_epoch(step, budget) <= most * limit


def test_a_step_on_the_cpu_is_measured_there(accelerator, limit):
    other_model = torch.ones(100, device=accelerator)
    budget = find_budget(DATASET, stepper("cpu", MIB), memory=MIB)
    assert 0.85 * MIB < budget.peak_memory <= MIB
    del other_model


def test_a_rows_peak_is_its_own(accelerator, limit):
    model = torch.ones(100, device=accelerator)
    torch.ones(limit // 2, dtype=torch.uint8, device=accelerator)
    api = torch.cuda if accelerator.type == "cuda" else torch.accelerator
    before = api.memory_allocated(0)
    result = benchmark(
        DATASET, lambda batch: batch.to(model.device).data + 1, batch_size=4, seconds=0.2
    )
    assert all(0 < row.peak_memory - before < limit // 8 for row in result.rows)


@pytest.mark.parametrize("skipped", [12, 24])
def test_the_default_leaves_room_for_a_state_that_is_made_late(accelerator, limit, skipped):
    if accelerator.type == "cuda":
        pytest.skip("CUDA's free memory ignores a limit")
    inner = stepper(accelerator, limit)
    calls = count()
    state = []

    def step(batch):
        inner(batch)
        if next(calls) >= skipped and not state:  # as when GradScaler skips the first steps
            state.append(torch.empty(limit // 2, dtype=torch.uint8, device=accelerator))

    budget = find_budget(DATASET, step)
    assert state
    assert 0.8 * 0.45 * limit < peak_of_an_epoch(step, budget) <= 0.45 * limit


def test_an_accelerator_that_reports_no_memory_is_refused_only_if_the_step_uses_it(accelerator):
    if accelerator.type == "cuda":
        pytest.skip("CUDA reports its memory")
    assert 0.85 * MIB < find_budget(DATASET, stepper("cpu", MIB), memory=MIB).peak_memory <= MIB
    for memory in (MIB, None):
        with pytest.raises(ValueError, match=r"step runs on sim, .*heaviest_first=True"):
            find_budget(DATASET, stepper(accelerator, MIB), memory=memory)
