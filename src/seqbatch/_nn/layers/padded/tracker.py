"""Follow the batch through a model's own code, and give each operation on it to its rule.

The model runs on plain tensors under a `TorchFunctionMode`, so its modes, hooks and control flow
are its own. An operation without a rule is an error. In a hook it is let through, as the hook may
only be looking, and its result is an error if it reaches the model's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from seqbatch._base.messages import printable
from seqbatch._frameworks.torch import has_memory
from seqbatch._frameworks.torch_stack import current_module, is_in_hook, own_backward
from seqbatch._nn.layers.padded.operation import Operation, map_values, parts_of
from seqbatch._nn.layers.padded.rules import READ_PADDING, RULES, tables
from seqbatch._nn.layers.padded.steps import Inexact, Steps
from seqbatch._nn.layers.padded.timeline import RefusalError
from seqbatch._nn.layers.padded.width import Width

_TOP = "_run_tracked"  # the function that calls the model, whose own callers do not concern us


class Tracker(TorchFunctionMode):
    """One call of `run_layers`. A rule reaches it as `operation.run`."""

    def __init__(
        self, model: nn.Module, *, causal: bool, follows_time: bool, has_hooks: bool
    ) -> None:
        super().__init__()
        self.causal = causal
        self.follows_time = follows_time  # a time-first layer may be given a batch-first tensor
        self._model = model
        self._has_hooks = has_hooks
        self._needs_gradients = torch.is_grad_enabled()
        self._writes = 0
        # Tensors are freed as soon as they would be without us. The compiler knows no weak keys.
        self._known: Any = {} if torch.compiler.is_compiling() else WeakIdKeyDictionary()

    def track(self, value: Steps | Inexact) -> Tensor:
        """Note what is known of a result, and give its tensor."""
        if isinstance(value, Inexact):
            self._known[value.data] = value.error
        else:
            zero_since = self._writes if value.is_zero else None
            self._known[value.data] = (value.timeline, value.axes, zero_since)
        return value.data

    def forget_zeros(self) -> None:
        """After a write in place, which may have reached the padding of any view."""
        self._writes += 1

    def is_in_hook(self) -> bool:
        return self._has_hooks and is_in_hook(_TOP)

    def resumed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call it with its operations tracked, which those of a rule are not."""
        with self:
            return function(*args, **kwargs)

    def find(self, value: Any) -> Any:
        """The `Steps` or `Inexact` of a tracked tensor. Any other value is given back."""
        if not isinstance(value, Tensor) or value not in self._known:
            return value
        facts = self._known[value]
        if isinstance(facts, Exception):
            return Inexact(value, facts)
        timeline, axes, zero_since = facts
        return Steps(value, timeline, axes, zero_since == self._writes)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        found_args, found_kwargs = map_values((args, kwargs), self.find)
        operation = Operation(self, function, _name_of(function), found_args, found_kwargs)
        if not any(isinstance(value, (Steps, Inexact, Width)) for value in operation.values):
            return function(*args, **kwargs)
        inexact = operation.all_of(Inexact)
        has_steps = bool(operation.all_of(Steps))
        # Attention is given a mask of the padded width beside is_causal, and decides for itself.
        if inexact and operation.name not in tables.IGNORE_MASKS:
            return self._refuse(operation, inexact[0].error, at_once=has_steps)
        rule = RULES.get(operation.name) if has_steps else tables.from_width
        if rule is None:
            return self._refuse(operation, self._unknown(operation), at_once=True)
        try:
            self._check_backward(rule)
            return rule(operation)
        except RefusalError as refusal:
            error = ValueError(f"{operation.name} in {self._place()} {refusal}")
        return self._refuse(operation, error, at_once=has_steps)

    def _check_backward(self, rule: Any) -> None:
        if rule in READ_PADDING and self._needs_gradients and (caller := own_backward(_TOP)):
            raise RefusalError(
                f"runs inside {caller}, whose backward pass would read the padding. Put that "
                "around the call of run_layers."
            )

    def _refuse(self, operation: Operation, error: Exception, at_once: bool) -> Any:
        if at_once and not self.is_in_hook():
            raise error
        result = operation.call()
        target = operation.args[0] if operation.args else None
        if isinstance(target, (Steps, Inexact)) and _writes(operation.function):
            for tensor in list(self._known.keys()):
                if _shares_memory(tensor, target.data):
                    self.track(Inexact(tensor, error))
        inputs = [value.data for value in operation.all_of(Steps)]
        for part in parts_of(result):
            if not any(part is given for given in inputs):
                self.track(Inexact(part, error))
        return result

    def _unknown(self, operation: Operation) -> TypeError:
        kind = type(current_module(_TOP) or self._model).__name__
        return TypeError(
            f"run_layers does not know what a {printable(kind)} does with time: {self._place()} "
            f"calls {operation.name}. Call that between two runs: masked_mean or masked_max to "
            "pool, and padded.with_data(layer(padded.data)) for what works on each step."
        )

    def _place(self) -> str:
        module = current_module(_TOP) or self._model
        names = [name for name, known in self._model.named_modules() if known is module]
        place = printable(type(module).__name__)
        if names and names[0]:
            place = f"module {printable(repr(names[0]))} ({place})"
        return f"a hook of {place}" if self.is_in_hook() else place


def _name_of(function: Any) -> str:
    name = f"{function.__name__}"  # in this form, torch.compile takes it for a constant
    if name == "__get__":  # of a property
        name = function.__self__.__name__
    return name.strip("_")


def _writes(function: Any) -> bool:
    name: str = function.__name__
    if not name.startswith("__"):
        return name.endswith("_")
    return name.startswith(("__set", "__i")) and name not in ("__int__", "__iter__", "__index__")


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    if not (has_memory(one) and has_memory(other)):
        return False
    return one.untyped_storage() is other.untyped_storage()
