"""See each operation of the rows' calls, and make them wait at the layers where they meet."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from seqbatch._frameworks.torch_stack import current_module, wrap_second_passes
from seqbatch._nn.layers.call import Call
from seqbatch._nn.layers.encoder import ENCODERS, leaves_the_order_to_us
from seqbatch._nn.layers.norm import Norm, norm_of
from seqbatch._nn.layers.rows import layers
from seqbatch._nn.layers.rows.states import RowStates
from seqbatch._nn.layers.rows.turns import Meeting, Turns
from seqbatch._nn.layers.visible import call_module, runs_as_a_whole

_COLLECTIVES = [
    getattr(distributed, name)
    for name in ("all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "broadcast")
    if distributed.is_available()
]


def may_meet(module: nn.Module) -> bool:
    """A layer with buffers, as under spectral norm, must advance them in each row's own state."""
    if isinstance(module, nn.SyncBatchNorm):
        return runs_as_a_whole(module)
    is_known = type(module).forward in layers.MEETINGS or runs_as_a_whole(module)
    return is_known and next(module.buffers(), None) is None


class Meetings(TorchFunctionMode):
    """`trial` is the number of samples in a call whose shapes alone matter. Batch norm skips it."""

    def __init__(self, call: Call, states: RowStates, turns: Turns, trial: int | None) -> None:
        super().__init__()
        self._model = call.module
        self._causal = call.causal
        self._follows_time = leaves_the_order_to_us(call.module)
        self._states = states
        self._turns = turns
        self._is_trial = trial is not None
        self._samples = trial or 1
        self._visits: Counter[Hashable] = Counter()  # of each row at each batch norm
        self._held: set[Hashable] = set()  # the batch norms' meetings that are over
        self._rules: dict[Any, Callable[..., Any]] = {
            call_module: self._layer,
            functional.batch_norm: self._batch_norm,
            torch.batch_norm: self._batch_norm,
            functional.multi_head_attention_forward: self._attention,
            **dict.fromkeys(_COLLECTIVES, _refuse_collective),
        }

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in self._rules and self._turns.current() is not None:
            return self._rules[function](function, *args, **(kwargs or {}))
        return function(*args, **kwargs) if kwargs else function(*args)

    def _layer(self, _: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(module, nn.SyncBatchNorm):
            return self._sync_batch_norm(module, *args, **kwargs)
        if isinstance(module, nn.RNNBase) and args and self._is_turned(args[0], module.batch_first):
            output, state = self._layer(_, module, args[0].transpose(0, 1), *args[1:], **kwargs)
            return output.transpose(0, 1), state
        if self._turns.obstacle():
            wrap_second_passes(self._states.frozen)
        elif meeting := self._meeting_at(module, args, kwargs):
            result = self._turns.wait(meeting)
            if result is not None:
                return result
        with self:
            return type(module).forward(module, *args, **kwargs)

    def _meeting_at(self, module: nn.Module, args: Any, kwargs: Any) -> Meeting | None:
        if isinstance(module, ENCODERS):
            others = (*args[1:], *kwargs.values())
            are_defaults = args and all(value is None or value is False for value in others)
            return layers.encoder(module, args[0], self._causal) if are_defaults else None
        if isinstance(module, nn.RNNBase):
            return layers.recurrent(module, *args, **kwargs)
        return layers.MEETINGS[type(module).forward](module, *args, **kwargs)

    def _is_turned(self, data: Any, batch_first: bool) -> bool:
        """Whether a layer that follows time has been given its samples in the place of time."""
        if not (self._follows_time and isinstance(data, Tensor) and data.ndim == 3):
            return False
        return data.shape[0 if batch_first else 1] != self._samples

    def _attention(
        self, attend: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
    ) -> Any:
        """torch passes each optional argument by its keyword here."""
        if self._is_turned(query, batch_first=False):
            self._refuse_second_pass("Attention without batch_first")
            steps = query.transpose(0, 1)
            output, weights = self._attention(attend, steps, steps, steps, *args, **options)
            return output.transpose(0, 1), weights
        if self._causal and query is key:
            self._refuse_second_pass("Attention with causal=True")
            options |= _causal_masks(query, options["attn_mask"], options["key_padding_mask"])
        return attend(query, key, value, *args, **options)

    def _refuse_second_pass(self, what: str) -> None:
        if self._turns.obstacle() in ("checkpoint", "an autograd Function"):
            raise ValueError(_cannot_run_inside(what, self._turns.obstacle()))

    def _batch_norm(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        norm = norm_of(function, args, kwargs)
        if not norm.training:
            return function(*args, **kwargs)
        norm = norm._replace(
            running_mean=self._states.original(norm.running_mean),
            running_var=self._states.original(norm.running_var),
        )
        weight = norm.weight if isinstance(norm.weight, nn.Parameter) else None
        key = (id(norm.running_mean), id(weight), norm.input.shape[1])
        module = current_module() or self._model
        return self._normalise(norm.input, Meeting(module, key, _run_batch_norm, norm))

    def _sync_batch_norm(self, module: nn.SyncBatchNorm, input: Tensor) -> Any:
        if not module.training:
            with self:
                return nn.SyncBatchNorm.forward(module, input)

        def run(inputs: list[Tensor]) -> list[Tensor]:
            self._states.enter(None)
            return _on_joined_values(inputs, partial(nn.SyncBatchNorm.forward, module))

        return self._normalise(input, Meeting(module, None, run, input))

    def _normalise(self, input: Tensor, meeting: Meeting) -> Any:
        """A row's nth visit to a batch norm meets the nth visits of the others."""
        if self._is_trial:
            return input.clone()
        if obstacle := self._turns.obstacle():
            raise ValueError(_cannot_run_inside("Batch norm in training", obstacle))
        visitor = (self._turns.current(), meeting.module, meeting.key)
        self._visits[visitor] += 1
        key = (meeting.module, meeting.key, self._visits[visitor])
        if key in self._held:
            raise ValueError(
                f"The samples reach a {type(meeting.module).__name__} and another batch norm in an "
                "order that run_layers cannot follow, so they cannot all share its statistics. "
                "Keep the layers that a loop calls in one nn.ModuleList of blocks."
            )
        result = self._turns.wait(meeting._replace(key=key, is_needed=True))
        self._held.add(key)
        return result


def _causal_masks(query: Tensor, given: Tensor | None, padding: Tensor | None) -> dict[str, Any]:
    future = torch.ones(len(query), len(query), dtype=torch.bool, device=query.device).triu(1)
    if given is None and padding is not None and padding.is_floating_point():
        given = padding.new_zeros(future.shape)  # torch wants two masks of one type
    if given is None:
        return {"attn_mask": future, "is_causal": True}
    return {
        "attn_mask": given.masked_fill(future, True if given.dtype == torch.bool else -torch.inf)
    }


def _run_batch_norm(norms: list[Norm]) -> list[Tensor]:
    first = norms[0]
    inputs = [norm.input for norm in norms]
    if all(norm.weight is first.weight and norm.bias is first.bias for norm in norms):
        return _on_joined_values(inputs, first.on)
    results = []
    bare = _on_joined_values(inputs, first._replace(weight=None, bias=None).on)
    for norm, result in zip(norms, bare, strict=True):
        shape = (-1, *[1] * (result.ndim - 2))
        result = result if norm.weight is None else result * norm.weight.view(shape)
        results.append(result if norm.bias is None else result + norm.bias.view(shape))
    return results


def _on_joined_values(inputs: list[Tensor], norm: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """`norm` gets them all as (1, channels, values)."""
    flat = [
        x if x.ndim == 3 and len(x) == 1 else x.transpose(0, 1).reshape(1, x.shape[1], -1)
        for x in inputs
    ]
    parts = layers.split_copies(norm(torch.cat(flat, 2)), [x.shape[2] for x in flat], 2)
    return [
        part if x is row else part.view(x.transpose(0, 1).shape).transpose(0, 1).contiguous()
        for x, row, part in zip(inputs, flat, parts, strict=True)
    ]


def _cannot_run_inside(what: str, obstacle: str | None) -> str:
    return (
        f"{what} needs run_layers, which cannot act inside {obstacle}. Put that around the call of "
        "run_layers, and not inside the module."
    )


def _refuse_collective(function: Any, /, *_: Any, **__: Any) -> None:
    raise ValueError(
        f"The module calls torch.distributed.{function.__name__}, which run_layers would repeat "
        "for each sample, so ranks with other numbers of samples would hang. Call it outside "
        "the module."
    )
