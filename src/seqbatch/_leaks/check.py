"""`check_padding`."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from seqbatch._collate.collator import Collate, PadCollator
from seqbatch._leaks import modes
from seqbatch._leaks.comparison import Case, Comparison, Outcome
from seqbatch._leaks.real_parts import BatchRow
from seqbatch._leaks.report import PaddingReport, fix_for
from seqbatch._padded.device import to_device
from seqbatch._samples.structure import map_tensors, tensors_in


def check_padding(
    model: nn.Module,
    samples: Iterable[Any],
    *,
    collate_fn: Collate | None = None,
    forward: Callable[[Any], Any] | None = None,
) -> PaddingReport:
    """Find out whether padding or batch-mates change what `model` gives for a sample.

    It runs a few `samples` of different lengths alone and together, as `model(batch)` or
    `forward(batch)`, and then one batch at two widths in training mode. The report has `ok`, the
    largest `difference`, and the dotted name of the `module` at fault; it prints with the fix.
    The model and the random state are left as they were.

    >>> import torch
    >>> model = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.Conv1d(4, 4, 3, padding=1))
    >>> samples = [torch.randn(length, 2) for length in (9, 4)]
    >>> report = check_padding(model, samples, forward=lambda x: model(x.data.transpose(1, 2)))
    >>> report.ok, report.module
    (False, '1')
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is a {type(model).__name__}.")
    given, device = collate_fn or PadCollator(), next((p.device for p in model.parameters()), None)

    def collate(some: list[Any]) -> Any:
        return given(some) if device is None else to_device(given(some), device)

    with modes.left_as_found(model):
        samples = list(samples)
        alone = [collate([sample]) for sample in samples]
        if len({_size(batch) for batch in alone}) < 2:
            raise ValueError(
                "check_padding needs samples of different lengths, and a collate_fn that pads to "
                "the longest, or there is no padding to compare. Pass a short and a long one."
            )
        rows = [BatchRow(number, len(samples)) for number in range(len(samples))]
        cases = [
            Case(batch, batch, BatchRow(), row) for batch, row in zip(alone, rows, strict=True)
        ]
        comparison = Comparison(model, forward or model)
        outcome, in_training, note = (
            comparison.run(collate(samples), cases, modes.evaluate),
            False,
            "",
        )
        if outcome.module is None:
            second, note = _at_two_widths(model, comparison, collate, samples, alone)
            in_training = second.module is not None
            outcome = second if in_training else outcome
    at_fault = None if outcome.module is None else model.get_submodule(outcome.module)
    fix = "" if at_fault is None else fix_for(at_fault)
    return PaddingReport(
        outcome.module, outcome.difference, type(at_fault).__name__, fix, in_training, note
    )


def _size(batch: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))


def _at_two_widths(
    model: nn.Module, comparison: Comparison, collate: Collate, samples: list[Any], alone: list[Any]
) -> tuple[Outcome, str]:
    """The wide batch is collated with the longest sample, whose row is then taken out."""
    *others, longest = sorted(range(len(samples)), key=lambda number: _size(alone[number]))
    chosen = [number for number in others if _size(alone[number]) < _size(alone[longest])]
    chosen *= 2 if len(chosen) == 1 else 1  # batch norm after pooling needs two rows
    count, short = len(chosen), [samples[number] for number in chosen]
    narrow, wide = collate(short), collate([*short, samples[longest]])
    pairs = zip(tensors_in(narrow), tensors_in(wide), strict=False)
    if any(one.ndim and (len(one), len(other)) != (count, count + 1) for one, other in pairs):
        return Outcome(0), "it cannot widen a batch that is not padded and batch first"
    wide = map_tensors(wide, lambda tensor: tensor[:count] if tensor.ndim else tensor)
    rows = [BatchRow(row, count) for row in range(count)]
    cases = [
        Case(alone[number], narrow, row, row) for number, row in zip(chosen, rows, strict=True)
    ]
    try:
        with modes.on_copied_buffers(model):
            before, mode = modes.random_state(), modes.train_without_dropout
            comparison.record(narrow, mode)
            # What is still random, such as SpecAugment, would hide a leak.
            mode = mode if modes.random_state() == before else modes.train_only_batch_norm
            return comparison.run(wide, cases, mode), ""
    except Exception as error:  # the model has run, so this batch or mode is one that it refuses
        return Outcome(0), f"it cannot widen a batch for this model ({error!r:.200})"
