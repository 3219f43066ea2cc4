"""Read pickles that hold an object's private attributes: those of releases 0.1.0 and 0.2.0, and
those of `even_steps` in 0.3.0.

A reader takes the attributes out of `old`, and returns what the class's `_encode` would have. It
uses only the data in private objects, as their classes may have changed or gone. A name that ends
in _1 or _2 is for one release alone.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_Values = dict[str, Any]

_LOADER_FACTS = ("shard", "is_prepared", "dispatches", "skips", "in_order")


def read_old_layout(kind: type, old: _Values) -> _Values | None:
    """None where the attributes, which this may add to, are all that the object needs."""
    ours = (base for base in kind.__mro__ if base.__module__.partition(".")[0] == "seqbatch")
    reader = next((_READERS[base.__name__] for base in ours if base.__name__ in _READERS), None)
    return reader(old) if reader else None


def _fields(value: Any) -> Any:
    """A copy of an object's attributes, or None for None."""
    return None if value is None else dict(vars(value))


def _sampler(old: _Values) -> _Values:
    rank, world_size = old.pop("_given")
    for name in ("sampler", "_placed", "_identity", "_has_asked_for_set_epoch"):  # no longer kept
        old.pop(name, None)
    if "_batcher" in old:
        planner = _planner_1(old)
        cursor = _cursor_1(old)
    else:
        planner = _planner_2(_fields(old.pop("_planner")))
        cursor = _cursor_2(_fields(old.pop("_cursor")))
    return {
        "planner": planner,
        "cursor": cursor,
        "rank": rank,
        "world_size": world_size,
        "shard": old.pop("_shard", None),
        "plan_warnings": old.pop("_planned", {}),
    }


def _step_sampler(old: _Values) -> _Values:
    return {"micro_batches": old.pop("_micro_batches"), **_sampler(old)}


def _planner_1(old: _Values) -> _Values:
    batcher = vars(old.pop("_batcher"))
    return {
        "lengths": batcher["lengths"],
        "options": _fields(old.pop("_options")),
        "fills_bins": "_budget" in batcher,
        "costs": None,
        "sets": None,
        "eligible": batcher["eligible"],
        "dues": None,
    }


def _planner_2(planner: _Values) -> _Values:
    cost = vars(planner["cost"])
    selection = vars(planner["selection"])
    dues = None
    if "identity" in selection:
        dues = {
            name: selection[f"_{name}"] for name in ("whole", "order", "ends", "run_ends", "offset")
        }
        dues |= {**selection["identity"], "has_copies": selection["has_copies"]}
    return {
        "lengths": planner["lengths"],
        "options": _fields(planner["options"]),
        "fills_bins": cost["is_sum"],
        "costs": None if cost["table"] is planner["lengths"] else cost["table"],
        "sets": planner["sets"],
        "eligible": selection["eligible"],
        "dues": dues,
    }


def _pass(run: Any, progress: _Values) -> _Values:
    facts = vars(run)
    loader = _fields(progress.get("loader")) or {}
    return {
        "epoch": facts["number"],
        "start": facts["start"],
        "before": facts["before"],
        "world_size": vars(facts["epoch"])["table"].shape[1],
        "per_step": progress.get("per_step", 1),
        "taken": progress.get("taken", 0),
        "is_exhausted": progress.get("is_exhausted", False),
        "loader": {name: loader[name] for name in _LOADER_FACTS if name in loader},
    }


def _cursor_1(old: _Values) -> _Values:
    run = old.pop("_run")
    started = old.pop("_started")
    return {
        "epoch": old.pop("_epoch"),
        "started": started,
        "was_set": old.pop("_ever_set"),
        "resumed": _fields(old.pop("_resumed")),
        "passes": [] if run is None else [_pass(run, {})],
        "current": None if run is None else 0,
        "resumed_passes": [],
        "count": None,
    }


def _cursor_2(cursor: _Values) -> _Values:
    current = cursor["current"]
    resumed_passes = cursor["_resumed_passes"]
    passes = {id(one): vars(one) for one in (*resumed_passes, current) if one is not None}
    return {
        **{name: cursor[name] for name in ("epoch", "started", "was_set")},
        "count": cursor["_count"],
        "resumed": _fields(cursor["_resumed"]),
        "passes": [_pass(one["run"], one) for one in passes.values()],
        "current": None if current is None else list(passes).index(id(current)),
        "resumed_passes": list(range(len(resumed_passes))),
    }


def _plan(old: _Values) -> _Values:
    batches = vars(old.pop("_batches"))
    return {
        "indices": batches["indices"],
        "edges": batches["edges"],
        "lengths": old.pop("_lengths"),
        "warnings": old.pop("_warnings", []),
    }


def _stream(old: _Values) -> _Values:
    if "_config" in old:
        config = _fields(old.pop("_config"))
        shared = _fields(old.pop("_shared"))
    else:
        names = ("source", "options", "measurer", "buffer_size")
        config = {name: old.pop(f"_{name}") for name in names}
        shared = vars(old.pop("_board"))
    options = vars(config["options"])
    measurer = vars(config["measurer"])
    progress = old.pop("_progress", None)
    return {
        "arguments": {
            **{name: config[name] for name in ("source", "buffer_size")},
            **{name: options[name] for name in ("batch_size", "max_tokens", "seed", "oversize")},
            **{name: measurer[name] for name in ("key", "axis")},
        },
        "shared": {name: shared[f"_{name}"] for name in ("slots", "passes", "mark")},
        "resumed": _fields(old.pop("_resumed", None)),
        "position": None if progress is None else _fields(vars(progress)["position"]),
    }


