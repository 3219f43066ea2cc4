"""How far results move by rounding alone. One batch is run with noise, which cannot leak."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._samples.structure import map_tensors

NOISY_RUNS = 4
_PEER_OCTAVES = 5  # a value's peers are those up to 2⁵ times its size


def is_half_precision(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize < 4


def _rounding(dtype: torch.dtype) -> float:
    """A relative error. Half precision sums in float32 and rounds once; others round each sum."""
    return torch.finfo(dtype).eps * (1 if dtype.itemsize < 4 else 32)


def with_noise(value: Any, run: int) -> Any:
    """Perturb each tensor as rounding might. Whole numbers, such as pad values, stay as they are.

    The noise is a function of each value, so it needs no generator, and `run_layers` accepts it.
    """

    def perturb(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.is_nested:
            return tensor
        phases = tensor.float().abs().log() * (1000 + 137 * run) + run
        signs = phases.sin().nan_to_num().round().to(tensor.dtype)
        moved = tensor * (1 + signs * _rounding(tensor.dtype))
        return torch.where(tensor == tensor.round(), tensor, moved)

    return map_tensors(value, perturb)


def is_innermost(module: nn.Module) -> bool:
    return all(name == "parametrizations" for name, _ in module.named_children())


@contextmanager
def noisy_layers(model: nn.Module, run: int) -> Iterator[None]:
    """Meanwhile, each innermost module's output has noise."""
    with ExitStack() as hooks:
        for module in filter(is_innermost, model.modules()):
            hooks.enter_context(
                module.register_forward_hook(lambda _, __, output: with_noise(output, run))
            )
        yield


def gaps_between(one: Tensor, other: Tensor) -> Tensor:
    """The absolute differences. Two NaN agree, and one is infinitely far from a number."""
    wide = torch.promote_types(one.dtype, torch.float32)
    gaps = (one.to(wide) - other.to(wide)).abs().nan_to_num(math.inf, math.inf)
    return gaps.masked_fill((one == other) | (one.isnan() & other.isnan()), 0)


def is_beyond_rounding(gaps: Tensor, reference: Tensor, noisy: list[Tensor]) -> bool:
    """Whether some value is off by over twice the most that noise moves it or any smaller peer.

    So a huge value, such as a masked logit, excuses no difference in the ordinary ones.
    """
    if not (reference.is_floating_point() and gaps.any()):
        return bool(gaps.any())
    sizes = reference.cpu().double().abs().nan_to_num(0, 0).flatten()
    moved = sizes * _rounding(reference.dtype)
    for values in noisy:
        moved = moved.maximum(gaps_between(reference, values).cpu().nan_to_num(0, 0).flatten())
    least = sizes[sizes > 0].min() if sizes.any() else sizes.new_ones(())
    octaves = (sizes.clamp(min=least).log2() - least.log2()).long()
    in_octave = moved.new_zeros(int(octaves.max()) + 1 + _PEER_OCTAVES)
    up_to_octave = in_octave.scatter_reduce(0, octaves, moved, "amax").cummax(0).values
    return bool((gaps.cpu().flatten() > 2 * up_to_octave[octaves + _PEER_OCTAVES]).any())
