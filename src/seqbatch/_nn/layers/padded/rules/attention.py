"""Attention. On a CPU, torch's self-attention runs by groups of like length, and not by a mask."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seqbatch._batch.padded.axes import length_list
from seqbatch._frameworks.torch_graphs import is_in_graph
from seqbatch._nn.attention import Groups, attend_by_groups, group_by_length
from seqbatch._nn.layers.padded.operation import Operation
from seqbatch._nn.layers.padded.steps import Axes, Inexact, Steps
from seqbatch._nn.layers.padded.timeline import RefusalError, Timeline, WrongAxisError, refuse_rows

BATCH_FIRST = Axes(-3, (-2,))
TIME_FIRST = Axes(-2, (-3,))
_OPERANDS = ("query", "key", "value")
_OPTIONS = ("scale", "enable_gqa")


def self_attention(operation: Operation) -> tuple[Tensor, Tensor | None]:
    """For `functional.multi_head_attention_forward`, which takes (T, B, features)."""
    steps = _checked_input(operation)
    require_order(operation, steps, TIME_FIRST)
    argument = operation.argument
    heads = argument(4, "num_heads")
    options: dict[str, Any] = {
        "dropout": argument(10, "dropout_p") if argument(13, "training", True) else 0.0,
        "causal": operation.run.causal or argument(24, "is_causal", False),
    }

    def with_projections(data: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        projected = functional.linear(
            data, argument(5, "in_proj_weight"), argument(6, "in_proj_bias")
        )
        attended = attend(projected.unflatten(-1, (3, heads, data.shape[-1] // heads)))
        return functional.linear(
            attended, argument(11, "out_proj_weight"), argument(12, "out_proj_bias")
        )

    def on_joined(joined: Tensor, groups: Groups) -> Tensor:
        return with_projections(joined, partial(attend_by_groups, groups=groups, **options))

    if can_join(steps):
        result = by_groups(steps, on_joined)
    else:
        masked = partial(_attend_with_mask, timeline=steps.timeline, **options)
        result = turned(with_projections(turned(steps.data, steps), masked), steps)
    weights = None
    if operation.argument(15, "need_weights", True):
        error = RefusalError("The padded route does not give attention's weights.")
        weights = operation.run.track(Inexact(result.new_empty(0), error))
    return operation.run.track(steps.with_data(result)), weights


def dot_product(operation: Operation) -> Tensor:
    """For `scaled_dot_product_attention`. The keys may have other lengths than the queries."""
    query, key, value = (operation.argument(at, name) for at, name in enumerate(_OPERANDS))
    if not all(isinstance(one, Steps) and one.axes.times == (-2,) for one in (query, key, value)):
        raise RefusalError("takes a query, a key and a value with the batch's steps on axis -2.")
    is_aligned = query.axes == key.axes == value.axes and key.timeline.equals(value.timeline)
    if not is_aligned or query.axes.batch in (None, -1):
        raise RefusalError("combines tensors whose samples or steps lie on different axes.")
    if operation.argument(3, "attn_mask") is not None:
        raise RefusalError("has a mask of its own.")
    key.timeline.require_no_gaps()
    query.timeline.require_no_gaps()
    has_none = (key.timeline.lengths < 1) & (query.timeline.lengths > 0)
    refuse_rows(has_none.any(dim=1), "has a row with queries and no keys.")
    real = key.mask().mT
    allowed = real | ~real.any(dim=-1, keepdim=True)  # an empty row would be NaN
    if operation.argument(5, "is_causal", False):
        shape = (query.data.shape[-2], key.data.shape[-2])
        allowed = allowed & real.new_ones(shape).tril()
    options = {name: operation.kwargs[name] for name in _OPTIONS if name in operation.kwargs}
    dropout = operation.argument(4, "dropout_p", 0.0)
    attended = operation.function(query.data, key.data, value.data, allowed, dropout, **options)
    return operation.run.track(query.with_data(attended))


def _checked_input(operation: Operation) -> Steps:
    query, key, value = operation.args[:3]
    if not all(isinstance(one, Steps) and one.data is query.data for one in (query, key, value)):
        raise RefusalError("must be self-attention, with one tensor as query, key and value.")
    is_masked = operation.argument(16, "attn_mask") is not None
    if operation.argument(14, "key_padding_mask") is not None or (
        is_masked and not operation.argument(24, "is_causal")
    ):
        raise RefusalError("has a mask of its own.")
    if operation.argument(7, "bias_k") is not None or operation.argument(9, "add_zero_attn"):
        raise RefusalError("has add_bias_kv or add_zero_attn.")
    return query  # type: ignore[no-any-return]


def require_order(operation: Operation, steps: Steps, wanted: Axes) -> None:
    """For a layer that takes the axes `wanted`, and the features last."""
    if steps.data.ndim != 3 or steps.axes not in (BATCH_FIRST, TIME_FIRST):
        raise WrongAxisError(
            f"takes (B, T, features), but got shape {tuple(steps.data.shape)} with time elsewhere. "
            "Move time first, as with padded.transpose(1, 2)."
        )
    if steps.axes != wanted and not operation.run.follows_time:
        raise RefusalError("would read samples as steps. Change its batch_first, or transpose.")


def turned(data: Tensor, like: Steps) -> Tensor:
    """From the order of `like` to (B, T, features), or back."""
    return data if like.axes == BATCH_FIRST else data.transpose(0, 1)


def can_join(steps: Steps) -> bool:
    return steps.data.is_cpu and not is_in_graph() and bool(steps.timeline.mask.any())


def by_groups(steps: Steps, compute: Callable[[Tensor, Groups], Tensor]) -> Tensor:
    """`compute` gets the real steps as (steps, features). The result has zeros as padding."""
    mask = steps.timeline.mask
    places = mask.flatten().nonzero()[:, 0]
    joined = turned(steps.data, steps).flatten(0, 1).index_select(0, places)
    joined = compute(
        joined, group_by_length(np.array(length_list(mask.sum(dim=1))), joined.shape[1])
    )
    data = joined.new_zeros(mask.numel(), joined.shape[1]).index_copy_(0, places, joined)
    return turned(data.view(*mask.shape, joined.shape[1]), steps)


def _attend_with_mask(
    projected: Tensor, timeline: Timeline, dropout: float, causal: bool
) -> Tensor:
    query, key, value = (one.transpose(1, 2) for one in projected.unbind(2))
    real = timeline.device_mask[:, None, None, :]
    # A step with nothing to attend to would be NaN, so one in the padding is given something.
    allowed: Tensor | None = real | ~real.any(dim=3, keepdim=True)
    if causal and not is_in_graph() and not (timeline.mask[:, 1:] & ~timeline.mask[:, :-1]).any():
        allowed = None  # the padding comes after every real step
    elif causal:
        times = torch.arange(real.shape[3], device=real.device)
        allowed = (real & (times < times[:, None])) | (times == times[:, None])
    attended = functional.scaled_dot_product_attention(
        query, key, value, allowed, dropout, is_causal=allowed is None
    )
    return attended.transpose(1, 2).flatten(2)
