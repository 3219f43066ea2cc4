"""`masked_loss` with a CTC loss. Its twin here is torch's, in float64, on each row alone."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import NO_JIT
from torch import nn
from torch.nn import functional

from seqbatch import Pad, Padded, masked_loss
from seqbatch._nn.losses.ctc import native

SIDES = st.sampled_from(["right", "left"])


def steps_needed(labels):
    return len(labels) + sum(one == other for one, other in pairwise(labels))


def pad_labels(targets, side="right"):
    rows = [torch.tensor(labels, dtype=torch.int64) for labels in targets]
    return Pad(pad_value=-100, side=side)(rows)


def each_alone(rows, targets, blank=0):
    losses = []
    for row, labels in zip(rows, targets, strict=True):
        arguments = (torch.tensor([labels], dtype=torch.int64), [len(row)], [len(labels)], blank)
        losses.append(functional.ctc_loss(row.double().cpu()[:, None], *arguments, reduction="sum"))
    return torch.stack(losses)


def compare(logits, targets, blank=0, sides=("right", "right")):
    """The losses, and the logits' gradient for an uneven weighting of them."""
    rows = [row.requires_grad_().log_softmax(dim=-1) for row in logits]
    log_probs = Pad(pad_value=math.nan, side=sides[0])(rows)
    loss_fn = nn.CTCLoss(blank, reduction="none")
    found = masked_loss(loss_fn, log_probs, pad_labels(targets, sides[1]))
    # At −inf torch's gradient is NaN. Its limit, from a finite value, is the right one.
    expected = each_alone([row.clamp(min=-1e9) for row in rows], targets, blank)
    torch.testing.assert_close(found, expected.to(found), atol=2e-5, rtol=1e-6)
    weights = torch.linspace(-1, 2, len(rows))
    gradients = [
        torch.autograd.grad(losses, logits, weights.to(losses), retain_graph=True)
        for losses in (found, expected)
    ]
    torch.testing.assert_close(*gradients, atol=3e-5, rtol=0)


