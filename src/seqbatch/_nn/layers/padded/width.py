"""The size of a time axis, as a model's own code gets it."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from seqbatch._nn.layers.padded.timeline import Timeline


def _refused(*_: Any) -> NoReturn:
    raise ValueError(
        "A module under run_layers computes with the size of a time axis, as in x / x.shape[-1]. "
        "That is the padded width, where each row alone has its own length. It may only size a "
        "tensor or slice a table. After run_layers, use the result's lengths."
    )


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[["Width", Any], bool]:
    def for_every_row(width: "Width", other: Any) -> bool:
        if isinstance(other, Width):
            return bool(compare(width.size, other.size))
        answer = bool(compare(width.size, other))
        lengths = width.timeline.lengths[:, width.column]
        if (compare(lengths[lengths > 0], other) != answer).any():
            _refused()
        return answer

    return for_every_row


class Width:
    """It serves as a size or an index. It is no `int`, as arithmetic on one cannot be noticed."""

    def __init__(self, timeline: Timeline, column: int) -> None:
        self.timeline = timeline
        self.column = column
        self.size = timeline.mask.shape[1 + column]

    def __index__(self) -> int:
        return self.size

    def __eq__(self, other: object) -> bool:
        return self.size == (other.size if isinstance(other, Width) else other)

    def __hash__(self) -> int:
        return hash(self.size)

    def __repr__(self) -> str:
        return repr(self.size)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (self.size,)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        """With this, torch takes it for a number too. The tracker sees the call first."""
        _refused()

    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)
    __int__ = __float__ = __neg__ = __divmod__ = __rdivmod__ = _refused
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refused
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refused
