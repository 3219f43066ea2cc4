"""Errors that teach, for a `Padded` that is used as if it were a tensor."""

from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor

from seqbatch._base.messages import warn

_ADVICE = (
    "A Padded is a tuple of .data, .lengths and .mask, not a tensor. Use its .data, and "
    "padded.with_data(result) to keep the lengths; or get plain tensors from "
    'PadCollator(output="tensor"). An nn.LSTM, GRU or RNN takes it after speed_up_rnns(model).'
)


class NotATensorError(TypeError, AttributeError):
    """Both kinds, as torch raises either for an argument that is no tensor."""


def _refuse(what: str) -> NoReturn:
    raise NotATensorError(f"{what} got a Padded. {_ADVICE}")


def _operator(symbol: str) -> Any:
    return lambda *_: _refuse(f"The operator {symbol}")


class NotATensor:
    """Whatever works on a tuple still does."""

    __slots__ = ()

    if not TYPE_CHECKING:  # a type checker should go on flagging all of these

        def __getattr__(self, name: str) -> NoReturn:
            hint = f" {_ADVICE}" if hasattr(Tensor, name) else ""
            raise AttributeError(f"'Padded' object has no attribute {name!r}.{hint}")

        @classmethod
        def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
            _refuse(getattr(function, "__name__", "A torch function"))

        def __getitem__(self, index: Any) -> Any:
            if isinstance(index, tuple | list):
                _refuse("Indexing by axes")
            return super().__getitem__(index)

        def __add__(self, other: Any) -> Any:
            if not isinstance(other, tuple):
                _refuse("The operator +")
            if isinstance(other, NotATensor):
                warn(f"+ joins two Padded as tuples, and adds no values. {_ADVICE}")
            return tuple(self) + tuple(other)

        def __radd__(self, other: Any) -> Any:
            return NotImplemented if isinstance(other, tuple) else _refuse("The operator +")

        def __mul__(self, other: Any) -> Any:
            try:
                repeated = tuple.__mul__(self, other)
            except TypeError:
                _refuse("The operator *")
            warn(f"* repeats a Padded as a tuple, and multiplies no values. {_ADVICE}")
            return repeated

        __rmul__ = __mul__
        __sub__ = __rsub__ = __neg__ = _operator("-")
        __truediv__ = __rtruediv__ = _operator("/")
        __matmul__ = __rmatmul__ = _operator("@")
        __pow__ = _operator("**")