@st.composite
def batches(draw):
    classes = draw(st.sampled_from([2, 3, 5, 16, 29, 70]))
    blank = draw(st.integers(0, classes - 1))
    label = st.sampled_from([number for number in range(classes) if number != blank])
    counts = st.sampled_from([0, 1, 2, 3, 4, 7, 8, 15, 16, 17, 32, 35])
    targets = [
        draw(st.lists(label, min_size=count, max_size=count))
        for count in draw(st.lists(counts, min_size=1, max_size=5))
    ]
    scale = draw(st.sampled_from([0.01, 1, 10, 100]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    logits = []
    for labels in targets:
        steps = max(steps_needed(labels) + draw(st.sampled_from([0, 1, 5, 60])), 1)
        logits.append(scale * torch.randn(steps, classes, generator=generator))
    return logits, targets, blank


@given(batches(), st.tuples(SIDES, SIDES))
def test_it_equals_torchs_in_float64_and_stays_in_its_buffers(threads, guards, batch, sides):
    compare(*batch, sides)
    guards()


@pytest.fixture
def kernel_alone(monkeypatch, request):
    """No row may be left to the twin."""
    if not request.config.getoption("without_numba"):
        native._KERNEL.why_not()
        monkeypatch.delattr(native, "losses_by_torch")
        monkeypatch.delattr("seqbatch._nn.losses.ctc.loss.losses_by_torch")


@pytest.mark.parametrize("case", ["flat", "mostly blank", "large logits", "sure and wrong"])
def test_long_rows_do_not_underflow(kernel_alone, case):
    logits = torch.randn(3000, 29)
    if case == "mostly blank":
        logits[:, 0] += math.log(99 * 46)
    elif case == "large logits":
        logits *= 100
    elif case == "sure and wrong":
        logits[:, 28] += 60
    compare([logits], [torch.randint(1, 28, (400,)).tolist()])


def test_a_class_that_is_ruled_out_at_some_steps(kernel_alone):
    logits = torch.randn(30, 5)
    logits[::3, 2] = -math.inf
    logits[4:9, 0] = -math.inf
    logits[:, 4] = -math.inf
    compare([logits], [[1, 2, 2, 3]])


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("value", [-math.inf, math.nan, -1e7, 30.0])
def test_an_extreme_row_gets_torchs_value_and_spoils_no_other(value, zero_infinity):
    data = torch.randn(2, 6, 4).log_softmax(dim=-1)
    data[1, :, 2] = value
    data.requires_grad_()
    log_probs, labels = Padded.from_lengths(data, [6, 5]), pad_labels([[1, 2], [2, 3]])
    loss_fn = nn.CTCLoss(reduction="none", zero_infinity=zero_infinity)
    found = masked_loss(loss_fn, log_probs, labels)
    expected = loss_fn(data.double().transpose(0, 1), labels.data, [6, 5], [2, 2]).float()
    torch.testing.assert_close(found, expected, equal_nan=True)
    ours, theirs = (torch.autograd.grad(losses.sum(), data)[0] for losses in (found, expected))
    torch.testing.assert_close(ours[theirs.isfinite()], theirs[theirs.isfinite()])


def small_batch(device="cpu", dtype=torch.float32):
    data = torch.randn(3, 9, 5, device=device).log_softmax(dim=-1).to(dtype).requires_grad_()
    return Padded.from_lengths(data, [9, 4, 6]), pad_labels([[1, 1, 2], [], [3]]).to(device)


def by_torch(loss_fn, log_probs, labels):
    time_first = log_probs.data.transpose(0, 1)
    return loss_fn(time_first, labels.data.clamp(min=1), log_probs.lengths, labels.lengths)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.CTCLoss(),
        nn.CTCLoss(blank=4, reduction="sum"),
        functional.ctc_loss,
        partial(functional.ctc_loss, blank=4, reduction="none", zero_infinity=True),
    ],
)
def test_each_way_to_give_the_loss(loss_fn, dtype, device):
    log_probs, labels = small_batch(device, dtype)
    results = [call(loss_fn, log_probs, labels) for call in (masked_loss, by_torch)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), log_probs.data) for x in results))
    with torch.no_grad():
        torch.testing.assert_close(masked_loss(loss_fn, log_probs, labels), results[0])


def test_half_precision_and_classes_before_time():
    log_probs, labels = small_batch(dtype=torch.bfloat16)
    found = masked_loss(nn.CTCLoss(), log_probs.transpose(1, 2), labels.to(torch.uint8))
    torch.testing.assert_close(found, by_torch(nn.CTCLoss(), log_probs.to(torch.float32), labels))


def test_a_subclass_and_a_hook_are_called():
    class Doubled(nn.CTCLoss):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    hooked = nn.CTCLoss()
    hooked.register_forward_hook(lambda module, arguments, loss: 2 * loss)
    batch = small_batch()
    for loss_fn in (Doubled(), hooked):
        torch.testing.assert_close(masked_loss(loss_fn, *batch), 2 * by_torch(nn.CTCLoss(), *batch))


def test_two_runs_give_the_same_bits_on_any_threads(threads):
    log_probs, labels = small_batch()

    def run():
        loss = masked_loss(nn.CTCLoss(), log_probs, labels)
        return loss, torch.autograd.grad(loss, log_probs.data)

    first = run()
    torch.set_num_threads(1)
    torch.testing.assert_close(run(), first, atol=0, rtol=0)


def test_a_target_that_is_too_long_is_named_or_zeroed():
    log_probs, _ = small_batch()
    labels = pad_labels([[1], [2, 2, 2], [3]])
    with pytest.raises(ValueError, match="row 1 has 4 steps, but its 3 labels need 5"):
        masked_loss(nn.CTCLoss(), log_probs, labels)
    loss_fn = nn.CTCLoss(zero_infinity=True)
    results = [call(loss_fn, log_probs, labels) for call in (masked_loss, by_torch)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(x, log_probs.data) for x in results))


