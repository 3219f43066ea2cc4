from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from seqbatch import Padded
from seqbatch._batch.padded import right_padded as module


@st.composite
def batches(draw):
    """Valid ones, and some with a wrong length or a changed mask."""
    width = draw(st.integers(0, 3))
    lengths = torch.tensor(draw(st.lists(st.integers(-1, width + 1), max_size=3)), dtype=torch.long)
    mask = torch.arange(width) < lengths[:, None]
    change = draw(st.sampled_from([torch.clone, torch.fliplr, torch.flipud, torch.Tensor.long]))
    return Padded(torch.randn(len(lengths), width, 2), lengths, change(mask))


def outcome(batch):
    try:
        return vars(module.right_padded(batch, "the test"))
    except ValueError:
        return None


@given(batches())
def test_the_quick_check_agrees_with_the_full_one(batch):
    with mock.patch.object(module, "_is_ready", return_value=False):
        expected = outcome(batch)
    torch.testing.assert_close(outcome(batch), expected)
