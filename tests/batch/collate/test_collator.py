import dataclasses
import pickle
from collections import OrderedDict, defaultdict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from transformers import BatchEncoding

from seqbatch import Pad, PadCollator, Padded, Stack, to_device

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    first: object
    second: object


DTYPES = {
    **{name: getattr(torch, name) for name in ("bool", "uint8", "int16", "int64", "float16")},
    **dict.fromkeys(("uint16", "uint32", "uint64", ">i8"), torch.int64),
    **dict.fromkeys(("float32", "float64", ">f4", "longdouble"), torch.float32),
}
FORMS = {
    "plain": lambda array: array,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "read-only": lambda array: np.broadcast_to(array, array.shape),
}
LEAVES = st.one_of(
    st.tuples(
        st.just("array"),
        st.sampled_from(list(DTYPES)),
        st.lists(st.sampled_from([0, 1, 3, 300]), max_size=1) | st.just([2, 2]),
        st.sampled_from([*FORMS, "tensor", "list"]),
    ),
    st.sampled_from([("number",), ("text",)]),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.tuples(st.sampled_from([tuple, dict, Pair, Record]), inner, inner),
    max_leaves=4,
)


def build(kind, first, second):
    if kind in (tuple, dict):
        return (first, second) if kind is tuple else {"first": first, "second": second}
    return kind(first, second)


