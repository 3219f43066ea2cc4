"""Call the model once for each sample, and join the results."""

import gc
import math
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from seqbatch._base.messages import add_to, printable
from seqbatch._base.random_state import generators_as_found
from seqbatch._frameworks.torch import is_compiled_module
from seqbatch._frameworks.torch_modules import is_sharded
from seqbatch._nn.layers.call import Call
from seqbatch._nn.layers.norm import shares_statistics
from seqbatch._nn.layers.rows import results
from seqbatch._nn.layers.rows.mode import Meetings, may_meet
from seqbatch._nn.layers.rows.results import Fields, Form
from seqbatch._nn.layers.rows.samples import Samples
from seqbatch._nn.layers.rows.states import RowStates
from seqbatch._nn.layers.rows.turns import Turns
from seqbatch._nn.layers.visible import made_visible
from seqbatch._samples.structure import FieldPath

_SHORT = 64  # steps. Halving a shorter row may change no size after a stride, so it is also grown.
_locks: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def run_rows(call: Call, forms: dict[FieldPath, Form]) -> Any:
    """`forms` is what earlier trials have shown of this model's results. It is kept up to date."""
    _check_model(call.module)
    samples = Samples(call)
    with ExitStack() as stack:
        stack.enter_context(_locks.setdefault(call.module, threading.RLock()))
        stack.enter_context(made_visible(call.module, may_meet))
        if gc.isenabled():  # it would go through the waiting rows' objects again and again
            gc.disable()
            stack.callback(gc.enable)
        if any(map(is_compiled_module, call.module.modules())):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        is_real = [all(lengths) for lengths in samples.lengths]
        found = (
            _run_real_rows(call, samples, is_real)
            if any(is_real)
            else {0: _stand_in(call, samples)}
        )
        fields = results.by_field(found)
        if not all(path in forms and forms[path].fits(some) for path, some in fields.items()):
            forms.update(_find_forms(call, samples, fields))
    places = {row: place for place, row in enumerate(found)}
    joined = {}
    for path, values in fields.items():
        of_rows = [values[places.get(row, 0)] for row in range(len(is_real))]
        joined[path] = results.join(forms[path], of_rows, is_real, samples.batches)
    return results.rebuilt(next(iter(found.values())), joined)


def _check_model(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if is_sharded(module) or isinstance(module, nn.parallel.DistributedDataParallel):
            problem = (
                "communicates at each call, so ranks with different numbers of samples would hang. "
                "Wrap the whole model in DistributedDataParallel, with parameters that are not "
                "sharded, or call run_layers inside the wrapped module's forward."
            )
        elif isinstance(module, torch.jit.ScriptModule) and (
            module.training and hasattr(module, "running_mean")
        ):
            problem = (
                "is a scripted norm, whose statistics cannot be shared. Pass the plain module."
            )
        else:
            continue
        place = f"its module {printable(repr(name))}" if name else "it"
        raise ValueError(f"run_layers must call this model for each sample, but {place} {problem}")


def _run_real_rows(call: Call, samples: Samples, is_real: list[bool]) -> dict[int, Any]:
    rows = [row for row, real in enumerate(is_real) if real]
    states = RowStates(call.module, len(rows))
    turns = Turns(call.module, states, call.padded.data.device)
    mode = Meetings(call, states, turns, trial=None)
    try:
        found = turns.run([partial(_run_under, mode, samples.call(row)) for row in rows])
    except Exception as error:
        if turns.failed is not None:
            row = rows[turns.failed]
            length = " × ".join(map(str, samples.lengths[row]))
            add_to(error, f"This came from row {row} of the batch, which has length {length}.")
        raise
    states.commit()
    return dict(zip(rows, found, strict=True))


def _run_under(mode: Meetings, call: Call) -> Any:
    with mode:
        return call.run()


def _try(call: Call, device: torch.device, samples: int = 1) -> Any:
    """The result of a call that leaves no trace on the model or in the random state."""
    states = RowStates(call.module, 1)
    turns = Turns(call.module, states, device)
    with generators_as_found(call.module):
        return turns.run([partial(_run_under, Meetings(call, states, turns, samples), call)])[0]


def _stand_in(call: Call, samples: Samples) -> Any:
    """Where every row is empty, a made-up sample shows the result's structure."""
    if not samples.lengths:
        raise ValueError("run_layers got a batch with no rows, so it cannot call this model.")
    if shares_statistics(call.module):
        raise ValueError(
            "Every row of this batch is empty, so it has nothing for SyncBatchNorm, where the "
            "other ranks would wait for it. Leave empty samples out of the dataset."
        )
    device = samples.batches[0].data.device
    for length in (_SHORT // 8, _SHORT):
        with suppress(Exception):
            return _try(samples.resized(0, partial(max, length)), device)
    return _try(samples.resized(0, partial(max, _SHORT**2)), device)


def _find_forms(
    call: Call, samples: Samples, fields: dict[FieldPath, list[Any]]
) -> dict[FieldPath, Form]:
    row = max(range(len(samples.lengths)), key=lambda row: math.prod(samples.lengths[row]))
    length = min(samples.lengths[row])

    def attempt(make: Callable[[], Call], count: int = 1) -> Fields:
        try:
            with torch.no_grad():
                return results.fields_of(_try(make(), call.padded.data.device, count))
        except Exception:  # a model need not take every length, or two samples
            return {}

    shorter = attempt(lambda: samples.resized(row, lambda n: (n + 1) // 2)) if length > 1 else {}
    resized = [shorter, attempt(lambda: samples.resized(row, lambda _: 1)) if length > 2 else {}]
    # More tokens might overrun a table of positions, which a GPU does not recover from.
    if not shorter or (length < _SHORT and call.padded.data.is_floating_point()):
        longer = attempt(lambda: samples.resized(row, lambda n: 2 * n + _SHORT // 2))
        resized.append(longer or attempt(lambda: samples.resized(row, lambda n: n + 1)))
    doubled = cache(partial(attempt, partial(samples.doubled, row), 2))
    return {path: results.find_form(path, some, resized, doubled) for path, some in fields.items()}
