"""Follow the batch through a model's own code, and give each operation on it to its rule.

The model runs on plain tensors under a `TorchFunctionMode`, so its modes, hooks and control flow
are its own. An operation without a rule is refused. In a hook it is let through, as the hook may
only be looking, and its result is refused if it reaches the model's.
"""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqbatch._base.messages import printable
from seqbatch._frameworks.torch import base_of, has_memory, version_of
from seqbatch._frameworks.torch_graphs import is_in_graph
from seqbatch._frameworks.torch_stack import (
    current_hook,
    current_module,
    is_testing_a_mask,
    own_backward,
)
from seqbatch._nn.layers.call import Call
from seqbatch._nn.layers.encoder import leaves_the_order_to_us
from seqbatch._nn.layers.padded.count import Count
from seqbatch._nn.layers.padded.memory import Constants, memory_of, weak_table
from seqbatch._nn.layers.padded.operation import Operation, parts_of, plain
from seqbatch._nn.layers.padded.rules import READ_PADDING, RULES, elementwise, shapes, tables
from seqbatch._nn.layers.padded.steps import Inexact, Steps
from seqbatch._nn.layers.padded.timeline import RefusalError, Timeline
from seqbatch._nn.layers.padded.width import Guarded, map_values

_TOP = "_run_tracked"  # the function that calls the model, whose own callers do not concern us


