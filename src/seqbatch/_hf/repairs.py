"""The one wrapper of a trainer's collator, and each repair that it can make."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seqbatch._batch.collate.collator import Collate
from seqbatch._batch.collate.width import Shapes, SharedWidth
from seqbatch._hf.counts import input_size, is_flat
from seqbatch._hf.fields import AUDIO, IGNORED, collate_copies, is_image_field, mask_name
from seqbatch._hf.flat import BOUNDARY_FIELDS, FlatCollator
from seqbatch._hf.padded import TokenCollator
from seqbatch._hf.steps import without_padding


@dataclass(frozen=True)
class Repaired:
    """A collator with repairs, which are made in the order of these fields."""

    collate: Collate
    loss_masks: tuple[str, ...] = ()  # fields of the samples, outside which no token is a label
    start_token: int | None = None  # is taken off the labels, as the model adds it by itself
    joiner: TokenCollator | FlatCollator | None = None  # of what `collate` makes of each sample
    unrelated: frozenset[str] = frozenset()  # the fields that the inputs' mask says nothing about
    shifts_labels: bool = False  # for a causal model that does not
    shapes: "FixedShapes | None" = None

    def __call__(self, samples: list[Any]) -> Any:
        collate = (
            self._relabelled if self.loss_masks or self.start_token is not None else self.collate
        )
        if self.joiner is None:
            batch = collate(samples)
        elif isinstance(self.joiner, FlatCollator):
            batch = _join_flat(collate, self.joiner, samples)
        else:
            each = [without_padding(collate([sample]), self.unrelated) for sample in samples]
            batch = _join_padded(self.joiner, each)
        if self.shifts_labels:
            batch = _shift_labels(batch)
        return batch if self.shapes is None else self.shapes.widen(dict(batch), len(samples))

    def _relabelled(self, samples: list[Any]) -> Any:
        names = [name for name in self.loss_masks if name in samples[0]]
        bare = [{name: one[name] for name in one if name not in names} for one in samples]
        batch = dict(self.collate(bare))
        if "labels" not in batch:
            return batch
        for name in names:
            batch["labels"] = _masked_labels(batch, name, [sample[name] for sample in samples])
        return batch if self.start_token is None else _without_start(batch, self.start_token)


def repaired(collator: Collate, **repairs: Any) -> Repaired:
    """The collator with these repairs, beside any that it has."""
    return replace(collator if isinstance(collator, Repaired) else Repaired(collator), **repairs)


def _masked_labels(batch: Mapping[str, Any], name: str, masks: list[Any]) -> Tensor:
    labels: Tensor = batch["labels"].clone()
    is_real = batch.get("attention_mask")
    if is_real is None:
        lengths = [labels.numel()] if is_flat(batch) else [len(mask) for mask in masks]
        is_real = torch.arange(labels.shape[1]) < torch.tensor(lengths)[:, None]
    is_real = is_real.bool()
    is_kept = torch.cat([torch.as_tensor(mask) for mask in masks]).bool()
    if is_real.shape != labels.shape or is_real.sum() != len(is_kept):
        raise ValueError(
            f"The trainer's collator ignores {name}, and we cannot apply it, as the labels do not "
            "line up with it. Set the labels outside it to -100 yourself, and remove that column."
        )
    labels[is_real] = labels[is_real].masked_fill(~is_kept, IGNORED)
    return labels


def _without_start(batch: dict[str, Any], start_token: int) -> dict[str, Any]:
    """The decoder's fields move one step ahead, in the rows whose labels begin with that token."""
    has_it = batch["labels"][:, :1] == start_token
    for name, end in (("labels", IGNORED), ("decoder_input_ids", 0), ("decoder_attention_mask", 0)):
        if batch.get(name) is not None:
            ahead = batch[name][:, 1:]
            padded = functional.pad(ahead, (0, 1), value=end)
            batch[name] = ahead if has_it.all() else padded.where(has_it, batch[name])
    return batch


def _shift_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Each position's label becomes the next token."""
    labels = functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
    if "attention_mask" in batch:  # padding on the left must not predict the first token
        labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORED)
    return {**batch, "labels": labels}


