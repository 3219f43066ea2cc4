"""Whatever the padded route accepts, it gives what the rows route gives."""

import math
from contextlib import suppress

import blocks
import pytest
import torch
from blocks import Block, convolution
from each_alone import assert_routes_agree, by_padded, rows_of
from hypothesis import given, settings
from hypothesis import strategies as st
from support import NO_WIDTH_AS_NUMBER, TAKES_WIDTH_AS_NUMBER
from torch import nn
from torch.autograd import Variable
from torch.nn import functional

from seqbatch import Pad, run_layers
from seqbatch._nn.layers.padded.timeline import RefusalError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
SIDES = st.sampled_from(["right", "left"])
GLOBAL_SCALE = torch.tensor([[0.5], [1], [2], [3]], dtype=torch.float64)


def batch_of(lengths, side="right", multiple_of=1):
    return Pad(axis=1, side=side, pad_value=math.nan, multiple_of=multiple_of)(rows_of(lengths, 1))


def block_of(function):
    parts = {"wide": nn.Conv1d(4, 4, 3, 2, padding=3), "gru": nn.GRU(4, 4)}
    vectors = {name: nn.Parameter(torch.rand(4) + 0.5) for name in ("weight", "bias")}
    block = Block(function, conv=convolution(), **parts, **vectors)
    block.register_buffer("mean", torch.zeros(4))
    block.register_buffer("variance", torch.ones(4))
    return block.double()


def into_a_new_buffer(self, x):
    y = x.new_zeros(x.shape)
    y[:, 0] = x[:, 1]
    return self.conv(y + 1)


def into_out(self, x):
    y = torch.zeros_like(x)
    torch.div(x.detach(), 2, out=y)
    return x + y


def into_a_sum(self, x):
    total = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    total += x
    return total


def through(view):
    def write(self, x):
        y = self.conv(x)
        view(y).add_(1)
        return y

    return write


def after_a_cut(self, x):
    y = self.conv(x)
    last = y[..., -1]
    y.mul_(2)
    return x + last[..., None]


def beside_a_table(self, x):
    y = x.new_zeros(x.shape)
    view = y[:, :2]
    y += x
    return x + view.sum(dim=0).sum(dim=0)


def caught(self, x):
    with suppress(ValueError):
        return x.flip(-1)
    return x


def torchs_norm(norm, training):
    def normalise(self, x):
        state = (self.weight, self.bias, self.mean, self.variance)
        return norm(self.conv(x), *state, training, 0.1, 0.1, False)

    return normalise


def pooled(pool):
    return lambda self, x: x * pool(self.conv(x))


def from_a_state(self, x):
    state = self.bias.repeat(1, x.size(0), 1) + torch.zeros(1, x.size(0), 4, device=x.device)
    return self.gru(x.permute(2, 0, 1), state)[0].permute(1, 2, 0)


