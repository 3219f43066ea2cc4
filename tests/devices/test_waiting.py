"""No helper makes the host wait for a device."""

import gc
import weakref

import blocks
import ctc
import digits
import digits_attention
import encoder
import pytest
import simulated_device
import tagger
import torch
import toy
from recurrent import batch_of
from torch import nn
from torch.nn import functional

from seqbatch import (
    Pad,
    PadCollator,
    Padded,
    UnbiasedLoss,
    last_step,
    map_batches,
    masked_loss,
    masked_max,
    masked_mean,
    masked_softmax,
    pack,
    run_layers,
    run_rnn,
    speed_up_rnns,
    to_device,
    unpack,
)
from seqbatch._samples.structure import map_tensors, tensors_in


def over_channels(layers, batch):
    return run_layers(layers, batch.transpose(1, 2))


def stack():
    return nn.Sequential(
        *(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(3, 2, 1)),
        *(nn.GroupNorm(2, 4), nn.AvgPool1d(3, 1, 1, count_include_pad=False), nn.Dropout(0)),
        nn.InstanceNorm1d(4, track_running_stats=True),
    )


# What makes the module, and the call.
HELPERS = {
    "last_step": (nn.Identity, lambda _, x: last_step(x, bidirectional=True)),
    "masked_mean": (nn.Identity, lambda _, x: masked_mean(x)),
    "masked_max": (nn.Identity, lambda _, x: masked_max(x)),
    "masked_softmax": (nn.Identity, lambda _, x: masked_softmax(x)),
    "masked_loss": (nn.MSELoss, lambda loss, x: masked_loss(loss, x.data.sin(), x)),
    "slice": (nn.Identity, lambda _, x: x.slice(1, -1).slice(1)),
    "split": (nn.Identity, lambda _, x: [y.unbind() for y in x.transpose(1, 2).split(3)]),
    "select": (nn.Identity, lambda _, x: x.select([2, 0, 2]).select([True, False, True]).unbind()),
    "flip": (
        nn.Identity,
        lambda _, x: (x.transpose(1, 2).flip().unbind(), x.detach().data + x.data),
    ),
    "unbind": (nn.Identity, lambda _, x: x.transpose(1, 2).unbind()),
    "from_lengths": (nn.Identity, lambda _, x: Padded.from_lengths(x.data, [1, 2, 3]).unbind()),
    "pack": (lambda: nn.GRU(4, 2), lambda rnn, x: unpack(rnn(pack(x))[0]).slice(1)),
    "run_rnn": (lambda: nn.LSTM(4, 2, 2, bidirectional=True), run_rnn),
    "dense": (lambda: nn.LSTM(4, 2), lambda rnn, x: run_rnn(rnn, x, route="dense")),
    "speed_up_rnns": (lambda: speed_up_rnns(nn.GRU(4, 2)), lambda rnn, x: rnn(x)),
    "layers": (stack, over_channels),
    "layers, then more": (stack, lambda layers, x: over_channels(layers, x).slice(1).unbind()),
    "encoder": (blocks.encoder, run_layers),
    "causal": (blocks.encoder, lambda encoder, x: run_layers(encoder, x, causal=True)),
    **{name: (make, over_channels) for name, make in blocks.OVER_CHANNELS.items()},
    **{name: (make, over_channels) for name, make in blocks.OVER_TIME.items()},
    **{name: (make, run_layers) for name, make in blocks.OVER_FEATURES.items()},
}
EACH_HELPER = pytest.mark.parametrize(("make", "helper"), HELPERS.values(), ids=HELPERS)
EACH_SIDE = pytest.mark.parametrize("side", ["right", "left"])


def one_by_one(batch, device):
    """As a framework moves it."""
    return map_tensors(batch, lambda tensor: tensor.to(device))


def forward_and_backward(helper, module, batch):
    data = batch.data.detach().requires_grad_()
    result = helper(module, Padded(data, *batch[1:]))
    floats = [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]
    sum(tensor.sin().sum() for tensor in floats).backward()
    return result, data.grad


