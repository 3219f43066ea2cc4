"""The size of a time axis, as a model's own code gets it. Each row alone has its own."""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from seqbatch._batch.padded.axes import length_list
from seqbatch._frameworks.torch_graphs import is_in_graph
from seqbatch._nn.layers.padded.timeline import Timeline, refuse_rows

if TYPE_CHECKING:
    from seqbatch._nn.layers.padded.tracker import Tracker

AS_NUMBER = "takes the padded width as a number, where each row has its own length."


def _arithmetic(name: str) -> Callable[..., Any]:
    def on_the_size(width: "Width", *others: Any) -> Any:
        if not width.run.is_over:
            width.run.fail(width.run.refusal("The code", AS_NUMBER))
        return getattr(operator, name)(width.size, *others)

    return on_the_size


def _reflected(name: str) -> Callable[..., Any]:
    return lambda width, other: getattr(operator, name)(other, int(width))


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def for_every_row(width: Any, other: Any) -> Any:
        if isinstance(other, Guarded) and not isinstance(other, _Size):
            other = int(other)
        sizes = width.size, other.size if isinstance(other, _Size) else other
        if width.run.is_over or not isinstance(other, _Size | int | float):
            return NotImplemented if hasattr(other, "shape") else compare(*sizes)
        is_live = isinstance(other, _Size) and other.run is width.run
        if is_in_graph():  # the width gives the answer, and each call checks that its rows agree
            answer = bool(compare(*sizes))
            of_rows = compare(width.lengths, cast(_Size, other).lengths if is_live else sizes[1])
            refuse_rows((of_rows != answer) & (width.lengths > 0), AS_NUMBER)
            return answer
        others = cast(_Size, other).values if is_live else [sizes[1]] * len(width.values)
        pairs = zip(width.values, others, strict=True)
        answers = {compare(own, theirs) for own, theirs in pairs if own}
        if len(answers) > 1:
            width.run.fail(width.run.refusal("A comparison", AS_NUMBER))
        return answers.pop() if answers else compare(*sizes)

    return for_every_row


class _Number:
    """A size of the batch that a row alone does not have."""

    run: "Tracker"
    size: int

    def __repr__(self) -> str:
        return repr(self.size)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (self.size,)

    def __format__(self, form: str) -> str:
        return format(self.size, form)


class Guarded(_Number):
    """One that is no `int`, so that each use of it is seen."""

    __int__: Callable[..., int]

    def __float__(self) -> float:
        return float(int(self))


class _Size(_Number):
    """A comparison is answered if all rows agree. After the run, it is the padded width."""

    def __init__(self, run: "Tracker", timeline: Timeline, column: int) -> None:
        self.run = run
        self.timeline = timeline
        self.lengths = timeline.lengths[:, column]
        self.values = [] if is_in_graph() else length_list(self.lengths)
        self.size = timeline.mask.shape[1 + column]

    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)


class WidthInHook(_Size, int):
    """A hook may only be looking, so it gets an `int`. The tracker distrusts what it then makes."""

    def __new__(cls, _: "Tracker", timeline: Timeline, column: int) -> "WidthInHook":
        return int.__new__(cls, timeline.mask.shape[1 + column])

    __hash__ = int.__hash__


class Width(_Size, Guarded):
    """It serves as a size or an index. It is no `int`, as arithmetic on one cannot be noticed."""

    def __index__(self) -> int:
        if not self.run.is_over:
            # torch asks this of an argument too, and goes on to the tracker if it is refused.
            self.run.doubt = self.run.refusal("The code", AS_NUMBER)
            raise self.run.doubt
        return self.size

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """With this, torch takes it for a number too. During a run, the tracker comes first."""

        def number(value: Any) -> Any:
            return int(value) if isinstance(value, Width) else value

        args, kwargs = map_values((args, kwargs or {}), number)
        return function(*args, **kwargs)

    def __bool__(self) -> bool:
        return True

    __int__ = __hash__ = _arithmetic("index")
    __neg__ = _arithmetic("neg")
    __add__ = _arithmetic("add")
    __sub__ = _arithmetic("sub")
    __mul__ = _arithmetic("mul")
    __truediv__ = _arithmetic("truediv")
    __floordiv__ = _arithmetic("floordiv")
    __mod__ = _arithmetic("mod")
    __pow__ = _arithmetic("pow")
    __radd__ = _reflected("add")
    __rsub__ = _reflected("sub")
    __rmul__ = _reflected("mul")
    __rtruediv__ = _reflected("truediv")
    __rfloordiv__ = _reflected("floordiv")
    __rmod__ = _reflected("mod")
    __rpow__ = _reflected("pow")


class Shape(tuple[Any, ...]):
    """A `torch.Size` cannot hold what is `Guarded`."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if isinstance(index, slice) else found

    def numel(self) -> Any:
        return math.prod(self)


def map_values(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same tuples, lists, dicts and slices, around changed values."""
    if type(value) in (tuple, Shape):
        return tuple([map_values(item, change) for item in value])
    if type(value) is list:
        return [map_values(item, change) for item in value]
    if type(value) is dict:
        return {name: map_values(item, change) for name, item in value.items()}
    if type(value) is slice:
        return slice(change(value.start), change(value.stop), change(value.step))
    return change(value)