def in_heads(self, x):
    rows, _, steps = x.shape
    return x.mT.reshape(rows, steps, 2, -1).softmax(-1).reshape(2 * rows // 2, steps, 4).mT


def once_for_each_row(self, x):
    for _ in range(x.size(0)):
        x = self.conv(x)
    return x


BY_COUNT = {
    "over the count": lambda self, x: x / x.size(0),
    "over the shape": lambda self, x: torch.div(x, x.shape[0]),
    "over len": lambda self, x: x / len(x),
    "root of the count": lambda self, x: x * x.size(0) ** -0.5,
    "float over the count": lambda self, x: x * (1.0 / x.size(0)),
    "log of the count": lambda self, x: x + math.log(x.size(0)),
    "int of the count": lambda self, x: x * int(x.size(0)),
    "sum with the count": lambda self, x: x * (1 + 2 * x.size(-3)),
    "count of a pool": pooled(lambda y: y.mean(2, keepdim=True) / y.mean(2).shape.numel()),
    "count on another axis": lambda self, x: x / x.permute(2, 0, 1).size(1),
    "count as a size, read back": lambda self, x: x / x.new_ones(x.size(0), 1).size(0),
    "count on two axes": lambda self, x: x * x.new_ones(x.size(0), x.size(0)).sum(1)[:, None, None],
    "twice the count": lambda self, x: x * x.new_ones(2 * x.size(0)).sum(),
    "count in a tensor": lambda self, x: x / torch.tensor(x.size(0)),
    "count as a filling": lambda self, x: x * x.new_full((x.size(0), 1, 1), x.size(0)),
    "numbered rows": lambda self, x: x + torch.arange(x.size(0))[:, None, None],
    "count as an index": lambda self, x: x * self.weight[x.size(0) - 1],
    "one row": lambda self, x: x if x.size(0) == 1 else self.conv(x),
    "other rows": lambda self, x: x if x.size(0) - 1 else self.conv(x),
    "count and width": lambda self, x: x * (x.size(2) > x.size(0)),
    "count as a key": lambda self, x: x * {1: 2}.get(x.size(0), 1),
    "loop over the count": once_for_each_row,
}
ACCEPTED = {
    "initial state": from_a_state,
    "heads": in_heads,
    "sized by the count": lambda self, x: (
        x * x.new_full((x.size(0), 1, 1), 2) + self.bias[:, None].expand(x.size(0), -1, -1)
    ),
    "count first": lambda self, x: x + torch.ones(x.size(0), 4, 1, device=x.device),
    "view of a pool": pooled(lambda y: (z := y.mean(2)).view(*z.shape, 1)),
    "asks about the count": lambda self, x: x * (0 < x.size(0) == x.mean(2).size(0)),
    "count that cancels": lambda self, x: x / (x.shape[:2].numel() // x.size(0)),
    "cut to another width": lambda self, x: self.wide(x)[..., : x.size(-1)],
    "cut both ends": lambda self, x: functional.pad(self.conv(x), (2, 1))[..., 1:-2:2],
    "first steps": lambda self, x: self.conv(self.conv(x)[..., :3]),
    "first step": pooled(lambda y: y[:, :, 0, None]),
    "last step": pooled(lambda y: y.mT[:, -1, :, None]),
    "equal shapes": lambda self, x: x + self.conv(x) * (self.conv(x).shape == x.shape),
    "asks about a new width": lambda self, x: x * (self.wide(x).size(2) < 99),
    "new buffer": into_a_new_buffer,
    "out": into_out,
    "sum in place": into_a_sum,
    "in place": lambda self, x: self.conv(functional.relu(x.add_(1), inplace=True)),
    "read before a convolution": lambda self, x: (
        (y := self.conv(x).sigmoid()).amax(dim=1, keepdim=True) + self.conv(y)
    ),
    "view in place": through(lambda y: y[:, 1:]),
    "global constant": lambda self, x: x * GLOBAL_SCALE.to(x.device),
    "old constant": lambda self, x: x + Variable(torch.ones(4, 1, device=x.device)),
    "batch_norm": torchs_norm(torch.batch_norm, True),
    "batch_norm in inference": torchs_norm(torch.batch_norm, False),
    "instance_norm in inference": torchs_norm(torch.instance_norm, False),
    "layer norm without eps": lambda self, x: self.conv(
        functional.layer_norm(x.mT + self.weight * x.mT**2, (4,), eps=0).mT
    ),
    "vector": lambda self, x: x * functional.linear(x.mT, self.weight)[:, None],
    "view of a recurrent layer": lambda self, x: (
        self.gru(x.permute(2, 0, 1))[0].view(x.size(2), -1, 4).permute(1, 2, 0)
    ),
    "numel": lambda self, x: x * x.shape[1:2].numel(),
    "stack": lambda self, x: self.conv(torch.stack([x, x.cos()], dim=1).mean(1)),
    "prelu": lambda self, x: self.conv(functional.prelu(x + 1, self.weight)),
    "max of two": lambda self, x: self.conv(torch.max(x, x.cos())),
    "table first": lambda self, x: self.conv(torch.arange(x.size(2), device=x.device) * x),
    "pad of features": lambda self, x: self.conv(functional.pad(x[:, 1:], (0, 0, 1, 0), value=2)),
    "pad with infinity": lambda self, x: self.conv(
        functional.max_pool1d(functional.pad(x, (1, 1), value=-math.inf), 3, 1)
    ),
    "pool of the features": lambda self, x: x * functional.adaptive_avg_pool1d(x.mT, 1).mT,
    "pool with a divisor": lambda self, x: functional.avg_pool2d(
        self.conv(x)[:, None], (1, 3), 1, (0, 1), divisor_override=2
    )[:, 0],
    "extremes of integers": pooled(
        lambda y: ((y.sin() * 3).long() - 4).amax(2, keepdim=True) + (y > 0).amin(2, keepdim=True)
    ),
    "expanded": lambda self, x: x.mean(2, keepdim=True).expand(-1, -1, x.size(2)) * 2,
    "mean": pooled(lambda y: y.mean((1, 2))[:, None, None]),
    "sum": pooled(lambda y: y.sum(-1, keepdim=True)),
    "max": pooled(lambda y: torch.max(y, 2, True)[0] - y.amin(dim=-1, keepdim=True)),
    "logsumexp": pooled(lambda y: y.logsumexp(-1, keepdim=True)),
    "deviation": pooled(lambda y: y.std((1, 2), keepdim=True)),
    "variance": pooled(lambda y: sum(torch.var_mean(y, -1, correction=0, keepdim=True))),
    "softmax": lambda self, x: self.conv(self.conv(x).log_softmax(-1) + functional.softmin(x, 2)),
    "global pools": pooled(lambda y: nn.AdaptiveMaxPool1d(1)(y) + nn.AdaptiveAvgPool1d(1)(y)),
    "planar pool": pooled(lambda y: nn.AdaptiveAvgPool2d((None, 1))(y[:, None])[:, 0]),
    "pool of the width": pooled(
        lambda y: functional.max_pool1d(y, y.size(2)) + functional.avg_pool1d(y, y.shape[2:])
    ),
}
WITH_WIDTH_AS_NUMBER = ("view of a recurrent layer", "table first", "pool of the width")
DOUBTED = {
    "Variable": pooled(lambda y: Variable(y).mean(-1, keepdim=True)),
    "Parameter": pooled(lambda y: nn.Parameter(y).mean(-1, keepdim=True)),
    "Tensor": pooled(lambda y: torch.Tensor(y.float()).mean(-1, keepdim=True)),
    "vmap": pooled(lambda y: torch.vmap(torch.sin)(y).mean(-1, keepdim=True)),
    "equal": lambda self, x: x if x.size(-1) == 1 else self.conv(x),
    "unequal": lambda self, x: x if x.size(-1) != 4 else self.conv(x),
    "other shape": lambda self, x: x * (self.wide(x).shape == x.shape),
    "range": lambda self, x: x * len(range(x.size(2))),
    "Size": lambda self, x: x / torch.Size(x.shape)[2],
    "tensor": lambda self, x: x / torch.tensor(x.size(2)),
    "item": lambda self, x: x / torch.tensor(x.size(2)).item(),
    "key": lambda self, x: x * {1: 2}.get(x.size(2), 1),
    "zeros": lambda self, x: x + torch.zeros(x.size(2), 4).T + 1,
    "BoolTensor": lambda self, x: x + torch.BoolTensor(x.size()).fill_(True),
    "numel": lambda self, x: x / x.shape[2:].numel(),
    "write into a cut": through(lambda y: y[..., :-1]),
    "write into a step": through(lambda y: y[..., -1]),
    "write after a cut": after_a_cut,
    "write beside a table": beside_a_table,
    "caught": caught,
    **BY_COUNT,
}
HOOKS = {
    "none": lambda *_: None,
    "looks": lambda _, __, out: print(len(out), out.shape, out.max().item()),
    "scales": lambda _, __, out: out * out.size(1),
    "writes": lambda _, __, out: out.clone().add_(1),
    "by width": lambda _, __, out: out / out.size(-1),
    "by count": lambda _, __, out: out / len(out),
    "by a value": lambda _, __, out: out - out.mean().item(),
    "branches": lambda _, __, out: out if out.shape[-1] > 3 else out * 2,
}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ACCEPTED)
def test_it_takes_these(name, side, device):
    if name in WITH_WIDTH_AS_NUMBER and not TAKES_WIDTH_AS_NUMBER:
        pytest.skip("needs a newer torch")
    assert_routes_agree(block_of(ACCEPTED[name]), batch_of([7, 2, 4], side, 4).to(device))


@pytest.mark.parametrize("make", blocks.OVER_TIME.values(), ids=blocks.OVER_TIME)
def test_it_takes_blocks_that_pool(make):
    assert_routes_agree(make().double(), batch_of([7, 2, 4]))


@pytest.mark.parametrize("function", DOUBTED.values(), ids=DOUBTED)
def test_it_leaves_these_to_the_rows_route(function):
    batch = batch_of([7, 1, 4, 5] if function is not DOUBTED["write into a cut"] else [7, 2])
    with pytest.raises(RefusalError):
        by_padded(block_of(function), batch)
    assert_routes_agree(block_of(function), batch, run=run_layers)


@settings(max_examples=settings().max_examples)
@given(
    names=st.lists(st.sampled_from([*ACCEPTED, *ACCEPTED, *DOUBTED]), min_size=1, max_size=3),
    hook=st.sampled_from(["none", *HOOKS]),
    lengths=st.lists(st.integers(0, 8), min_size=1, max_size=3).filter(any),
    side=SIDES,
    multiple_of=st.sampled_from([1, 4]),
)
def test_whatever_it_accepts_equals_the_rows_route(names, hook, lengths, side, multiple_of):
    torch.manual_seed(0)
    model = nn.Sequential(*(block_of((DOUBTED | ACCEPTED)[name]) for name in names))
    if hook != "none":
        model[0].register_forward_hook(HOOKS[hook])
    with suppress(RefusalError):
        assert_routes_agree(model, batch_of(lengths, side, multiple_of))


@pytest.mark.parametrize("hook", ["by width", "by count", "by a value", "branches"])
def test_a_hook_that_depends_on_the_padding_is_refused(hook):
    layer = convolution().double()
    layer.register_forward_hook(HOOKS[hook])
    with pytest.raises(RefusalError, match="a hook of Conv1d"):
        by_padded(layer, batch_of([5, 2]))


def test_a_forward_of_another_name_is_no_hook():
    class Aliased(nn.Module):
        def _forward(self, x):
            return self.layer(x) / x.size(-1)

        forward = _forward

    model = Aliased()
    model.layer = nn.utils.weight_norm(convolution())
    with pytest.raises(RefusalError, match="in Aliased"):
        by_padded(model.double(), batch_of([5, 2]))


def swish(x):
    return x * x.sigmoid()


def centre(x):
    x.sub_(x.mean(-1, keepdim=True))


@pytest.mark.parametrize("gradients", [False, True])
def test_a_scripted_function_is_doubted(gradients):
    scripted, in_place = torch.jit.script(swish), torch.jit.script(centre)
    reason = "run_layers cannot follow|Untracked code"
    for function in (pooled(lambda y: scripted(y).mean()), lambda _, x: in_place(x) or x):
        with torch.set_grad_enabled(gradients), pytest.raises(RefusalError, match=reason):
            by_padded(block_of(function), batch_of([5, 2]))


def test_torchs_instance_norm_keeps_its_weight():
    assert_routes_agree(block_of(torchs_norm(torch.instance_norm, True)), batch_of([5, 2]))


@pytest.mark.parametrize("option", [{"max_norm": 0.5}, {"scale_grad_by_freq": True}])
def test_an_embedding_does_not_count_the_padding(option):
    layer = nn.Embedding(5, 4, **option)
    first = layer.weight[0].clone()
    run_layers(layer, Pad()([[1, 1, 2], [2]])).data.sum().backward()
    assert torch.equal(layer.weight[0], first)
    assert layer.weight.grad[:3, 0].tolist() == [0, 1 + ("max_norm" in option), 2]


def test_a_width_that_the_model_keeps_is_a_number_afterwards():
    def keep(self, x):
        self.longest = max(self.longest, x.size(2))
        return x

    block = Block(keep, longest=0)
    by_padded(block, batch_of([5, 2]))
    assert (block.longest + 1, torch.ones(block.longest).shape) == (6, (5,))
    by_padded(block, batch_of([3, 2, 1]))


@pytest.mark.parametrize(
    "make",
    [
        lambda self, x: x.new_ones(x.size(0), 1),
        lambda self, x: torch.ones(size=(x.size(0), 1)),
        lambda self, x: self.bias[:1].expand(x.size(0), -1),
        lambda self, x: self.bias[:1].repeat(x.size(0), 1),
        pytest.param(
            lambda self, x: torch.arange(x.size(2)).expand(x.size(0), -1), marks=NO_WIDTH_AS_NUMBER
        ),
        lambda self, x: torch.ones(x.size(0), 4, x.size(2)),
    ],
)
def test_a_tensor_that_is_sized_by_the_samples_has_an_axis_for_them(make):
    block = block_of(lambda self, x: x * make(self, x).sum(0))
    with pytest.raises(RefusalError, match="mix the batch's samples"):
        by_padded(block, batch_of([4, 4]))


@pytest.mark.parametrize("function", BY_COUNT.values(), ids=BY_COUNT)
def test_the_number_of_samples_is_named_in_a_refusal_and_is_right_for_one(function):
    with pytest.raises(RefusalError, match="number of samples"):
        by_padded(block_of(function), batch_of([5, 2]))
    assert_routes_agree(block_of(function), batch_of([5]))


def test_a_count_that_the_model_keeps_is_a_number_afterwards():
    def keep(self, x):
        self.seen += x.size(0)
        return x

    block = Block(keep, seen=0)
    by_padded(block, batch_of([5, 2]))
    assert (block.seen / 4, f"{block.seen:2d}", torch.ones(block.seen).shape) == (0.5, " 2", (2,))
    by_padded(block, batch_of([3, 2, 1]))
    assert block.seen == 5


@pytest.mark.parametrize("side", ["right", "left"])
def test_further_arguments(side):
    def attend(self, x, memory, scales, power=1):
        attended = functional.scaled_dot_product_attention(x.mT, memory.mT, memory.mT)
        return {"steps": attended * scales[:, None, None] ** power, "memory": memory.sum(2)}

    arguments = batch_of([2, 6, 3], side), torch.randn(3).double()
    assert_routes_agree(Block(attend), batch_of([5, 2, 3], side), *arguments, power=2)
