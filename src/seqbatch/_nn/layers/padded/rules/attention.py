"""Self-attention: on a CPU by groups of like length, and elsewhere with torch's mask."""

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
from seqbatch._nn.layers.padded.timeline import RefusalError, Timeline

BATCH_FIRST = Axes(-3, (-2,))
TIME_FIRST = Axes(-2, (-3,))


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
        error = ValueError("run_layers does not give attention's weights. Pass need_weights=False.")
        weights = operation.run.track(Inexact(result.new_empty(0), error))
    return operation.run.track(steps.with_data(result)), weights


def _checked_input(operation: Operation) -> Steps:
    query, key, value = operation.args[:3]
    if not all(isinstance(one, Steps) and one.data is query.data for one in (query, key, value)):
        raise RefusalError("must be self-attention, with one tensor as query, key and value.")
    is_masked = operation.argument(16, "attn_mask") is not None
    if operation.argument(14, "key_padding_mask") is not None or (
        is_masked and not operation.argument(24, "is_causal")
    ):
        raise RefusalError("has a mask of its own. Leave that to run_layers, or its causal=True.")
    if operation.argument(7, "bias_k") is not None or operation.argument(9, "add_zero_attn"):
        raise RefusalError("has add_bias_kv or add_zero_attn, which run_layers does not take.")
    return query  # type: ignore[no-any-return]


def require_order(operation: Operation, steps: Steps, wanted: Axes) -> None:
    """For a layer that takes the axes `wanted`, and the features last."""
    if steps.data.ndim != 3 or steps.axes not in (BATCH_FIRST, TIME_FIRST):
        raise RefusalError(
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
