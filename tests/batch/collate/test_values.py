"""Values that need a rule, or that could change on their way into a batch."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from seqbatch import Pad, PadCollator, Stack, check_dataset, scan_lengths

pytestmark = pytest.mark.filterwarnings("error", "ignore:Sparse CSR", "ignore:.*use of fork")
TIMES = 1.7e9 + 0.4 * np.arange(6)


@pytest.mark.parametrize(
    "samples",
    [
        [TIMES[:3], TIMES],
        [TIMES[:2].tolist()],
        [1.7e9 + 3600 * np.arange(30)],
        TIMES.tolist(),
        [np.stack([np.ones(6), TIMES], axis=1)] * 2,
        [np.stack([np.ones(6), TIMES])] * 2,
        [48.8583701 + 1e-6 * np.arange(size) for size in (9, 5)],
    ],
)
def test_steps_too_fine_for_float32_are_refused_and_get_the_reports_float64(samples):
    samples, collator = [{"t": sample} for sample in samples], PadCollator()
    with pytest.raises(ValueError, match=r"field 't'.*dtype=torch\.float64"):
        collator(samples)
    report = check_dataset(samples)
    assert (report.ok, [note.field for note in report.notes]) == (True, ["t"])
    batch = report.collator()(samples)["t"]
    assert np.array_equal(batch.data[0].flatten()[:2], np.ravel(samples[0]["t"])[:2])


@pytest.mark.parametrize("scale", [1e-9, 1, 1e4, 1e12])
def test_ordinary_floats_get_neither(scale):
    rng = np.random.default_rng(0)
    samples = [
        (scale * rng.normal(5, 1, (2 + n % 9, 40)), scale * rng.random()) for n in range(400)
    ]
    for start in range(0, 400, 2):
        PadCollator()(samples[start : start + 2])
    assert not check_dataset(samples).notes
    assert Pad(dtype=torch.float32)([TIMES]).data.dtype == torch.float32


@pytest.mark.parametrize(
    "signal",
    [
        1000 - 1e-4 * 1.1 ** np.arange(150),  # an epidemic's slow start
        101325 + np.arange(9) / 10,  # air pressure
        3e7 + 1001.0 * np.arange(9),  # a running total
    ],
)
def test_a_slow_signal_that_keeps_its_shape_is_not_refused(signal):
    assert Pad()([signal]).data[0].tolist() == signal.astype(np.float32).tolist()


def test_grey_images_alone_do_not_decide_the_layout():
    with pytest.raises(ValueError, match="channel_axis=-1"):
        Stack(channels=3)([np.ones((5, 6))])
    assert Stack(channels=3, channel_axis=-1)([np.ones((5, 6))]).shape == (1, 5, 6, 3)


@pytest.mark.parametrize("blank", [[[]], [[], []], []])
@pytest.mark.parametrize(("code", "dtype"), [(1, torch.int64), (0.5, torch.float32)])
def test_an_empty_list_however_nested_decides_no_dtype(blank, code, dtype):
    patients = [[[code, code], [], [code]], blank, [[code]]]
    collator = check_dataset(patients).collator()
    assert collator(patients).data.dtype == collator([blank]).data.dtype == dtype
    assert Pad(axis=(0, 1))(patients).data.dtype == dtype
    assert Pad()([blank]).data.dtype == torch.int64


def test_one_rule_for_a_dict_shows_how_to_name_its_fields():
    with pytest.raises(ValueError, match=r"PadCollator\({'ids': Pad\(truncate=5\)}\)"):
        PadCollator(Pad(truncate=5))([{"label": 1, "ids": [1, 2]}])


@pytest.mark.parametrize("mode", ["CMYK", "P", "YCbCr", "HSV", "RGBA", "PA"])
def test_a_red_image_of_any_mode_stays_red(mode):
    red = Image.new("RGB", (6, 5), "red")
    image = red.convert("P").convert(mode) if mode == "PA" else red.convert(mode)
    batch = Stack(channels=3)([image, Image.new("1", (6, 5), 1)])
    np.testing.assert_allclose(batch[:, 0, 0], [[255, 0, 0], [255] * 3], atol=1)
    assert Pad(channels=3)([Image.new("L", (6, 5))]).lengths.tolist() == [[5, 6]]


def test_a_palette_image_gives_its_indices_unless_colours_are_asked_for():
    masks = [Image.new("P", (6, 5), 7)] * 2
    assert check_dataset(masks).collator()(masks).unique().tolist() == [7]
    prints = [Image.new("RGB", (6, 5), "red").convert("CMYK")] * 2
    assert check_dataset(prints).collator()(prints)[0, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("form", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_tensors_are_made_dense(form):
    rows = [torch.eye(3)[:size] for size in (1, 2, 3)]
    samples = [form(row) for row in rows]
    for rule in (Pad(), Pad(truncate=2), check_dataset(samples).collator()):
        torch.testing.assert_close(rule(samples), rule(rows))
    assert torch.equal(Stack()(samples[:1])[0], rows[0])


@pytest.mark.parametrize(
    "form",
    [
        pd.Series,
        lambda row: pd.Series(row, dtype="Int64"),
        lambda row: pd.DataFrame({"a": row}),
        lambda row: np.array(row, object),
        lambda row: np.array(row, "datetime64[ms]"),
        lambda row: list(np.array(row, "timedelta64[D]")),
        lambda row: pd.Series(np.array(row, "datetime64[s]")).dt.tz_localize("UTC"),
    ],
)
def test_values_that_need_a_rule_stay_lists_and_the_report_has_it(form):
    rows = [[2**31 + n] * n for n in range(1, 8)]
    samples = [{"x": form(row)} for row in rows]
    assert type(PadCollator()(samples)["x"]) is list
    report = check_dataset(samples)
    assert (report.ok, [note.field for note in report.notes]) == (True, ["x"])
    assert "1 note:" in str(report)
    batch = report.collator()(samples)["x"]
    assert [row.flatten().tolist() for row in batch.unbind()] == rows
    assert scan_lengths(samples).tolist() == batch.lengths.tolist()


def frame(**columns):
    return pd.DataFrame(columns)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([frame(a=[1], b=[2]), frame(b=[2], a=[1])], "columns 'b', 'a'"),
        ([np.array([1], "datetime64[s]"), np.array([1], "datetime64[ms]")], "one unit of time"),
        ([np.array(["NaT"], "datetime64[s]")], "NaT"),
        ([frame(t=[2**60 + 1], x=[0.5])], "a field of their own"),
        ([np.ma.masked_equal([1, 2], 2)], r"\.filled"),
    ],
)
def test_the_collator_and_the_report_refuse_the_same(values, message):
    with pytest.raises(ValueError, match=message):
        Pad()(values)
    assert re.search(message, str(check_dataset(values)))
    assert not check_dataset(values).ok


def test_an_empty_tensor_fits_any_rank_and_dtype():
    batch = PadCollator()([(torch.ones(2, 4), torch.tensor([3, 4])), (torch.tensor([]),) * 2])
    assert [field.lengths.tolist() for field in batch] == [[2, 0], [2, 0]]
    assert (batch[0].data.shape, batch[1].data.dtype) == ((2, 2, 4), torch.int64)


def test_optional_fields_give_empty_rows_or_none():
    samples = [
        {"id": 0},
        {"id": 1, "boxes": np.ones((2, 4)), "name": "a"},
        {"id": 2, "boxes": None},
    ]
    collator = PadCollator({"name": list}, optional=("boxes", "name"))
    for some, lengths, names in [
        (samples, [0, 2, 0], [None, "a", None]),
        (samples[:1], [0], [None]),
    ]:
        batch = collator(some)
        assert (batch["boxes"].lengths.tolist(), batch["name"]) == (lengths, names)
    nested = PadCollator({"1.x": Pad(pad_value=9)}, optional="1.x")([(0, {}), (1, {"x": [5]})])
    assert nested[1]["x"].data.tolist() == [[9], [5]]
    for some in (samples[:2], [{"boxes": [1]}, {"boxes": None}]):
        with pytest.raises(ValueError, match=r"optional=\('boxes',\)"):
            PadCollator()(some)
        assert "optional=('boxes',)" in str(check_dataset(some))
    with pytest.raises(ValueError, match="only a padded field"):
        PadCollator(optional=["id"])(samples[:1])


def test_truncate_can_keep_the_end():
    assert Pad(truncate=2, keep="end")([[1, 2, 3], [4]]).data.tolist() == [[2, 3], [4, 0]]
    with pytest.raises(ValueError, match="without truncate"):
        Pad(keep="end")


def test_a_subclass_of_pad_inherits_the_collators_options():
    class Short(Pad):
        def __init__(self):
            super().__init__(truncate=2)

    batch = PadCollator(Short(), side="left", pad_value=9)([[1, 2, 3], [4]])
    assert batch.data.tolist() == [[1, 2], [9, 4]]


class Reversed(Pad):
    def __call__(self, values):
        return super().__call__([value[::-1] for value in values])


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (Reversed(), {"pad_value": 9}),
        (Reversed(), {"shapes": [(2, 4)]}),
        (Reversed(truncate=2, keep="random"), {}),
    ],
)
def test_a_pad_with_a_call_of_its_own_is_refused_where_it_would_miss_an_option(rule, options):
    samples = [{"x": [1, 2]}, {"x": [3]}]
    assert PadCollator({"x": Reversed()})(samples)["x"].data.tolist() == [[2, 1], [3, 0]]
    collator = pickle.loads(pickle.dumps(PadCollator({"x": rule}, **options)))
    with pytest.raises(TypeError, match=r"Reversed overrides Pad\.__call__.*field 'x' a function"):
        collator(samples)


@pytest.mark.slow
def test_full_shared_memory_names_the_size_and_the_ways_out(monkeypatch):
    def fail(size):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", fail)
    forked = {"num_workers": 1, "multiprocessing_context": "fork"}  # to inherit the patch
    batches = iter(DataLoader([np.ones(2560)], 1, collate_fn=PadCollator(), **forked))
    with pytest.raises(ValueError, match=r"10\.0 KiB.*--shm-size.*num_workers=0"):
        next(batches)
    assert list(batches) == []


def test_python_integers_are_int64_where_numpys_default_is_int32(monkeypatch):
    plain = np.asarray

    def as_on_windows(value, *more):
        array = plain(value, *more)
        return array.astype(np.int32) if array.dtype == np.int64 else array

    monkeypatch.setattr(np, "asarray", as_on_windows)
    assert Pad()([[[1, 2]], [[3, 4]]]).data.dtype == Stack()([True, 2]).dtype == torch.int64
    assert Pad()([[np.int32(1)]]).data.dtype == torch.int32


def test_finding_each_fields_rule_does_not_look_at_every_other_field():
    spelled = []

    class Name(str):
        def __str__(self):
            spelled.append(self)
            return super().__str__()

    sample = {Name(number): 1 for number in range(200)}
    assert PadCollator(dict.fromkeys(sample, sum))([sample] * 2) == dict.fromkeys(sample, 2)
    assert len(spelled) < 10 * len(sample)
