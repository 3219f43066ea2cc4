"""Follow a difference from the module that makes it to the model's output.

Not every difference matters: an LSTM's final state may go unused. So each tensor that is computed
from a module's wrong output carries that module's mark, and the marks on the output are the answer.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from seqbatch._diagnose.padding.real_parts import BatchRow, Part, compare, real_parts
from seqbatch._nn.rounding import is_half_precision
from seqbatch._samples.structure import tensors_in

# A module's name, which call of it, and whether that has returned.
HookPoint = tuple[str, int, bool]
Mark = tuple[int, str]  # the earlier the lower, and the module's name
OUTPUT: HookPoint = ("", -1, True)  # of the whole run


@contextmanager
def watching(model: nn.Module, see: Callable[[HookPoint, Any], None]) -> Iterator[None]:
    calls: Counter[tuple[str, bool]] = Counter()

    def hook(name: str, has_returned: bool) -> Callable[..., None]:
        def tell(_: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
            calls[name, has_returned] += 1
            point = name, calls[name, has_returned], has_returned
            see(point, output if has_returned else (args, kwargs))

        return tell

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(
                module.register_forward_pre_hook(hook(name, False), with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(hook(name, True), with_kwargs=True))
        yield


@dataclass(frozen=True)
class Expected:
    """What one sample should give at each moment, and by how much that may be missed."""

    alone: dict[HookPoint, Any]
    reference: dict[HookPoint, Any]
    noisy: list[dict[HookPoint, Any]]
    row: BatchRow  # the sample's, in the last two

    def gaps(
        self, point: HookPoint, value: Any, row: BatchRow
    ) -> Iterator[tuple[Part, float, bool]]:
        """Each tensor of `value` that can be compared, its difference, and if that is wrong."""
        alone = self.alone.get(point)
        wanted = real_parts(self.reference.get(point), alone, self.row)
        noisy = [real_parts(run.get(point), alone, self.row) for run in self.noisy]
        for path, part in real_parts(value, alone, row).items():
            if path in wanted:
                moved = [run[path] for run in noisy if path in run]
                yield part, *compare(part, wanted[path], moved)


class Marks(TorchFunctionMode):
    def __init__(self, expected: Expected, row: BatchRow) -> None:
        super().__init__()
        self._expected = expected
        self._row = row
        self._marks: Any = WeakIdKeyDictionary()
        self._inputs: list[tuple[bool, Mark | None]] = []  # of open calls: if they differ; marks
        self._count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._marks and (mark := self.first((args, kwargs))):
            self._mark(args[0] if func is Tensor.__setitem__ else result, mark)
        return result

    def first(self, value: Any) -> Mark | None:
        marks: Iterator[Mark] = filter(None, map(self._marks.get, tensors_in(value)))
        return min(marks, default=None)

    def _mark(self, value: Any, mark: Mark) -> None:
        for tensor in tensors_in(value):
            self._marks.setdefault(tensor, mark)

    def see(self, point: HookPoint, value: Any) -> None:
        name, _, has_returned = point
        wrong = []
        for part, gap, is_wrong in self._expected.gaps(point, value, self._row):
            is_pooled = part.crops[0].numel() * self._row.of == part.source.numel()
            may_be_hidden = gap and is_pooled and is_half_precision(part.source)  # by a mean
            if is_wrong:
                wrong.append(part.source)
            elif not may_be_hidden:
                self._marks.pop(part.source, None)
        if not has_returned:
            self._inputs.append((bool(wrong), self.first(value)))
        elif point != OUTPUT:
            inputs_differ, mark = self._inputs.pop()
            self._count += 1
            if mark or not inputs_differ:
                self._mark(wrong, mark if mark and inputs_differ else (self._count, name))
