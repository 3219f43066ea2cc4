"""Check training mode, where batch norm mixes samples by design, but should not see the padding."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from seqbatch._base.random_state import random_state
from seqbatch._batch.collate.collator import Collate
from seqbatch._diagnose.padding.comparison import Case, Comparison
from seqbatch._diagnose.padding.real_parts import find_rows, size_of
from seqbatch._diagnose.padding.report import PaddingReport
from seqbatch._nn import modes
from seqbatch._samples.structure import CONTAINERS, children, kind_in_batch, rebuild

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def check_training(
    comparison: Comparison, collate: Collate, samples: list[Any], alone: list[Any]
) -> PaddingReport:
    """One batch at two widths. If that cannot be run, the report says why."""
    sizes = [size_of(batch) for batch in alone]
    longest = sizes.index(max(sizes))
    # In the order that was given, which may be the one that the model needs.
    short = [number for number, size in enumerate(sizes) if size < sizes[longest]]
    if len(short) == 1:
        short *= 2  # batch norm after pooling needs two rows
    everyone = sorted([*short, longest])
    try:
        narrow = collate([samples[number] for number in short])
        wide = collate([samples[number] for number in everyone])
        cases = _cases(narrow, [alone[number] for number in short])
        wide_rows = find_rows(wide, [alone[number] for number in everyone])
        del wide_rows[everyone.index(longest)]
        pairs = sorted(zip(cases, wide_rows, strict=True), key=lambda pair: pair[0].row.number)
        wide = _widened(narrow, wide, alone[longest], [row.number for _, row in pairs])
        with modes.on_copied_buffers(comparison.model):
            mode = _least_random_mode(comparison, narrow)
            report = comparison.run(wide, cases, mode)
            if not report.module:  # also where the leak could not be followed to its layer
                report = _widen_inside(comparison, collate(samples), alone, mode) or report
    except Exception as error:  # the model has run, so this batch or mode is one that it refuses
        why = f"the check cannot widen a batch with more padding for this model ({error!r:.200})"
        return PaddingReport(None, 0, _why_untrained=why)
    if report.module is None and size_of(wide) <= size_of(narrow):
        return replace(report, _why_untrained="the check cannot widen a batch that is not padded")
    return replace(report, _in_training=True)


def _cases(batch: Any, alone: list[Any]) -> list[Case]:
    """Each sample should get what it gets in `batch`, and in the same row."""
    rows = find_rows(batch, alone)
    return [Case(one, batch, row, row) for one, row in zip(alone, rows, strict=True)]


def _widened(narrow: Any, wide: Any, longest: Any, rows: list[int]) -> Any:
    """`wide` with only those `rows`, which are the samples of `narrow` in its order.

    `wide` has one sample more, and `longest` is that sample's batch.
    """
    count = len(rows)
    if isinstance(wide, PackedSequence):
        return narrow
    if isinstance(wide, Tensor):
        sizes = list(zip(longest.shape, narrow.shape, wide.shape, strict=False))
        if (1, count, count + 1) in sizes:
            axis = sizes.index((1, count, count + 1))
            return wide.index_select(axis, torch.tensor(rows, device=wide.device))
        return narrow if wide.ndim else wide  # joined end to end, or one number for the batch
    if isinstance(wide, list | tuple) and len(wide) != len(narrow):  # an entry for each sample
        return narrow
    kind = kind_in_batch(wide, ())
    if kind not in CONTAINERS:
        return narrow if hasattr(wide, "__len__") else wide
    of_narrow = children(narrow, kind)
    of_longest = children(longest, kind)
    fields = {
        name: _widened(of_narrow[name], field, of_longest[name], rows)
        for name, field in children(wide, kind).items()
    }
    return rebuild(wide, kind, fields)


def _least_random_mode(comparison: Comparison, batch: Any) -> modes.Mode:
    """What is random even without dropout, such as SpecAugment, would hide a leak."""
    before = random_state(comparison.model)
    comparison.record(batch, modes.train_without_dropout)
    is_random = random_state(comparison.model) != before
    return modes.train_only_batch_norm if is_random else modes.train_without_dropout


def _widen_inside(
    comparison: Comparison, batch: Any, alone: list[Any], mode: modes.Mode
) -> PaddingReport | None:
    """A leak in a batch norm whose padding the model has made anew, as by `pad_packed_sequence`.

    A wider batch does not reach that, so the layer is given more padding of its own.
    """
    norms = _norms_over_padding(comparison, batch, alone, mode)
    if not norms:
        return None

    def with_more_padding(norm: Any, args: tuple[Tensor], _: Tensor) -> Tensor:
        return _over_everything(norm, torch.cat([args[0], torch.zeros_like(args[0])])).chunk(2)[0]

    def forward(given: tuple[Any, bool]) -> Any:
        batch, is_wide = given
        with _hooked(norms if is_wide else [], with_more_padding):
            return comparison.forward(batch)

    cases = _cases((batch, False), [(one, False) for one in alone])
    report = Comparison(comparison.model, forward).run((batch, True), cases, mode)
    if report.module is None:
        return None
    names = {module: name for name, module in comparison.model.named_modules()}
    return replace(report, module=names[norms[0]])


def _norms_over_padding(
    comparison: Comparison, batch: Any, alone: list[Any], mode: modes.Mode
) -> list[nn.Module]:
    """The batch norms that get more values from the batch than from its samples, and use all."""
    norms = [module for module in comparison.model.modules() if isinstance(module, _BATCH_NORMS)]
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def keep(norm: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if len(args) == 1 and isinstance(args[0], Tensor) and isinstance(output, Tensor):
            calls.append((norm, args[0].clone(), output.clone()))

    extra: Counter[nn.Module] = Counter()
    with _hooked(norms, keep):
        for one in alone if norms else []:
            comparison.record(one, modes.evaluate)
        for norm, given, _ in calls:
            extra[norm] -= given.numel()
        calls.clear()
        comparison.record(batch, mode)
    for norm, given, _ in calls:
        extra[norm] += given.numel()
    return [
        norm
        for norm, given, output in calls
        if extra[norm] > 0 and torch.equal(output, _over_everything(norm, given))
    ]


def _over_everything(norm: Any, data: Tensor) -> Tensor:
    return functional.batch_norm(data, None, None, norm.weight, norm.bias, True, 0, norm.eps)


def _hooked(modules: list[Any], hook: Callable[..., Any]) -> ExitStack:
    hooks = ExitStack()
    for module in set(modules):
        hooks.enter_context(module.register_forward_hook(hook))
    return hooks
