"""Refuse a model that lets the samples of a flat batch see each other."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from seqbatch._collate.collator import Collate
from seqbatch._hf.flat import FlatCollator
from seqbatch._leaks import modes
from seqbatch._leaks.comparison import Case, Comparison
from seqbatch._leaks.real_parts import BatchRow
from seqbatch._messages import warn
from seqbatch._padded.device import to_device

_TOKENS = ([1, 2, 3, 4, 1, 3], [2, 1, 3, 4])


def check_samples_stay_apart(model: Any, collator: Collate) -> None:
    try:
        with modes.left_as_found(model):
            batch = to_device(_flat_batch(collator), next(model.parameters()).device)
            is_apart = _equals_alone(model, batch) and not _second_reads_first(model, batch)
    except Exception as error:  # sharded or custom models may not run outside the Trainer
        warn(
            f"Could not verify that this model keeps flat samples apart ({error!r:.200}). Compare "
            "its logits with those of each sample alone before you train."
        )
        return
    if not is_apart:
        raise ValueError(
            f"{type(model).__name__} lets the samples of a flat batch see each other, or gives "
            "them other positions than alone, so it would train wrongly. Use padded batches: "
            "hf.batch_by_length without packed, and no flat collator."
        )


def _flat_batch(collator: Collate) -> dict[str, Any]:
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in _TOKENS]
    batch = None
    with suppress(Exception):  # it may need other fields
        batch = collator(samples)
    if batch is None or len(batch["input_ids"]) > 1:
        batch = FlatCollator()(samples)
    return {name: value for name, value in batch.items() if name != "labels"}


def _equals_alone(model: Any, batch: dict[str, Any]) -> bool:
    def forward(inputs: dict[str, Any]) -> list[Tensor]:
        logits, sizes = model(**inputs)["logits"], [*map(len, _TOKENS)]
        return [logits] if len(inputs) == 1 else [*logits[:, : sum(sizes)].split(sizes, dim=1)]

    alone = [{"input_ids": batch["input_ids"].new_tensor([tokens])} for tokens in _TOKENS]
    cases = [
        Case(one, one, BatchRow(), BatchRow(number, len(alone))) for number, one in enumerate(alone)
    ]
    return Comparison(model, forward).run(batch, cases, modes.evaluate).module is None


def _second_reads_first(model: Any, batch: dict[str, Any]) -> bool:
    """In half precision a leak can be as small as rounding, but its gradient is still not zero."""
    embedded, first = [], len(_TOKENS[0])

    def keep(_: Any, __: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(keep), torch.enable_grad():
        second = model(**batch)["logits"][0, first : first + len(_TOKENS[1])].float().square().sum()
        return bool(torch.autograd.grad(second, embedded[0])[0][0, :first].abs().max() > 0)
