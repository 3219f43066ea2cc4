"""An exported model gives what the model gives, on shapes that the export has not seen."""

import pytest
import torch
from blocks import Block, convolution
from support import NO_EXPORT, NO_JIT
from torch import nn
from torch.nn import functional
from torch.utils import _pytree

from seqbatch import (
    Pad,
    Padded,
    last_step,
    masked_max,
    masked_mean,
    masked_softmax,
    run_layers,
    run_rnn,
    speed_up_rnns,
)

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, NO_EXPORT, pytest.mark.filterwarnings("ignore")]
NO_ONNX = pytest.mark.skipif(torch.__version__ < "2.9", reason="its default exporter is the old")

WITH_EMPTY_ROWS = ([7, 2, 0, 9, 3], [1], [30, 0])
WITH_LONG_ROWS = ([7, 4, 5, 9, 6], [20], [4, 4, 4, 4])


def batch_of(lengths, side="right"):
    return Pad(side=side, pad_value=float("nan"))([torch.randn(n, 4) for n in lengths])


class Model(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)
        self.eval()

    def forward(self, batch):
        return self.function(self, batch)


def of_layers(*layers):
    return Model(
        lambda self, batch: run_layers(self.layers, batch.transpose(1, 2)),
        layers=nn.Sequential(*layers),
    )


def in_onnx_runtime(model, lengths=(12, 8, 9)):
    """A function of a batch, and the names of the graph's operators."""
    axes = Padded({0: "rows", 1: "steps"}, {0: "rows"}, {0: "rows", 1: "steps"})
    example = batch_of(lengths)
    proto = torch.onnx.export(model, (example,), dynamic_shapes=[axes], verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())

    def run(batch):
        pairs = zip(session.get_inputs(), batch, strict=True)
        results = session.run(None, {given.name: part.numpy() for given, part in pairs})
        return [torch.from_numpy(result) for result in results]

    return run, [node.op_type for node in proto.graph.node]


def assert_same(run, model, some_lengths):
    for lengths in some_lengths:
        for side in ("right", "left"):
            batch = batch_of(lengths, side)
            expected = _pytree.tree_leaves(model(batch))
            torch.testing.assert_close(_pytree.tree_leaves(run(batch)), expected, atol=1e-5, rtol=0)


def twice(self, batch):
    """The second call has an initial state."""
    return run_rnn(self.rnn, batch, run_rnn(self.rnn, batch)[1])


@NO_ONNX
@pytest.mark.parametrize(
    "rnn",
    [
        nn.LSTM(4, 5, 2, bidirectional=True, dropout=0.5),
        nn.GRU(4, 5, 2, bidirectional=True, batch_first=True),
        nn.RNN(4, 5, 2, bidirectional=True, nonlinearity="relu"),
        nn.RNN(4, 5, bias=False),
    ],
    ids=str,
)
def test_a_recurrent_layer_becomes_the_operator_of_onnx(rnn):
    model = Model(twice, rnn=rnn)
    run, operators = in_onnx_runtime(model)
    assert operators.count(type(rnn).__name__) >= rnn.num_layers
    assert_same(run, model, WITH_EMPTY_ROWS)


@NO_ONNX
def test_sped_up_modules_and_the_pooling_helpers():
    def pool(self, batch):
        steps, _ = self.lstm(batch)
        time_first, _ = self.rnn(steps.data.transpose(0, 1))
        rebuilt = Padded.from_lengths(time_first.transpose(0, 1), batch.lengths)
        pooled = masked_mean(rebuilt), masked_max(steps), last_step(steps, bidirectional=True)
        return self.head(self.cell(pooled[0])), pooled, masked_softmax(steps).data

    parts = {"rnn": nn.RNN(6, 2), "cell": nn.GRUCell(2, 3), "head": nn.Linear(3, 2)}
    model = speed_up_rnns(Model(pool, lstm=nn.LSTM(4, 3, bidirectional=True), **parts))
    assert_same(in_onnx_runtime(model)[0], model, WITH_EMPTY_ROWS)


