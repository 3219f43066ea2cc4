"""Each way in which torch runs dropout or batch norm is seen, and only in training mode."""

import pytest
import torch
from recurrent import batch_of
from support import NO_JIT
from torch import nn
from torch.nn import functional

from seqbatch import run_layers, run_rnn
from seqbatch._frameworks.torch_training import call_in_evaluation


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, self.training)


def on_data(layer, batch):
    return layer(batch.data)


def attend(x, training):
    return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * training)


def by_route(route):
    return lambda rnn, batch: run_rnn(rnn, batch, route=route)


def in_layers(route, turn=lambda batch: batch):
    return lambda layer, batch: run_layers(nn.Sequential(layer), turn(batch), route=route)


def time_last(batch):
    return batch.transpose(1, 2)


def learning_instance_norm():
    return nn.InstanceNorm1d(3, track_running_stats=True)


LAYERS = {
    "dropout": (nn.Dropout, on_data),
    "channel dropout": (nn.Dropout1d, on_data),
    "alpha dropout": (nn.AlphaDropout, on_data),
    "functional": (lambda: Calls(lambda x, on: functional.dropout(x, training=on)), on_data),
    "operator": (lambda: Calls(lambda x, on: torch.ops.aten.dropout.default(x, 0.5, on)), on_data),
    "attention": (lambda: Calls(attend), on_data),
    "heads": (lambda: nn.MultiheadAttention(3, 1, 0.5), lambda layer, x: layer(*[x.data] * 3)),
    "batch norm": (lambda: nn.BatchNorm1d(3), on_data),
    "instance norm": (learning_instance_norm, on_data),
    "instance norm, padded": (learning_instance_norm, in_layers("padded", time_last)),
    "instance norm, rows": (learning_instance_norm, in_layers("rows", time_last)),
    "batch norm, rows": (lambda: nn.BatchNorm1d(3), in_layers("rows", time_last)),
    "dropout, rows": (nn.Dropout, in_layers("rows")),
    "recurrent, rows": (lambda: nn.GRU(3, 2, 2, dropout=0.5, batch_first=True), in_layers("rows")),
    "encoder, rows": (lambda: nn.TransformerEncoderLayer(3, 1, 4), in_layers("rows")),
    "run_layers": (lambda: nn.BatchNorm1d(3), lambda n, x: run_layers(n, x.transpose(1, 2))),
    "encoder": (lambda: nn.TransformerEncoderLayer(3, 1, 4), run_layers),
    "recurrent": (lambda: nn.GRU(3, 2, 2, dropout=0.5), on_data),
    "dense": (lambda: nn.LSTM(3, 2, 2, dropout=0.5), by_route("dense")),
    "packed": (lambda: nn.LSTM(3, 2, 2, dropout=0.5), by_route("packed")),
    "compiled": (lambda: torch.compile(nn.Dropout(), backend="eager", fullgraph=True), on_data),
    "scripted": pytest.param(
        lambda: torch.jit.script(nn.Sequential(nn.BatchNorm1d(3))),
        on_data,
        marks=[NO_JIT, pytest.mark.filterwarnings("ignore")],
    ),
}


@pytest.mark.parametrize(("make", "run"), LAYERS.values(), ids=LAYERS)
def test_training_mode_is_refused_before_anything_is_learned(make, run):
    layer = make()
    batch = batch_of([3, 2]).with_data(torch.randn(2, 3, 3))
    with pytest.raises(RuntimeError, match=r"model\.eval\(\).*allow_training=True"):
        call_in_evaluation(lambda x: run(layer, x), batch)
    assert not any(value.any() for name, value in layer.named_buffers() if "mean" in name)
    layer.eval()
    torch.testing.assert_close(
        call_in_evaluation(lambda x: run(layer, x), batch), run(layer, batch)
    )


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.Dropout(0), nn.LSTM(3, 2, 2), nn.InstanceNorm1d(3), nn.GroupNorm(1, 3)),
        Calls(lambda x, _: functional.batch_norm(x[:1], None, None, training=True)),
        nn.TransformerEncoderLayer(3, 1, 4, dropout=0),
    ],
)
def test_a_layer_that_does_the_same_in_either_mode_may_run(layer):
    x = torch.randn(2, 3, 3)
    torch.testing.assert_close(call_in_evaluation(layer, x), layer(x))


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.SyncBatchNorm])
@pytest.mark.parametrize(
    "run", [on_data, in_layers("padded", time_last), in_layers("rows", time_last)]
)
def test_batch_norm_without_running_statistics_is_refused_in_either_mode(kind, run):
    layer = kind(3, track_running_stats=False).eval()
    batch = batch_of([3, 2]).with_data(torch.randn(2, 3, 3))
    with pytest.raises(RuntimeError, match=r"without running statistics.*allow_training=True"):
        call_in_evaluation(lambda x: run(layer, x), batch)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_an_encoder_keeps_the_zeros_of_its_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()

    def encode(batch):
        return encoder(batch.data, src_key_padding_mask=batch.padding_mask)

    batch = batch_of([3, 2]).with_data(torch.randn(2, 3, 4))
    assert torch.equal(call_in_evaluation(encode, batch), encode(batch))


@NO_JIT
def test_scripted_modules_are_left_as_they_were_after_an_error():
    with pytest.raises(RuntimeError):
        call_in_evaluation(nn.Dropout(), torch.ones(1))
    assert "__call__" not in vars(torch.jit.ScriptModule)
