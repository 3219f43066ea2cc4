"""Models and collate functions that know nothing of seqbatch."""

import math
import pickle
from contextlib import contextmanager

import blocks
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from seqbatch import check_padding, masked_mean, run_layers

pytestmark = pytest.mark.filterwarnings("error:check_padding")


def samples(lengths=(12, 30, 5, 21)):
    return [(torch.randn(length, 4), length % 3) for length in lengths]


def collate(sort, time_first, lengths_as):
    def function(samples):
        if sort:
            samples.sort(key=lambda sample: len(sample[0]), reverse=True)
        rows, labels = zip(*samples, strict=True)
        data = pad_sequence(rows, batch_first=not time_first)
        return data, lengths_as([len(row) for row in rows]), torch.tensor(labels)

    return function


class Speech(nn.Module):
    """Batch norm is "before" the packing, "after" it, or only on the "real" steps."""

    def __init__(self, norm_is, time_first):
        super().__init__()
        self.norm_is = norm_is
        self.time_first = time_first
        self.norm = nn.BatchNorm1d(4)
        self.lstm = nn.LSTM(4, 2, bidirectional=True)
        self.head = nn.Linear(4, 3)

    def normalised(self, x, place):
        return self.norm(x.flatten(0, -2)).view(x.shape) if place == self.norm_is else x

    def forward(self, batch):
        data, lengths, _ = batch
        first = not self.time_first
        packed = pack_padded_sequence(self.normalised(data, "before"), lengths, batch_first=first)
        output = self.lstm(packed._replace(data=self.normalised(packed.data, "real")))[0]
        return self.head(self.normalised(pad_packed_sequence(output, first)[0], "after"))


@pytest.mark.parametrize("norm_is", ["before", "after", "real"])
@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("lengths_as", [torch.tensor, list])
@pytest.mark.parametrize(
    ("sort", "lengths"), [(True, (12, 30, 5, 21)), (False, (9, 4, 4, 3, 1)), (True, (2, 3))]
)
def test_batch_norm_beside_a_sorted_packing(norm_is, time_first, lengths_as, sort, lengths):
    model = Speech(norm_is, time_first)
    report = check_padding(
        model, samples(lengths), collate_fn=collate(sort, time_first, lengths_as)
    )
    assert (report.module, report.complete) == (None if norm_is == "real" else "norm", True)


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("make", [torch.randn, torch.ones])
def test_a_collate_function_that_sorts_is_no_leak(time_first, make):
    model = nn.Linear(4, 3)
    rows = [(make(length, 4), 0) for length in (2, 4, 1, 3)]
    options = {"collate_fn": collate(True, time_first, list), "forward": lambda x: model(x[0])}
    assert check_padding(model, rows, **options).ok


def test_a_model_may_undo_the_sorting():
    def sort(rows):
        order = torch.tensor([len(row) for row in rows]).argsort(descending=True)
        return pad_sequence(rows, batch_first=True)[order], order

    model = nn.Linear(4, 3)
    rows = [row for row, _ in samples()]

    def forward(batch):
        return model(batch[0])[batch[1].argsort()]

    assert check_padding(model, rows, collate_fn=sort, forward=forward).ok


def features(lengths=(12, 30, 5, 21)):
    return [row for row, _ in samples(lengths)]


@pytest.mark.parametrize("masked", [1, 38])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda scores, where: scores.masked_fill(where, -1e9),
        lambda scores, where: nn.LogSoftmax(-1)(scores - 1e4 * where),
        lambda scores, where: scores * (1 + 1e7 * where),
    ],
)
def test_huge_values_hide_no_leak_in_the_others(masked, spoil):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 40))

    def check(pool):
        def forward(batch):
            pooled = pool(batch.with_data(model[0](batch.data)))
            return spoil(model[1](pooled), torch.arange(40) < masked)

        return check_padding(model, features((29, 30)), forward=forward)

    assert not check(lambda batch: batch.data.mean(dim=1)).ok
    assert check(masked_mean).ok


def test_a_small_leak_in_long_samples_is_found(device):
    lstm = nn.LSTM(4, 8, bidirectional=True, batch_first=True).to(device)

    def forward(batch):
        return masked_mean(batch.with_data(lstm(batch.data)[0]))

    assert not check_padding(lstm, features((440, 1219, 800)), forward=forward).ok


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda steps, batch: (steps.flatten(0, 1), batch.lengths), "output 0 has no axis"),
        (lambda steps, batch: {"y": steps * math.nan, "n": batch.lengths}, "'y' has no finite"),
    ],
)
def test_an_output_that_cannot_be_compared_is_named(result, message):
    lstm = nn.LSTM(4, 2, bidirectional=True, batch_first=True)
    with pytest.raises(ValueError, match=message):
        check_padding(lstm, features(), forward=lambda x: result(lstm(x.data)[0], x))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda steps: (steps, steps.flatten(0, 1)), "output 1 has no axis"),
        (lambda steps: 0 * steps, "all zeros"),
    ],
)
def test_a_part_that_shows_nothing_leaves_the_report_incomplete(result, message):
    model = nn.Linear(4, 2)
    report = check_padding(model, features(), forward=lambda x: result(model(x.data)))
    report = pickle.loads(pickle.dumps(report))
    assert (report.ok, report.complete, message in str(report)) == (False, False, True)


def test_a_model_that_cannot_train_leaves_the_report_incomplete():
    def forward(self, batch):
        assert not self.training, "needs labels"
        return batch

    assert not check_padding(blocks.Block(forward), features()).complete


@pytest.mark.parametrize("name", [*blocks.OVER_FEATURES, *blocks.OVER_CHANNELS])
def test_a_block_passes_under_run_layers(name):
    module = (blocks.OVER_FEATURES | blocks.OVER_CHANNELS)[name]()
    axis = 2 if name in blocks.OVER_CHANNELS else 1
    report = check_padding(
        module, features(), forward=lambda batch: run_layers(module, batch.transpose(1, axis))
    )
    assert (report.ok, report.complete) == (True, True)


@contextmanager
def older_switch():
    torch.set_float32_matmul_precision("medium")
    yield lambda: (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32)
    torch.set_float32_matmul_precision("highest")


@contextmanager
def newer_switch():
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has only the older switches")
    switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    was = switches[0].fp32_precision
    switches[0].fp32_precision = "tf32"
    yield lambda: tuple(switch.fp32_precision == "tf32" for switch in switches)
    switches[0].fp32_precision = was


@pytest.mark.parametrize(
    ("switch", "off"), [(older_switch, ("highest", False)), (newer_switch, (False,) * 3)]
)
def test_tf32_is_off_during_the_check_and_then_as_it_was(switch, off):
    seen = set()
    with switch() as read:
        before = read()
        check_padding(nn.Identity(), features(), forward=lambda batch: seen.add(read()) or batch)
        after = read()
    assert (seen, after) == ({off}, before)
    assert before != off
