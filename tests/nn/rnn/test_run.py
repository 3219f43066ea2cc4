import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from seqbatch import Pad, Padded, run_rnn

KINDS = {
    "lstm": nn.LSTM,
    "projected": lambda *sizes, **options: nn.LSTM(*sizes, proj_size=2, **options),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}
FLAGS = ("bidirectional", "batch_first", "bias")
OPTIONS = st.fixed_dictionaries(
    {"num_layers": st.integers(1, 3), **dict.fromkeys(FLAGS, st.booleans())}
)


def as_tuple(state):
    return state if isinstance(state, tuple) else (state,)


def run_each_alone(rnn, rows, state):
    outputs, finals = [], []
    for index, row in enumerate(rows):
        own = tuple(part[:, index].contiguous() for part in state)
        output = row.new_zeros(0, own[0].shape[1] * (1 + rnn.bidirectional))
        if len(row):
            output, own = rnn(row, own if len(own) == 2 else own[0])
        outputs.append(output)
        finals.append(as_tuple(own))
    return outputs, [torch.stack(parts, dim=1) for parts in zip(*finals, strict=True)]


def gradients(results, inputs):
    loss = sum((part * part.detach().cos()).sum() for part in results) + 0 * sum(
        x.sum() for x in inputs
    )
    return torch.autograd.grad(loss, inputs)


@pytest.mark.filterwarnings("ignore:.*(projections|contiguous chunk)")
@pytest.mark.parametrize("route", ["dense", "packed", "auto"])
@given(
    kind=st.sampled_from(list(KINDS)),
    options=OPTIONS,
    lengths=st.lists(st.integers(0, 6), min_size=1, max_size=4),
    given_state=st.booleans(),
    side=st.sampled_from(["right", "left"]),
    pad_value=st.sampled_from([0, math.nan, 1e30]),
)
@example("lstm", {"bidirectional": True}, [2, 1, 3], False, "right", math.nan)
@example("lstm", {"bidirectional": True}, [2, 1, 3], True, "left", math.nan)
@example("gru", {"num_layers": 2}, [2, 0], True, "right", math.nan)
def test_a_batch_equals_each_sequence_alone(
    route, device, kind, options, lengths, given_state, side, pad_value
):
    rnn = KINDS[kind](3, 4, **options).to(device)
    rows = [torch.randn(length, 3, device=device, requires_grad=True) for length in lengths]
    shapes = [part.shape for part in as_tuple(rnn(torch.zeros(1, 3, device=device))[1])]
    fill = torch.randn if given_state else torch.zeros
    state = [fill(n, len(rows), size, device=device, requires_grad=True) for n, size in shapes]
    batch = Pad(side=side, pad_value=pad_value, multiple_of=2)(rows)
    start = (tuple(state) if len(state) == 2 else state[0]) if given_state else None
    inputs = [*rows, *rnn.parameters(), *(state if given_state else [])]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        output, final = run_rnn(rnn, batch, start, route=route)
        outputs, finals = run_each_alone(rnn, rows, state)
        found, expected = [*output.unbind(), *as_tuple(final)], [*outputs, *finals]
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(
            gradients(found, inputs), gradients(expected, inputs), atol=1e-4, rtol=1e-3
        )
    assert torch.equal(output.mask, batch.mask)
    assert not output.data[output.padding_mask].any()


def test_a_relu_does_not_overflow_in_long_padding():
    rnn = nn.RNN(1, 1, nonlinearity="relu", bias=False)
    nn.init.constant_(rnn.weight_hh_l0, 3)
    nn.init.constant_(rnn.weight_ih_l0, 1)
    output, final = run_rnn(
        rnn, Pad()([torch.full((1, 1), 1e6), torch.zeros(300, 1)]), route="dense"
    )
    output.data.sum().backward()
    assert final.flatten().tolist() == [1e6, 0]
    assert rnn.weight_hh_l0.grad.isfinite().all()


@pytest.mark.parametrize("route", ["dense", "packed"])
def test_dropout_acts_only_in_training(route):
    rnn, batch = nn.LSTM(2, 8, 2, dropout=0.5), Pad()([torch.ones(5, 2), torch.ones(2, 2)])

    def repeats():
        return torch.equal(*(run_rnn(rnn, batch, route=route)[0].data for _ in range(2)))

    assert not repeats()
    rnn.eval()
    assert repeats()


def test_time_may_be_the_last_axis():
    rnn, rows = nn.GRU(2, 3), [torch.randn(5, 2), torch.randn(2, 2)]
    output, _ = run_rnn(rnn, Pad(axis=-1)([row.T for row in rows]))
    torch.testing.assert_close(tuple(output), tuple(run_rnn(rnn, Pad()(rows))[0]))


def test_hooks_and_overrides_are_never_bypassed():
    class Negated(nn.GRU):
        def forward(self, packed):
            output, state = super().forward(packed)
            return output, -state

    batch, hooked, calls = Pad()([torch.ones(9, 2)] * 2), nn.GRU(2, 3), []
    hooked.register_forward_hook(lambda *_: calls.append(1))
    negated = Negated(2, 3)
    negated.load_state_dict(hooked.state_dict())
    torch.testing.assert_close(run_rnn(negated, batch)[1], -run_rnn(hooked, batch)[1])
    assert calls == [1]
    with pytest.raises(ValueError, match="bypass"):
        run_rnn(hooked, batch, route="dense")


def test_parametrised_weights_are_used():
    rnn = nn.utils.parametrizations.weight_norm(nn.LSTM(2, 3), "weight_ih_l0")
    batch = Pad()([torch.randn(5, 2), torch.randn(2, 2)])
    torch.testing.assert_close(*(run_rnn(rnn, batch, route=r)[1] for r in ("dense", "packed")))


@pytest.mark.parametrize(
    ("rnn", "batch", "state", "message"),
    [
        (nn.Linear(2, 2), Pad()([torch.ones(1, 2)]), None, "nn.LSTM"),
        (nn.GRU(2, 2), torch.ones(1, 1, 2), None, "takes a Padded"),
        (nn.GRU(2, 2), Pad()([[1, 2]]), None, "Embed tokens"),
        (nn.GRU(2, 2), Pad()([torch.ones(1, 2).double()]), None, "Pad.dtype=torch.float32"),
        (nn.LSTM(2, 2), Pad()([torch.ones(1, 2)]), torch.ones(1, 1, 2), r"\(h, c\)"),
        (
            nn.GRU(2, 2),
            Padded(torch.ones(1, 2, 2), torch.tensor([1]), torch.ones(1, 2) > 0),
            None,
            "row 0",
        ),
    ],
)
def test_misuse_is_explained(rnn, batch, state, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_rnn(rnn, batch, state)
