"""Routes are interchangeable: whatever holds for one holds for all."""

import math

import pytest
import torch
from recurrent import batch_of
from support import NO_EXPORT, NO_JIT
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from seqbatch import Pad, Padded, last_step, masked_loss, masked_mean, run_rnn

EACH_KIND = pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])


@EACH_KIND
@pytest.mark.parametrize("side", ["right", "left"])
def test_no_gradient_flows_through_the_padding(route, kind, side):
    rnn, batch = kind(3, 4), batch_of([2, 1], side=side)

    def gradients(part):
        output = run_rnn(rnn, part, route=route)[0].data
        unit = output / output.norm(dim=-1, keepdim=True)  # NaN in the padding
        loss = masked_loss(lambda one, _: one.sum(), part.with_data(unit), unit)
        return torch.autograd.grad(loss, [*rnn.parameters()])

    alone = [gradients(Pad()([row])) for row in batch.unbind()]
    expected = [sum(parts) for parts in zip(*alone, strict=True)]
    torch.testing.assert_close(list(gradients(batch)), expected, atol=1e-4, rtol=1e-4)


@EACH_KIND
@pytest.mark.parametrize("lengths", [[2, 1], [3, 3], [2, 0], [0, 0]])
@pytest.mark.parametrize("options", [{}, {"side": "left"}, {"multiple_of": 4}])
def test_the_output_is_contiguous_and_may_be_changed_in_place(route, kind, lengths, options):
    rnn, batch = kind(3, 4), batch_of(lengths, **options)
    output = run_rnn(rnn, batch, route=route)[0].data
    found = torch.autograd.grad(output.view(-1, 4).mul_(2).sum(), rnn.weight_hh_l0)
    output = run_rnn(rnn, batch, route=route)[0].data
    torch.testing.assert_close(found, torch.autograd.grad(2 * output.sum(), rnn.weight_hh_l0))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("lengths", [range(20, 200, 6), [200] + [10] * 31])
def test_checkpointing_recomputes_the_same_dropout(route, reentrant, lengths):
    rnn, batch, outputs = nn.GRU(13, 64, 2, dropout=0.3), batch_of(lengths, 13), []

    def model(data):
        outputs.append(run_rnn(rnn, batch.with_data(data), route=route)[0].data)
        return outputs[-1].square()

    data = batch.data.requires_grad_()
    torch.manual_seed(1)
    checkpoint(model, data, use_reentrant=reentrant).sum().backward()
    torch.manual_seed(1)
    torch.testing.assert_close(data.grad, *torch.autograd.grad(model(data).sum(), data))
    torch.testing.assert_close(outputs[0], outputs[-1])


