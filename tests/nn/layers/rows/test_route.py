"""The rows route gives each sample what it gets alone."""

import copy
import math
from dataclasses import dataclass

import blocks
import pytest
import simulated_device
import torch
from blocks import Block, convolution
from each_alone import assert_equals_each_alone, assert_routes_agree, by_rows, rows_of
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrent import batch_of
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from seqbatch import Pad, Padded, run_layers, speed_up_rnns

SIDES = st.sampled_from(["right", "left"])
LENGTHS = st.lists(st.integers(0, 9), min_size=1, max_size=4)


def packing(self, x):
    packed = pack_padded_sequence(x, [x.shape[1]], batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]


def dual_path(self, x):
    state = self.state.expand(1, 2, 2).contiguous()
    output, final = self.rnn(x[0].view(-1, 2, 2), state)
    return (output + final).view(x.shape)


def looping(self, x):
    state = None
    outputs = []
    for step in x.unbind(1):
        state = self.cell(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(outputs, dim=1)


def with_its_own_weight(self, x):
    self.layer.weight = self.weight * x.mean()
    return self.layer(x)


def hypernetwork():
    layer = nn.Linear(4, 4)
    del layer.weight
    return Block(with_its_own_weight, layer=layer, weight=blocks.weights(4, 4))


MEETING = {
    "in place": lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(True), nn.LayerNorm(4)),
    "time first": lambda: Block(
        lambda self, x: self.layer(x.transpose(0, 1)).view(x.shape), layer=nn.Linear(4, 4)
    ),
    "packed": lambda: Block(packing, rnn=speed_up_rnns(nn.LSTM(4, 2, bidirectional=True))),
    "dual path": lambda: Block(dual_path, rnn=nn.GRU(2, 2), state=blocks.weights(2)),
    "LSTM cell": lambda: Block(looping, cell=nn.LSTMCell(4, 4)),
    "GRU cell": lambda: Block(looping, cell=nn.GRUCell(4, 4)),
    "hypernetwork": hypernetwork,
    "encoder": blocks.encoder,
    "a path of its own": lambda: Block(
        lambda self, x: self.last(self.first(x) if x.shape[1] % 2 else x.flip(1)),
        first=nn.Linear(4, 4),
        last=nn.Linear(4, 4),
    ),
}
BLOCKS = {
    **{name: (make, 1) for name, make in blocks.OVER_CHANNELS.items()},
    **{name: (make, 0) for name, make in (blocks.OVER_FEATURES | MEETING).items()},
}


@pytest.mark.parametrize(("make", "axis"), BLOCKS.values(), ids=BLOCKS)
@settings(max_examples=settings().max_examples // 25)
@given(lengths=LENGTHS, side=SIDES)
def test_a_block_equals_each_sample_alone(make, axis, lengths, side, device):
    torch.manual_seed(0)
    module = make().double().to(device)
    if hasattr(module, "cell") and device.type == simulated_device.NAME:
        pytest.skip("the simulation has no cells")
    assert_equals_each_alone(module, rows_of(lengths, axis, device), axis, side, run=by_rows)


@given(
    shapes=st.lists(st.tuples(st.integers(9, 14), st.integers(9, 10)), min_size=2, max_size=3),
    window=st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(0, 5), st.integers(1, 2)),
    axis=st.sampled_from([None, 1, 2, (1, 2)]),
)
def test_convolutions_on_joined_rows_equal_each_alone(shapes, window, axis):
    torch.manual_seed(0)
    sizes = {None: lambda a, _: (a,), 1: lambda a, _: (a, 9), 2: lambda a, _: (9, a)}
    rows = [torch.randn(4, *sizes.get(axis, lambda *both: both)(*one)).double() for one in shapes]
    layer = (nn.Conv2d if axis else nn.Conv1d)(4, 2, *window, groups=2).double()
    found = by_rows(layer, Pad(axis=axis or 1)(rows)).unbind()
    expected = [layer(row) for row in rows]
    torch.testing.assert_close(found, expected)
    totals = (sum(row.sin().sum() for row in some) for some in (found, expected))
    torch.testing.assert_close(*(torch.autograd.grad(total, layer.weight) for total in totals))


def test_a_layer_runs_once_for_all_the_rows():
    model = Block(lambda self, x: self.layer(x.flip(1)), layer=nn.Linear(3, 3))
    by_rows(model, batch_of([9, 1, 2]))
    with torch.profiler.profile(record_shapes=True) as profile:
        by_rows(model, batch_of([9, 1, 2]))
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::linear"]
    assert shapes == [[1, 12, 3]]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("activation", ["relu", torch.tanh])
