"""One call of a torch function on the batch, as a rule sees it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from seqbatch._nn.layers.padded.steps import Inexact, Steps
from seqbatch._nn.layers.padded.timeline import RefusalError
from seqbatch._nn.layers.padded.width import Guarded, Width, map_values

if TYPE_CHECKING:
    from seqbatch._nn.layers.padded.tracker import Tracker

_NOT_IN_PLACE = ("int", "iter", "index", "invert")


def parts_of(result: Any) -> list[Tensor]:
    """The tensors that a torch function has returned. torch.compile can trace this."""
    parts = result if isinstance(result, (tuple, list)) else [result]
    return [part for part in parts if isinstance(part, Tensor)]


def plain(value: Any) -> Any:
    if isinstance(value, (Steps, Inexact)):  # torch.compile cannot trace a union of classes
        return value.data
    return value.size if isinstance(value, Guarded) else value


class Operation:
    """Each tracked tensor in `args` and `kwargs` has been replaced by its `Steps`."""

    def __init__(self, run: "Tracker", function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.run = run
        self.function = function
        self._full_name = f"{function.__name__}"  # in this form, torch.compile sees a constant
        if self._full_name == "__get__":  # of a property
            self._full_name = function.__self__.__name__
        self.name = self._full_name.strip("_")  # so `add` for `add_` and `__add__` too
        self.args = args
        self.kwargs = kwargs
        self.values: list[Any] = []
        map_values((args, kwargs), self.values.append)

    def writes(self) -> bool:
        """Whether it changes its first argument in place."""
        name = self._full_name
        if not name.startswith("__"):
            return name.endswith("_") or self.kwargs.get("inplace") is True
        return name.startswith(("__set", "__i")) and self.name not in _NOT_IN_PLACE

    def all_of(self, kind: type) -> list[Any]:
        return [value for value in self.values if isinstance(value, kind)]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def input(self) -> Steps:
        """The first argument, of a function whose others must not come from the batch."""
        first = self.argument(0, "input")
        if not isinstance(first, Steps) or len(self.all_of(Steps)) > 1 or self.all_of(Width):
            raise RefusalError("may take only its first argument from the batch.")
        return first

    def call(self, change: Callable[[Any], Any] = plain) -> Any:
        return self.function(*map_values(self.args, change), **map_values(self.kwargs, change))

    def call_on(self, data: Tensor) -> Any:
        """With `data` in the place of the input."""
        return self.call(lambda value: data if isinstance(value, Steps) else plain(value))

    def track_all(self, result: Any, like: Steps) -> Any:
        """Each tensor of `result` has the axes and the padding of `like`."""
        for part in parts_of(result):
            self.run.track(like.with_data(part, like.is_zero))
        return result
