"""Change a trainer's methods and attributes, in a way that can be undone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

_ABSENT: Any = object()
_KEPT_AS = "_seqbatch_overrides"


class Overrides:
    """One call's changes. They undo an earlier call's, so that no loss is weighted twice."""

    def __init__(self, trainer: Any) -> None:
        if (earlier := vars(trainer).get(_KEPT_AS)) is not None:
            earlier._remove()
        setattr(trainer, _KEPT_AS, self)
        self._trainer = trainer
        self._ours: dict[str, Any] = {}
        self._replaced: dict[str, Any] = {}  # what the instance itself had

    def set(self, name: str, value: Any) -> None:
        own = vars(self._trainer)
        if name in own and name not in self._ours:
            self._replaced[name] = own[name]
        own[name] = value
        self._ours[name] = value

    def wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method as it is now, which may be the user's, and its arguments."""
        self.set(name, partial(self._call, wrapper, getattr(self._trainer, name)))

    def _call(self, wrapper: Any, inner: Any, /, *arguments: Any, **options: Any) -> Any:
        if self._ours:
            return wrapper(inner, *arguments, **options)
        return inner(*arguments, **options)  # removed, but still inside a wrapper of the user's

    def _remove(self) -> None:
        own = vars(self._trainer)
        for name, ours in self._ours.items():
            if own.get(name) is not ours:
                continue
            del own[name]
            if name in self._replaced:
                own[name] = self._replaced[name]
        self._ours.clear()


@contextmanager
def temporarily(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on the instance, and afterwards put back what it had."""
    own = vars(owner)
    with ExitStack() as undo:
        for name, value in attributes.items():
            if (was := own.get(name, _ABSENT)) is _ABSENT:
                undo.callback(own.pop, name, None)
            else:
                undo.callback(own.__setitem__, name, was)
            own[name] = value
        yield
