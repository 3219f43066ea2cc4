"""`FlatCollator`, and its counterpart for padded batches."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqbatch._base.arguments import Array
from seqbatch._base.pickling import Pickled, Values
from seqbatch._batch.collate.collator import PadCollator, Rule
from seqbatch._batch.collate.rules import Pad, Stack
from seqbatch._batch.padded.device import to_device
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.transfer import move
from seqbatch._hf import fields as named
from seqbatch._hf.fields import IGNORED, LOSS_MASKS
from seqbatch._samples.structure import Kind, kind_of
from seqbatch._samples.values import shape_of

# What FlatCollator reads, and a model may not take.
FLAT_COLUMNS = (*sorted(LOSS_MASKS), "seq_lengths", "position_ids")
BOUNDARY_FIELDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class FlatCollator(Pickled):
    """Join tokenized samples into one row, for a causal language model. Nothing is padded.

    `position_ids` restart at each document, whose first label is −100 so that no prediction crosses
    a boundary. A sample is one document, unless its own `position_ids` or `seq_lengths` say that it
    has more. Without labels, `input_ids` serve as labels, and tokens outside a `completion_mask`
    are not trained on. The batch also has the cumulative lengths that variable-length attention
    kernels take, and `use_cache=False`: with a cache, `transformers` lets the samples attend to
    each other.

    Args:
        fields: rules, as in `PadCollator`, for the fields that are not to be joined.

    Examples:
        >>> batch = FlatCollator()([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
        >>> batch["position_ids"].tolist(), batch["labels"].tolist()
        ([[0, 1, 2, 0, 1]], [[-100, 6, 7, -100, 9]])
        >>> batch["cu_seq_lens_q"].tolist()
        [0, 3, 5]
    """

    _ENCODED = ("_fields", "_rules")
    # Release 0.1.0 had no `__init__`, so its pickles and its subclasses may set no attribute.
    _fields: Mapping[str, Rule] = MappingProxyType({})

    def __init__(self, *, fields: Mapping[str, Rule] | None = None) -> None:
        self._fields = dict(fields or {})
        PadCollator(self._fields)  # refuses bad rules now, not in a worker

    @cached_property
    def _rules(self) -> dict[str, Stack]:
        """Kept, so that each warning comes once."""
        return {"input_ids": Stack(dtype=torch.int64)}

    def _encode(self) -> Values:
        return {"fields": dict(self._fields)}

    def _decode(self, values: Values) -> None:
        self._fields = values["fields"]

    def __call__(self, samples: Iterable[Any]) -> dict[str, Any]:
        rows = named.as_dicts(samples)
        patches = named.take_patches(rows, self._fields)
        lengths = np.array([len(row.get("input_ids", ())) for row in rows])
        if not lengths.any():
            raise ValueError("Every sample in this batch has no tokens. Filter out empty samples.")
        documents = [row.pop("seq_lengths", None) for row in rows]
        if len(shape := shape_of(rows[int(lengths.argmax())]["input_ids"]) or ()) > 1:
            raise named.refuse_nested_ids(shape)
        batch = self._join(rows, lengths)
        if not batch.pop("attention_mask", torch.ones(1, device="cpu")).all():
            raise ValueError(
                "attention_mask has zeros, so the samples are padded already. Tokenize without "
                "padding for FlatCollator."
            )
        labels = batch.get("labels", batch["input_ids"]).clone()
        batch["labels"] = labels
        if labels.shape[:2] != batch["input_ids"].shape:
            raise ValueError(
                "FlatCollator needs a label for each token, but these samples have one each. Use "
                "TokenCollator with a BucketSampler."
            )
        for name in LOSS_MASKS & batch.keys():
            labels[batch.pop(name) == 0] = IGNORED
        edges = _document_edges(lengths, documents, batch.get("position_ids"))
        labels[0].index_fill_(0, move(torch.from_numpy(edges[:-1]), labels.device), IGNORED)
        boundaries = _boundaries(edges, labels.device)
        return {**batch, **boundaries, **patches, "use_cache": False}

    def _join(self, rows: list[dict[str, Any]], lengths: Array) -> dict[str, Any]:
        columns = PadCollator(dict.fromkeys(rows[0], list))(rows)
        batch = {}
        others = {}
        for name, values in columns.items():
            if name in self._fields or kind_of(values[int(lengths.argmax())]) is not Kind.SEQUENCE:
                others[name] = values
                continue
            sizes = [len(value) if hasattr(value, "__len__") else 1 for value in values]
            named.check_per_token(name, sizes, lengths)
            joined = named.join(values, name, self._rules.setdefault(name, Stack()))
            is_whole = name == "labels" and not joined.is_floating_point()
            batch[name] = (joined.long() if is_whole else joined)[None]
        if others:
            rules = {name: rule for name, rule in self._fields.items() if name in others}
            rest = PadCollator(rules)([{name: row[name] for name in others} for row in rows])
            batch |= {name: _without_padding(value) for name, value in rest.items()}
        return batch


def _without_padding(value: Any) -> Any:
    return value.data[value.mask][None] if isinstance(value, Padded) else value


def _document_edges(lengths: Array, documents: list[Any], positions: Tensor | None) -> Array:
    edges = [np.zeros(1, np.int64), lengths.cumsum()]
    if any(sizes is not None for sizes in documents):
        each = [
            np.ravel(n if sizes is None else to_device(sizes, "cpu"))
            for sizes, n in zip(documents, lengths, strict=True)
        ]
        named.check_per_token("seq_lengths", [sizes.sum() for sizes in each], lengths)
        edges.append(np.concatenate(each).astype(np.int64).cumsum())
    if positions is not None:
        edges.append(np.flatnonzero(np.diff(positions.cpu().numpy()[0].astype(np.int64)) != 1) + 1)
    return np.unique(np.concatenate(edges))


def _boundaries(edges: Array, device: torch.device) -> dict[str, Any]:
    sizes = np.diff(edges)
    ends = move(torch.from_numpy(edges.astype(np.int32)), device)
    positions = torch.from_numpy(np.arange(edges[-1]) - np.repeat(edges[:-1], sizes))[None]
    return {
        "position_ids": move(positions, device),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), ends),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(sizes.max())),
    }


class PaddedLikeFlat:
    """A row for each sample, with the labels and documents that a `FlatCollator` gives it."""

    def __init__(self, flat: FlatCollator, pad_token_id: int) -> None:
        self._flat = flat
        self._rules = defaultdict(Pad, input_ids=Pad(pad_value=pad_token_id))
        self._rules["labels"] = Pad(pad_value=IGNORED)

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        rows = named.as_dicts(samples)
        batch = self._flat(rows)
        lengths = [len(row["input_ids"]) for row in rows]
        has_documents = len(batch["cu_seq_lens_q"]) > 1 + np.count_nonzero(lengths)
        for name in BOUNDARY_FIELDS:
            del batch[name]
        for name, value in batch.items():
            if isinstance(value, Tensor) and value.shape[:2] == (1, sum(lengths)):
                batch[name], _, mask = self._rules[name](value[0].split(lengths))
        if not has_documents:  # with a mask, a model would not look at the positions for them
            del batch["position_ids"], batch["use_cache"]
            batch["attention_mask"] = mask.long()
        return batch
