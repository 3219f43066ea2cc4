"""`split`, `select`, `flip` and `detach`, against the same on each sample alone."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrent import KINDS, as_tuple, batch_of

from seqbatch import Pad, Padded, run_rnn

PAD = -7.0
FEWER = settings(max_examples=settings().max_examples // 2)


@st.composite
def batches(draw):
    """The rows, the rule that pads them, and their time axis."""
    axis = draw(st.integers(0, 2))
    lengths = draw(st.lists(st.integers(0, 9), min_size=1, max_size=4))
    rows = [torch.rand(n, 2, 3).movedim(0, axis).requires_grad_() for n in lengths]
    side = draw(st.sampled_from(["right", "left"]))
    return rows, {"axis": axis, "side": side, "pad_value": PAD}, draw(st.sampled_from([1, 4]))


def assert_same(found, expected, rows):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

    def gradients(pieces):
        loss = sum(
            (piece.data * torch.arange(piece.data.numel()).view(piece.data.shape)).sum()
            for piece in pieces
        )
        loss = loss + sum(0 * row.sum() for row in rows)
        return torch.autograd.grad(loss, rows, retain_graph=True)

    torch.testing.assert_close(gradients(found), gradients(expected))


@FEWER
@given(batches(), st.integers(1, 10))
def test_split_gives_each_rows_own_steps(batch, size):
    rows, options, multiple = batch
    padded = Pad(**options, multiple_of=multiple)(rows)
    starts = range(0, max(int(padded.lengths.max()), 1), size)
    assert_same(padded.split(size), [padded.slice(at, at + size) for at in starts], rows)
    for row, *parts in zip(rows, *(piece.unbind() for piece in padded.split(size)), strict=True):
        assert torch.equal(torch.cat(parts, options["axis"]), row)


@FEWER
@given(batches())
def test_flip_reverses_each_rows_real_steps(batch):
    rows, options, multiple = batch
    pad = Pad(**options, multiple_of=multiple)
    assert_same([pad(rows).flip()], [pad([row.flip(options["axis"]) for row in rows])], rows)


@FEWER
@given(batches(), st.data())
def test_select_takes_indices_or_a_mask(batch, data):
    rows, options, multiple = batch
    padded = Pad(**options, multiple_of=multiple)(rows)
    indices = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1)))
    mask = [at in indices for at in range(len(rows))]
    form = data.draw(st.sampled_from([list, tuple, np.array, torch.tensor]))
    for chosen, expected in ((indices, indices), (mask, np.flatnonzero(mask).tolist())):
        found = padded.select(form(chosen))
        assert_same([found], [Padded(*(part[expected] for part in padded))], rows)
        torch.testing.assert_close(found.unbind(), [rows[at] for at in expected])


def test_detach_keeps_the_values_and_drops_the_graph():
    padded = Pad()([torch.ones(2, requires_grad=True), torch.ones(1)])
    assert padded.data.requires_grad
    assert not padded.detach().data.requires_grad
    torch.testing.assert_close(padded.detach(), padded)


def test_a_batch_without_rows_has_pieces_too():
    empty = batch_of([3, 2]).select([])
    assert [piece.data.shape for piece in empty.flip().split(2)] == [(0, 0, 3)]


def test_several_length_axes_allow_select_alone():
    images = Pad(axis=(0, 1))([torch.ones(2, 3), torch.ones(4, 1)])
    assert images.select([1]).lengths.tolist() == [[4, 1]]
    for call in (images.flip, lambda: images.split(2)):
        with pytest.raises(ValueError, match="needs one length axis"):
            call()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x.split(0), ValueError, "size must be a whole number of at least 1"),
        (lambda x: x.split([1, 2]), TypeError, "size must be"),
        (lambda x: x.select(1), ValueError, r"list of indices, or a mask of 2 bools.*shape \(\)"),
        (lambda x: x.select([True]), ValueError, "mask of 2 bools"),
        (lambda x: x.select([0.5]), ValueError, "list of indices"),
        (lambda x: x.select([0, 2]), IndexError, "0 to 2, but the batch has 2 rows"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call(batch_of([3, 2]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("side", ["right", "left"])
def test_pieces_with_a_carried_state_equal_the_whole(route, kind, side):
    if (route, kind) == ("native", "projected"):
        pytest.skip("The kernel has no projection.")
    rnn = KINDS[kind](3, 4, 2)
    batch = batch_of([11, 0, 4, 7, 1], side=side, pad_value=torch.nan)

    def run(pieces):
        state = None
        outputs = []
        for piece in pieces:
            output, state = run_rnn(rnn, piece, state, route=route)
            outputs.append(output.unbind())
        results = [*map(torch.cat, zip(*outputs, strict=True)), *as_tuple(state)]
        loss = sum(result.sin().sum() for result in results)
        return results, torch.autograd.grad(loss, list(rnn.parameters()))

    torch.testing.assert_close(run(batch.split(4)), run([batch]), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_flip_select_and_detach_stay_in_a_compiled_graph():
    def model(batch, rows):
        return batch.flip().select(rows).detach()

    compiled = torch.compile(model, fullgraph=torch.__version__ >= "2.13", backend="eager")
    arguments = batch_of([3, 1, 2], side="left"), torch.tensor([2, 2, 1])
    torch.testing.assert_close(compiled(*arguments), model(*arguments))
