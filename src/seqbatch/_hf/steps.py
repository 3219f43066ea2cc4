"""Which steps of a collated batch are real, going by its `attention_mask`."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from seqbatch._batch.padded.padded import Padded
from seqbatch._hf.fields import AUDIO

_INPUTS = ("input_ids", "inputs_embeds", *AUDIO)


def pads_left(batch: Mapping[str, Any]) -> bool:
    mask = batch.get("attention_mask")
    return isinstance(mask, Tensor) and bool(mask[..., -1].all() and not mask[..., 0].all())


def follows_mask(batch: Mapping[str, Any], name: str) -> bool:
    """Whether the field has the shape of one with a value for each step."""
    mask = batch.get("attention_mask")
    value = batch.get(name)
    if not (isinstance(mask, Tensor) and isinstance(value, Tensor)) or name.startswith("decoder_"):
        return False
    return mask.ndim > 1 and value.shape[: mask.ndim] == mask.shape


def as_padded(batch: Mapping[str, Any], unrelated: Collection[str]) -> dict[str, Padded]:
    """The fields that have a value for each step. It is empty if the inputs have no mask.

    The `unrelated` fields are known to have the mask's shape only by chance, as a target may.
    """
    names = [name for name in batch if name not in unrelated and follows_mask(batch, name)]
    if not any(name in names for name in _INPUTS):
        return {}
    mask = batch["attention_mask"]
    is_real = mask.reshape(len(mask), -1, mask.shape[-1]).any(dim=1)  # in any of a sample's choices
    side: Any = "left" if pads_left(batch) else "right"
    from_padding = is_real if side == "left" else is_real.flip(1)
    lengths = from_padding.cumsum(dim=1).count_nonzero(dim=1).cpu()
    axis = mask.ndim - 2
    return {name: Padded.from_lengths(batch[name], lengths, axis=axis, side=side) for name in names}


def without_padding(batch: Mapping[str, Any], unrelated: Collection[str]) -> dict[str, Any]:
    """For a batch of one sample, which has padding if its collator rounds the width up."""
    padded = as_padded(batch, unrelated)
    return {**batch, **{name: value.unbind()[0][None] for name, value in padded.items()}}