@pytest.mark.parametrize("label", [0, 5, -1, 1.5, math.nan])
def test_a_blank_or_unknown_label_is_always_named(label):
    labels = Padded.from_lengths(torch.tensor([[1, 0], [0, 0], [2, label]]), [1, 0, 2])
    with pytest.raises(ValueError, match=f"row 2 has the label {label} at place 1"):
        masked_loss(nn.CTCLoss(zero_infinity=True), small_batch()[0], labels)


@pytest.mark.parametrize(("rows", "width"), [(0, 3), (2, 0), (2, 3)])
def test_no_steps_give_a_loss_of_zero(rows, width):
    data = torch.full((rows, width, 4), math.nan, requires_grad=True)
    labels = Padded.from_lengths(torch.zeros(rows, 0), [0] * rows)
    loss = masked_loss(nn.CTCLoss(), Padded.from_lengths(data, [0] * rows), labels)
    loss.backward()
    assert loss == 0
    assert not data.grad.any()


def test_other_mistakes_are_explained():
    log_probs, labels = small_batch()
    with pytest.raises(TypeError, match="takes a Padded, but got a Tensor"):
        masked_loss(nn.CTCLoss(), log_probs, labels.data)
    with pytest.raises(ValueError, match=r"needs log-probabilities of shape \(B, T, classes\)"):
        masked_loss(nn.CTCLoss(), labels, log_probs)
    with pytest.raises(ValueError, match="blank=5 is not one of the prediction's 5 classes"):
        masked_loss(nn.CTCLoss(blank=5), log_probs, labels)
    with pytest.raises(ValueError, match="reduction"):
        masked_loss(nn.CTCLoss(reduction="average"), log_probs, labels)
    with pytest.raises(TypeError, match="may set only"):
        masked_loss(partial(functional.ctc_loss, input_lengths=[9, 9, 9]), log_probs, labels)
    with pytest.raises(ValueError, match=r"For CTC, pass nn\.CTCLoss"):
        masked_loss(lambda *both: functional.ctc_loss(*both), log_probs, labels)


def test_a_second_derivative_is_refused_and_never_taken_for_zero():
    log_probs, labels = small_batch()
    loss = masked_loss(nn.CTCLoss(), log_probs, labels)
    [gradient] = torch.autograd.grad(loss, log_probs.data, create_graph=True)
    with pytest.raises(RuntimeError, match="derivative"):
        (loss + gradient.square().sum()).backward()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["func", "compile", pytest.param("trace", marks=NO_JIT)])
def test_with_the_rest_of_torch(how):
    def loss_of(data, lengths):
        return masked_loss(nn.CTCLoss(), Padded.from_lengths(data, lengths), labels)

    log_probs, labels = small_batch()
    expected = torch.autograd.grad(by_torch(nn.CTCLoss(), log_probs, labels), log_probs.data)
    arguments = log_probs[:2]
    if how == "func":
        found = (torch.func.grad(loss_of)(*arguments),)
    elif how == "compile":
        loss = torch.compile(loss_of, backend="aot_eager")(*arguments)
        found = torch.autograd.grad(loss, log_probs.data)
    else:
        traced = torch.jit.trace(loss_of, (log_probs.data, torch.tensor([5, 5, 5])))
        found = torch.autograd.grad(traced(*arguments), log_probs.data)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("field", ["step_counts", "labels", "label_counts"])
def test_the_kernel_checks_what_it_indexes_by(needs_numba, field):
    one = torch.ones(1, dtype=torch.int64)
    rows = native.Rows(torch.zeros(1, 3, 2), one, one[None], one, blank=0)
    with pytest.raises(ValueError, match="CTC kernel got"):
        native.losses_by_kernel(rows._replace(**{field: 4 * getattr(rows, field)}), False)