def make_field(tree, count, rng, pad_value, side, multiple_of):
    """The samples' values, and their batch as a plain loop makes it."""
    if tree[0] in ("number", "text"):
        values = rng.integers(0, 9, count).tolist()
        return (values, torch.tensor(values)) if tree[0] == "number" else ([*map(str, values)],) * 2
    if tree[0] != "array":
        parts = [make_field(part, count, rng, pad_value, side, multiple_of) for part in tree[1:]]
        pairs = zip(parts[0][0], parts[1][0], strict=True)
        return [build(tree[0], *pair) for pair in pairs], build(tree[0], parts[0][1], parts[1][1])
    _, name, trailing, form = tree
    lengths, dtype = rng.integers(0, 6, count), DTYPES[name]
    if form == "list":
        lengths[0], trailing = 2, [size or 1 for size in trailing]
        name, dtype = (
            ("float64", torch.float32) if dtype.is_floating_point else ("int64", torch.int64)
        )
    arrays = [rng.integers(0, 100, (length, *trailing)).astype(name) for length in lengths]
    width = -(-lengths.max() // multiple_of) * multiple_of
    data = torch.full(
        (count, width, *trailing), 0 if dtype == torch.bool else pad_value, dtype=dtype
    )
    mask = torch.zeros(count, width, dtype=torch.bool)
    for row, array in enumerate(arrays):
        for step, value in enumerate(array, 0 if side == "right" else width - len(array)):
            data[row, step], mask[row, step] = torch.tensor(value.astype(float)), True
    convert = {
        "tensor": lambda a: torch.tensor(a.astype(float)).to(dtype),
        "list": np.ndarray.tolist,
    }
    return list(map({**FORMS, **convert}[form], arrays)), Padded(data, torch.tensor(lengths), mask)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    elif isinstance(expected, Record):
        assert_same((found.first, found.second), (expected.first, expected.second))
    elif isinstance(expected, dict):
        assert_same(tuple(found.items()), tuple(expected.items()))
    elif isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


@pytest.mark.filterwarnings("error")
@given(
    TREES,
    st.integers(1, 5),
    st.integers(0, 99),
    st.sampled_from(["right", "left"]),
    st.sampled_from([1, 4]),
)
def test_collating_agrees_with_a_plain_loop(tree, count, seed, side, multiple_of):
    options = {"pad_value": seed % 3, "side": side, "multiple_of": multiple_of}
    samples, expected = make_field(tree, count, np.random.default_rng(seed), **options)
    assert_same(PadCollator(**options)(samples), expected)


def test_real_zeros_are_not_masked():
    batch = PadCollator()([[5, 0, 6, 0], [0]])
    assert batch.lengths.tolist() == [4, 1]
    assert batch.mask.tolist() == [[True] * 4, [True, False, False, False]]


def test_types_do_not_depend_on_shapes():
    batch = PadCollator()([{"x": np.ones(2), "words": ["a"], "n": np.array(1.0), "o": None}] * 2)
    assert isinstance(batch["x"], Padded)
    assert_same((batch["words"], batch["n"], batch["o"]), ([["a"]] * 2, torch.ones(2), [None] * 2))


def test_a_top_level_list_of_arrays_is_a_tuple():
    features, label = PadCollator()([[np.ones(2), 0], [np.ones(3), 1]])
    assert (features.lengths.tolist(), label.tolist()) == ([2, 3], [0, 1])


def test_an_empty_list_fits_anything():
    batch = PadCollator()(
        [{"a": [], "b": [], "c": []}, {"a": np.ones((2, 3), "i2"), "b": ["x"], "c": []}]
    )
    assert (batch["a"].data.shape, batch["a"].data.dtype) == ((2, 2, 3), torch.int16)
    assert (batch["b"], batch["c"].lengths.tolist()) == ([[], ["x"]], [0, 0])


@pytest.mark.parametrize(
    "kind", [OrderedDict, BatchEncoding, MappingProxyType, lambda d: defaultdict(list, d)]
)
def test_mappings_keep_their_type(kind):
    samples = [kind({"ids": [1, 2]}), kind({"ids": [3]})]
    batch = PadCollator()(samples)
    assert (type(batch), batch["ids"].lengths.tolist()) == (type(samples[0]), [2, 1])
    assert samples[0]["ids"] == [1, 2]


def test_rules_go_by_key_position_attribute_or_path():
    samples = [{"a.b": [n], "p": Pair([n] * n, Record([n], (n, [n]))), "raw": [n]} for n in (1, 2)]
    rules = {
        "a.b": Stack(),
        "p.0": Pad(pad_value=-1),
        "p.second.first": len,
        ("p", 1, "second", -1): Stack(),
    }
    batch = PadCollator({**rules, "raw": list}, side="left")(samples)
    assert (
        batch["a.b"].tolist() == batch["p"].second.second[1].tolist() == batch["raw"] == [[1], [2]]
    )
    assert (batch["p"].first.data.tolist(), batch["p"].second.first) == ([[-1, 1], [2, 2]], 2)


def test_the_collators_pad_value_stays_out_of_masks():
    samples = [
        {"x": [1] * n, "lossMask": [1] * n, "on": [True] * n, "own_mask": [1] * n} for n in (1, 2)
    ]
    batch = PadCollator({"lossMask": Pad(), "own_mask": Pad(pad_value=5)}, pad_value=9)(samples)
    assert [field.data[0, 1].item() for field in batch.values()] == [9, 0, False, 5]


def test_none_is_skipped_only_on_request():
    assert PadCollator(skip_none=True)([None, [1]]).lengths.tolist() == [1]
    with pytest.raises(ValueError, match="all 2 in this batch are None"):
        PadCollator(skip_none=True)([None, None])


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def contains_itself(container, key):
    container[key] = container
    return container


@pytest.mark.parametrize(
    ("samples", "fields", "message"),
    [
        ([], None, "batch is empty"),
        ([[1], None], None, "sample 1 of this batch is None.*skip_none"),
        (
            [{"a": 1, "b": 1}] * 2 + [{"a": 1, "c": 1}],
            None,
            "sample 2 .* lacks field 'b' and .* 'c'",
        ),
        ([(1, 2), (1, 2), (1,)], None, "sample 2 .* lacks field 1"),
        ([{"a": [1]}, {"a": [1]}, {"a": None}], None, "field 'a' is an array in 2 of 3.*sample 2"),
        ([{"a": 1}, {"a": "x"}], None, "sample 1 of this batch it is a string"),
        ([{"a": [[1], [1, 2]]}], None, "field 'a': sample 0 .* differ in shape"),
        ([{"a": [1, "x"]}], None, "only numbers"),
        ([{"a": np.ones(2)}, {"a": np.array(["x"])}], None, "sample 1 .* only numbers"),
        ([{"a": [1], "b": 1}], {"c": list}, "rule for 'c'.*'a', 'b'"),
        ([{"a": [1]}], {"a.b": list}, "rule for 'a.b'"),
        ([(1,)], {0: Pad()}, "Use Stack"),
        ([np.ma.masked_equal([1, 2], 2)], None, "masked array"),
        ([nested(40)], None, "more than 32 levels"),
        ([contains_itself({}, "a")], None, "contains itself"),
        ([contains_itself([0], 0)], None, "contains itself"),
        ([np.ones(1), np.broadcast_to(1.0, 2**46)], None, "longest is sample 1 of this batch"),
    ],
)
def test_refusals_name_the_field_and_the_sample(samples, fields, message):
    with pytest.raises(ValueError, match=message):
        PadCollator(fields)(samples)


@pytest.mark.parametrize(
    "options",
    [
        {"fields": {"a": Pad}},
        {"fields": 3},
        {"side": "top"},
        {"axis": 1.5},
        {"multiple_of": 0},
        {"pad_value": "0"},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises((ValueError, TypeError), match="must be"):
        PadCollator(**options)


def collate_and_tell(samples):
    batch = PadCollator({1: Stack()})(samples)
    return batch, [batch[0].data.is_shared(), batch[0].mask.is_shared(), batch[1].is_shared()]


@pytest.mark.slow
def test_workers_write_straight_into_shared_memory():
    dataset = [(np.ones((n, 700)), np.ones(2)) for n in (1, 2)]
    [(batch, shared)] = DataLoader(dataset, 2, num_workers=1, collate_fn=collate_and_tell)
    assert (shared, batch[0].data.sum()) == ([True] * 3, 2100)


@pytest.mark.slow
def test_rules_and_errors_survive_spawned_workers():
    dataset = [{"x": np.ones(shape)} for shape in [(1, 2), (3, 2), (1, 2), (4,)]]
    collator = pickle.loads(pickle.dumps(PadCollator({"x": Pad(truncate=2)}, pad_value=7)))
    batches = iter(
        DataLoader(dataset, 2, num_workers=1, collate_fn=collator, multiprocessing_context="spawn")
    )
    assert next(batches)["x"].data[0].tolist() == [[1, 1], [7, 7]]
    with pytest.raises(ValueError, match=r"field 'x': samples differ in rank.*every such sample\."):
        next(batches)


def test_to_device_reaches_every_tensor():
    samples = [Record({"x": [1], "boxes": torch.ones(2)}, "name")]
    batch = to_device(PadCollator({"first.boxes": list})(samples), "meta")
    assert all(tensor.is_meta for tensor in (*batch.first["x"], *batch.first["boxes"]))
    assert batch.second == ["name"]
