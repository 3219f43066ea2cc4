"""Find whether padding changes what a sample gets, and the cheapest repair that stops it."""

from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqbatch._batch.collate.collator import Collate
from seqbatch._frameworks.transformers import temporarily
from seqbatch._hf.counts import Count, count_rows
from seqbatch._hf.fields import AUDIO, collate_copies, is_encoder_decoder, model_of
from seqbatch._hf.rows import ByRows
from seqbatch._hf.steps import as_padded, follows_mask, pads_left, without_padding
from seqbatch._hf.trial import running
from seqbatch._hf.trial.collating import Collators, padded_on_the_right
from seqbatch._hf.trial.examples import Examples
from seqbatch._hf.trial.loss import split_rows


class Leaks:
    """`items` is as in `LossShape`."""

    def __init__(self, trainer: Any, collators: Collators, examples: Examples, items: Any) -> None:
        self._trainer = trainer
        self._samples = examples.few
        self._items: Count | None = items
        self.unrelated = _unrelated_fields(trainer, collators.training, examples)
        self._own = collators
        batch = collate_copies(collators.training, examples.few)
        self._right = collators
        if pads_left(batch) or "attention_mask" not in batch:
            self._right = padded_on_the_right(trainer, collators, examples.few, self.unrelated)
        # After left padding, a first label is predicted from padding. One sample may not show it.
        has_step_labels = getattr(batch.get("labels"), "ndim", 0) > 1
        self.likeliest = self._right if pads_left(batch) and has_step_labels else collators

    def by_collator(self) -> Collators | None:
        """The collators whose padding changes nothing, if there are any."""
        first = self.likeliest
        other = self._own if first is self._right else self._right
        try:
            if not self.gap(first.training):
                return first
        except Exception:
            if first is self._own:
                raise
            return None if self.gap(other.training) else other
        with suppress(Exception):  # the model may take no mask
            if other is not first and not self.gap(other.training):
                return other
        return None

    def by_rows(self) -> Collators:
        """The collators for the rows route. It raises if that route does not stop the leak."""
        rows = ByRows(self._trainer, count_rows, self.unrelated)
        if gap := self.gap(self._right.training, rows):
            raise ValueError(f"a sample's result still differs by {gap:.2g}")
        return self._right

    def gap(self, collator: Collate, rows: ByRows | None = None) -> float:
        """The most that padding changes the shortest sample's loss or logits, beyond rounding."""
        trainer = self._trainer
        with running.running_model(trainer), trying_rows(trainer, rows):
            split = split_rows(collate_copies(collator, self._samples), len(self._samples))
            if not split:
                return 0.0
            padded = split[0]
            alone = self._alone(collator, padded)
            found = running.loss_and_logits(trainer, padded, self._items)

            def run_alone(place: int) -> Tensor:
                return running.loss_and_logits(trainer, alone, self._items)[place]

            gaps = []
            for place, wanted in enumerate(running.loss_and_logits(trainer, alone, self._items)):
                real = _cropped(found[place], wanted.shape, pads_left(padded))
                again = partial(run_alone, place)
                gaps.append(running.difference(trainer.model, real, again, wanted))
            return max(gaps) or (0.0 if rows else self._gradient_in_padding(padded))

    def _gradient_in_padding(self, padded: dict[str, Any]) -> float:
        """A leak may be as small as rounding until training, but its gradient is never zero."""
        trainer = self._trainer
        with suppress(Exception):  # the model may have no embedding, or no backward pass here
            gradient = running.gradient_at(
                trainer.model.get_input_embeddings(),
                lambda: running.loss_and_logits(trainer, padded, self._items)[0],
            )
            is_padding = padded["attention_mask"].to(gradient.device) == 0
            return float(gradient[is_padding].nan_to_num().abs().sum())
        return 0.0

    def _alone(self, collator: Collate, padded: dict[str, Any]) -> dict[str, Any]:
        """The sample with no padding. Its values are from `padded`, as a collator may be random."""
        alone = dict(collate_copies(collator, self._samples[:1]))
        names = [name for name, value in alone.items() if torch.is_tensor(value) and value.ndim]
        cropped = {n: _cropped(padded[n], alone[n].shape, pads_left(padded)) for n in names}
        if as_padded(padded, self.unrelated):
            bare = without_padding(padded, self.unrelated)
            targets = self.unrelated.intersection(names)
            if all(torch.equal(cropped[name], alone[name]) for name in targets):
                bare |= {name: alone[name] for name in targets}
            with suppress(Exception):  # a model may take only the width that its collator makes
                if bare["attention_mask"].shape != alone["attention_mask"].shape:
                    running.loss_and_logits(self._trainer, bare, self._items)
                return bare
        return alone | cropped


def trying_rows(trainer: Any, rows: ByRows | None) -> AbstractContextManager[None]:
    if rows is None:
        return nullcontext()
    return temporarily(trainer, compute_loss=partial(rows.step, trainer.compute_loss))


def _cropped(value: Tensor, shape: torch.Size, is_left: bool) -> Tensor:
    return value[tuple(slice(-size, None) if is_left else slice(size) for size in shape)]


def _unrelated_fields(trainer: Any, collator: Collate, examples: Examples) -> frozenset[str]:
    """Those that are not as wide as the inputs in each of some batches, and any target."""
    names = set()
    for sample in (*examples.few, *examples.extremes):
        batch = dict(collate_copies(collator, [sample]))
        main = next((batch[name] for name in ("input_ids", *AUDIO) if name in batch), None)
        if "attention_mask" not in batch and torch.is_tensor(main):
            batch["attention_mask"] = main.new_ones(main.shape[:2])
        names |= {name for name in batch if not follows_mask(batch, name)}
    if is_encoder_decoder(model_of(trainer)):
        names.add("labels")
    return frozenset(names)