def _join_padded(pad: TokenCollator, batches: list[Any]) -> dict[str, Any]:
    """Pad batches of one sample on the right, with a mask."""
    if any(len(value) != 1 for batch in batches for value in batch.values()):
        raise ValueError("it does not make one row of each sample")
    return pad([{name: value[0] for name, value in batch.items()} for batch in batches])


def _join_flat(collate: Collate, flat: FlatCollator, samples: list[Any]) -> dict[str, Any]:
    """A flat batch of what another collator makes of each sample, such as its own labels."""
    only_pads = type(collate) is TokenCollator and not collate._fields
    if only_pads and all(map(_is_plain_text, samples)):
        return flat(samples)  # the same batch, without a call for each sample
    rows = []
    of_tokens = defaultdict(list)  # the other fields with a value for each token
    others = defaultdict(list)
    for sample in samples:
        batch = dict(collate([sample]))
        ids = batch["input_ids"]
        if ids.shape[:-1] != (1,):
            raise ValueError(
                "The collator makes several rows of each sample, such as a chosen and a "
                "rejected answer, and a flat batch has one. Leave out packed=True."
            )
        is_real = batch.pop("attention_mask", torch.ones_like(ids)).bool()
        row = {}
        for name, value in batch.items():
            is_per_token = isinstance(value, Tensor) and value.shape[:2] == ids.shape
            if name in ("input_ids", "labels", "position_ids"):
                row[name] = value[is_real] if is_per_token else value[0]
            elif is_per_token and not is_image_field(name):
                of_tokens[name].append(value[is_real])
            elif name not in BOUNDARY_FIELDS:
                others[name].append(value)
        rows.append(row)
    return {
        **{name: torch.cat(values)[None] for name, values in of_tokens.items()},
        **{name: _one_after_another(name, values) for name, values in others.items()},
        **flat(rows),
    }


def _is_plain_text(sample: Any) -> bool:
    """Tokens without padding, and perhaps their labels."""
    return (
        isinstance(sample, Mapping)
        and sample.keys() <= {"input_ids", "labels", "attention_mask"}
        and 0 not in sample.get("attention_mask", ())
    )


def _one_after_another(name: str, values: list[Any]) -> Any:
    """One field of several batches, such as their images."""
    if all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    if all(isinstance(value, Tensor) and value.ndim for value in values):
        if len({value.shape[1:] for value in values}) == 1:
            return torch.cat(values)
    elif all(np.array_equal(value, values[0]) for value in values):
        return values[0]
    raise ValueError(
        f"field {name!r} cannot be joined into a flat batch, as it is neither one value for each "
        "token nor of one shape in all samples. Leave out packed=True."
    )


@dataclass(frozen=True)
class _Padding:
    """How a collator pads one field."""

    axis: int
    value: float
    own_width: int | None  # for the transcript of audio, which is far shorter than the audio


class FixedShapes:
    """Widens a collator's batches to a sampler's shapes, in the way that it pads by itself.

    `extremes` are the samples that are shortest and longest, in their inputs and labels.
    """

    def __init__(self, collate: Collate, extremes: list[Any], shapes: Shapes) -> None:
        self._shapes = shapes
        together = collate_copies(collate, extremes)
        each_alone = [collate_copies(collate, [sample]) for sample in extremes]
        mask = together.get("attention_mask")
        self._pads_left = mask is not None and not mask[..., 0].all()
        self._paddings = _find_paddings(together, each_alone, self._pads_left)
        # A sample's length counts all its rows, such as its choices.
        inputs = [value for name, value in each_alone[0].items() if mask_name(name)]
        self._rows = max((value.shape[:-1].numel() for value in inputs), default=1)

    def widen(self, batch: dict[str, Any], samples: int) -> dict[str, Any]:
        paddings = {name: one for name, one in self._paddings.items() if name in batch}
        shared = SharedWidth(self._shapes, samples)
        shared.fit((input_size(batch) or 0) // samples)
        for name, padding in paddings.items():
            if padding.own_width is None:
                shared.fit(batch[name].shape[padding.axis] * self._rows)
        for name, padding in paddings.items():
            width = padding.own_width or shared.value // self._rows
            batch[name] = self._pad(batch[name], padding, width)
        return batch

    def _pad(self, value: Tensor, padding: _Padding, width: int) -> Tensor:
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
