"""`TokenCollator`: each field gets the rule of `PadCollator` that its name calls for."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from seqbatch._base.arguments import optional_int
from seqbatch._base.messages import SeqbatchWarning, warn
from seqbatch._base.pickling import Pickled, Values
from seqbatch._batch.collate.collator import PadCollator, Rule
from seqbatch._batch.collate.rules import Pad, Stack
from seqbatch._batch.collate.width import read_shapes
from seqbatch._batch.padded.axes import Side
from seqbatch._batch.padded.padded import Padded
from seqbatch._hf import fields as named
from seqbatch._hf.fields import AUDIO, IGNORED, mask_name
from seqbatch._samples.structure import Kind, kind_of
from seqbatch._samples.values import has_parts, shape_of

Samples = list[dict[str, Any]]
_PER_TOKEN = ("token_type_ids", "position_ids", "special_tokens_mask")
_WHISPER_FRAMES = 3000


class LeftPaddingWarning(SeqbatchWarning):
    """A batch for training is padded on the left, which `batch_by_length` repairs."""


@dataclass(frozen=True)
class _Inputs:
    """How the model takes its inputs, as far as a tokenizer or processor has said."""

    side: Side = "right"
    masks_tokens: bool = True
    masks_audio: bool | None = None
    has_time_last: bool | None = None
    silence: float = 0  # pads audio


class TokenCollator(Pickled):
    """Pad tokenized samples into a flat dict for a model's `forward`, going by the fields' names.

    Any `*input_ids` gets the pad id and its own `*attention_mask`, which comes from lengths, so the
    pad id may be the end token. Any `*labels` gets −100; one number for each sample is stacked.

    Args:
        pad_token_id: the model's tokenizer or processor, or only the id that pads tokens; by
            default that of `model`'s config. A processor also says whether the model takes an
            attention mask, which wav2vec2's base models do not.
        side: where the padding goes. Use "left" for generation. By default it is the tokenizer's
            `padding_side`, but "right" where the labels are sequences.
        multiple_of: rounds the padded width up.
        fields: rules that override those of the names, as in `PadCollator`.
        model: an encoder-decoder, which then supplies `decoder_input_ids`.
        shapes: a sampler's `shapes`. The fields that `multiple_of` would round get one width.

    Examples:
        >>> samples = [{"input_ids": [5, 0], "labels": [1, 2]}, {"input_ids": [7], "labels": [3]}]
        >>> batch = TokenCollator(0)(samples)
        >>> batch["attention_mask"].tolist(), batch["labels"].tolist()
        ([[1, 1], [1, 0]], [[1, 2], [3, -100]])
    """

    _ENCODED = ("_pad_token_id", "_inputs", "_options", "_fields", "_model", "_collators")

    def __init__(
        self,
        pad_token_id: Any = None,
        *,
        side: Side | None = None,
        multiple_of: int | None = None,
        fields: Mapping[str, Rule] | None = None,
        model: Any = None,
        shapes: Iterable[tuple[int, int]] | None = None,
    ) -> None:
        self._inputs = _Inputs()
        of_model = getattr(getattr(model, "config", None), "pad_token_id", None)
        if hasattr(pad_token_id, "model_input_names"):
            pad_token_id, self._inputs = _read_processor(pad_token_id, of_model)
        elif pad_token_id is None:
            pad_token_id = of_model
        self._pad_token_id = optional_int("pad_token_id", pad_token_id, least=0)
        self._options: dict[str, Any] = {"side": side, "multiple_of": multiple_of}
        self._options["shapes"] = read_shapes(shapes, multiple_of)
        PadCollator(fields, side=side or "right", multiple_of=multiple_of)  # refuses bad ones now
        self._fields = dict(fields or {})
        self._model = model
        self._collators: dict[Any, PadCollator] = {}  # kept, so that each warning comes once

    def _encode(self) -> Values:
        return {
            **self._options,
            "pad_token_id": self._pad_token_id,
            "inputs": asdict(self._inputs),
            "fields": self._fields,
            "model": self._model,
        }

    def _decode(self, values: Values) -> None:
        options = {name: values[name] for name in ("side", "multiple_of", "fields")}
        TokenCollator.__init__(self, values["pad_token_id"], shapes=values.get("shapes"), **options)
        self._inputs = _Inputs(**values.get("inputs", {}))
        self._model = values["model"]

    def __call__(self, samples: Iterable[Any]) -> dict[str, Any]:
        rows = named.as_dicts(samples)
        if (start_token := _added_start_token(self._model)) is not None:
            rows = [named.without_start_token(row, start_token) for row in rows]
        joined = named.take_patches(rows, self._fields)
        choices = self._take_choices(rows)
        batch = {**self._collate(rows), **choices, **joined}
        if self._model is not None and "decoder_input_ids" not in batch:
            batch |= decoder_inputs(self._model, batch.get("labels"))
        return batch

    def _collate(self, rows: Samples, choices: int = 1) -> dict[str, Any]:
        """Each sample has a row for each of its `choices`."""
        if not rows[0]:
            return {}
        chosen = ((name, self._rule(name, rows)) for name in rows[0] if name not in self._fields)
        rules = {name: rule for name, rule in chosen if rule is not None}
        options = self._options_for(rows, choices)
        if (key := (*rules.items(), *rows[0], *options.values())) not in self._collators:
            given = {name: rule for name, rule in self._fields.items() if name in rows[0]}
            self._collators[key] = PadCollator({**rules, **given}, **options)
        batch: dict[str, Any] = self._collators[key](rows)
        masks = [(mask, value) for name, value in batch.items() if (mask := mask_name(name))]
        if "input_ids" not in batch:
            masks += [("attention_mask", batch[name]) for name in AUDIO if name in batch]
        for mask, inputs in masks:
            if isinstance(inputs, Padded):
                per_token = _PER_TOKEN if inputs is batch.get("input_ids") else ()
                for name in (mask, *per_token):
                    if isinstance(other := batch.get(name), Padded) and name not in self._fields:
                        named.check_per_token(name, other.lengths, inputs.lengths)
                if self._adds_mask(is_audio=not any(map(mask_name, batch))):
                    batch.setdefault(mask, inputs.mask.long())
        labels = batch.get("labels")
        if options["side"] == "left" and isinstance(labels, Padded) and not labels.mask.all():
            warn(
                "Left padding with labels is right for generation, but changes the loss. If this "
                'batch is for training, pass side="right".',
                LeftPaddingWarning,
            )
        return {name: v.data if isinstance(v, Padded) else v for name, v in batch.items()}

    def _options_for(self, rows: Samples, choices: int) -> dict[str, Any]:
        """Those of the `PadCollator` for this batch."""
        usual_side = "right" if has_parts(rows[0].get("labels")) else self._inputs.side
        side = self._options["side"] or usual_side
        multiple = self._options["multiple_of"]
        shapes = self._options["shapes"]
        for name in rows[0] if multiple or shapes else ():
            if name not in self._fields and _may_be_either(name, rows, multiple):
                warn(
                    f"{name} has one value for each token in this batch, but may also be a vector "
                    "of a fixed size. The batch keeps its own width, which suits both. To widen "
                    f"it, pass fields={{{name!r}: Pad(...)}} or {{{name!r}: Stack()}}."
                )
                return {"side": side}
        shapes = shapes and tuple((count * choices, width) for count, width in shapes)
        return {"side": side, "multiple_of": multiple, "shapes": shapes}

    def _adds_mask(self, is_audio: bool) -> bool:
        """A speech model whose first layer has group norm was trained without an attention mask."""
        if not is_audio:
            return self._inputs.masks_tokens
        if self._inputs.masks_audio is not None:
            return self._inputs.masks_audio
        return getattr(getattr(self._model, "config", None), "feat_extract_norm", None) != "group"

    def _take_choices(self, rows: Samples) -> dict[str, Tensor]:
        """Take out a multiple-choice batch's sequences, and give them as (B, choices, T)."""
        shape = shape_of(rows[0].get("input_ids")) or ()
        if len(shape) < 2 or "input_ids" in self._fields:
            return {}
        if len(shape) > 2 or shape[0] == 1:
            raise named.refuse_nested_ids(shape)
        names = [name for name, value in rows[0].items() if (shape_of(value) or ()) == shape]
        if odd := [len(row[name]) for row in rows for name in names if len(row[name]) != shape[0]]:
            raise ValueError(
                f"Samples have {shape[0]} and {odd[0]} choices. Give all the same number."
            )
        columns = [[choice for row in rows for choice in row.pop(name)] for name in names]
        each = [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
        return {
            n: v.unflatten(0, (len(rows), -1)) for n, v in self._collate(each, shape[0]).items()
        }

    def _rule(self, name: Any, rows: Samples) -> Rule | None:
        if mask_name(name):
            if self._pad_token_id is None:
                raise ValueError(
                    f"pad_token_id is None, but {name} needs one. If the tokenizer has no pad "
                    "token, pass tokenizer.eos_token_id; the attention mask keeps real end tokens "
                    "apart from it."
                )
            return Pad(pad_value=self._pad_token_id, dtype=torch.int64)
        if name == "special_tokens_mask":
            return Pad(pad_value=1)
        if name in AUDIO and kind_of(rows[0][name]) in (Kind.SEQUENCE, Kind.EMPTY):
            is_whole = name == "input_features" and self._has_time_last(rows)
            return Stack() if is_whole else Pad(pad_value=self._inputs.silence)
        if name in _PER_TOKEN or str(name).endswith("attention_mask"):
            is_fixed = "input_features" in rows[0] and "input_ids" not in rows[0]
            is_fixed = (is_fixed and self._has_time_last(rows)) or named.is_image_field(name)
            return _UNROUNDED if is_fixed else None
        values = [row.get(name) for row in rows]
        first = next((value for value in values if kind_of(value) is not Kind.EMPTY), [0])
        kind = kind_of(first)
        is_labels = str(name).endswith("labels")
        if kind is not Kind.SEQUENCE:
            return _stack_labels if is_labels and kind is Kind.NUMBER else None
        if is_labels:
            if not torch.as_tensor(first).is_floating_point():
                return Pad(pad_value=IGNORED, dtype=torch.int64)
            return Pad(pad_value=IGNORED) if _follows_tokens(name, rows) else Stack()
        is_rounded = not named.is_image_field(name) and _follows_tokens(name, rows)
        return None if is_rounded else _UNROUNDED

    def _has_time_last(self, rows: Samples) -> bool:
        """Whisper's features are (bands, frames), of one size. Others are (frames, features)."""
        shape = shape_of(rows[0]["input_features"]) or ()
        if len(shape) != 2:
            return False
        if self._inputs.has_time_last is not None:
            return self._inputs.has_time_last
        if self._model is not None:
            return hasattr(self._model.config, "num_mel_bins")
        return shape[1] == _WHISPER_FRAMES


_UNROUNDED = Pad(multiple_of=None)


def _read_processor(processor: Any, pad_of_model: Any) -> tuple[Any, _Inputs]:
    """The pad id and the form of the inputs, by a tokenizer, a feature extractor or both."""
    tokenizer = getattr(processor, "tokenizer", processor)
    extractor = getattr(processor, "feature_extractor", processor)
    own, end = (getattr(tokenizer, f"{name}_token_id", None) for name in ("pad", "eos"))
    pad_token_id = next((one for one in (own, pad_of_model, end) if one is not None), None)
    masks_audio = getattr(extractor, "return_attention_mask", None)
    names = tokenizer.model_input_names
    return pad_token_id, _Inputs(
        side=getattr(tokenizer, "padding_side", "right"),
        masks_tokens="attention_mask" in names or "input_ids" not in names,
        masks_audio=masks_audio,
        has_time_last=None if masks_audio is None else hasattr(extractor, "nb_max_frames"),
        silence=getattr(extractor, "padding_value", 0),
    )


def _follows_tokens(name: Any, rows: Samples) -> bool:
    """Whether a field has an entry for each step of an input."""
    sizes = [len(row[name]) if has_parts(row.get(name)) else -1 for row in rows]
    inputs = (other for other in rows[0] if mask_name(other) or other in AUDIO)
    return any(sizes == [len(row.get(other, ())) for row in rows] for other in inputs)


def _may_be_either(name: Any, rows: Samples, multiple: int | None) -> bool:
    """Whether floats that would be widened may as well be a vector, such as one of classes."""
    is_known = name in AUDIO or str(name).endswith("attention_mask") or named.is_image_field(name)
    if is_known or not _follows_tokens(name, rows):
        return False
    first = rows[0][name]
    if any(len(row[name]) != len(first) for row in rows) or kind_of(first) is not Kind.SEQUENCE:
        return False
    is_widened = multiple is None or len(first) % multiple > 0
    try:
        return is_widened and torch.as_tensor(first).is_floating_point()
    except (RuntimeError, TypeError, ValueError):  # collating it gives a clearer error
        return False


def _stack_labels(values: list[Any]) -> Tensor:
    labels = Stack()(values)
    return labels if labels.is_floating_point() else labels.long()


def _added_start_token(model: Any) -> int | None:
    """The token that `decoder_inputs` puts before the labels, if the model cannot shift them."""
    if not named.is_encoder_decoder(model) or hasattr(
        model, "prepare_decoder_input_ids_from_labels"
    ):
        return None
    return getattr(model.config, "decoder_start_token_id", None)


def decoder_inputs(model: Any, labels: Any) -> dict[str, Tensor]:
    if not (named.is_encoder_decoder(model) and getattr(labels, "ndim", 0) == 2):
        return {}
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels)}
    if not model.can_generate():
        return {}
    shifted = labels.masked_fill(labels == IGNORED, model.config.pad_token_id).roll(1, 1)
    shifted[:, 0] = model.config.decoder_start_token_id
    return {"decoder_input_ids": shifted}
