"""Count what a collated batch holds: its steps, its rows and its loss terms."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from seqbatch._hf.fields import AUDIO, IGNORED, is_input, mask_name

Count = Callable[[Any], Any]  # from a batch to a number, or a tensor of one


class Repeat(dict[str, Any]):
    """A batch that a rank gives again, only because the others have not run out yet."""


def input_size(batch: Any) -> int | None:
    """The steps in a batch's largest input, padding included."""
    if not isinstance(batch, Mapping):
        return None
    tokens = {name: value.numel() for name, value in batch.items() if mask_name(name)}
    # Only some collators make a decoder's inputs, so for speech to text those never count.
    if tokens.keys() - {"decoder_input_ids"} or not any(name in batch for name in AUDIO):
        return max(tokens.values(), default=None)
    sizes = []
    for inputs in (batch[name] for name in AUDIO if name in batch):
        steps = batch["attention_mask"].shape[1] if "attention_mask" in batch else inputs.shape[-1]
        sizes.append(len(inputs) * steps)
    return int(max(sizes))


def is_flat(batch: Any) -> bool:
    """Whether only its positions tell its documents apart."""
    return "attention_mask" not in batch and getattr(batch.get("position_ids"), "ndim", 0) == 2


def count_rows(batch: Any) -> Any:
    """A padded batch's rows, or a flat batch's documents."""
    if is_flat(batch) and len(batch["position_ids"]) == 1:
        return (batch["position_ids"] == 0).sum()
    inputs = [value for name, value in batch.items() if is_input(name)]
    return next((len(v) for v in [*inputs, *batch.values()] if getattr(v, "ndim", 0)), 0)


def count_labels(name: str, skipped: int, batch: Any) -> Any:
    """A model that shifts its labels skips the first of each row."""
    return (batch[name][..., skipped:] != IGNORED).sum()


def count_class_weights(weights: Tensor, name: str, skipped: int, batch: Any) -> Any:
    labels = batch[name][..., skipped:].long()
    return weights.to(labels.device)[labels[(labels >= 0) & (labels < len(weights))]].sum()


def count_tokens(skipped: int, batch: Any) -> Any:
    """The tokens that are not padding, but for the first `skipped` of each row or document."""
    return count_slots(batch)[0] - skipped * count_rows(batch)


def count_slots(batch: Any) -> tuple[Any, int]:
    """The inputs' real steps, and all their steps."""
    masks = [
        value
        for name, value in batch.items()
        if str(name).endswith("attention_mask") and isinstance(value, Tensor) and value.ndim < 4
    ]
    if not masks:
        size = input_size(batch) or 0
        return size, size
    return sum(mask.count_nonzero() for mask in masks), sum(mask.numel() for mask in masks)