@pytest.mark.parametrize("batch_first", [False, True])
def test_an_encoder_takes_samples_first_as_by_the_padded_route(batch_first, activation, causal):
    encoder = blocks.encoder(batch_first, activation=activation).double()
    assert_routes_agree(encoder, Pad()(rows_of([5, 1, 2], 0)), causal=causal)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("lengths", [[5, 1, 2], [2, 2], [1]])
def test_a_state_is_joined_on_its_own_axis(layers, lengths):
    assert_routes_agree(nn.LSTM(4, 1, layers).double(), Pad()(rows_of(lengths, 0)))


def test_batch_norm_sees_the_real_frames_of_a_video():
    def video(self, x):
        rows, frames = x.shape[:2]
        planes = self.norm(self.planar(x.reshape(rows * frames, *x.shape[2:])))
        return self.rnn(planes.view(rows, frames, -1))[0][:, -1]

    parts = {"planar": nn.Conv2d(1, 2, 2), "rnn": nn.LSTM(8, 3, batch_first=True)}
    model = Block(video, norm=nn.BatchNorm2d(2, momentum=None), **parts)
    twin = copy.deepcopy(model)
    clips = [torch.randn(frames, 1, 3, 3) for frames in (2, 4)]
    found = run_layers(model, Pad()(clips))
    planes = twin.norm(twin.planar(torch.cat(clips))).flatten(1).split([2, 4])
    torch.testing.assert_close(found, torch.stack([twin.rnn(clip)[0][-1] for clip in planes]))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm1d(4), nn.SyncBatchNorm(4), nn.InstanceNorm1d(4, track_running_stats=True)]
)
def test_a_norm_and_its_statistics_equal_the_padded_routes(norm):
    model = nn.Sequential(convolution(), norm, nn.ReLU(True), norm).double()
    assert_routes_agree(model, Pad(axis=1)(rows_of([5, 0, 2, 3], 1)))


def test_rows_with_weights_of_their_own_share_the_statistics():
    def conditioned(self, x, weight):
        return functional.batch_norm(x, None, None, weight[0], None, True)

    rows, weights = rows_of([5, 2], 1), torch.randn(2, 4).double()
    found = by_rows(Block(conditioned), Pad(axis=1)(rows), weights)
    normed = functional.batch_norm(torch.cat(rows, 1)[None], None, None, training=True)[0]
    expected = [row * w[:, None] for row, w in zip(normed.split([5, 2], 1), weights, strict=True)]
    torch.testing.assert_close(found.unbind(), expected)


def skipping(self, x):
    for first, second in self.layers:
        x = first(x)
        x = second(x) if x.shape[2] > 2 else x
    return self.last(x)


def test_a_row_that_skips_a_batch_norm_waits_for_the_others():
    pairs = [nn.ModuleList([nn.BatchNorm1d(4), nn.BatchNorm1d(4)]) for _ in range(2)]
    model = Block(skipping, last=nn.BatchNorm1d(4), layers=nn.ModuleList(pairs)).double()
    twin = copy.deepcopy(model)
    rows = rows_of([2, 3, 4], 1)
    found = by_rows(model, Pad(axis=1)(rows))
    steps = torch.cat(rows, dim=1)[None]
    for first, second in twin.layers:
        steps = first(steps)
        steps = torch.cat([steps[..., :2], second(steps[..., 2:])], dim=2)
    torch.testing.assert_close(torch.cat(found.unbind(), dim=1), twin.last(steps)[0])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_rows_that_cannot_all_meet_are_refused():
    def crossing(self, x):
        return self.one(self.other(x)) if x.shape[2] > 2 else self.other(self.one(x))

    model = Block(crossing, one=nn.BatchNorm1d(4), other=nn.BatchNorm1d(4)).double()
    with pytest.raises(ValueError, match="cannot all share its statistics"):
        by_rows(model, Pad(axis=1)(rows_of([2, 3], 1)))


def test_a_decoder_stops_at_its_own_end_and_names_its_axis():
    def decode(self, x, counts):
        state = self.cell(x.mean(dim=1))
        outputs = [state[0]]
        while len(outputs) < counts:
            state = self.cell(state[0], state)
            outputs.append(state[0])
        return Padded.from_lengths(torch.stack(outputs, dim=1), [len(outputs)])

    model = Block(decode, cell=nn.LSTMCell(3, 3))
    batch = batch_of([4, 2, 3])
    for counts in ([2, 2, 2], [1, 5, 3]):
        found = run_layers(model, batch, torch.tensor(counts)).unbind()
        alone = [model(row[None], n).data[0] for row, n in zip(batch.unbind(), counts, strict=True)]
        torch.testing.assert_close(found, alone)


@dataclass
class Output:
    steps: torch.Tensor
    extras: dict


