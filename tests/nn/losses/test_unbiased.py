import copy
import io
import math
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FROZEN
from torch import nn
from torch.nn import functional

from seqbatch import Pad, UnbiasedLoss, masked_loss, to_device, with_loss_weights

WEIGHTS = torch.tensor([0.0, 2.0, 0.5])


def ones(*lengths):
    """A prediction and a target whose L1 loss is 1."""
    target = Pad(pad_value=math.nan)([torch.ones(length) for length in lengths])
    return torch.zeros_like(target.data, requires_grad=True), target


def scales(criterion, *counts):
    return [criterion(*ones(count)).item() for count in counts]


def labelled(*rows):
    labels = Pad(pad_value=1)(rows)
    return torch.randn(*labels.data.shape, 3, requires_grad=True), labels


@pytest.mark.filterwarnings("error")
@given(
    st.lists(
        st.lists(st.lists(st.sampled_from([0, 1, 2, -100]), max_size=5), min_size=1, max_size=3),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from([None, WEIGHTS]),
    st.sampled_from(["right", "left"]),
)
def test_a_batch_gets_its_sum_over_the_mean_number_of_terms(batches, weights, side):
    criterion = UnbiasedLoss(nn.CrossEntropyLoss(weights))
    counts = []
    for rows in batches:
        labels = Pad(side=side, pad_value=1)([torch.tensor(row).long() for row in rows])
        scores = torch.randn(*labels.data.shape, 3, requires_grad=True)
        kept = [label for row in rows for label in row if label != -100]
        if count := sum(1 if weights is None else weights[label].item() for label in kept):
            counts.append(count)
        total = functional.cross_entropy(
            scores[labels.mask], labels.data[labels.mask], weights, reduction="sum"
        )
        expected = total * len(counts) / (sum(counts) or 1)
        found = criterion(scores, labels)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(one, scores) for one in (found, expected)))
        assert criterion.scale == pytest.approx(count * len(counts) / (sum(counts) or 1))


@pytest.mark.parametrize(
    ("loss_fn", "first", "second", "terms"),
    [
        (nn.CrossEntropyLoss(), [1, 2, -100], [0], (2, 1)),
        (nn.NLLLoss(ignore_index=0), [0, 0, 1], [1, 2, 0], (1, 2)),
        (partial(functional.cross_entropy, weight=WEIGHTS, ignore_index=2), [1, 2], [1, 1], (2, 4)),
        (lambda x, y: functional.cross_entropy(x, y), [1, -100, -100], [1, 1, 1], (1, 3)),
        (nn.MultiMarginLoss(weight=WEIGHTS), [1], [2, 2], (1, 2)),
        (nn.CrossEntropyLoss(WEIGHTS), [[0.0, 1, 0]], [[0.0, 0, 1]] * 3, (1, 3)),
        (nn.KLDivLoss(reduction="batchmean"), [[0.0, 1, 0]] * 2, [[0.0, 0, 1]], (2, 1)),
        (nn.L1Loss(), [[-100] * 3], [[1] * 3] * 2, (1, 2)),
    ],
)
def test_plain_tensors_count_what_the_loss_is_a_mean_of(loss_fn, first, second, terms, device):
    criterion = UnbiasedLoss(copy.deepcopy(loss_fn)).to(device)
    if isinstance(loss_fn, partial):
        criterion = UnbiasedLoss(partial(loss_fn, weight=WEIGHTS.to(device)))
    for target, scale in [(first, 1), (second, 2 * terms[1] / sum(terms))]:
        target = torch.tensor(target, device=device)
        scores = torch.randn(len(target), 3, device=device)
        expected = scale * criterion.loss_fn(scores, target)
        torch.testing.assert_close(criterion(scores, target), expected)
        assert float(criterion.scale) == pytest.approx(scale)


def test_labels_that_the_user_padded_with_the_ignored_index_do_not_count():
    criterion = UnbiasedLoss(nn.CrossEntropyLoss())
    criterion(torch.randn(2, 3, 4), torch.tensor([[1, 1, 1, 1], [1, 1, -100, -100]]))
    criterion(torch.randn(2, 3, 1), torch.tensor([[1], [1]]))
    assert criterion.scale == 0.5


@pytest.mark.parametrize("loss_fn", [nn.CTCLoss(), functional.ctc_loss])
def test_ctc_counts_rows(loss_fn):
    criterion = UnbiasedLoss(loss_fn)
    for lengths, scale in [([20], 1), ([2, 3, 4], 1.5)]:
        steps = Pad()([torch.randn(length, 4).log_softmax(dim=1) for length in lengths])
        labels = Pad()([[1, 2]] * len(lengths))
        expected = scale * masked_loss(loss_fn, steps, labels)
        torch.testing.assert_close(criterion(steps, labels), expected)


