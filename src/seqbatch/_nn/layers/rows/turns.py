"""Run several calls in turns, each in a greenlet, and let them meet at a layer.

Only one call runs at a time, and all on the caller's thread. So each sees the caller's gradient
mode, autocast, device and stream, and a run repeats under one seed.
"""

import contextvars
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cmp_to_key, partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import nn

from seqbatch._base.accelerators import is_out_of_memory
from seqbatch._frameworks.torch_stack import may_have_own_backward, own_backward, place_in_code
from seqbatch._frameworks.torch_threads import (
    keeping_the_warning_handler,
    open_scopes,
    settings_for,
)
from seqbatch._nn.layers.rows.states import RowStates


class Meeting(NamedTuple):
    """What a call asks for when it waits."""

    module: nn.Module
    key: Hashable  # calls meet only if this is equal
    run: Callable[[list[Any]], list[Any]]  # from the shares of those that meet, to their results
    share: Any
    is_needed: bool = False  # for the right result, and not only for speed


class Turn(greenlet):  # type: ignore[misc]
    """One call."""

    number: int
    meeting: Meeting
    settings: list[Any]


def is_taking_turns() -> bool:
    return isinstance(getcurrent(), Turn)


class Turns:
    def __init__(self, model: nn.Module, states: RowStates, device: torch.device) -> None:
        self.failed: int | None = None  # the call that was running when an exception came
        self._model = model
        self._states = states
        self._getters, self._setters = zip(*settings_for(device), strict=True)
        self._settings = self._read_settings()
        self._scopes = open_scopes()
        self._turns: list[Turn] = []
        self._waiting: dict[Hashable, list[Turn]] = {}
        self._results: dict[int, Any] = {}

    def run(self, calls: list[Callable[[], Any]]) -> list[Any]:
        for number, call in enumerate(calls):
            turn = Turn(partial(_begin, call))
            turn.number = number
            turn.gr_context = contextvars.copy_context()
            self._turns.append(turn)
        try:
            keeping_the_warning_handler(self._run_to_the_end)
        finally:
            self._states.enter(None)
            self._write_settings(self._settings)
            self._turns.clear()
        return [self._results.pop(number) for number in range(len(calls))]

    def current(self) -> int | None:
        """The number of the call that is asking, if it is one of these."""
        turn = getcurrent()
        if isinstance(turn, Turn) and turn in self._turns[turn.number : turn.number + 1]:
            return turn.number
        return None

    def obstacle(self) -> str | None:
        """What the current call is inside of, if it cannot wait there."""
        if may_have_own_backward() and (caller := own_backward()):
            return caller
        return None if open_scopes() == self._scopes else "a torch.func transform or a torch mode"

    def wait(self, meeting: Meeting) -> Any:
        """The current call's result of the meeting."""
        turn: Any = getcurrent()
        turn.meeting = meeting
        turn.settings = self._read_settings()
        self._waiting.setdefault((meeting.module, meeting.key, *turn.settings), []).append(turn)
        return turn.parent.switch()

    def _run_to_the_end(self) -> None:
        try:
            for turn in self._turns:
                self._resume(turn, None)
            while self._waiting:
                self._meet(self._waiting.pop(self._earliest()))
        finally:
            for turn in filter(None, self._turns):  # those that are waiting still
                self._states.enter(turn.number)
                with suppress(Exception):  # what ended the run is the error to report
                    turn.throw()

    def _meet(self, turns: list[Turn]) -> None:
        first = turns[0]
        self._states.enter(first.number)
        settings = None if first.settings == self._settings else first.settings  # as all have
        self._write_settings(settings)
        results = _hold(first.meeting, [turn.meeting.share for turn in turns])
        for turn, result in zip(turns, results, strict=True):
            self._write_settings(settings)
            self._resume(turn, result)

    def _resume(self, turn: Turn, value: Any) -> None:
        """Until it waits or ends."""
        self._states.enter(turn.number)
        self.failed = turn.number
        result = turn.switch(value)
        self.failed = None
        if turn.dead:
            self._results[turn.number] = result
        elif turn.settings != self._settings:
            self._write_settings(self._settings)

    def _earliest(self) -> Hashable:
        """A meeting that is needed comes last, as any other call may still be on its way to it."""
        if len(self._waiting) == 1:
            return next(iter(self._waiting))
        firsts = {key: turns[0] for key, turns in self._waiting.items()}
        keys = [key for key, turn in firsts.items() if not turn.meeting.is_needed] or [*firsts]
        names = {module: name.split(".") for name, module in self._model.named_modules()}
        order = cmp_to_key(partial(_compare, names))
        return min(keys, key=lambda key: order(firsts[key]))

    def _read_settings(self) -> list[Any]:
        return [read() for read in self._getters]

    def _write_settings(self, settings: list[Any] | None) -> None:
        if settings is not None and settings != self._read_settings():
            for write, value in zip(self._setters, settings, strict=True):
                write(value)


def _hold(meeting: Meeting, shares: list[Any]) -> list[Any]:
    """With None, a call runs the layer by itself. So the row at fault gets the layer's error."""
    if meeting.is_needed:
        return meeting.run(shares)
    try:
        return meeting.run(shares) if len(shares) > 1 else [None]
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        return [None] * len(shares)


def _begin(call: Callable[[], Any], _: None) -> Any:
    return call()


def _compare(names: dict[nn.Module, list[str]], one: Turn, other: Turn) -> int:
    """Items of one list of layers come in its order, and all else in the order of the code."""
    paths = (names.get(turn.meeting.module, []) for turn in (one, other))
    for mine, theirs in zip(*paths, strict=False):
        if mine != theirs:
            if mine.isdigit() and theirs.isdigit():
                return int(mine) - int(theirs)
            break
    return -1 if place_in_code(one.gr_frame) < place_in_code(other.gr_frame) else 1
