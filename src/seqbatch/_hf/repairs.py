"""Collators that wrap the trainer's own, each to mend one thing that the trial found."""

from collections.abc import Mapping
from typing import Any

from torch.nn import functional

from seqbatch._batch.collate.collator import Collate
from seqbatch._hf.fields import IGNORED, without_start_token


class PaddedAfter:
    """Pads what a collator that cannot pad makes of each sample alone."""

    def __init__(self, collate: Collate, pad: Collate) -> None:
        self._collate = collate
        self._pad = pad

    def __call__(self, samples: list[Any]) -> Any:
        batches = [self._collate([sample]) for sample in samples]
        if any(len(value) != 1 for batch in batches for value in batch.values()):
            raise ValueError("it does not make one row of each sample")
        return self._pad([{name: value[0] for name, value in one.items()} for one in batches])


class ShiftedLabels:
    """Each position's label is the next token, for a causal model that does not shift them."""

    def __init__(self, collate: Collate) -> None:
        self._collate = collate

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        batch = dict(self._collate(samples))
        labels = functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        if "attention_mask" in batch:  # padding on the left must not predict the first token
            labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORED)
        return {**batch, "labels": labels}


class WithoutStartToken:
    """Takes the start token off the labels, as the model adds it by itself."""

    def __init__(self, collate: Collate, start_token: int) -> None:
        self._collate = collate
        self._start_token = start_token

    def __call__(self, samples: list[Mapping[str, Any]]) -> Any:
        return self._collate([without_start_token(one, self._start_token) for one in samples])
