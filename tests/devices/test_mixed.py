"""Calls that have some of their tensors on a device, and some on the host."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from recurrent import batch_of
from support import NO_GPU
from torch import nn

import seqbatch
from seqbatch import Padded, hf, masked_mean, run_layers, run_rnn, to_device
from seqbatch._base.random_state import random_state
from seqbatch._nn import modes
from seqbatch.bench import benchmark


@pytest.mark.parametrize(
    "helper",
    [
        *(seqbatch.masked_mean, seqbatch.last_step, seqbatch.masked_max, seqbatch.masked_softmax),
        lambda batch: seqbatch.masked_loss(nn.MSELoss(), batch.data.sin(), batch),
        lambda batch: run_layers(nn.MaxPool1d(3, 2, 1), batch.transpose(1, 2)),
        lambda batch: batch.slice(1),
    ],
)
def test_a_host_batch_takes_data_from_a_device(helper, accelerator, waits):
    batch = batch_of([4, 2])
    mixed = batch.with_data(batch.data.to(accelerator))
    with waits(0):
        found = helper(mixed)
    torch.testing.assert_close(to_device(found, "cpu"), helper(batch))


def test_our_loaders_work_under_a_default_device(device):
    samples = [torch.randn(length, 2) for length in range(1, 9)]
    model = nn.LSTM(2, 2, bidirectional=True, batch_first=True).to(device)
    with device:
        means = seqbatch.map_batches(masked_mean, samples, device=device)
        result = benchmark(samples, masked_mean, batch_size=2, seconds=0.1)
        leaking = seqbatch.check_padding(model, samples, forward=lambda x: model(x.data)[0])
        exact = seqbatch.check_padding(model, samples, forward=lambda x: run_rnn(model, x)[0])
    torch.testing.assert_close(means, [sample.mean(dim=0) for sample in samples])
    assert result.recommended.samples_per_second > 0
    assert (leaking.ok, exact.ok, exact.complete) == (False, True, True)


@pytest.mark.parametrize("extra", [{}, {"position_ids": [0, 1, 0]}, {"seq_lengths": [1, 2]}])
def test_the_flat_collator_takes_tensors_on_a_device(device, extra):
    samples = [{"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1], **extra}] * 2
    moved = [{name: torch.tensor(v, device=device) for name, v in one.items()} for one in samples]
    found = hf.FlatCollator()(moved)
    assert {v.device.type for v in found.values() if torch.is_tensor(v)} == {device.type}
    torch.testing.assert_close(to_device(found, "cpu"), hf.FlatCollator()(samples))


def test_cpu_brings_a_batch_back_with_one_wait(accelerator, waits):
    batch = batch_of([4, 2])
    moved = batch.to(accelerator)
    with waits(1):
        back = moved.cpu()
    torch.testing.assert_close(back, batch)


@pytest.mark.parametrize(("given", "meant"), [(None, "cuda"), (1, "cuda:1"), ("cuda:2", "cuda:2")])
def test_cuda_names_its_device(given, meant):
    with mock.patch.object(Padded, "to") as to:
        batch_of([1]).cuda(given, True)
    to.assert_called_once_with(meant, non_blocking=True)


def test_record_stream_reaches_each_tensor_on_a_device():
    parts = [mock.Mock(is_cpu=is_cpu) for is_cpu in (False, True, False)]
    Padded(*parts).record_stream("stream")
    assert [part.record_stream.call_count for part in parts] == [1, 0, 1]


def test_check_padding_watches_and_restores_the_generator_of_the_models_device(monkeypatch):
    states = [torch.zeros(1)]
    generator = SimpleNamespace(
        get_rng_state=lambda device: states[-1],
        set_rng_state=lambda state, device: states.append(state),
    )
    monkeypatch.setattr(torch, "meta", generator, raising=False)
    model = nn.Linear(1, 1, device="meta")
    before = random_state(model)
    with modes.left_as_found(model):
        states.append(torch.ones(1))
        assert random_state(model) != before
    assert random_state(model) == before


def test_a_cuda_graph_gets_no_remembered_layout(accelerator, monkeypatch, waits):
    layers = nn.Conv1d(3, 3, 3, 2, 1).to(accelerator)
    rnn = nn.GRU(3, 2).to(accelerator)
    batch, other = (batch_of(lengths).to(accelerator) for lengths in ([4, 2], [1, 4]))

    def model(batch):
        return run_rnn(rnn, run_layers(layers, batch.transpose(1, 2)).transpose(1, 2))

    expected = model(other)
    for target, source in zip(batch, other, strict=True):
        target.data.copy_(source)  # unnoticed, as in a replay
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with waits(0):
        found = model(batch)
    with pytest.raises(RuntimeError, match="outside the graph"):
        batch.slice(1)
    monkeypatch.undo()
    torch.testing.assert_close(found, expected)


@NO_GPU
@pytest.mark.gpu
@torch.no_grad()
def test_a_replayed_cuda_graph_follows_the_mask():
    layers = nn.Sequential(nn.Conv1d(3, 4, 3, 2, 1), nn.GroupNorm(2, 4)).cuda()
    static, other = (batch_of(lengths).cuda() for lengths in ([6, 2], [3, 6]))

    def model(batch):
        return masked_mean(run_layers(layers, batch.transpose(1, 2)))

    expected = model(other)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = model(static)
    for target, source in zip(static, other, strict=True):
        target.copy_(source)
    graph.replay()
    torch.testing.assert_close(found, expected)
