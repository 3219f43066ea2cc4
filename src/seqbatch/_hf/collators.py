"""Flat dicts for a model's `forward`: padded, or as one row without padding."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from seqbatch._arguments import whole
from seqbatch._collate.axes import Side
from seqbatch._collate.collator import PadCollator
from seqbatch._collate.padded import Padded
from seqbatch._collate.rules import Pad, Stack
from seqbatch._messages import listing, warn
from seqbatch._samples.structure import Kind, kind_of

IGNORED = -100  # the label that the models' losses skip
_PER_TOKEN = ("attention_mask", "token_type_ids", "position_ids", "special_tokens_mask")


class TokenCollator:
    """Pad tokenized samples into `input_ids`, `attention_mask` and whatever else they have.

    Labels are padded with −100; one number for each sample is stacked. The mask comes from lengths,
    so the pad id may be the end token. Use `side="left"` for generation.

    >>> samples = [{"input_ids": [5, 0], "labels": [1, 2]}, {"input_ids": [7], "labels": [3]}]
    >>> batch = TokenCollator(0)(samples)
    >>> batch["attention_mask"].tolist(), batch["labels"].tolist()
    ([[1, 1], [1, 0]], [[1, 2], [3, -100]])
    """

    def __init__(
        self, pad_token_id: int, *, side: Side = "right", multiple_of: int | None = None
    ) -> None:
        if pad_token_id is None:
            raise ValueError(
                "pad_token_id is None: this tokenizer has no pad token. Pass "
                "tokenizer.eos_token_id; the attention mask keeps real end tokens apart from it."
            )
        tokens = Pad(pad_value=whole("pad_token_id", pad_token_id, least=0), dtype=torch.int64)
        self._rules = {
            "input_ids": tokens,
            "decoder_input_ids": tokens,
            "special_tokens_mask": Pad(pad_value=1),
        }
        self._options: dict[str, Any] = {"side": side, "multiple_of": multiple_of}
        Pad(**self._options)  # refuses bad options now, not in a worker

    def __call__(self, samples: Iterable[Any]) -> dict[str, Any]:
        rows = _as_dicts(samples)
        rules = {name: rule for name, rule in self._rules.items() if name in rows[0]}
        batch: dict[str, Any] = PadCollator({**rules, **_label_rule(rows)}, **self._options)(rows)
        tokens, labels = batch["input_ids"], batch.get("labels")
        _check_tokens(batch, _PER_TOKEN)
        if self._options["side"] == "left" and isinstance(labels, Padded):
            warn(
                "Left padding with labels shifts each sample's positions, and a causal model then "
                'predicts its first label from padding. Train with side="right".'
            )
        batch.setdefault("attention_mask", tokens.mask.long())
        return {name: v.data if isinstance(v, Padded) else v for name, v in batch.items()}


class FlatCollator:
    """Join tokenized samples into one row, for a causal language model. Nothing is padded.

    `position_ids` restart at each sample, whose first label is −100 so that no prediction crosses a
    boundary. Without labels, `input_ids` serve as labels. The batch also has the cumulative lengths
    that variable-length attention kernels take, and `use_cache=False`: with a cache, `transformers`
    lets the samples attend to each other.

    >>> batch = FlatCollator()([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    >>> batch["position_ids"].tolist(), batch["labels"].tolist(), batch["cu_seq_lens_q"].tolist()
    ([[0, 1, 2, 0, 1]], [[-100, 6, 7, -100, 9]], [0, 3, 5])
    """

    def __call__(self, samples: Iterable[Any]) -> dict[str, Any]:
        rows = _as_dicts(samples)
        rules = {"input_ids": Pad(dtype=torch.int64), **_label_rule(rows)}
        fields = PadCollator(rules)(rows)
        tokens = fields["input_ids"]
        if not isinstance(fields.setdefault("labels", tokens), Padded):
            raise ValueError(
                "FlatCollator needs a label for each token, but these samples have one each. Use "
                "TokenCollator with a BucketSampler."
            )
        _check_tokens(fields, list(fields))
        if not tokens.lengths.any():
            raise ValueError("Every sample in this batch has no tokens. Filter out empty samples.")
        given = fields.pop("attention_mask", None)
        if given is not None and not given.data[tokens.mask].all():
            raise ValueError(
                "attention_mask has zeros, so the samples are padded already. Tokenize without "
                "padding for FlatCollator."
            )
        batch = {
            name: value.data[value.mask][None] if isinstance(value, Padded) else value
            for name, value in fields.items()
        }
        batch["position_ids"] = tokens.mask.nonzero()[None, :, 1].contiguous()
        batch["labels"][batch["position_ids"] == 0] = IGNORED
        return {**batch, **_boundaries(tokens.lengths), "use_cache": False}


def _boundaries(lengths: Tensor) -> dict[str, Any]:
    ends = torch.nn.functional.pad(lengths[lengths > 0].cumsum(0), (1, 0)).int()
    longest = int(lengths.max())
    return {
        "cu_seq_lens_q": ends,
        "cu_seq_lens_k": ends,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _as_dicts(samples: Iterable[Any]) -> list[dict[str, Any]]:
    """Plain dicts with `input_ids`, and `label` or `label_ids` under the name that models take."""
    rows = []
    for index, sample in enumerate(samples):
        if kind_of(sample) in (Kind.SEQUENCE, Kind.EMPTY):
            sample = {"input_ids": sample}
        if not isinstance(sample, Mapping) or "input_ids" not in sample:
            found = (
                f"the fields {listing(sample)}"
                if isinstance(sample, Mapping)
                else repr(type(sample))
            )
            raise ValueError(
                f"sample {index} of this batch must be a mapping with 'input_ids', but has "
                f"{found}. Tokenize the dataset first."
            )
        row = dict(sample)
        for name in ("label", "label_ids"):
            if name in row and "labels" not in row:
                row["labels"] = row.pop(name)
        rows.append(row)
    if not rows:
        raise ValueError("There are no samples to collate: the batch is empty.")
    return rows


def _label_rule(rows: list[dict[str, Any]]) -> dict[str, Any]:
    labels = [row.get("labels") for row in rows]
    first = next((label for label in labels if kind_of(label) is not Kind.EMPTY), [0])
    if kind_of(first) not in (Kind.SEQUENCE, Kind.NUMBER):
        return {}
    model = torch.as_tensor(first)
    if model.ndim == 0:
        return {"labels": _stack_labels}
    if not model.is_floating_point():
        return {"labels": Pad(pad_value=IGNORED, dtype=torch.int64)}
    per_token = all(len(row.get("labels", ())) == len(row["input_ids"]) for row in rows)
    return {"labels": Pad(pad_value=IGNORED) if per_token else Stack()}


def _stack_labels(values: list[Any]) -> Tensor:
    labels = Stack()(values)
    return labels if labels.is_floating_point() else labels.long()


def _check_tokens(batch: dict[str, Any], names: Iterable[str]) -> None:
    """`input_ids` must be flat, and the named sequences as long as it."""
    tokens = batch["input_ids"]
    if tokens.data.ndim != 2:
        raise ValueError(
            f"input_ids must have one axis in each sample, but the batch has shape "
            f"{tuple(tokens.data.shape)}. Tokenize without return_tensors, or squeeze each sample."
        )
    for name in names:
        other = batch.get(name)
        if isinstance(other, Padded) and not torch.equal(other.lengths, tokens.lengths):
            index = int((other.lengths != tokens.lengths).nonzero()[0])
            raise ValueError(
                f"field {name!r} must have one entry for each token, but sample {index} of this "
                f"batch has {int(other.lengths[index])} for {int(tokens.lengths[index])} tokens."
            )
