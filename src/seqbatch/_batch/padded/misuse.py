"""Errors that teach, for a `Padded` that is used as if it were a tensor."""

from numbers import Number
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor

from seqbatch._frameworks.callers import user_asks_for_len

_ADVICE = """A Padded is a tuple of .data, .lengths and .mask, not a tensor.
- To run a model on it, call run_layers(model, padded). An nn.LSTM, GRU or RNN takes one through
  run_rnn, or after speed_up_rnns(model).
- For a loss, wrap it in UnbiasedLoss, and pass the Padded as the target.
- To move its time axis, call padded.transpose(1, 2).
- For other work, use its .data, in which .mask marks the real steps. padded.with_data(result) keeps
  the lengths.
- To get plain tensors, use PadCollator(output="tensor"), or for transformers hf.TokenCollator."""


class NotATensorError(TypeError, AttributeError):
    """Both kinds, as torch raises either for an argument that is no tensor."""


def _refuse(what: str) -> NoReturn:
    raise NotATensorError(f"{what} got a Padded. {_ADVICE}")


def _refused(what: str) -> Any:
    return lambda *_: _refuse(what)


def _operator(symbol: str) -> Any:
    return _refused(f"The operator {symbol}")


def _refused_for_numbers(name: str, what: str) -> Any:
    """The tuple's own method stays for questions such as `batch == None` or `"loss" in batch`."""

    def method(self: Any, other: Any) -> Any:
        is_sequence = isinstance(other, list | tuple) and other
        if is_sequence or isinstance(other, Number) or hasattr(other, "__array__"):
            _refuse(what)
        return getattr(tuple, name)(self, other)

    return method


class NotATensor:
    """It unpacks as a tuple does, and refuses what a tuple and a tensor would answer differently.

    Its parts can still be had by a loop or a plain index, as that is how a batch is rebuilt.
    """

    __slots__ = ()

    if not TYPE_CHECKING:  # a type checker should go on flagging all of these

        def __getattr__(self, name: str) -> NoReturn:
            if name == "__array_struct__":  # NumPy asks, and would wrap what has no `len` whole
                raise TypeError(f"NumPy got a Padded. {_ADVICE}")
            hint = f" {_ADVICE}" if hasattr(Tensor, name) else ""
            raise AttributeError(f"'Padded' object has no attribute {name!r}.{hint}")

        @classmethod
        def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
            _refuse(getattr(function, "__name__", "A torch function"))

        def __getitem__(self, index: Any) -> Any:
            if type(index) not in (int, slice):
                _refuse(f"Indexing by a {type(index).__name__}")
            return super().__getitem__(index)

        def __len__(self) -> int:
            # `list(padded)` asks too, and carries on after a TypeError.
            if user_asks_for_len():
                raise NotATensorError(
                    "len of a Padded would count its three parts: .data, .lengths and .mask. Use "
                    "len(padded.data) for its samples, or padded.lengths.sum() for its real steps."
                )
            return 3

        def __bool__(self) -> bool:
            return True

        __array_ufunc__ = None  # so that an array's operators leave the answer to those below
        __hash__ = object.__hash__  # by identity, as a tensor's, so that no dict needs ==
        __eq__ = _refused_for_numbers("__eq__", "The operator ==")
        __ne__ = _refused_for_numbers("__ne__", "The operator !=")
        __contains__ = _refused_for_numbers("__contains__", "The operator in")
        count = index = property(lambda _: _refused("A search"), doc="A tuple's, and refused.")
        __reversed__ = _refused("reversed")
        __lt__ = __gt__ = __le__ = __ge__ = _refused("A comparison")
        __add__ = __radd__ = _operator("+")
        __mul__ = __rmul__ = _operator("*")
        __sub__ = __rsub__ = __neg__ = _operator("-")
        __truediv__ = __rtruediv__ = _operator("/")
        __matmul__ = __rmatmul__ = _operator("@")
        __pow__ = _operator("**")