@EACH_HELPER
@EACH_SIDE
def test_after_to_device_a_helper_gives_the_cpus_result_and_never_waits(
    make, helper, side, accelerator, waits
):
    module = make()
    batch = batch_of([7, 3, 5], 4, side=side)
    expected = forward_and_backward(helper, module, batch)
    module.to(accelerator)
    with waits(0):
        found = forward_and_backward(helper, module, to_device(batch, accelerator))
    assert all(tensor.device.type == accelerator.type for tensor in tensors_in(found))
    torch.testing.assert_close(to_device(found, "cpu"), expected, atol=1e-4, rtol=1e-3)


@EACH_HELPER
def test_a_batch_that_a_framework_moved_is_read_once_in_a_call(make, helper, accelerator, waits):
    module = make().to(accelerator)
    batch = one_by_one(batch_of([7, 3, 5], 4), accelerator)
    with waits(1):
        forward_and_backward(helper, module, batch)


@EACH_HELPER
def test_under_inference_mode_our_own_move_still_saves_every_wait(make, helper, accelerator, waits):
    module = make().to(accelerator).eval()
    with torch.inference_mode(), waits(0):
        helper(module, batch_of([7, 3, 5], 4).to(accelerator))


def test_select_waits_only_for_a_mask_that_is_on_the_device(accelerator, waits):
    batch = batch_of([7, 3, 5], 4).to(accelerator)
    with waits(0):
        beams = batch.select(batch.lengths.argsort()).flip().detach()
    with waits(1):
        running = batch.select(batch.lengths > 4).slice(1)
    assert (beams.lengths.tolist(), running.lengths.tolist()) == ([3, 5, 7], [6, 4])


@EACH_SIDE
def test_ragged_and_planar_batches_never_wait(side, accelerator, waits):
    words = Pad(axis=(0, 1), side=side)([[[1], [2, 3]], [[4]]])
    images = Pad(axis=(1, 2), side=side)([torch.ones(1, 3, 5), torch.ones(1, 4, 2)])
    layer = nn.Conv2d(1, 1, 3, 2, 1).to(accelerator)
    with waits(0):
        words, images = to_device((words, images), accelerator)
        regrouped = words.regroup(last_step(words.inner())).unbind()
        shapes = [row.shape for row in run_layers(layer, images.transpose(2, 3)).unbind()]
    assert [row.tolist() for row in regrouped] == [[1, 3], [4]]
    assert shapes == [(1, 3, 2), (1, 1, 2)]


def test_a_packed_batch_moves_and_unpacks_without_a_wait(accelerator, waits):
    packed = pack(batch_of([2, 4, 3]))
    with waits(0):
        batch = unpack(to_device(packed, accelerator))
    assert batch.lengths.tolist() == [2, 4, 3]


def test_packing_takes_few_launches_at_any_length(accelerator):
    if accelerator.type != simulated_device.NAME:
        pytest.skip("only the simulation counts launches")
    rnn = nn.GRU(3, 2).to(accelerator)
    batch = batch_of([1000, 300]).to(accelerator)
    batch.data.requires_grad_()
    with simulated_device.watch() as forward:
        total = unpack(rnn(pack(batch))[0]).data.sum()
    with simulated_device.watch() as backward:
        total.backward()
    assert 0 < forward.launches < 30
    assert 0 < backward.launches < 30


def tagging():
    samples = [
        {"words": [1, 2], "chars": [[1], [2, 3]], "tags": [0, 1]},
        {"words": [3], "chars": [[4, 1, 1]], "tags": [1]},
    ]

    def loss_of(model, batch):
        return UnbiasedLoss(nn.CrossEntropyLoss())(model(batch), batch["tags"])

    return tagger.Tagger(samples), tagger.collate(samples), loss_of


def classifying(kind):
    batch = PadCollator()([(torch.randn(length, 13), 1) for length in (9, 4)])
    return kind(), batch, lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1])


def tagged(model, words):
    return masked_loss(functional.cross_entropy, run_layers(model, words), words)


