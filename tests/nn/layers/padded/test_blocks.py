import math
import threading
import weakref

import blocks
import pytest
import torch
from blocks import Block, convolution
from each_alone import assert_equals_each_alone, by_padded, rows_of
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrent import batch_of
from support import NO_WIDTH_AS_NUMBER
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from seqbatch import Pad, Padded, run_rnn, speed_up_rnns

BLOCKS = {
    **{name: (make, 1) for name, make in blocks.OVER_CHANNELS.items()},
    **{name: (make, 0) for name, make in blocks.OVER_FEATURES.items()},
}


def channels(*lengths):
    return batch_of(lengths, 4).transpose(1, 2)


@pytest.mark.parametrize(("make", "axis"), BLOCKS.values(), ids=BLOCKS)
@settings(max_examples=settings().max_examples // 10)
@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=4),
    side=st.sampled_from(["right", "left"]),
)
def test_a_block_equals_each_sample_alone(make, axis, lengths, side, device):
    torch.manual_seed(0)
    module = nn.Sequential(make(), make()).double().to(device)
    assert_equals_each_alone(module, rows_of(lengths, axis, device), axis, side)


def drop_path(self, x):
    branch = self.layer(x)
    if self.training:
        branch = branch * x.new_empty(x.shape[0], 1, 1).bernoulli_(0.5)
    return x + branch


def test_a_block_follows_its_mode_and_draws_anew_in_each_call():
    block = Block(drop_path, layer=convolution())
    batch = channels(5, 3)
    kept = by_padded(block.eval(), batch).data
    seen = set()
    for _ in range(30):
        output = by_padded(block.train(), batch).data
        are_dropped = [torch.equal(output[row], batch.data[row]) for row in range(2)]
        assert all(are_dropped[row] or torch.equal(output[row], kept[row]) for row in range(2))
        seen.add(tuple(are_dropped))
    assert len(seen) == 4


@pytest.mark.parametrize("noise", [torch.rand_like, lambda x: torch.rand(x.shape)])
def test_noise_of_the_batchs_shape_stays_out_of_the_padding(noise):
    output = by_padded(Block(lambda _, x: x + 9 + noise(x)), channels(5, 3))
    assert torch.equal(output.data != 0, output.mask.expand(2, 4, 5))


def test_an_attribute_or_submodule_may_be_replaced_between_calls():
    block = Block(lambda self, x: self.layer(x) * self.scale, layer=convolution(), scale=1)
    rows = rows_of([5, 3], 1)
    assert_equals_each_alone(block.double(), rows, 1)
    block.scale = 3
    block.layer = convolution(stride=2).double()
    assert_equals_each_alone(block, rows, 1)


def test_the_batch_is_not_changed_by_a_block_that_works_in_place():
    batch = channels(5, 3)
    before = batch.data.clone()
    by_padded(Block(lambda _, x: x.add_(1)), batch)
    assert torch.equal(batch.data, before)


def test_second_derivatives_leave_out_the_padding():
    layers = nn.Sequential(convolution(), nn.Sigmoid(), convolution()).double()
    batch = Pad(axis=1)(rows_of([3, 1], 1))
    data = batch.data.detach().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: by_padded(layers, batch.with_data(x)).data, data)


def test_several_results_are_several_batches():
    block = Block(lambda self, x: {"out": self.layer(x), "skip": x}, layer=convolution(stride=2))
    output = by_padded(block, channels(5, 3))
    assert [part.lengths.tolist() for part in output.values()] == [[3, 2], [5, 3]]


@pytest.mark.parametrize("change", [lambda rnn: rnn, speed_up_rnns])
def test_a_recurrent_layer_by_itself_gives_what_run_rnn_does(change):
    rnn = change(nn.LSTM(3, 2))
    batch = batch_of([5, 0, 3])
    torch.testing.assert_close(by_padded(rnn, batch), run_rnn(rnn, batch))
    assert "forward" not in vars(rnn)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.flip(-1), "flip .* no rule"),
        (lambda x: x.cumsum(2), "cumsum .* no rule"),
        (lambda x: functional.interpolate(x, scale_factor=2), "interpolate .* no rule"),
        (lambda x: functional.adaptive_avg_pool1d(x, 2), "only to one step"),
        (lambda x: x / x.abs().amax(1).sum(0, keepdim=True), "sum .* mix the batch's samples"),
        (lambda x: x / x.max().item(), "max .* would mix"),
        (lambda x: torch.tensor(x.tolist()), "tolist .* no rule"),
        (lambda x: x.mean((0, 2)), "mean .* mix the batch's samples"),
        (lambda x: x.norm(dim=-1), "norm .* is time"),
        (lambda x: x[..., -2:], "getitem .* cuts"),
        (lambda x: x[..., 3:], "steps that a row does not have"),
        (lambda x: x[:, :, [0, 1, 2, 3]], "getitem"),
        (lambda x: x[:1], "getitem .* cuts"),
        (lambda x: x.chunk(2, dim=2)[0], "chunk .* cuts"),
        (lambda x: x.reshape(x.shape[0], x.shape[2], 4), "reshape .* reorders"),
        (lambda x: x.flatten(1), "flatten .* merges"),
        (lambda x: torch.cat([x, x], dim=2), "cat .* is time"),
        (lambda x: x + x.transpose(1, 2), "add .* different axes"),
        (lambda x: x + functional.max_pool1d(functional.pad(x, (5, 0)), 2), "different lengths"),
        (lambda x: x * torch.linspace(0, 1, 4), "mul .* varies along time"),
        pytest.param(
            lambda x: x * torch.linspace(0, 1, x.shape[2]),
            "linspace .* padded width",
            marks=NO_WIDTH_AS_NUMBER,
        ),
        pytest.param(
            lambda x: x * torch.arange(x.shape[2]).flip(0),
            "flip .* no rule",
            marks=NO_WIDTH_AS_NUMBER,
        ),
        (lambda x: x / x.shape[2], "div .* padded width"),
        (lambda x: x @ torch.eye(4), "matmul .* is time"),
        (lambda x: functional.pad(x, (0, -1)), "pad .* only add steps"),
        (lambda x: checkpoint(nn.AvgPool1d(3, 1, 1), x, use_reentrant=False), "inside checkpoint"),
    ],
)
def test_any_other_operation_is_an_error_that_names_it_and_its_module(function, message):
    model = nn.Sequential(nn.ReLU(), Block(lambda _, x: function(x)))
    with pytest.raises(ValueError, match=message) as caught:
        by_padded(model, channels(4, 3))
    assert "module '1' (Block)" in str(caught.value) or "checkpoint" in message


