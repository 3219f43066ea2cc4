"""What a field's name means to the models of transformers."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqbatch._base.messages import first_few
from seqbatch._batch.collate.dtypes import cast
from seqbatch._batch.collate.rows import join_integer_lists
from seqbatch._batch.collate.rules import Stack
from seqbatch._samples.structure import Kind, kind_of
from seqbatch._samples.values import has_parts, shape_of

IGNORED = -100  # the label that the models' losses skip
AUDIO = ("input_values", "input_features")
LOSS_MASKS = {"completion_mask", "assistant_masks"}  # TRL's: 0 where a token is not trained on
_TRL_IDS = ("prompt_ids", "chosen_ids", "rejected_ids")


def mask_name(name: Any) -> str | None:
    """The name of the attention mask for a field of token ids. None for any other field.

    >>> [mask_name(name) for name in ("input_ids", "rejected_input_ids", "chosen_ids", "labels")]
    ['attention_mask', 'rejected_attention_mask', 'chosen_attention_mask', None]
    """
    if name in _TRL_IDS or str(name).endswith("input_ids"):
        return f"{name.removesuffix('ids').removesuffix('input_')}attention_mask"
    return None


def is_input(name: Any) -> bool:
    """Whether the field holds token ids or audio."""
    return name in AUDIO or mask_name(name) is not None


def names_of(sample: Any) -> Collection[Any]:
    return sample.keys() if isinstance(sample, Mapping) else ()


def has_inputs(sample: Any) -> bool:
    return any(map(is_input, names_of(sample)))


def is_audio(sample: Any) -> bool:
    names = names_of(sample)
    return "input_ids" not in names and any(name in names for name in AUDIO)


def is_image_field(name: Any) -> bool:
    return str(name).startswith(("pixel_", "image", "video")) or str(name).endswith("_grid_thw")


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def is_causal(model: Any) -> bool:
    return bool(getattr(model, "can_generate", bool)()) and not is_encoder_decoder(model)


def model_of(trainer: Any) -> Any:
    """Without the wrappers of DDP and the compiler."""
    return trainer.accelerator.unwrap_model(trainer.model)


def name_of(trainer: Any) -> str:
    """The name of the class of the trainer's model."""
    return type(model_of(trainer)).__name__


def unit_of(sample: Any) -> str:
    """What a cap counts, for samples like this one."""
    if not is_audio(sample):
        return "tokens, padding included"
    return f"the audio's {'samples' if 'input_values' in sample else 'frames'}, padding included"


def copied(sample: Any) -> Any:
    """A copy, lists included, as some collators pop a sample's labels or append to its tokens."""
    if not isinstance(sample, Mapping):
        return sample
    return {name: [*value] if type(value) is list else value for name, value in sample.items()}


def collate_copies(collator: Callable[[list[Any]], Any], samples: Iterable[Any]) -> Any:
    """Collate samples that will be used again, and so must not be changed."""
    return collator([*map(copied, samples)])


def as_dicts(samples: Iterable[Any]) -> list[dict[str, Any]]:
    """Plain dicts that have an input, with `label` or `label_ids` under the name models take."""
    rows = []
    for index, sample in enumerate(samples):
        if not isinstance(sample, Mapping) and kind_of(sample) in (Kind.SEQUENCE, Kind.EMPTY):
            sample = {"input_ids": sample}
        if not has_inputs(sample):
            names = names_of(sample)
            found = f"the fields {first_few(names)}" if names else repr(type(sample))
            raise ValueError(
                f"sample {index} of this batch must be a mapping with 'input_ids', or for audio "
                f"'input_values' or 'input_features', but has {found}. Tokenize the dataset first."
            )
        row = dict(sample)
        for name in ("label", "label_ids"):
            if name in row and "labels" not in row:
                row["labels"] = row.pop(name)
        rows.append(row)
    if not rows:
        raise ValueError("There are no samples to collate: the batch is empty.")
    return rows


def join(values: list[Any], name: str, rule: Stack) -> Tensor:
    """End to end on their first axis, with the dtype that `rule` would stack them in."""
    if set(map(type, values)) == {list} and (joined := join_integer_lists(values)) is not None:
        return torch.from_numpy(joined.copy())
    try:
        rows, dtype, _ = rule._read(values, f"field {name!r}")
        parts = [cast(row, dtype or torch.int64) for row in rows.items if len(row)]
        return torch.cat(parts) if parts else torch.zeros(0, dtype=dtype or torch.int64)
    except (ValueError, OverflowError, RuntimeError, TypeError) as error:
        raise ValueError(f"field {name!r} cannot be joined: {error}") from None


def take_patches(rows: list[dict[str, Any]], overridden: Iterable[Any]) -> dict[str, Tensor]:
    """Take out and join the images of models like Qwen2-VL. A sample may have none."""
    names = dict.fromkeys(name for row in rows for name in row)
    if not any(str(name).endswith("_grid_thw") for name in names):
        return {}
    batch = {}
    for name in [name for name in names if is_image_field(name) and name not in overridden]:
        values = [value for row in rows if (value := row.pop(name, None)) is not None]
        if name.endswith("_grid_thw"):
            values = [np.reshape(value, (-1, 3)) for value in map(np.asarray, values)]
        if values:
            batch[name] = join(values, name, Stack())
    return batch


def check_per_token(name: Any, lengths: Any, tokens: Any) -> None:
    if len(odd := np.flatnonzero(np.asarray(lengths) != np.asarray(tokens))):
        raise ValueError(
            f"field {name!r} must have one entry for each token, but sample {odd[0]} of this "
            f"batch has {int(lengths[odd[0]])} for {int(tokens[odd[0]])} tokens."
        )


def refuse_nested_ids(shape: Any) -> ValueError:
    return ValueError(
        f"input_ids must have one axis in each sample, but has an extra axis: its shape is "
        f"{tuple(shape)}. Tokenize without return_tensors, or squeeze each sample."
    )


def refuse_extra_axis(input_ids: Any) -> None:
    """A tokenizer with `return_tensors` gives one text as a batch of one."""
    shape = shape_of(input_ids) or ()
    if len(shape) > 1 and shape[0] == 1:
        raise refuse_nested_ids(shape) from None


def without_start_token(sample: Any, start_token: int) -> Any:
    """The sample, with labels that do not begin with that token."""
    labels = sample.get("labels") if isinstance(sample, Mapping) else None
    if not has_parts(labels) or len(shape_of(labels) or ()) != 1 or "decoder_input_ids" in sample:
        return sample
    if len(sample["labels"]) < 2 or sample["labels"][0] != start_token:
        return sample
    return {**sample, "labels": sample["labels"][1:]}