def copied(model, batch):
    return UnbiasedLoss(nn.MSELoss())(model(batch), batch["steps"])


EXAMPLES = {
    "tagger": tagging,
    "digits": lambda: classifying(digits.Classifier),
    "digits_attention": lambda: classifying(digits_attention.Classifier),
    "encoder": lambda: (encoder.Tagger(9), Pad()([[1, 2], [3]]), tagged),
    "toy": lambda: (toy.Copier(), PadCollator()(toy.make_dataset(3)), copied),
    "ctc": lambda: (ctc.Recogniser(), batch_of([9, 4], 5), lambda model, x: model(x).data.sum()),
}


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_a_step_of_an_example_never_waits(example, accelerator, waits):
    model, batch, loss_of = example()
    model.to(accelerator)
    with waits(0):
        loss_of(model, to_device(batch, accelerator)).backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_map_batches_waits_once_for_each_field(accelerator, waits):
    samples = [torch.randn(1 + number, 2) for number in range(8)]

    def results(batch):
        return {"padded": batch, "rows": batch.unbind(), "mean": masked_mean(batch)}

    with waits(2 * 3):
        found = map_batches(results, samples, batch_size=4, device=accelerator)
    torch.testing.assert_close(found, map_batches(results, samples))


def shorten_lengths_and_mask(batch):
    batch.lengths[0] = 1
    batch.mask[0, 1:] = False


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("move", [to_device, one_by_one])
def test_a_change_in_place_is_noticed(device, mode, move):
    rnn = nn.GRU(3, 2).to(device)
    with mode():
        batch = move(batch_of([3, 2]), device)
        turned = batch.transpose(1, 2)
        assert [len(row) for row in batch.unbind()] == [3, 2]
        batch.lengths[0] = 2
        with pytest.raises(ValueError, match="row 0 has length 2, but its mask has 3"):
            run_rnn(rnn, batch)
        shorten_lengths_and_mask(batch)
        assert pack(batch).batch_sizes.tolist() == pack(turned).batch_sizes.tolist() == [2, 1]


def test_lengths_that_a_replayed_graph_rewrites_are_read_again(accelerator):
    outputs = one_by_one(batch_of([3, 2]), accelerator)
    assert [len(row) for row in outputs.unbind()] == [3, 2]
    for output, values in zip(outputs, batch_of([1, 3]), strict=True):
        output.data.copy_(values)  # as a replay does, this changes no version
    assert [len(row) for row in outputs.unbind()] == [1, 3]


def test_a_hidden_write_to_lengths_that_were_sent_is_an_error(accelerator):
    if accelerator.type != simulated_device.NAME:
        pytest.skip("a failed assertion ends a CUDA context")
    batch = batch_of([3, 2]).to(accelerator)
    batch.lengths.data[0] = 1
    batch.mask.data[0, 1:] = False
    with pytest.raises(RuntimeError, match=r"lengths\.clone\(\)"):
        batch.unbind()
    assert len(Padded(batch.data, batch.lengths.clone(), batch.mask.clone()).unbind()[0]) == 1


def test_parts_of_two_batches_get_no_remembered_layout(device):
    one, other = (batch_of(lengths).to(device) for lengths in ([3, 2], [3, 1]))
    with pytest.raises(ValueError, match="row 1 has length 2, but its mask has 1"):
        pack(Padded(one.data, one.lengths, other.mask))
    assert len(Padded(*(tensor[1:] for tensor in one)).unbind()[0]) == 2


def test_a_host_batch_may_change_after_it_was_moved(accelerator):
    batch = batch_of([3, 2])
    moved = batch.to(accelerator)
    shorten_lengths_and_mask(batch)
    assert [len(row) for row in moved.unbind()] == [3, 2]


def test_remembering_keeps_no_tensor_alive(accelerator):
    batch = batch_of([3, 2])
    moved = batch.to(accelerator)
    moved.unbind()
    references = [weakref.ref(tensor) for tensor in (*batch, *moved)]
    del batch, moved
    gc.collect()
    assert not any(reference() is not None for reference in references)