def structured(self, x, lengths, *, mask, labels):
    assert (lengths[0], mask.all(), labels["tag"]) == (x.shape[1], True, "kept")
    extras = {
        "map": x @ x.mT,
        "halved": x[:, ::2].transpose(0, 1),
        "pooled": (x.mean(dim=1), None),
        "loss": (x.sum() - labels["values"]).square().mean(),
        "count": x.shape[1],
        "tags": x[:, :, 0].gt(0).tolist(),
        "rate": 8000,
    }
    return Output(x.flip(1), extras)


@pytest.mark.parametrize("lengths", [[4, 2, 3], [3, 3, 3], [1, 1, 1], [70, 69, 70]])
def test_the_type_of_a_result_does_not_depend_on_the_batch(lengths):
    batch = batch_of(lengths, multiple_of=4, side="left")
    labels = {"values": torch.arange(3), "tag": "kept"}
    mask = batch.with_data(batch.mask)
    found = run_layers(Block(structured), batch, batch.lengths, mask=mask, labels=labels)
    rows = batch.unbind()
    extras = found.extras
    assert torch.equal(found.steps.mask, batch.mask)
    torch.testing.assert_close(found.steps.unbind(), [row.flip(0) for row in rows])
    torch.testing.assert_close(extras["map"].unbind(), [row @ row.T for row in rows])
    torch.testing.assert_close(extras["halved"].unbind(), [row[::2] for row in rows])
    torch.testing.assert_close(extras["pooled"], (torch.stack([r.mean(0) for r in rows]), None))
    losses = [(row.sum() - number) ** 2 for number, row in enumerate(rows)]
    torch.testing.assert_close(extras["loss"], torch.stack(losses))
    assert extras["tags"] == [row[:, 0].gt(0).tolist() for row in rows]
    assert (extras["count"].tolist(), extras["rate"]) == (lengths, 8000)


def test_a_new_head_is_no_time_axis():
    model = Block(lambda self, x: self.head(x.flip(1)[:, 0]), head=nn.Linear(3, 2))
    assert by_rows(model, batch_of([3, 2])).shape == (2, 2)
    model.head = nn.Linear(3, 5)
    assert by_rows(model, batch_of([3, 2])).shape == (2, 5)


def test_an_empty_row_gets_zeros():
    found = run_layers(Block(lambda _, x: x.mean(dim=1) / 0 * 0 + 1), batch_of([0, 2]))
    assert found[0].tolist() == [0, 0, 0]


def test_a_model_may_change_its_arguments_in_place():
    batch = batch_of([3, 2])
    before = copy.deepcopy(batch)
    by_rows(Block(lambda _, x, lengths: x.add_(lengths.add_(1))), batch, batch.lengths)
    torch.testing.assert_close(batch, before)


def test_a_model_may_call_run_layers_itself():
    def nesting(self, x):
        return run_layers(self.layers, Padded.from_lengths(x, [x.shape[2]], axis=1)).data.flip(2)

    layers = nn.Sequential(convolution(), nn.BatchNorm1d(4)).double()
    twin = copy.deepcopy(layers)
    batch = Pad(axis=1)(rows_of([5, 2], 1))
    found = by_rows(Block(nesting, layers=layers), batch).unbind()
    torch.testing.assert_close(found, [row.flip(1) for row in run_layers(twin, batch).unbind()])
    torch.testing.assert_close(layers.state_dict(), twin.state_dict())


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap", [torch.jit.script, lambda module: torch.compile(module, backend="eager")]
)
def test_a_scripted_or_compiled_module_runs(wrap):
    layers = nn.Sequential(convolution(), convolution()).double()
    assert_equals_each_alone(wrap(layers), rows_of([5, 2], 1), 1, alone=layers, run=run_layers)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_scripted_batch_norm_in_training_is_refused():
    with pytest.raises(ValueError, match="module '0' is a scripted norm"):
        run_layers(nn.Sequential(torch.jit.script(nn.BatchNorm1d(3))), batch_of([3, 2]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: {"flat": x[0]}, "Field 'flat' of the result has shape .* no axis for the samp"),
        (lambda x: x.mean(dim=1).squeeze(), "The result has shape .* no axis for the samples"),
        (lambda x: list(x.unbind(1)), "rows 0 and 1 differ"),
    ],
)
def test_a_result_that_cannot_be_joined_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        by_rows(Block(lambda _, x: function(x)), batch_of([3, 2]))


def test_a_row_that_is_too_short_is_named():
    model = nn.Sequential(nn.ReflectionPad1d(1), nn.Conv1d(4, 4, 5)).double()
    with pytest.raises(RuntimeError, match=r"(?s)Kernel size.*row 2 of the batch, .* length 2"):
        run_layers(model, Pad(axis=1, pad_value=math.nan)(rows_of([5, 0, 2, 4], 1)))


def test_a_ragged_batch_is_refused():
    with pytest.raises(ValueError, match=r"padded\.inner\(\)"):
        by_rows(nn.Identity(), Pad(axis=(0, 1))([[[1], [2, 3]], [[4]]]))
