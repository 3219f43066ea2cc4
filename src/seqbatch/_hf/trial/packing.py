"""Refuse a model that gives a document in a flat row anything else than it gets alone."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqbatch._base.accelerators import is_out_of_memory
from seqbatch._batch.collate.collator import Collate
from seqbatch._hf.attention import attending_by_groups
from seqbatch._hf.fields import collate_copies, name_of
from seqbatch._hf.flat import BOUNDARY_FIELDS, FlatCollator
from seqbatch._hf.trial import running

Attention = Callable[[], AbstractContextManager[None]]

_TOKENS = ([1, 2, 3, 4, 1, 3], [2, 1, 3, 4])
_COMPARED_STEPS = 16  # of a document, as all its logits could take more memory than a step
_SHORTEST_GROUPED = 300  # tokens; a shorter row is quicker under its whole mask


class _CannotRun(Exception):
    """The model failed on one document alone, or for lack of memory. That shows nothing."""


def try_flat_rows(trainer: Any, collator: Collate, rows: list[list[Any]], exact: bool) -> bool:
    """Whether training can attend by groups. If not, it keeps the model's own attention."""
    by_groups = partial(attending_by_groups, trainer.model)
    try:
        can_group = trainer.args.device.type == "cpu" and not trainer.args.torch_compile
        widest = max(collate_copies(collator, row)["position_ids"].numel() for row in rows)
        can_group &= widest >= _SHORTEST_GROUPED
        if can_group and _find_fault(trainer, collator, rows, by_groups) is None:
            return True
        fault = _find_fault(trainer, collator, rows, nullcontext)
    except _CannotRun as error:
        if not exact:
            return False
        raise ValueError(
            f"We could not verify that {name_of(trainer)} keeps the samples of a flat batch apart "
            f"({error.__cause__!r:.200}). Use padded batches, or pass exact=False if you know "
            "that it does."
        ) from error.__cause__
    if fault is not None:
        raise ValueError(
            f"{name_of(trainer)} {fault}. Use padded batches: hf.batch_by_length without packed, "
            "and no flat collator."
        )
    return False


def _find_fault(
    trainer: Any, collator: Collate, rows: list[list[Any]], attention: Attention
) -> str | None:
    leaks = "lets the samples of a flat batch see each other, or gives them other positions"
    with running.running_model(trainer):
        try:
            for samples in rows:
                if gap := _gap_in_fitting_row(trainer, collator, samples, attention):
                    return f"{leaks} than alone: logits differ by {gap:.2g}"
        except _CannotRun:
            raise
        except Exception as error:
            return f"takes a sample alone, but fails on a flat row ({error!r:.200})"
        with attention():
            return f"{leaks} than alone" if _second_reads_first(trainer, collator) else None


def _gap_in_fitting_row(
    trainer: Any, collator: Collate, samples: list[Any], attention: Attention
) -> float:
    """`auto_find_batch_size` will shorten a row that does not fit in memory, so this does too."""
    while True:
        try:
            return _gap(trainer, collator, samples, attention)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if len(samples) <= 2:
                raise _CannotRun from error
        samples = [samples[0], samples[-1]] if len(samples) == 3 else samples[::-2][::-1]


def _gap(trainer: Any, collator: Collate, samples: list[Any], attention: Attention) -> float:
    """The difference between the logits of the longest document in the row, and alone."""
    row = running.for_model(trainer, collate_copies(collator, samples))
    width = row["position_ids"].shape[1]
    edges = np.r_[0, np.flatnonzero(row["position_ids"][0, 1:].numpy(force=True) == 0) + 1, width]
    number = len(edges) - 2 - int(np.diff(edges)[::-1].argmax())  # the last of the longest
    start, stop = edges[number : number + 2].tolist()
    alone = running.for_model(trainer, collate_copies(collator, samples[-1:]))
    for name in ("position_ids", *BOUNDARY_FIELDS):
        alone.pop(name, None)
    for name in alone:
        if getattr(row.get(name), "shape", ())[:2] == row["position_ids"].shape:
            alone[name] = row[name][:1, start:stop]
    steps = np.unique(np.linspace(start, stop - 1, _COMPARED_STEPS).astype(int))
    run_alone = partial(_logits, trainer, alone, steps - stop)
    try:
        wanted = run_alone()
    except Exception as error:  # a sharded or custom model may not run outside training
        raise _CannotRun from error
    with attention():
        found = _logits(trainer, row, steps - width)
    return running.difference(trainer.model, found, run_alone, wanted)


def _logits(trainer: Any, batch: dict[str, Any], from_end: Any) -> Tensor:
    """The first row's logits at some steps, counted from its end, as a model may add a prompt."""
    model = trainer.model
    inputs = {name: value for name, value in batch.items() if not name.endswith("labels")}
    steps = torch.as_tensor(from_end, device=inputs["input_ids"].device)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if "logits_to_keep" in inspect.signature(base.forward).parameters:
        inputs["logits_to_keep"] = steps
    logits: Tensor = model(**inputs)["logits"][0]
    return logits if len(logits) == len(steps) else logits[steps.to(logits.device)]


def _second_reads_first(trainer: Any, collator: Collate) -> bool:
    """In half precision a leak can be as small as rounding, but its gradient is still not zero."""
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in _TOKENS]
    batch = FlatCollator()(samples)
    with suppress(Exception):  # it may need other fields
        own = collator(samples)
        if len(own["input_ids"]) == 1:
            batch = own
    first = len(_TOKENS[0])
    second = np.arange(len(_TOKENS[1])) + first - batch["input_ids"].shape[1]
    try:
        inputs = running.for_model(trainer, batch)
        gradient = running.gradient_at(
            trainer.model.get_input_embeddings(),
            lambda: _logits(trainer, inputs, second).float().square().sum(),
        )
    except Exception as error:
        raise _CannotRun from error
    return bool(gradient[0, :first].abs().max() > 0)
