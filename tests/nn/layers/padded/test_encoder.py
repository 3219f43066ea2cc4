import math
from contextlib import nullcontext
from itertools import combinations, pairwise
from unittest import mock

import blocks
import numpy as np
import pytest
import simulated_device
import torch
from each_alone import assert_equals_each_alone, by_padded, rows_of
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrent import batch_of
from support import NO_WIDTH_AS_NUMBER
from torch import nn

from seqbatch import Pad
from seqbatch._nn import attention

FLAG = st.booleans()


def each_alone(encoder, causal):
    def alone(row):
        mask = torch.ones(len(row), len(row), device=row.device).triu(1).bool() if causal else None
        return encoder(row, mask)

    return alone


@settings(max_examples=settings().max_examples // 2)
@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=5),
    side=st.sampled_from(["right", "left"]),
    options=st.fixed_dictionaries(
        {
            **dict.fromkeys(["batch_first", "norm_first", "bias"], FLAG),
            "norm": st.none() | st.builds(nn.LayerNorm, st.just(4)),
            "activation": st.sampled_from(["relu", "gelu", nn.SiLU(), lambda x: x.tanh()]),
        }
    ),
    one_layer=FLAG,
    causal=FLAG,
    call_cost=st.sampled_from([0, 100, 1e9]),
)
def test_an_encoder_equals_each_sample_alone(
    lengths, side, options, one_layer, causal, call_cost, device
):
    torch.manual_seed(0)
    encoder = blocks.encoder(**options).double().to(device)
    encoder = encoder.layers[0] if one_layer else encoder
    rows = rows_of(lengths, 0, device)
    with mock.patch.object(attention, "CALL_COST", call_cost):
        assert_equals_each_alone(encoder, rows, 0, side, each_alone(encoder, causal), causal=causal)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("by_autocast", [False, True])
def test_half_precision_is_as_close_as_torchs(dtype, by_autocast, device):
    if by_autocast and device.type == simulated_device.NAME:
        pytest.skip("the simulation has no autocast")
    encoder = blocks.encoder().to(device)
    batch = batch_of([9, 0, 2], 4, pad_value=math.nan).to(device)
    expected = by_padded(encoder, batch).data
    if not by_autocast:
        encoder.to(dtype)
        batch = batch.to(dtype)
    with torch.autocast(device.type, dtype) if by_autocast else nullcontext():
        found = by_padded(encoder, batch).data
    torch.testing.assert_close(found.float(), expected, atol=16 * torch.finfo(dtype).eps, rtol=0)


def test_dropout_follows_the_mode_in_attention_too():
    encoder = blocks.encoder()
    encoder.layers[0].self_attn.dropout = 0.5
    batch = batch_of([9, 4], 4)
    assert not torch.equal(by_padded(encoder, batch).data, by_padded(encoder, batch).data)
    with torch.no_grad():
        found = by_padded(encoder.eval(), batch)
        torch.testing.assert_close(found.unbind(), [encoder(row) for row in batch.unbind()])


def test_on_a_cpu_the_layers_get_the_real_steps_alone(monkeypatch):
    model = blocks.Block(lambda self, x: self.encoder(x), encoder=blocks.encoder())
    with torch.profiler.profile(record_shapes=True) as profile:
        by_padded(model, batch_of([9, 1, 2], 4))
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::linear"]
    assert {math.prod(shape[:-1]) for shape in shapes} == {12}


def test_a_method_that_was_replaced_on_a_layer_is_called():
    layer = blocks.encoder().layers[0].double()
    layer._ff_block = torch.tanh
    assert_equals_each_alone(layer, rows_of([5, 2], 0), 0)


def test_tokens_go_through_a_time_first_encoder_in_a_sequential():
    model = nn.Sequential(nn.Embedding(9, 4), blocks.encoder(batch_first=False), nn.Linear(4, 2))
    rows = [torch.tensor([1, 2, 3]), torch.tensor([4])]
    torch.testing.assert_close(by_padded(model, Pad()(rows)).unbind(), [*map(model, rows)])


def test_a_nan_stays_in_its_own_row():
    batch = batch_of([3, 5, 2], 4)
    batch.data[1] = math.nan
    assert by_padded(blocks.encoder(), batch).data[::2].isfinite().all()


@pytest.mark.parametrize("is_causal", [True, None])
@NO_WIDTH_AS_NUMBER
def test_a_block_may_ask_for_a_causal_mask_itself(is_causal):
    def masked(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.size(1), dtype=x.dtype)
        return self.encoder(x, mask=mask, is_causal=is_causal)

    block = blocks.Block(masked, encoder=blocks.encoder()).double()
    assert_equals_each_alone(block, rows_of([5, 2], 0), 0, "left")


@pytest.mark.parametrize(
    "name", [pytest.param("mask", marks=NO_WIDTH_AS_NUMBER), "src_key_padding_mask"]
)
def test_any_other_mask_is_refused(name):
    masks = {name: torch.eye(2, dtype=torch.bool)}
    block = blocks.Block(lambda self, x: self.encoder(x, **masks), encoder=blocks.encoder())
    with pytest.raises(ValueError, match="mask of its own"):
        by_padded(block, batch_of([2, 1], 4))


def test_causal_needs_attention():
    with pytest.raises(ValueError, match="this module has none"):
        by_padded(nn.Linear(3, 3), batch_of([2, 1]), causal=True)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=7).map(sorted), st.integers(0, 500))
def test_the_cuts_are_the_cheapest_of_all(lengths, call_cost):
    def cost(cuts):
        groups = pairwise([0, *cuts, len(lengths)])
        return sum(call_cost + (stop - start) * lengths[stop - 1] ** 2 for start, stop in groups)

    places = range(1, len(lengths))
    every = (cuts for count in range(len(lengths)) for cuts in combinations(places, count))
    assert cost(attention.best_cuts(np.array(lengths), call_cost)) == min(map(cost, every))
