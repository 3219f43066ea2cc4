import dataclasses
from collections import OrderedDict, namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqbatch import Pad, PadCollator, Padded, to_device
from seqbatch._samples.structure import MAX_DEPTH, map_tensors, tensors_in, walk

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    first: object
    second: object


MAKERS = [
    lambda first, second: [first, second],
    lambda first, second: (first, second),
    lambda first, second: {"b": first, "a": second},
    lambda first, second: OrderedDict(b=first, a=second),
    Pair,
    Record,
]
TREES = st.recursive(
    st.integers(0, 99) | st.sampled_from(["text", None, 0.5, []]),
    lambda inner: st.tuples(st.sampled_from(MAKERS), inner, inner),
    max_leaves=8,
)


def build(tree, of_integer):
    if isinstance(tree, tuple):
        make, first, second = tree
        return make(build(first, of_integer), build(second, of_integer))
    return of_integer(tree) if isinstance(tree, int) else tree


@given(TREES)
def test_tensors_are_found_and_changed_in_one_order_and_the_structure_is_kept(tree):
    in_order = []
    build(tree, in_order.append)
    batch = build(tree, torch.tensor)
    assert [tensor.item() for tensor in tensors_in(batch)] == in_order
    changed = []
    map_tensors(batch, changed.append)
    assert changed == in_order
    assert repr(map_tensors(batch, torch.Tensor.item)) == repr(build(tree, int))


def test_the_types_in_also_are_changed_whole():
    batch = [{"x": Pad()([[1, 2], [3]])}, torch.ones(1)]
    assert map_tensors(batch, type, also=(Padded,)) == [{"x": Padded}, torch.Tensor]


def test_tensors_are_found_without_being_asked_anything():
    class Untouchable(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            pytest.fail(f"{func} was called.")

    tensor = torch.ones(2).as_subclass(Untouchable)
    assert next(tensors_in({"x": [tensor]})) is tensor
    assert map_tensors({"x": [tensor]}, id) == {"x": [id(tensor)]}


def test_a_samples_lists_are_fields_unless_the_sample_is_a_list_of_arrays():
    sample = [torch.ones(2), {"rows": [torch.ones(2)]}]
    assert [path for path, _, _ in walk(sample)] == [(), (0,), (1,), (1, "rows")]


@pytest.mark.parametrize(
    "go_through",
    [
        lambda value: list(walk(value)),
        lambda value: list(tensors_in(value)),
        lambda value: to_device(value, "cpu"),
        lambda value: PadCollator()([value]),
    ],
)
def test_a_structure_that_contains_itself_is_refused(go_through):
    looped = {}
    looped["self"] = looped
    with pytest.raises(ValueError, match="contains itself"):
        go_through(looped)


def test_the_deepest_sample_gives_a_batch_that_can_be_moved():
    sample = {"x": [1], "name": "a"}
    for _ in range(MAX_DEPTH - 1):
        sample = {"inner": sample}
    batch = to_device(PadCollator()([sample]), "meta")
    assert [tensor.is_meta for tensor in tensors_in(batch)] == [True] * 3
