"""Save where a `fit` is in its epoch, and go on from there. docs/formats.md has the fields.

Lightning makes its iterator before it knows the epoch, and counts the steps from before a restart
as if they were of today's size. So each epoch's start is wrapped, where both can still be mended.
"""

import warnings
from collections.abc import Callable
from itertools import islice
from typing import Any

from seqbatch._base.states import check_fields, check_version
from seqbatch._frameworks.lightning import (
    NOT_RESUMABLE,
    Patches,
    SavedLoop,
    TrainingLoop,
    running_loaders,
)
from seqbatch._loading.lightning.trackers import Tracker, is_ours, tracker_for
from seqbatch._loading.position import has_state

FORMAT_VERSION = 1


class Training:
    def __init__(self, trainer: Any, patches: Patches, loaded: tuple[SavedLoop, Any] | None):
        """`loaded` is from the checkpoint that is being resumed: Lightning's part, and ours."""
        self._trainer = trainer
        self._loop = TrainingLoop(trainer)
        self._loaded = loaded
        self._trackers: list[Tracker] = []
        self._epoch = -1  # the latest that has started
        self._start = 0  # Lightning's count of batches, when the iterator was made
        patches.wrap_epoch_start(trainer, self._reset, self._start_epoch)

    def note_states(self) -> None:
        for tracker in self._trackers:
            tracker.note(self._loop.batches_fetched() - self._start)

    def save(self, saved: SavedLoop) -> dict[str, Any]:
        loop = self._loop
        batches = loop.batches_used()
        is_over = loop.is_epoch_over()
        state = {"format_version": FORMAT_VERSION, "epoch": self._epoch, "is_over": is_over}
        if self._epoch < 0 or is_over:
            loaders = [None] * len(self._trackers)
        else:
            saved.reopen(self._epoch)
            loaders = [tracker.state(batches - self._start) for tracker in self._trackers]
        stateful = (tracker for tracker in self._trackers if has_state(tracker.loader))
        for number, tracker in enumerate(islice(stateful, len(saved.loader_states))):
            if not tracker.needs_lightnings_state:
                saved.loader_states[number] = {}  # which StatefulDataLoader takes for none
        return state | {"batches": batches, "loaders": loaders}

    def _reset(self, reset: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            if all(map(is_ours, running_loaders(self._trainer))):
                warnings.filterwarnings("ignore", NOT_RESUMABLE)
            reset()

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        loop = self._loop
        self._epoch = loop.epoch
        self._trackers = [tracker_for(one, loop.cycles) for one in running_loaders(self._trainer)]
        if self._loaded is not None:
            self._resume(*self._loaded)
            self._loaded = None
        elif self._epoch > 0:  # for which `start` makes the iterator
            for tracker in self._trackers:
                tracker.set_epoch(self._epoch)
        elif any(one.has_begun_another(loop.batches_fetched() > 0) for one in self._trackers):
            self._restart()
        start(fetcher)
        self._start = loop.batches_used()
        self.note_states()

    def _restart(self) -> None:
        for tracker in self._trackers:
            tracker.set_epoch(self._epoch)
        self._loop.set_batches_used(0)
        self._loop.restart([tracker.loader for tracker in self._trackers])

    def _resume(self, saved: SavedLoop, state: Any) -> None:
        epoch, batches, is_over, own_states = self._read(saved, state)
        if epoch != self._epoch or not batches:
            self._restart()
        elif is_over:
            self._loop.end_epoch(batches)
        else:
            lightnings = iter(saved.loader_states)
            stand_ins = []
            for tracker, own in zip(self._trackers, own_states, strict=True):
                theirs = next(lightnings, None) if has_state(tracker.loader) else None
                if theirs and tracker.needs_lightnings_state:
                    tracker.loader.load_state_dict(theirs)
                stand_ins.append(tracker.resume(own, epoch, batches))
            counts = filter(None, (tracker.steps_done() for tracker in self._trackers))
            self._loop.set_batches_used(max(counts, default=(0, batches))[1])
            self._loop.restart(stand_ins)

    def _read(self, saved: SavedLoop, state: Any) -> tuple[int, int, bool, list[Any]]:
        """A checkpoint from release 0.3.0 has only Lightning's counts."""
        if state is None:
            return *saved.place(), [None] * len(self._trackers)
        check_version(state, FORMAT_VERSION)
        check_fields(state, {"epoch": object, "batches": int, "is_over": bool, "loaders": list})
        if state["epoch"] == self._epoch and len(state["loaders"]) != len(self._trackers):
            raise ValueError(
                f"The checkpoint is from the middle of an epoch over {len(state['loaders'])} "
                f"loaders, and there are now {len(self._trackers)}. Resume with the same ones."
            )
        return state["epoch"], state["batches"], state["is_over"], state["loaders"]
