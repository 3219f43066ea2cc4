"""Errors that teach, for a `Padded` that is used as if it were a tensor."""

from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor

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
    """It unpacks and indexes as a tuple does, but has none of a tuple's arithmetic."""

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

        __add__ = __radd__ = _operator("+")
        __mul__ = __rmul__ = _operator("*")
        __sub__ = __rsub__ = __neg__ = _operator("-")
        __truediv__ = __rtruediv__ = _operator("/")
        __matmul__ = __rmatmul__ = _operator("@")
        __pow__ = _operator("**")
