"""Run a model on two batches that hold the same samples, and compare what each sample gets."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from seqbatch._diagnose.padding.blame import OUTPUT, Expected, HookPoint, Marks, watching
from seqbatch._diagnose.padding.real_parts import BatchRow, Part, all_parts
from seqbatch._diagnose.padding.report import PaddingReport
from seqbatch._nn.modes import Mode, evaluate
from seqbatch._nn.rounding import NOISY_RUNS, is_half_precision, noisy_layers, with_noise
from seqbatch._samples.structure import FieldPath, field_name, map_tensors


@dataclass(frozen=True)
class Case:
    """One sample: alone, in a batch that is taken to be right, and its row in the tested one."""

    alone: Any
    reference: Any
    reference_row: BatchRow
    row: BatchRow


@dataclass(frozen=True)
class Comparison:
    model: nn.Module
    forward: Callable[[Any], Any]

    def run(self, batch: Any, cases: list[Case], mode: Mode) -> PaddingReport:
        output = self.record(batch, mode)[OUTPUT]
        found = []
        parts = defaultdict(list)
        for case, expected in zip(cases, self._expected(cases, mode), strict=True):
            for part, gap, is_wrong in expected.gaps(OUTPUT, output, case.row):
                found.append((is_wrong, gap, is_half_precision(part.source), case))
            for path, part in all_parts(output, expected.alone[OUTPUT], case.row):
                parts[path].append(part)
        is_wrong, gap, is_half, worst = max(
            found, key=lambda one: one[:2], default=(False, 0, False, cases[0])
        )
        if is_wrong:
            return PaddingReport(self._blame(batch, worst, mode) or "", gap)
        uncompared = _uncompared(parts)
        module = None
        # In half precision, a mean can shrink a real leak to the size of a rounding error.
        if gap and (is_half or any(map(is_half_precision, self.model.parameters()))):
            module = self._blame(batch, worst, mode) or None
        return PaddingReport(module, gap, _uncompared=uncompared)

    def record(
        self, batch: Any, mode: Mode, inside: bool = False, noise: int | None = None
    ) -> dict[HookPoint, Any]:
        """The output, and with `inside` each module's values. `noise` numbers a noisy run."""
        seen: dict[HookPoint, Any] = {}

        def see(point: HookPoint, value: Any) -> None:
            seen[point] = map_tensors(value, Tensor.clone)  # later layers may work in place

        with ExitStack() as hooks:
            if noise is not None:
                batch = with_noise(batch, noise)
                hooks.enter_context(noisy_layers(self.model, noise))
            if inside:
                hooks.enter_context(watching(self.model, see))
            see(OUTPUT, self._call(batch, mode))
        return seen

    def _call(self, batch: Any, mode: Mode) -> Any:
        mode(self.model)
        return self.forward(map_tensors(batch, Tensor.clone))

    def _expected(self, cases: list[Case], mode: Mode, inside: bool = False) -> Iterator[Expected]:
        for number, case in enumerate(cases):
            if not number or case.reference is not cases[number - 1].reference:
                reference = self.record(case.reference, mode, inside)
                noisy = [self.record(case.reference, mode, inside, n) for n in range(NOISY_RUNS)]
            is_alone = case.alone is case.reference
            alone = reference if is_alone else self.record(case.alone, evaluate, inside)
            yield Expected(alone, reference, noisy, case.reference_row)

    def _blame(self, batch: Any, case: Case, mode: Mode) -> str | None:
        marks = Marks(next(self._expected([case], mode, inside=True)), case.row)
        with watching(self.model, marks.see), marks:
            output = self._call(batch, mode)
        marks.see(OUTPUT, output)
        mark = marks.first(output)
        return mark[1] if mark else None


def _uncompared(parts: dict[FieldPath, list[Part]]) -> tuple[str, ...]:
    """The outputs that could show no leak, given each sample's part of them. Raises if all are."""
    # One number, such as a loss, belongs to no sample. Integers beside floats are lengths or such.
    outputs = {path: each for path, each in parts.items() if each[0].source.ndim}
    floats = {path: each for path, each in outputs.items() if each[0].source.is_floating_point()}
    problems = []
    has_values = False
    for path, each in (floats or outputs).items():
        name = f"output {field_name(path)!r}" if path else "the output"
        crops = [crop for part in each for crop in part.crops]
        if not crops:
            problems.append(f"{name} has no axis for the samples")
        elif not any(crop.isfinite().any() for crop in crops):
            problems.append(f"{name} has no finite value")
        else:
            has_values = True
            if not any(crop.any() for crop in crops):
                problems.append(f"{name} is all zeros")
    if not has_values:
        raise ValueError(
            f"check_padding has nothing to compare: {'; '.join(problems) or 'there is no output'}. "
            "Pass forward=, a function of the batch that returns finite results with a row for "
            "each sample, like logits, and not flattened steps or a mean loss."
        )
    return tuple(problems)
