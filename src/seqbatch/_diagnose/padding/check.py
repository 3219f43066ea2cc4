"""`check_padding`."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from seqbatch._base.messages import add_to
from seqbatch._batch.collate.collator import Collate, PadCollator
from seqbatch._batch.padded.device import to_device
from seqbatch._diagnose.padding.comparison import Case, Comparison
from seqbatch._diagnose.padding.cure import cure_for
from seqbatch._diagnose.padding.real_parts import BatchRow, find_rows, size_of
from seqbatch._diagnose.padding.report import PaddingReport, fix_for
from seqbatch._diagnose.padding.training import check_training
from seqbatch._nn import modes

Forward = Callable[[Any], Any]


def check_padding(
    model: nn.Module,
    samples: Iterable[Any],
    *,
    collate_fn: Collate | None = None,
    forward: Callable[[Any], Any] | None = None,
) -> PaddingReport:
    """Find out whether padding, or the other samples in a batch, change a sample's output.

    It runs the samples alone and together, and then one batch at two widths in training mode. It
    allows for rounding errors, also in half precision. The model, the random state and the settings
    for TF32 are left as they were.

    Args:
        model: the module, on any device.
        samples: a few samples of different lengths. If the model needs them sorted, sort them.
        collate_fn: a collator that pads to the longest sample. It may sort the samples, put time
            first, and add lengths. The default is `PadCollator()`.
        forward: a function of the batch that gives results with a row for each sample. The default
            is `model(batch)`.

    Returns:
        A report. `ok` is true if the whole check ran and found no leak. If a part could not run,
            `complete` is false, and the printed report says why. `difference` is the largest change
            in an output. `module` is the dotted name of the layer where a leak starts, "" for the
            model's own code, or None. A printed leak ends with a call of `run_layers` that has
            passed the check, or else with advice for that layer.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.Conv1d(4, 4, 3, padding=1))
        >>> samples = [torch.randn(length, 2) for length in (9, 4)]
        >>> report = check_padding(model, samples, forward=lambda x: model(x.data.transpose(1, 2)))
        >>> report.ok, report.module
        (False, '1')
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is a {type(model).__name__}.")
    given = collate_fn or PadCollator()
    device = next((weight.device for weight in model.parameters()), None)

    def collate(some: list[Any]) -> Any:
        batch = given(list(some))  # it may sort its list in place
        return batch if device is None else to_device(batch, device)

    with modes.left_as_found(model):
        samples = list(samples)
        alone = [collate([sample]) for sample in samples]
        if len({size_of(batch) for batch in alone}) < 2:
            raise ValueError(
                "check_padding needs samples of different lengths, and a collate_fn that pads to "
                "the longest, or there is no padding to compare. Pass a short and a long one."
            )
        check = partial(_check, model, collate, samples, alone)
        _require_a_call(model, forward or model, alone[0])
        report = check(forward or model)
        if report.module is None:
            return report
        at_fault = model.get_submodule(report.module)
        fix = _tried_cure(model.eval(), forward or model, collate(samples), check)
    return replace(report, _kind=type(at_fault).__name__, _fix=fix or fix_for(at_fault))


def _require_a_call(model: nn.Module, forward: Forward, batch: Any) -> None:
    try:
        Comparison(model, forward).record(batch, modes.evaluate)
    except Exception as error:
        add_to(
            error,
            f"check_padding gives the model a whole batch, which is a {type(batch).__name__}. "
            "Pass forward=, a function of such a batch, as in lambda batch: model(batch.data).",
        )
        raise


def _check(
    model: nn.Module, collate: Collate, samples: list[Any], alone: list[Any], forward: Forward
) -> PaddingReport:
    comparison = Comparison(model, forward)
    report = _check_evaluation(comparison, collate(samples), alone)
    if report.module is not None:
        return report
    second = check_training(comparison, collate, samples, alone)
    if second.module is not None:
        return second
    return replace(report, _why_untrained=second._why_untrained)


def _tried_cure(
    model: nn.Module, forward: Forward, batch: Any, check: Callable[[Forward], PaddingReport]
) -> str | None:
    with suppress(Exception):  # as from a model that takes a Padded, where it would get a tensor
        cure = cure_for(model, forward, batch)
        if cure is not None and check(cure.make).module is None:
            return f"Call the model like this, which passes the check:\n    {cure.code}"
    return None


def _check_evaluation(comparison: Comparison, batch: Any, alone: list[Any]) -> PaddingReport:
    """Each sample alone against its row. If those were sorted, the model may have undone that."""
    reports = []
    as_given = tuple(BatchRow(number, len(alone)) for number in range(len(alone)))
    for rows in dict.fromkeys([tuple(find_rows(batch, alone)), as_given]):
        cases = [Case(one, one, BatchRow(), row) for one, row in zip(alone, rows, strict=True)]
        reports.append(comparison.run(batch, cases, modes.evaluate))
        if reports[-1].module is None:
            return reports[-1]
    return min(reports, key=lambda report: report.difference)