@pytest.mark.parametrize(
    ("loss_fn", "batch"),
    [
        (nn.L1Loss(), lambda: ones(0, 0)),
        (nn.L1Loss(), lambda: (torch.ones(2, 0, requires_grad=True), torch.ones(2, 0))),
        (lambda x, y: functional.cross_entropy(x, y), lambda: labelled([-100, -100], [-100])),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), lambda: labelled([0, 0], [-100])),
    ],
)
def test_a_batch_without_terms_is_a_zero_on_the_graph_and_is_not_counted(loss_fn, batch):
    criterion = UnbiasedLoss(loss_fn)
    before = criterion.get_extra_state()
    prediction, target = batch()
    loss = criterion(prediction, target)
    loss.backward()
    assert (loss.item(), prediction.grad.abs().sum().item()) == (0, 0)
    assert torch.equal(criterion.get_extra_state(), before)


@pytest.mark.parametrize("evaluating", ["eval", torch.no_grad, torch.inference_mode])
def test_evaluation_gives_the_plain_mean_and_changes_nothing(evaluating):
    criterion = UnbiasedLoss(nn.L1Loss())
    assert scales(criterion, 1, 3) == [1, 1.5]
    criterion.train(evaluating != "eval")
    with torch.enable_grad() if evaluating == "eval" else evaluating():
        assert scales(criterion, 50) == [1]
        assert criterion(torch.zeros(9), torch.ones(9)) == 1
    assert criterion.scale == 1.5
    assert scales(criterion.train(), 8) == [2]


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.L1Loss(reduction="sum"),
        nn.CTCLoss(reduction="none"),
        partial(functional.l1_loss, reduction="none"),
        partial(functional.l1_loss, size_average=False),
        lambda x, y: (x - y).abs().sum(),
        lambda x, y: functional.dropout((x - y).abs(), 0.1).sum() / 32,
        lambda x, y: (x - y).norm(),
        lambda x, y: (x - y).abs(),
        lambda x, y: (functional.l1_loss(x, y), x),
    ],
)
@pytest.mark.filterwarnings("ignore:size_average")
def test_a_loss_that_is_no_mean_is_refused(loss_fn):
    with pytest.raises(ValueError, match=r"a mean, but.*use masked_loss"):
        UnbiasedLoss(loss_fn)(*ones(30, 9))


def test_a_sum_is_found_after_a_batch_that_could_not_tell():
    criterion = UnbiasedLoss(lambda x, y: (x - y).abs().sum())
    assert criterion(torch.ones(3), torch.ones(3)) == 0
    with pytest.raises(ValueError, match="2 times as large"):
        criterion(torch.zeros(3), torch.ones(3))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3))

    def forward(self, steps, labels):
        return functional.cross_entropy(self.layers(steps), labels)


@pytest.mark.parametrize("seed", range(20))
def test_a_function_is_tried_once_and_that_leaves_no_trace(seed):
    torch.manual_seed(seed)
    batch = labelled([1, 2], [0])
    head = Head()
    twin = copy.deepcopy(head)
    criterion = UnbiasedLoss(head)
    outcomes = []
    for loss_of in (criterion, partial(masked_loss, twin)):
        torch.manual_seed(seed)
        outcomes.append([loss_of(*batch), torch.rand(1)])
    torch.testing.assert_close(*outcomes)
    torch.testing.assert_close(head.state_dict(), twin.state_dict())
    calls = []
    head.register_forward_hook(lambda *_: calls.append(1))
    criterion(*batch)
    assert len(calls) == 1


def test_bad_input_is_explained():
    with pytest.raises(TypeError, match=r"like nn.CrossEntropyLoss\(\)"):
        UnbiasedLoss(nn.CrossEntropyLoss)
    criterion = UnbiasedLoss(nn.MSELoss())
    with pytest.raises(TypeError, match="target must be a Padded, or a tensor"):
        criterion(torch.ones(2), [1.0, 2.0])
    with pytest.raises(ValueError, match="has 2 rows, but target has 1"):
        criterion(torch.ones(2, 3), torch.ones(1, 3))
    with pytest.raises(ValueError, match="does not broadcast"):
        criterion(torch.ones(2, 3), torch.ones(2, 1))
    assert criterion(torch.tensor([[1.0], [2.0]]), torch.tensor([1.0, 2.0])) == 0
    with pytest.raises(ValueError, match="must take any number of rows"):
        UnbiasedLoss(lambda x, y: (torch.ones(3) * (x - y)).mean())(*ones(3))


def test_one_instance_serves_one_loss():
    plain = (torch.zeros(2), torch.ones(2))
    for first, second, now in [(plain, ones(2), "a Padded"), (ones(2), plain, "plain tensors")]:
        criterion = UnbiasedLoss(nn.L1Loss())
        criterion(*first)
        with pytest.raises(ValueError, match=f"now gets {now}.*of its own"):
            criterion(*second)


