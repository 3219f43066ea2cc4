import copy
import pickle

import pytest
import torch
from torch.utils.data._utils.pin_memory import pin_memory

from seqbatch import PadCollator, Padded, masked_mean


@pytest.fixture
def batch():
    return PadCollator()([torch.randn(3, 2), torch.randn(1, 2)])


def test_it_survives_the_ways_that_frameworks_rebuild_it(batch):
    kind = type(batch)
    copies = [kind(*batch), kind(part for part in batch), kind(**batch._asdict()), batch._replace()]
    copies += [pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)]
    assert all(type(other) is Padded and torch.equal(other.mask, batch.mask) for other in copies)


def test_pinning_keeps_its_type(batch, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    pinned = pin_memory({"x": batch})["x"]
    assert type(pinned) is Padded
    assert pinned.data is not batch.data
    assert torch.equal(pinned.data, batch.data)


def test_it_passes_through_torch_compile(batch):
    def model(padded):
        doubled = padded.with_data(padded.data * 2)
        return doubled, masked_mean(Padded.from_lengths(doubled.data, padded.lengths))

    doubled, mean = torch.compile(
        model, backend="aot_eager", fullgraph=torch.__version__ >= "2.13"
    )(batch)
    assert type(doubled) is Padded
    torch.testing.assert_close(mean, 2 * masked_mean(batch))


def test_to_moves_all_and_casts_only_the_data(batch, device):
    assert {part.device.type for part in batch.to(device, non_blocking=True)} == {device.type}
    assert [part.dtype for part in batch.to(torch.half)] == [torch.half, torch.int64, torch.bool]
    assert torch.equal(batch.padding_mask, ~batch.mask)


def test_with_data_refuses_another_batch_size_or_length(batch):
    assert batch.with_data(torch.ones(2, 3, 9)).lengths is batch.lengths
    for shape in [(2, 2, 2), (3, 3, 2), (2,)]:
        with pytest.raises(ValueError, match="from_lengths"):
            batch.with_data(torch.ones(shape))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([4, 2], "row 0 has length 4"),
        ([1, -1], "row 1"),
        ([1], r"shape \(2,\)"),
        ([1.5, 1], "whole"),
    ],
)
def test_from_lengths_checks_its_lengths(lengths, message):
    with pytest.raises(ValueError, match=message):
        Padded.from_lengths(torch.ones(2, 3), lengths)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("axis", [0, 1])
def test_unbind_and_to_nested_give_back_the_samples(side, axis):
    samples = [torch.randn(size, 2).movedim(0, axis).requires_grad_() for size in (3, 1, 0)]
    batch = PadCollator(side=side, axis=axis, multiple_of=4)(samples)
    assert torch.equal(
        Padded.from_lengths(batch.data, batch.lengths, axis=axis, side=side).mask, batch.mask
    )
    nested = batch.to_nested()
    assert nested.layout == torch.jagged
    for rows in (batch.unbind(), nested.unbind()):
        torch.testing.assert_close(list(rows), samples)
    nested.values().sum().backward()
    assert samples[0].grad.eq(1).all()
