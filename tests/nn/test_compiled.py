"""In a graph, helpers go by the mask alone, so one graph serves every batch of a shape."""

import math

import blocks
import pytest
import torch
from recurrent import batch_of
from support import NO_EXPORT, NO_JIT
from torch import nn

from seqbatch import BucketSampler, Pad, PadCollator, Padded, masked_loss, masked_mean, run_layers

pytestmark = pytest.mark.filterwarnings("ignore")
NEW_COMPILER = pytest.mark.skipif(torch.__version__ < "2.13", reason="Padded breaks older graphs")


def compiled(function, **options):
    """It, and the list of its graphs."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    return torch.compile(function, backend=backend, dynamic=False, **options), graphs


def batches():
    for lengths, side in [([8, 3, 5], "right"), ([2, 8, 0], "left"), ([7, 6, 8], "right")]:
        yield batch_of(lengths, 4, side=side, pad_value=math.nan)


def front():
    return nn.Sequential(
        *(blocks.convolution(stride=2), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(3, 1, 1)),
        *(nn.GroupNorm(2, 4), nn.AvgPool1d(3, 1, 1, count_include_pad=False), blocks.Residual(2)),
    )


def on_either_axis(module, axis):
    def model(batch):
        output = run_layers(module, batch.transpose(1, 2) if axis else batch)
        return output, masked_mean(output)

    return model


@NEW_COMPILER
@pytest.mark.parametrize(
    ("make", "axis", "gradients"),
    [
        (front, 1, True),
        (blocks.OVER_CHANNELS["gated"], 1, True),
        (blocks.vocoder, 1, True),
        (blocks.OVER_CHANNELS["ConvNeXt"], 1, True),
        (blocks.OVER_FEATURES["positional"], 0, True),
        (blocks.OVER_FEATURES["subsampling"], 0, True),
        (lambda: blocks.encoder(batch_first=False).eval(), 0, False),
    ],
)
def test_run_layers_is_one_graph(make, axis, gradients):
    model = on_either_axis(make(), axis)
    fast, graphs = compiled(model, fullgraph=True)
    for batch in batches():
        with torch.set_grad_enabled(gradients):
            torch.testing.assert_close(fast(batch), model(batch), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "module",
    [
        blocks.OVER_FEATURES["recurrent"](),
        blocks.encoder().eval().requires_grad_(False),
        blocks.Block(lambda _, x: x / x.size(1)),
        blocks.Block(lambda _, x: x / x.size(0)),
        blocks.Block(lambda _, x: x if x.size(1) < 4 else x + 1),
        blocks.Block(lambda _, x: x.flip(1)),
        nn.ConstantPad2d((0, 0, 2, 0), 1.0),
        blocks.Block(lambda _, x: x if torch.rand(()).item() > 2 else x + 1),
        blocks.Block(lambda self, x: x + self.layer((x + 1).mT).mT, layer=blocks.convolution()),
    ],
)
def test_what_the_compiler_cannot_follow_runs_outside_the_graph(module):
    model = on_either_axis(module, 0)
    fast, graphs = compiled(model)
    counts = set()
    for batch in batches():
        torch.testing.assert_close(fast(batch), model(batch))
        counts.add(len(graphs))
    assert len(counts) == 1


def test_a_row_that_is_too_short_is_an_error_in_a_graph_too():
    fast, _ = compiled(on_either_axis(nn.Conv1d(4, 4, 4), 1))
    with pytest.raises((RuntimeError, ValueError), match="too short"):
        fast(batch_of([8, 3], 4))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: masked_loss(nn.MSELoss(), x.data.sin(), x) * 2,
        lambda x: masked_mean(x.with_data(x.data * 2).slice(1)),
    ],
)
def test_helpers_that_need_the_lengths_add_no_graph_for_each_batch(step):
    fast, graphs = compiled(step)
    counts = set()
    for shortest in range(1, 8):
        batch = batch_of([8, shortest])
        torch.testing.assert_close(fast(batch), step(batch))
        counts.add(len(graphs))
    assert len(counts) == 1


def test_inner_and_regroup_add_no_graph_for_each_batch():
    fast, graphs = compiled(lambda x: x.regroup(x.inner().lengths).data * 2)
    counts = set()
    for words in (1, 2, 3):
        assert fast(Pad(axis=(0, 1))([[[1]] * 3, [[1]] * words])).sum() == 2 * (3 + words)
        counts.add(len(graphs))
    assert len(counts) == 1


class Front(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = front().eval()

    def forward(self, *batch):
        return tuple(run_layers(self.layers, Padded(*batch).transpose(1, 2)))


@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(lambda *given: torch.export.export(*given).module(), marks=NO_EXPORT),
        pytest.param(lambda *given: torch.jit.trace(*given), marks=NO_JIT),
    ],
)
def test_a_captured_run_holds_for_other_lengths(capture):
    model = Front()
    captured = capture(model, tuple(next(batches())))
    for batch in batches():
        torch.testing.assert_close(captured(*batch), model(*batch))


@NEW_COMPILER
def test_fixed_shapes_bound_the_compilations_of_a_whole_step():
    dataset = [(torch.randn(4, 5 + n), n % 3) for n in range(43)]
    sampler = BucketSampler([5 + n for n in range(43)], max_tokens=250, shapes=3)
    collate = PadCollator(axis=-1, shapes=sampler.shapes)
    layers = nn.Sequential(blocks.convolution(), nn.ReLU())

    def loss(batch, labels):
        steps = run_layers(layers, batch).transpose(1, 2)
        reconstruction = masked_loss(nn.functional.mse_loss, steps, batch.transpose(1, 2))
        return reconstruction + nn.functional.cross_entropy(masked_mean(steps), labels)

    fast, graphs = compiled(loss)
    fast(*collate([dataset[index] for index in next(iter(sampler))]))
    for_one_shape = len(graphs)
    for _ in range(3):
        for indices in sampler:
            batch = collate([dataset[index] for index in indices])
            torch.testing.assert_close(fast(*batch), loss(*batch))
    assert len(graphs) == 3 * for_one_shape