class Tracker(TorchFunctionMode):
    """One call of the model. A rule reaches it as `operation.run`."""

    timeline: Timeline  # of the first argument

    def __init__(self, call: Call, *, needs_gradients: bool, has_hooks: bool) -> None:
        super().__init__()
        self.causal = call.causal
        self.follows_time = leaves_the_order_to_us(call.module)
        self.constants = None if is_in_graph() else Constants(call.module)
        self.refused: RefusalError | None = None  # kept, as the model's own code may catch it
        self.doubt: RefusalError | None = None  # if torch has just asked for a size's value
        self.is_rehearsal = False  # then it must not communicate
        self.is_over = False
        self._model = call.module
        self._has_hooks = has_hooks
        self._needs_gradients = needs_gradients
        self._informed_hook: Any = None  # the call of a hook that has read what depends on padding
        self._writes = 0
        self._latest: Any = None  # a weak reference to a result that nothing else has read
        self._known = weak_table()
        self._families = weak_table()  # by memory: what is one tensor for a row alone

    def track(self, value: Steps | Inexact) -> Tensor:
        """Note what is known of a result, and give its tensor."""
        if isinstance(value, Inexact):
            self._known[value.data] = value.error
        else:
            facts = (value.timeline, value.axes, value.is_zero)
            self._known[value.data] = (*facts, self._writes, self._version(value.data))
        return value.data

    def find(self, value: Any) -> Any:
        """The `Steps` or `Inexact` of a tracked tensor. Any other value is given back."""
        if isinstance(value, Guarded) and value.run is not self:
            return int(value)
        if not isinstance(value, Tensor):
            return value
        if value not in self._known:
            if self.constants is not None:
                self.constants.note_used(value)
            return value
        facts = self._known[value]
        if isinstance(facts, Exception):
            return Inexact(value, facts)
        timeline, axes, is_zero, writes, version = facts
        if writes != self._writes:  # a write in place may have reached the padding of any view
            return Steps(value, timeline, axes)
        if version != self._version(value):
            error = self.refusal("Untracked code", "has changed the batch in place.")
            return Inexact(value, error)
        return Steps(value, timeline, axes, is_zero)

    def note_cut(self, whole: Tensor, part: Tensor) -> None:
        """For each row alone, `part` is a view of `whole` with other steps."""
        memory = memory_of(whole)
        if memory not in self._families:
            self._families[memory] = []  # only its identity matters
        self._families[memory_of(part)] = self._families[memory]

    def is_unread(self, tensor: Tensor) -> bool:
        """Whether a rule may write into its padding, as no backward pass depends on that."""
        is_latest = self._latest is not None and self._latest() is tensor
        return is_latest and memory_of(tensor) not in self._families

    def informs_a_hook(self) -> bool:
        """Whether this is in a hook, which may now compute with what depends on the padding."""
        hook = self._hook()
        self._informed_hook = hook or self._informed_hook
        return hook is not None

    def resumed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call it with its operations tracked, which those of a rule are not."""
        with self:
            return function(*args, **kwargs)

    def refusal(self, subject: str, words: str) -> RefusalError:
        return RefusalError(f"{subject} in {self._place()} {words}")

    def fail(self, error: RefusalError) -> NoReturn:
        self.refused = error
        raise error

    def close(self) -> None:
        """A size that the model has kept refers to this, and is now a number."""
        self.is_over = True
        self.refused = self.doubt = self._informed_hook = None  # they hold frames, and so tensors

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        found_args, found_kwargs = map_values((args, kwargs or {}), self.find)
        operation = Operation(self, function, found_args, found_kwargs)
        if self.doubt is not None and not operation.all_of(Guarded):  # it was not torch that asked
            self.fail(self.doubt)
        self.doubt = None
        if any(isinstance(value, (Steps, Inexact, Guarded)) for value in operation.values):
            result = self._follow(operation)
        else:
            result = function(*found_args, **found_kwargs)
        if self.constants is not None:
            if operation.name not in shapes.QUERIES:
                self._latest = weakref.ref(result) if _is_new(operation, result) else None
            for part in parts_of(result):
                if part not in self._known:
                    self.constants.note_made(part)
        return result

    def _follow(self, operation: Operation) -> Any:
        inexact = operation.all_of(Inexact)
        has_steps = bool(operation.all_of(Steps))
        # Attention is given a mask of the padded width beside is_causal, and decides for itself.
        if inexact and operation.name not in tables.IGNORE_MASKS:
            return self._refuse(operation, inexact[0].error, at_once=has_steps)
        try:
            if operation.all_of(Count):
                return self._follow_with_count(operation, has_steps)
            return self._rule_for(operation, has_steps)(operation)
        except RefusalError as refusal:
            if refusal is self.refused:  # by an operation within this one
                raise
            error = type(refusal)(f"{operation.name} in {self._place()} {refusal}")
        return self._refuse(operation, error, at_once=has_steps)

    def _follow_with_count(self, operation: Operation, has_steps: bool) -> Tensor:
        """The rule gets the number of samples as a plain size."""
        at = tables.axis_of_count(operation)
        args, kwargs = map_values(
            (operation.args, operation.kwargs),
            lambda value: value.size if isinstance(value, Count) else value,
        )
        operation = Operation(self, operation.function, args, kwargs)
        result = self._rule_for(operation, has_steps)(operation)
        found = self.find(result) if result in self._known else result
        return self.track(tables.with_rows(found, at, self.timeline))

    def _rule_for(self, operation: Operation, has_steps: bool) -> Callable[[Operation], Any]:
        rule = RULES.get(operation.name) if has_steps else tables.from_width
        if rule is None:
            raise RefusalError("has no rule for a padded batch.")
        if rule in (Operation.call, shapes.measure):
            return rule
        if self._informed_hook is not None and self._informed_hook is self._hook():
            raise RefusalError("may depend on the padded width or on the padding.")
        if rule in READ_PADDING:
            self.require_our_backward()
        if operation.kwargs.get("out") is not None:
            return elementwise.into_out
        if operation.writes():
            self.note_write(operation.argument(0, "input"), operation.all_of(Steps))
        return rule

    def require_our_backward(self) -> None:
        """For a rule without which the operation would give other values on the real steps."""
        if self._needs_gradients and (caller := own_backward(_TOP)):
            raise RefusalError(f"runs inside {caller}, whose backward pass would read the padding.")

    def note_write(self, target: Any, operands: list[Steps]) -> None:
        """Other views of the target's memory may have other real steps, or no rows at all."""
        self._writes += 1
        data = plain(target)
        has_rows = isinstance(target, Steps) and target.axes.batch is not None
        gains_rows = not has_rows and any(steps.axes.batch is not None for steps in operands)
        if gains_rows and (
            base_of(data) is not None
            or not (self.constants is None or self.constants.give_up(data) or target is not data)
        ):
            raise RefusalError("writes the batch into a tensor that has no axis for the samples.")
        if gains_rows or (self._families and memory_of(data) in self._families):
            self._distrust_views(data, target.timeline if has_rows else None)

    def _distrust_views(self, data: Tensor, timeline: Timeline | None) -> None:
        """Those that have other steps than `timeline`, after a write into `data`."""
        memory = memory_of(data)
        family = self._families.get(memory, memory)
        error = self.refusal("A write in place", "has reached the steps of another view.")
        for tensor, facts in list(self._known.items()):
            own = memory_of(tensor)
            is_view = tensor is not data and self._families.get(own, own) is family
            if is_view and not isinstance(facts, Exception) and facts[0] is not timeline:
                self.track(Inexact(tensor, error))

    def _refuse(self, operation: Operation, error: Any, at_once: bool) -> Any:
        if at_once and self._hook() is None:
            self.fail(error)
        result = operation.call()
        is_escape = not parts_of(result) and operation.name not in shapes.QUERIES
        if is_escape and not (self.informs_a_hook() or is_testing_a_mask(_TOP)):
            self.fail(error)
        target = operation.kwargs.get("out", operation.args[0] if operation.args else None)
        if isinstance(plain(target), Tensor) and (operation.writes() or "out" in operation.kwargs):
            memory = memory_of(plain(target))
            for tensor in [plain(target), *self._known.keys()]:
                if memory_of(tensor) is memory:
                    self.track(Inexact(tensor, error))
        inputs = [value.data for value in operation.all_of(Steps)]
        for part in parts_of(result):
            if not any(part is given for given in inputs):
                self.track(Inexact(part, error))
        return result

    def _version(self, tensor: Tensor) -> int | None:
        return None if self.constants is None else version_of(tensor)

    def _hook(self) -> Any:
        return current_hook(_TOP) if self._has_hooks else None

    def _place(self) -> str:
        module = current_module(_TOP) or self._model
        names = [name for name, known in self._model.named_modules() if known is module]
        place = printable(type(module).__name__)
        if names and names[0]:
            place = f"module {printable(repr(names[0]))} ({place})"
        return f"a hook of {place}" if self._hook() else place


def _is_new(operation: Operation, result: Any) -> bool:
    """Whether a function of each value has just filled all of this tensor's own memory."""
    if RULES.get(operation.name) is not elementwise.on_each_value or not has_memory(result):
        return False
    if result.untyped_storage().nbytes() != result.nbytes or not result.is_contiguous():
        return False
    others = (memory_of(steps.data) for steps in operation.all_of(Steps))
    return operation.writes() or all(other is not memory_of(result) for other in others)