@pytest.mark.parametrize(
    "number", [lambda n: 1.0 / n, math.sqrt, lambda n: n**-0.5, float, lambda n: n > 3]
)
def test_the_padded_width_is_no_number(number):
    with pytest.raises(ValueError, match="padded width"):
        by_padded(Block(lambda _, x: x * number(x.size(-1))), channels(4, 3))


@pytest.mark.parametrize(
    "function", [lambda x: x.transpose(0, 1), lambda x: x.shape, lambda x: torch.ones(2)]
)
def test_a_result_that_is_no_batch_is_refused(function):
    with pytest.raises(ValueError, match="must return a tensor"):
        by_padded(Block(lambda _, x: function(x)), channels(4, 3))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.TransformerEncoderLayer])
def test_a_block_that_gives_a_time_first_layer_its_samples_first_is_refused(kind):
    block = Block(lambda self, x: self.layer(x), layer=kind(4, 2))
    with pytest.raises(ValueError, match="samples as steps"):
        by_padded(block, batch_of([4, 3], 4))
    assert "forward" not in vars(block.layer)


@pytest.mark.parametrize(
    ("kind", "sizes", "axis"),
    [
        (nn.Conv1d, (4, 4, 1), 1),
        (nn.GroupNorm, (2, 4), 1),
        (nn.Sequential, (), 1),
        (nn.TransformerEncoderLayer, (4, 2, 8, 0), 0),
    ],
)
def test_a_subclass_runs_its_own_forward(kind, sizes, axis):
    class Doubled(kind):
        def forward(self, x):
            return 2 * super().forward(x)

    module = Doubled(*sizes).double()
    alone = None if axis else lambda row: module(row)
    assert_equals_each_alone(module, rows_of([4, 2], axis), axis, alone=alone)


def test_a_compiled_module_is_refused():
    with pytest.raises(ValueError, match="plain module"):
        by_padded(nn.Sequential(torch.compile(convolution())), channels(4, 3))


@pytest.mark.parametrize("lengths", [[3, 0], [0, 0]])
def test_an_empty_row_stays_empty(lengths):
    output = by_padded(nn.Conv1d(4, 2, 3, padding=1), channels(*lengths))
    assert (output.lengths.tolist(), output.data.shape) == (lengths, (2, 2, lengths[0]))


def test_a_mask_that_was_built_by_hand_gets_the_right_result_or_an_error():
    data, lengths, mask = channels(4, 3)
    layer = convolution()
    expected = by_padded(layer, Padded(data, lengths, mask)).data
    assert torch.equal(by_padded(layer, Padded(data, lengths, mask.repeat(1, 4, 1))).data, expected)
    with pytest.raises(ValueError, match="gaps"):
        by_padded(layer, Padded(data, lengths - 1, mask))
    with pytest.raises(ValueError, match="from_lengths"):
        by_padded(layer, Padded(data, lengths, mask[..., 1:]))


@torch.no_grad()
def test_a_tensor_is_freed_as_soon_as_the_block_drops_it():
    def drop(self, x):
        self.is_freed = weakref.ref(x + 1)() is None
        return x

    block = Block(drop)
    by_padded(block, channels(4, 3))
    assert block.is_freed


def test_another_thread_may_use_the_module_meanwhile():
    rnn = nn.GRU(4, 4, batch_first=True)
    batch = Pad()([torch.randn(4, 4), torch.randn(2, 4)])
    results = []

    def elsewhere():
        results.extend([rnn(batch.data)[0], by_padded(rnn, batch)[0]])

    def wait_for_it(self, x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return self.rnn(x)[0]

    output = by_padded(Block(wait_for_it, rnn=rnn), batch)
    torch.testing.assert_close(results, [rnn(batch.data)[0], output])
    assert "forward" not in vars(rnn)
