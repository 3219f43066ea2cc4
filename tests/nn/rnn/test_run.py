import pytest
import torch
from hypothesis import assume, example, given
from recurrent import Case, cases, compare_with_each_alone
from torch import nn

from seqbatch import Pad, Padded, run_rnn


@pytest.mark.filterwarnings("ignore:.*(projections|contiguous chunk)")
@given(case=cases())
@example(Case("lstm", [2, 1, 3], bidirectional=True))
@example(Case("lstm", [2, 1, 3], bidirectional=True, given_state=True, side="left"))
@example(Case("gru", [2, 0], layers=2, given_state=True))
def test_a_batch_equals_each_sequence_alone(route, device, case):
    if route == "native" and device.type != "cpu":
        pytest.skip("the kernel is for the CPU")
    assume(route != "native" or case.kind != "projected")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compare_with_each_alone(case, route, device)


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


def test_parametrised_weights_are_used(route):
    rnn = nn.utils.parametrizations.weight_norm(nn.LSTM(2, 3), "weight_ih_l0")
    batch = Pad()([torch.randn(5, 2), torch.randn(2, 2)])
    states = [run_rnn(rnn, batch, route=name)[1][1] for name in (route, "packed")]
    torch.testing.assert_close(*(torch.autograd.grad(c.sum(), [*rnn.parameters()]) for c in states))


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
