import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from seqbatch import Pad, Padded, pack, run_layers, run_rnn
from seqbatch._batch.padded.layout import layout_of


@given(
    st.sets(st.integers(0, 2), min_size=1).map(sorted),
    st.lists(st.tuples(*[st.integers(1, 3)] * 3), min_size=1, max_size=3),
    st.sampled_from(["left", "right"]),
)
def test_the_layout_has_the_axes_and_the_side_that_the_batch_was_padded_on(axes, sizes, side):
    sizes = [(4, 4, 4), *sizes]
    shapes = [[n if at in axes else 2 for at, n in enumerate(size)] for size in sizes]
    layout = layout_of(*Pad(axis=axes, side=side)([torch.ones(shape) for shape in shapes]))
    assert layout.axes == tuple(at + 1 for at in axes)
    assert layout.side == side
    assert layout.sizes.tolist() == [[size[at] for at in axes] for size in sizes]


def test_a_change_of_side_in_place_is_noticed(device):
    batch = Pad()([[1, 2, 3], [4]]).to(device)
    assert batch.unbind()[1].tolist() == [4]
    batch.mask.copy_(batch.mask.flip(1))
    assert batch.unbind()[1].tolist() == [0]


@pytest.mark.parametrize("helper", [pack, lambda batch: run_rnn(nn.GRU(4, 2), batch)])
def test_only_run_layers_takes_a_mask_with_a_copy_for_each_channel(helper):
    data, lengths, mask = Pad(axis=1)([torch.ones(4, 3), torch.ones(4, 2)])
    batch = Padded(data, lengths, mask.repeat(1, 4, 1))
    run_layers(nn.ReLU(), batch)
    with pytest.raises(ValueError, match="from_lengths"):
        helper(batch)
    batch.mask[0, 1, 2] = False
    with pytest.raises(ValueError, match="from_lengths"):
        run_layers(nn.ReLU(), batch)
