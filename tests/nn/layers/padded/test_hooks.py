import blocks
import pytest
import torch
from each_alone import assert_equals_each_alone, by_padded, rows_of
from torch import nn
from torch.nn.utils import prune

from seqbatch import Pad

LAYERS = {
    "convolution": (blocks.convolution, 1),
    "group norm": (lambda: nn.GroupNorm(2, 4), 1),
    "instance norm": (lambda: nn.InstanceNorm1d(4), 1),
    "average pool": (lambda: nn.AvgPool1d(3, 2, 1, count_include_pad=False), 1),
    "Sequential": (lambda: nn.Sequential(blocks.convolution()), 1),
    "block": (blocks.Residual, 1),
    "encoder": (blocks.encoder, 0),
}
EACH_LAYER = pytest.mark.parametrize(("make", "axis"), LAYERS.values(), ids=LAYERS)


def ablate(module, args, output):
    output.add_(1)


@EACH_LAYER
@pytest.mark.parametrize("hook", [lambda module, args, output: 2 * output + args[0].dim()])
def test_a_hook_that_changes_a_value_is_honoured(make, axis, hook):
    layer = make().double()
    layer.register_forward_pre_hook(lambda _, args: args[0] + 1)
    layer.register_forward_hook(hook)
    assert_equals_each_alone(layer, rows_of([5, 3], axis), axis)


def test_a_hook_that_writes_in_place_is_honoured():
    layers = nn.Sequential(nn.Identity(), blocks.convolution()).double()
    layers[0].register_forward_hook(ablate)
    assert_equals_each_alone(layers, rows_of([5, 3], 1), 1)


@pytest.mark.parametrize("make", [blocks.convolution, lambda: nn.GroupNorm(2, 4)])
def test_a_pruned_layer_uses_its_current_weight(make):
    layer = prune.random_unstructured(make().double(), "weight", 0.5)
    layer.weight_orig.data *= 3
    assert_equals_each_alone(layer, rows_of([5, 3], 1), 1)


def centre_in_place(module, args, output):
    output.detach()[..., :2].sub_(1)


@pytest.mark.parametrize("hook", [lambda _, __, output: output.cumsum(-1), centre_in_place])
def test_a_hook_that_works_across_time_is_refused(hook):
    layers = nn.Sequential(blocks.convolution(), nn.ReLU(), blocks.convolution())
    layers[0].register_forward_hook(hook)
    with pytest.raises(ValueError, match=r"a hook of module '0' \(Conv1d\)"):
        by_padded(layers.double(), Pad(axis=1)(rows_of([5, 3], 1)))


@EACH_LAYER
@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_that_only_looks_gets_plain_tensors_once(make, axis, is_global):
    layer = make().double()
    batch = Pad(axis=axis)(rows_of([5, 3], axis))
    expected = by_padded(layer, batch)
    seen = []

    def look(module, args, output):
        if module is layer:
            seen.append((output, output.shape, output.flatten().abs().max().item()))

    register = nn.modules.module.register_module_forward_hook
    with register(look) if is_global else layer.register_forward_hook(look):
        torch.testing.assert_close(by_padded(layer, batch), expected)
    [(output, shape, largest)] = seen
    assert (type(output), type(shape)) == (torch.Tensor, torch.Size)
    assert largest == output.abs().max()
    torch.testing.assert_close(output[0], expected.data[0])


@EACH_LAYER
def test_a_backward_hook_is_called(make, axis):
    layer = make().double()
    seen = []
    layer.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    assert_equals_each_alone(layer, rows_of([5, 3], axis), axis)
    assert [len(gradient) for gradient in seen] == [2, 1, 1]