def test_it_is_refused_inside_with_loss_weights_and_only_there():
    criterion = UnbiasedLoss(nn.L1Loss())
    weighted = with_loss_weights([ones(3), ones(3)], lambda _: 3)
    assert scales(criterion, 1) == [1]
    for batch, _, _ in weighted:
        with pytest.raises(RuntimeError, match=r"weighted twice.*masked_loss"):
            criterion(*batch)
        with torch.no_grad():
            assert criterion(*batch) == 1
    for _ in with_loss_weights([[1], [2]], len):
        break
    assert scales(criterion, 3) == [1.5]


@pytest.mark.parametrize(
    "combine",
    [
        UnbiasedLoss,
        lambda inner: UnbiasedLoss(lambda *pair: inner(*pair)),
        lambda inner: partial(masked_loss, inner),
    ],
)
def test_nested_losses_weight_once(combine):
    assert scales(combine(UnbiasedLoss(nn.L1Loss())), 1, 3, 8) == [1, 1.5, 2]


def saved_and_loaded(criterion):
    file = io.BytesIO()
    torch.save(nn.Sequential(criterion).state_dict(), file)
    file.seek(0)
    fresh = nn.Sequential(UnbiasedLoss(nn.L1Loss()))
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh[0]


@pytest.mark.parametrize(
    "duplicate", [saved_and_loaded, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))]
)
def test_a_copy_goes_on_from_the_same_mean(duplicate):
    criterion = UnbiasedLoss(nn.L1Loss())
    scales(criterion, 1, 3)
    assert scales(duplicate(criterion), 8) == scales(criterion, 8) == [2]


def test_a_frozen_state_loads():
    criterion = UnbiasedLoss(nn.L1Loss())
    criterion.load_state_dict(torch.load(FROZEN / "unbiased-loss-state-1.pt", weights_only=True))
    assert scales(criterion, 8) == [2]


@pytest.mark.parametrize(
    ("state", "message"), [([2.0, 1, 1], "Upgrade seqbatch"), ([1, math.inf, 1], "damaged")]
)
def test_a_state_that_cannot_be_read_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        UnbiasedLoss(nn.L1Loss()).load_state_dict({"_extra_state": torch.tensor(state)})


def test_a_checkpoint_from_before_the_loss_was_wrapped_loads():
    model = nn.Sequential(UnbiasedLoss(nn.CrossEntropyLoss(torch.ones(3))))
    model.load_state_dict(nn.Sequential(nn.CrossEntropyLoss(WEIGHTS)).state_dict())
    assert torch.equal(model[0].loss_fn.weight, WEIGHTS)


def test_half_precision_does_not_round_the_mean():
    criterion = UnbiasedLoss(nn.NLLLoss(torch.ones(3))).bfloat16()
    for count in [301] * 299 + [601]:
        loss = criterion(torch.ones(count, 3).bfloat16(), torch.ones(count).long())
    assert loss.dtype == torch.bfloat16
    assert criterion.scale == pytest.approx(601 / 302)


def test_it_counts_each_call_under_the_compiler():
    criterion = UnbiasedLoss(nn.L1Loss())
    compiled = torch.compile(lambda x, y: criterion(2 * x, y), backend="eager")
    assert scales(compiled, 1, 3, 8) == [1, 1.5, 2]


@pytest.mark.parametrize(
    ("loss_fn", "trials"),
    [
        (nn.CrossEntropyLoss(WEIGHTS), 0),
        (functional.cross_entropy, 0),
        (lambda x, y: functional.cross_entropy(x, y), 2),
    ],
)
def test_it_never_waits_for_a_device_but_to_try_a_function(loss_fn, trials, accelerator, waits):
    criterion = UnbiasedLoss(copy.deepcopy(loss_fn)).to(accelerator)
    twin = UnbiasedLoss(loss_fn)
    for number, rows in enumerate([([1, 2], [-100]), ([-100],), ([1, 1, 2], [2, 2])]):
        batch = labelled(*rows)
        scores, labels = to_device((batch[0].detach(), batch[1]), accelerator)
        with waits(0 if number else trials):
            loss = criterion(scores.requires_grad_(), labels)
            loss.backward()
        torch.testing.assert_close(loss.cpu(), twin(*batch))
    torch.testing.assert_close(criterion.get_extra_state(), twin.get_extra_state())


def test_a_classifier_under_max_tokens_learns_the_true_share_of_its_labels():
    """The long samples are the positive half, and come two in a batch. The others come 16."""
    batches = [torch.ones(2)] * 8 + [torch.zeros(16)]
    shares = []
    for criterion in (nn.BCEWithLogitsLoss(), UnbiasedLoss(nn.BCEWithLogitsLoss())):
        bias = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([bias], lr=0.05)
        for labels in batches * 100:
            optimizer.zero_grad()
            criterion(bias.expand(len(labels)), labels).backward()
            optimizer.step()
        shares.append(bias.sigmoid().item())
    assert shares == pytest.approx([8 / 9, 0.5], abs=0.03)
