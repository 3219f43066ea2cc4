"""The number of samples, as a model's own code gets it. For each row alone, it is 1."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import SymInt

from seqbatch._frameworks.torch_graphs import example_size
from seqbatch._nn.layers.padded.width import Guarded

if TYPE_CHECKING:
    from seqbatch._nn.layers.padded.tracker import Tracker

AS_VALUE = "takes the number of samples as a value, where each sample alone has 1."


def count_of(run: "Tracker", size: int, alone: int = 1) -> "Count | int":
    return size if size == alone else Count(run, size, alone)


def _calculation(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    """It is done for the batch and for a row alone. Only whole numbers may then differ."""

    def for_both(count: "Count", other: Any) -> Any:
        if isinstance(other, Count) and other.run is count.run and not count.run.is_over:
            pairs = [(count.size, other.size), (count.alone, other.alone)]
        elif type(other) in (int, bool, float) and not count.run.is_over:
            pairs = [(count.size, other), (count.alone, other)]
        elif isinstance(other, Guarded) and other.run.is_over:
            return for_both(count, other.size)
        else:
            pairs = [(int(count), other)]
        answers = [function(*pair[::-1] if is_reflected else pair) for pair in pairs]
        if all(type(answer) in (int, SymInt) for answer in answers):
            return count_of(count.run, answers[0], answers[-1])
        if len(answers) > 1 and answers[0] != answers[1]:
            count.refuse()
        return answers[0]

    return for_both


class Count(Guarded):
    """It serves as a size. It is no `int`, as `1.0 / count` could then not be noticed.

    It has no `__torch_function__`, with which torch would reject `zeros(count, 4)`.
    """

    def __init__(self, run: "Tracker", size: int, alone: int) -> None:
        self.run = run
        self.size = size
        self.alone = alone

    def refuse(self) -> None:
        if not self.run.is_over:
            self.run.fail(self.run.refusal("The code", AS_VALUE))

    def __index__(self) -> int:
        if not self.run.is_over:
            # torch asks this of an argument, and then goes on to the tracker. `range` does not.
            self.run.doubt = self.run.refusal("The code", AS_VALUE)
        return example_size(self.size)

    def __int__(self) -> int:
        self.refuse()
        return int(self.size)

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    __eq__ = _calculation(operator.eq)
    __ne__ = _calculation(operator.ne)
    __lt__ = _calculation(operator.lt)
    __le__ = _calculation(operator.le)
    __gt__ = _calculation(operator.gt)
    __ge__ = _calculation(operator.ge)
    __add__ = _calculation(operator.add)
    __sub__ = _calculation(operator.sub)
    __mul__ = _calculation(operator.mul)
    __truediv__ = _calculation(operator.truediv)
    __floordiv__ = _calculation(operator.floordiv)
    __mod__ = _calculation(operator.mod)
    __pow__ = _calculation(operator.pow)
    __radd__ = _calculation(operator.add, is_reflected=True)
    __rsub__ = _calculation(operator.sub, is_reflected=True)
    __rmul__ = _calculation(operator.mul, is_reflected=True)
    __rtruediv__ = _calculation(operator.truediv, is_reflected=True)
    __rfloordiv__ = _calculation(operator.floordiv, is_reflected=True)
    __rmod__ = _calculation(operator.mod, is_reflected=True)
    __rpow__ = _calculation(operator.pow, is_reflected=True)