def _even_steps(old: _Values) -> _Values:
    del old["_running"], old["_has_warned"]
    epoch = old.pop("_epoch")
    position = {"epoch": epoch, "has_begun": old.pop("_is_epoch_used"), "resumed": None}
    names = ("loader", "repeats", "group", "is_epoch_waiting")
    return {
        **{name: old.pop(f"_{name}") for name in names},
        "position": None if epoch is None else position,
    }


def _stateful_even_steps(old: _Values) -> _Values:
    values = _even_steps(old)
    history = vars(old.pop("_history"))
    loaded = _fields(old.pop("_loaded"))
    epoch = old.pop("_loaded_epoch")
    if loaded and epoch is not None:
        unset = {"epoch": epoch + loaded["has_ended"], "has_begun": False}
        resumed = {"epoch": epoch, "finished": loaded["has_ended"]}
        values["position"] = (values["position"] or unset) | {"resumed": resumed}
    return values | {
        "history": [loaded] if loaded else [*map(_fields, history["_places"])],
        "history_size": history["_places"].maxlen,
        "is_loaded": loaded is not None,
        "saved_epoch": epoch if loaded else history["_ended_epoch"],
    }


def _pad_collator(old: _Values) -> _Values:
    pad = vars(old.pop("_pad"))
    output = _fields(old.pop("_output", None)) or {}
    del old["_rules"], old["_defaults"]
    return {
        **{name: pad[name] for name in ("pad_value", "axis", "side", "multiple_of")},
        "fields": old.pop("_fields"),
        "skip_none": old.pop("_skip_none"),
        "optional": old.pop("_optional", ()),
        "output": output.get("kind", "padded"),
        "batch_first": output.get("batch_first", True),
    }


def _token_collator(old: _Values) -> _Values:
    if "_pad_token_id" not in old:
        old["_pad_token_id"] = old.pop("_rules")["input_ids"].pad_value
    for name in ("_collators", "_is_per_token", "_has_time_first"):
        old.pop(name, None)
    return {
        **old.pop("_options"),
        "pad_token_id": old.pop("_pad_token_id"),
        "fields": old.pop("_fields", {}),
        "model": old.pop("_model", None),
    }


def _flat_collator(old: _Values) -> _Values:
    old.pop("_rules", None)
    return {"fields": old.pop("_fields", {})}


def _dataset(old: _Values) -> _Values:
    clips, targets = (
        [(path, tuple(header), *rest) for path, header, *rest in old.pop(name)]
        for name in ("_clips", "_targets")
    )
    extractor = vars(old.pop("_extractor"))
    cache = _fields(old.pop("_cache"))
    features = None
    if "_options" in extractor:
        features = {
            "options": _fields(extractor["_options"]),
            "cepstral": extractor["_cosines"] is not None,
            "taper": extractor["_taper"],
        }
    if "_names" not in old:  # release 0.1.0 lacked these
        old["_names"] = [path for path, *_ in clips]
        old.setdefault("labels", old["_labels"])
        old.setdefault("durations", np.array([size / header[1] for _, header, _, size, _ in clips]))
    return {
        **{name: old.pop(f"_{name}") for name in ("names", "rate", "labels")},
        "clips": clips,
        "targets": targets,
        "features": features,
        "augment": old.pop("_augment", None),
        "contradictions": old.pop("_contradictions", []),
        "cache": cache and cache["_folder"],
    }


def _result(old: _Values) -> None:
    if "notes" in old:
        return
    # Release 0.1.0 had a rule of its own, and its results keep the row that they recommended.
    timed = [row for row in old["rows"] if row.samples_per_second]
    best = max(timed, key=lambda row: row.samples_per_second)

    def is_close(row: Any) -> Any:
        noise = 2 * math.hypot(best.spread or 0, row.spread or 0)
        gap = best.samples_per_second - row.samples_per_second
        return gap <= max(noise, 0.02 * best.samples_per_second)

    old |= {"notes": [], "lengths": None, "_call": None}
    old["_fallback"] = max(row.bucket_size for row in timed if is_close(row))
    old["_why"] = "the most random row within two standard errors, or 2%, of the fastest"


def _report(old: _Values) -> None:
    old.setdefault("notes", [])


_READERS: dict[str, Callable[[_Values], _Values | None]] = {
    "AudioDataset": _dataset,
    "BatchPlan": _plan,
    "BinPackSampler": _sampler,
    "BucketSampler": _sampler,
    "BucketStream": _stream,
    "EvenSteps": _even_steps,
    "FlatCollator": _flat_collator,
    "PadCollator": _pad_collator,
    "Report": _report,
    "Result": _result,
    "StatefulEvenSteps": _stateful_even_steps,
    "StepSampler": _step_sampler,
    "TokenCollator": _token_collator,
}
