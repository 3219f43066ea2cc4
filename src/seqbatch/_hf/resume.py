"""Keep the sampler's place in a trainer's checkpoints, and go on from it under any plan."""

import math
from typing import Any

from seqbatch._base.messages import warn
from seqbatch._base.states import check_fields, check_version
from seqbatch._frameworks.transformers import Hooks, Overrides
from seqbatch._frameworks.transformers_resume import Start, choose_start
from seqbatch._loading.samplers.base import EpochSampler
from seqbatch._loading.samplers.run import place_by_old_plan
from seqbatch._loading.samplers.state import read_place

FORMAT_VERSION = 1
_SAVED_AS = "seqbatch_sampler"  # among the states of callbacks, in trainer_state.json
_WAY_ON = "set ignore_data_skip=True to begin an epoch again"


class Checkpoints:
    def __init__(self, trainer: Any, overrides: Overrides) -> None:
        self._trainer = trainer
        self.latest: EpochSampler | None = None  # of the loader that was made last
        self._sampler: EpochSampler | None = None  # of this run
        self._pass: Any = None  # the sampler's latest
        self._used = 0  # its batches that the trainer has taken
        choose_start(trainer, overrides, self._find_start)

    def hooks(self) -> Hooks:
        return {"step": self._step, "save": self._save}

    def _step(self, inner: Any, *arguments: Any, **options: Any) -> Any:
        batches, items = inner(*arguments, **options)
        if self._sampler is not None and self._sampler._cursor.current is not self._pass:
            self._pass = self._sampler._cursor.current
            self._used = 0
        self._forget_resumed_place()
        self._used += len(batches)
        return batches, items

    def _forget_resumed_place(self) -> None:
        """It serves one pass. A later run on this trainer has whole epochs again."""
        if self._sampler is not None:
            self._sampler._cursor.position = self._sampler._cursor.position.use_up()

    def _save(self, inner: Any, *arguments: Any, **options: Any) -> Any:
        if self._sampler is not None and self._trainer.args.should_save:
            # A StepSampler's own method would refuse steps that are not of its size.
            place = EpochSampler.state_after(self._sampler, self._used)
            saved = {"format_version": FORMAT_VERSION, "sampler": place}
            self._trainer.state.stateful_callbacks[_SAVED_AS] = saved
        return inner(*arguments, **options)

    def _find_start(self, state: Any, batches: int) -> Start | None:
        self._forget_resumed_place()
        sampler = self._sampler = self.latest
        self._used = 0
        if sampler is None or state is None:
            return None
        if self._trainer.args.ignore_data_skip:
            epoch = int(state.epoch or 0)
            return None if self._by_count(state, batches)[0] == epoch else Start(epoch)
        saved = (state.stateful_callbacks or {}).get(_SAVED_AS)
        if saved is None:
            return self._start_by_count(sampler, state, batches)
        check_version(saved, FORMAT_VERSION)
        check_fields(saved, {"sampler": dict})
        check_fields(saved["sampler"], {"epoch": int, "finished": bool})
        if saved["sampler"]["finished"]:  # so the data may have changed too
            return Start(saved["sampler"]["epoch"] + 1)
        try:
            return _resume(sampler, read_place(saved["sampler"], sampler._identity))
        except ValueError as error:
            raise ValueError(
                "The checkpoint is from the middle of an epoch, and does not fit this dataset and "
                f"collator. Resume with those that it was saved with, or {_WAY_ON}."
            ) from error

    def _by_count(self, state: Any, batches: int) -> tuple[int, int]:
        """The epoch and its used batches, if each epoch so far had as many `batches` as now."""
        accumulate = self._trainer.args.gradient_accumulation_steps
        epoch, steps = divmod(state.global_step, math.ceil(batches / accumulate))
        return epoch, steps * accumulate

    def _start_by_count(self, sampler: EpochSampler, state: Any, batches: int) -> Start:
        """Up to release 0.3.0, a checkpoint has only Trainer's counts of steps and epochs."""
        if float(state.epoch or 0).is_integer():
            return Start(int(state.epoch or 0))
        epoch, used = self._by_count(state, batches)
        if not math.isclose(state.epoch, epoch + used / batches):
            raise ValueError(
                "The checkpoint does not say which samples it has seen, as it was saved without "
                "seqbatch or by a release up to 0.3.0, and its epochs had another number of "
                f"batches. Finish the epoch with the same cap, options and ranks, or {_WAY_ON}."
            )
        warn(
            "The checkpoint does not say which samples it has seen, so they are taken to be those "
            "of seqbatch 0.3.0 with this seed and these options. If it was saved in another way, "
            f"{_WAY_ON}."
        )
        return _resume(sampler, place_by_old_plan(sampler._place()[1], epoch, used))


def _resume(sampler: EpochSampler, place: Any) -> Start:
    sampler._cursor.resume(place)
    left = sampler._upcoming_run().steps
    return Start(place.epoch, left) if left else Start(place.epoch + 1)