@EACH_KIND
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_nan_stays_in_the_real_steps_of_its_own_row(route, kind, bidirectional):
    batch = batch_of([4, 2])
    batch.data[1, 1, 0] = math.nan
    output, _ = run_rnn(kind(3, 4, 2, bidirectional=bidirectional), batch, route=route)
    assert output.data[0].isfinite().all()
    assert output.data[1, 1].isnan().all()
    assert output.data[1, 2:].eq(0).all()


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("seed", range(6))
def test_large_states_and_weights_are_exact(route, kind, seed):
    torch.manual_seed(seed)
    rnn, batch = kind(3, 4, bidirectional=True), batch_of([5, 1])
    state = torch.full((2, 2, 4), 1e5)
    if kind is nn.LSTM:
        state = (state, state)
        rnn.weight_hh_l0.data *= 1e6
    found, expected = (run_rnn(rnn, batch, state, route=name)[1] for name in (route, "packed"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


class Summary(nn.Module):
    def __init__(self, rnn, route="auto"):
        super().__init__()
        self.rnn, self.route = rnn, route

    def forward(self, data, lengths, mask):
        output, state = run_rnn(self.rnn, Padded(data, lengths, mask), route=self.route)
        again = Padded.from_lengths(data, lengths)
        return output.data, state, last_step(output), masked_mean(output), again.mask


@EACH_KIND
@pytest.mark.parametrize("name", ["auto", "dense", "packed"])
@pytest.mark.parametrize("example", [[3, 2], [4, 4], [0, 0], [1]])
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning:seqbatch", "ignore::DeprecationWarning")
@NO_JIT
def test_a_trace_holds_for_other_lengths(kind, name, example):
    model = Summary(kind(3, 4, 2, bidirectional=True), name)
    example = [2, 0] if name == "packed" and not any(example) else example
    traced = torch.jit.trace(
        model, tuple(Padded.from_lengths(torch.ones(len(example), 4, 3), example))
    )
    for batch in (batch_of([4, 2]), batch_of([1, 0, 6], side="left", multiple_of=4)):
        torch.testing.assert_close(traced(*batch), model(*batch))


@EACH_KIND
@pytest.mark.filterwarnings("ignore")
@NO_EXPORT
def test_an_export_holds_for_other_lengths(kind):
    model = Summary(kind(3, 4, bidirectional=True))
    exported = torch.export.export(model, tuple(batch_of([3, 2], multiple_of=4))).module()
    for batch in (batch_of([4, 2]), batch_of([0, 3], side="left", multiple_of=4)):
        torch.testing.assert_close(exported(*batch), model(*batch))
    with pytest.raises(ValueError, match="cannot be exported"):
        torch.export.export(Summary(model.rnn, "packed"), tuple(batch))


def test_a_data_parallel_replica_uses_its_own_weights(route):
    rnn, other, batch = nn.LSTM(3, 4), nn.LSTM(3, 4), batch_of([3, 1])
    replica = rnn._replicate_for_data_parallel()
    for name, weight in other.named_parameters():
        setattr(replica, name, weight * 1)
    found, expected = (run_rnn(module, batch, route=route) for module in (replica, other))
    torch.testing.assert_close(found, expected)
    run_rnn(replica, batch_of([0]), route=route)[0].data.sum().backward()
    assert other.weight_hh_l0.grad.eq(0).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lengths", [[3, 3], [3, 1, 0]])
def test_cpu_autocast_keeps_the_datas_dtype(route, dtype, lengths):
    rnn, batch = nn.LSTM(3, 4), batch_of(lengths).to(dtype)
    expected = run_rnn(rnn, batch.to(torch.float32))[0].data
    with torch.autocast("cpu", dtype):
        for wanted in (dtype, torch.float32):
            output, (h, _) = run_rnn(rnn, batch.to(wanted), route=route)
            torch.testing.assert_close(output.data, expected.to(wanted))
            assert h.dtype == wanted


def test_cpu_autocast_changes_no_global_setting():
    rnn, seen = nn.LSTM(3, 4), []
    rnn.register_forward_hook(lambda *_: seen.append(torch.backends.mkldnn.enabled))
    with torch.autocast("cpu"):
        run_rnn(rnn, batch_of([3, 3]))
    assert seen == [True]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("lengths", [[1, 0, 4, 2], [0]])
@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantized_module_runs_packed(kind, lengths):
    model, batch = nn.Sequential(kind(3, 4, bidirectional=True)), batch_of(lengths)
    [quantized] = torch.ao.quantization.quantize_dynamic(model, {kind})
    found, expected = run_rnn(quantized, batch), run_rnn(model[0], batch)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)
    with pytest.raises(ValueError, match="own forward"):
        run_rnn(quantized, batch, route="dense")


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l1_reverse", "bias_hh_l0"])
def test_a_weight_of_another_shape_is_named(route, name):
    rnn = nn.LSTM(3, 4, 2, bidirectional=True)
    setattr(rnn, name, nn.Parameter(getattr(rnn, name)[:-1]))
    with pytest.raises(ValueError, match=rf"{name} has shape \(15,"):
        run_rnn(rnn, batch_of([3, 1]), route=route)


def penalty(rnn, batch, state, route):
    """A loss on gradients, as in WGAN-GP, whose own gradient needs a second backward pass."""
    output, final = run_rnn(rnn, batch, state, route=route)
    loss = output.data.sin().sum() + final[-1].square().sum()
    [gradient] = torch.autograd.grad(loss, batch.data, create_graph=True)
    return torch.autograd.grad(gradient.square().sum() + loss, [batch.data, *rnn.parameters()])


@EACH_KIND
@pytest.mark.parametrize("lengths", [[3, 0, 4], [2, 2]])
def test_double_backward(route, kind, lengths):
    rnn, batch = kind(3, 3, 2, bidirectional=True), batch_of(lengths, side="left")
    rnn.weight_hh_l0 = rnn.weight_ih_l0  # tied weights, and a state that comes from the data
    start = batch.data.requires_grad_().sum(dim=1).expand(4, -1, -1)
    state = (start, start) if kind is nn.LSTM else start
    found, expected = (penalty(rnn, batch, state, name) for name in (route, "packed"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_retained_graphs_and_batched_gradients(route):
    rnn, batch = nn.GRU(3, 4), batch_of([3, 1])
    output = run_rnn(rnn, batch, route=route)[1].flatten()
    rows = [torch.autograd.grad(one, rnn.weight_hh_l0, retain_graph=True)[0] for one in output]
    [batched] = torch.autograd.grad(output, rnn.weight_hh_l0, torch.eye(8), is_grads_batched=True)
    torch.testing.assert_close(batched, torch.stack(rows))


@pytest.mark.filterwarnings("ignore")
def test_auto_works_under_torch_func_and_forward_mode():
    model, batch = Summary(nn.GRU(3, 4)), batch_of([3, 3])

    def loss(weights, data=batch.data):
        return torch.func.functional_call(model, weights, tuple(batch.with_data(data)))[3].sum()

    weights, data = dict(model.named_parameters()), batch.data.clone().requires_grad_()
    *expected, slope = torch.autograd.grad(loss(weights, data), [*weights.values(), data])
    torch.testing.assert_close([*torch.func.grad(loss)(weights).values()], expected)
    with forward_ad.dual_level():
        dual = loss(weights, forward_ad.make_dual(batch.data, torch.ones_like(data)))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, slope.sum())


@pytest.mark.filterwarnings("ignore")
def test_torch_compile_of_a_whole_step(route):
    torch.compiler.reset()
    model = Summary(nn.LSTM(3, 4), route)

    def step(batch):
        model.zero_grad()
        model(*batch)[3].square().sum().backward()
        return model.rnn.weight_hh_l0.grad.clone()

    compiled = torch.compile(step, backend="aot_eager")
    for batch in (batch_of([3, 1]), batch_of([1, 3]), batch_of([5, 0, 2])):
        torch.testing.assert_close(compiled(batch), step(batch))
