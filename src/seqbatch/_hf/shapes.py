"""Widen any collator's batches to a sampler's fixed shapes, in the way that it pads by itself."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

from seqbatch._batch.collate.collator import Collate
from seqbatch._batch.collate.width import Shapes, SharedWidth
from seqbatch._hf.counts import input_size
from seqbatch._hf.fields import AUDIO, collate_copies, is_image_field, mask_name


@dataclass(frozen=True)
class _Padding:
    """How a collator pads one field."""

    axis: int
    value: float
    own_width: int | None  # for the transcript of audio, which is far shorter than the audio


class FixedShapes:
    """`extremes` are the samples that are shortest and longest, in their inputs and labels."""

    def __init__(self, collate: Collate, extremes: list[Any], shapes: Shapes) -> None:
        self._collate = collate
        self.shapes = shapes
        together = collate_copies(collate, extremes)
        each_alone = [collate_copies(collate, [sample]) for sample in extremes]
        mask = together.get("attention_mask")
        self._pads_left = mask is not None and not mask[..., 0].all()
        self._paddings = _find_paddings(together, each_alone, self._pads_left)
        # A sample's length counts all its rows, such as its choices.
        inputs = [value for name, value in each_alone[0].items() if mask_name(name)]
        self._rows = max((value.shape[:-1].numel() for value in inputs), default=1)

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        batch = dict(self._collate(samples))
        paddings = {name: one for name, one in self._paddings.items() if name in batch}
        shared = SharedWidth(self.shapes, len(samples))
        shared.fit((input_size(batch) or 0) // len(samples))
        for name, padding in paddings.items():
            if padding.own_width is None:
                shared.fit(batch[name].shape[padding.axis] * self._rows)
        for name, padding in paddings.items():
            width = padding.own_width or shared.value // self._rows
            batch[name] = self._widen(batch[name], padding, width)
        return batch

    def _widen(self, value: Tensor, padding: _Padding, width: int) -> Tensor:
        missing = max(width - value.shape[padding.axis], 0)
        later_axes = [0, 0] * (value.ndim - 1 - padding.axis)
        sides = [missing, 0] if self._pads_left else [0, missing]
        return functional.pad(value, later_axes + sides, value=padding.value)


def _find_paddings(together: Any, each_alone: list[Any], pads_left: bool) -> dict[str, _Padding]:
    """A field is padded on the axis where a sample is narrower alone. Its row shows with what."""
    is_audio = not any(map(mask_name, together))
    paddings = {}
    for name, value in together.items():
        if not isinstance(value, Tensor) or is_image_field(name):
            continue
        has_own_width = is_audio and name not in (*AUDIO, "attention_mask")
        for axis in range(1, value.ndim):
            widths = [alone[name].shape[axis] for alone in each_alone]
            if min(widths) < value.shape[axis]:
                edge = value.select(axis, 0 if pads_left else -1)[widths.index(min(widths))]
                own_width = value.shape[axis] if has_own_width else None
                paddings[name] = _Padding(axis, edge.flatten()[0].item(), own_width)
                break
    return paddings