@NO_ONNX
@pytest.mark.parametrize("cause", ["proj_size", "hooks"])
def test_what_onnx_cannot_express_is_refused_by_name(cause):
    rnn = nn.LSTM(4, 5, proj_size=2 if cause == "proj_size" else 0)
    if cause == "hooks":
        rnn.register_forward_hook(lambda *_: None)
    with pytest.raises(torch.onnx.OnnxExporterError, match=rf"LSTM\(4, 5.*{cause}"):
        in_onnx_runtime(Model(twice, rnn=rnn))


@NO_ONNX
@pytest.mark.parametrize("model", [Model(twice, rnn=nn.GRU(4, 5)), of_layers(convolution())])
def test_an_example_of_one_row_is_refused_unless_the_rows_are_fixed(model):
    with pytest.raises(torch.onnx.OnnxExporterError, match="at least two rows"):
        in_onnx_runtime(model, [12])
    axes = Padded({1: "steps"}, None, {1: "steps"})
    program = torch.onnx.export(model, (batch_of([12]),), dynamic_shapes=[axes], verbose=False)
    batch = batch_of([5])
    torch.testing.assert_close([*program(batch)], _pytree.tree_leaves(model(batch)))


def with_sizes(self, x):
    start = x.new_zeros(1, x.size(0), 4)
    steps = self.gru(x.permute(2, 0, 1), start)[0].permute(1, 2, 0)
    causal = functional.conv1d(x, self.conv.weight, padding=2)[..., : x.size(2)]
    assert causal.shape == x.shape
    return (steps + causal) * x[:, :, -1, None] + x.std(2, keepdim=True)


@NO_ONNX
def test_the_padded_route_and_a_row_that_is_too_short_for_it():
    model = of_layers(
        Block(with_sizes, gru=nn.GRU(4, 4), conv=convolution()),
        nn.Conv1d(4, 4, 4, stride=2),
        nn.BatchNorm1d(4),
        nn.ConvTranspose1d(4, 4, 4, 2),
        nn.GroupNorm(2, 4),
        nn.MaxPool1d(3, 2, 1),
    )
    run, _ = in_onnx_runtime(model)
    assert_same(run, model, WITH_LONG_ROWS)
    with pytest.raises(Exception, match="out of data bounds"):
        run(batch_of([9, 3]))


@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(in_onnx_runtime, marks=NO_ONNX),
        lambda model: torch.export.export(model, (batch_of([5, 3]),)),
        pytest.param(
            lambda model: torch.jit.trace(lambda *b: model(Padded(*b)), (*batch_of([5, 3]),)),
            marks=NO_JIT,
        ),
    ],
)
def test_a_model_that_needs_the_rows_route_is_refused(capture):
    model = of_layers(Block(lambda self, x: x.sum(2) / x.size(2)))
    with pytest.raises(Exception, match=r"needs the rows route.*padded width"):
        capture(model)


def test_a_saved_program_takes_a_padded_with_other_rows_but_no_other_width(tmp_path):
    model = Model(twice, rnn=nn.GRU(4, 5, bidirectional=True))
    rows = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        model, (batch_of([6, 3]),), dynamic_shapes=[Padded(rows, rows, rows)], strict=False
    )
    torch.export.save(program, tmp_path / "model.pt2")
    run = torch.export.load(tmp_path / "model.pt2").module()
    assert_same(run, model, [[2, 6, 0]])
    assert isinstance(run(batch_of([6, 1]))[0], Padded)
    with pytest.raises((AssertionError, RuntimeError)):
        run(batch_of([7, 1]))


def test_a_saved_program_knows_a_padded_by_its_public_name():
    assert '"seqbatch.Padded"' in _pytree.treespec_dumps(_pytree.tree_structure(batch_of([1])))
