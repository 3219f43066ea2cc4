"""Give each layer to the code that knows what it does with time."""

from collections.abc import Callable
from typing import Any

from torch import nn

from seqbatch._nn.layers.layer_input import LayerInput
from seqbatch._nn.layers.norms import run_batch_norm, run_group_norm, run_instance_norm
from seqbatch._nn.layers.windows import run_window
from seqbatch._padded.padded import Padded

_KEEP_ZERO = (
    *(nn.Identity, nn.Dropout, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.RReLU, nn.ELU, nn.SELU, nn.CELU),
    *(nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Hardswish, nn.Softsign, nn.Tanhshrink),
    *(nn.Hardshrink, nn.Softshrink),
)
_MOVE_ZERO = (
    *(nn.Sigmoid, nn.Hardsigmoid, nn.LogSigmoid, nn.Softplus, nn.Hardtanh, nn.Threshold),
    *(nn.AlphaDropout, nn.Embedding),
)


def run_layers(module: nn.Module, padded: Padded) -> Padded:
    """What `module` gives for each sequence alone, with the new lengths and zeros as padding.

    It takes 1-D and 2-D convolutions and max and average pools; batch, group and instance norm;
    layers that work on each step; and an `nn.Sequential` of those. Batch norm takes its statistics
    from the real steps. The data is in the module's layout, and the mask says where time is.

    >>> import torch
    >>> frames = Padded.from_lengths(torch.randn(2, 9, 4), [9, 5])
    >>> front = nn.Sequential(nn.Conv1d(4, 8, 3, stride=2, padding=1), nn.BatchNorm1d(8), nn.ReLU())
    >>> output = run_layers(front, frames.transpose(1, 2))
    >>> output.data.shape, output.lengths.tolist()
    (torch.Size([2, 8, 5]), [5, 3])
    """
    if not isinstance(padded, Padded):
        raise TypeError(
            f"run_layers takes a Padded, but got a {type(padded).__name__}. Use the batch from "
            "PadCollator, or Padded.from_lengths(tensor, lengths)."
        )
    batch = _run(module, LayerInput(padded).zeroed())
    return batch.zeroed().padded


def _run(layer: Any, batch: LayerInput) -> LayerInput:
    for kind in type(layer).__mro__:
        # A subclass counts, such as a parametrized one, unless it computes something else.
        if kind in _RUNNERS and all(
            getattr(type(layer), name, None) is getattr(kind, name, None)
            for name in ("forward", "_conv_forward")
        ):
            return _RUNNERS[kind](layer, batch)
    raise TypeError(
        f"run_layers does not know what a {type(layer).__name__} does with time. Call it between "
        "two runs: run_rnn for a recurrent layer, masked_mean or masked_max to pool, and "
        "padded.with_data(layer(padded.data)) for one that works on each step."
    )


def _sequence(layers: nn.Sequential, batch: LayerInput) -> LayerInput:
    for layer in layers:
        batch = _run(layer, batch)
    return batch


def _on_each_value(layer: Any, batch: LayerInput) -> LayerInput:
    return batch.with_data(layer(batch.data), batch.is_zero and isinstance(layer, _KEEP_ZERO))


def _on_channels(layer: Any, batch: LayerInput) -> LayerInput:
    batch.refuse_lengths_on([1] * (getattr(layer, "num_parameters", 2) > 1), layer)
    return batch.with_data(layer(batch.data))


def _on_last_axes(layer: Any, batch: LayerInput) -> LayerInput:
    count = len(getattr(layer, "normalized_shape", [0]))
    batch.refuse_lengths_on(range(batch.data.ndim - count, batch.data.ndim), layer)
    return batch.with_data(layer(batch.data))


def _on_its_axis(layer: Any, batch: LayerInput) -> LayerInput:
    if layer.dim is None or layer.dim % batch.data.ndim in (0, *batch.axes):
        raise ValueError(
            f"{layer} would mix the steps or the samples of this batch. Name the axis of the "
            "features as its dim, or transpose the batch. Over time, use masked_softmax."
        )
    return batch.with_data(layer(batch.data))


_KINDS: dict[Callable[[Any, LayerInput], LayerInput], tuple[type, ...]] = {
    _sequence: (nn.Sequential,),
    _on_each_value: _KEEP_ZERO + _MOVE_ZERO,
    _on_channels: (nn.PReLU, nn.Dropout1d, nn.Dropout2d),
    _on_last_axes: (nn.Linear, nn.LayerNorm, nn.RMSNorm),
    _on_its_axis: (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.GLU),
    run_window: (nn.Conv1d, nn.Conv2d, nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d),
    run_batch_norm: (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm),
    run_group_norm: (nn.GroupNorm,),
    run_instance_norm: (nn.InstanceNorm1d, nn.InstanceNorm2d),
}
_RUNNERS = {kind: runner for runner, kinds in _KINDS.items() for kind in kinds}
