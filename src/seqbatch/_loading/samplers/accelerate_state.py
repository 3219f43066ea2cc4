"""Keep a sampler's epoch in the checkpoints of `accelerator.save_state`.

accelerate resumes by skipping batches, and does not save the epoch that they are of.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from seqbatch._base.atomic import atomic_write
from seqbatch._base.states import check_fields, check_version

FORMAT_VERSION = 1

_samplers: "WeakKeyDictionary[Any, list[Any]]" = WeakKeyDictionary()


def save_with(accelerator: Any, sampler: Any) -> None:
    """Samplers of one dataset are told apart by the order in which they were prepared."""
    if accelerator not in _samplers:
        _samplers[accelerator] = []
        hooks = _Hooks(_samplers[accelerator], accelerator.is_local_main_process)
        accelerator.register_save_state_pre_hook(hooks.save)
        accelerator.register_load_state_pre_hook(hooks.load)
    if sampler not in _samplers[accelerator]:
        _samplers[accelerator].append(sampler)


class _Hooks:
    def __init__(self, samplers: list[Any], writes: bool) -> None:
        self._samplers = samplers
        self._writes = writes

    def _by_name(self) -> dict[str, Any]:
        counts = Counter[str]()
        found = {}
        for sampler in self._samplers:
            lengths = sampler._identity.lengths["sha256"]
            found[f"{lengths} {counts[lengths]}"] = sampler
            counts[lengths] += 1
        return found

    def save(self, models: Any, weights: Any, folder: str) -> None:
        if self._writes:
            epochs = {name: one._latest_epoch() for name, one in self._by_name().items()}
            with atomic_write(Path(folder, "seqbatch.json")) as file:
                file.write(
                    json.dumps({"format_version": FORMAT_VERSION, "epochs": epochs}).encode()
                )

    def load(self, models: Any, folder: str) -> None:
        path = Path(folder, "seqbatch.json")
        if not path.exists():
            return
        saved = json.loads(path.read_bytes())
        check_version(saved, FORMAT_VERSION)
        check_fields(saved, {"epochs": dict})
        for name, sampler in self._by_name().items():
            if (epoch := saved["epochs"].get(name)) is not None:
                check_fields(epoch, dict.fromkeys(("epoch", "next_epoch", "plan"), int))
            sampler._cursor.saved_epoch = epoch
