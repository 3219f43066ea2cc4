"""Attention by groups for a flat row, through the attention and mask interfaces of transformers.

In place of the row's mask, a model gets a `Documents`, and passes it on to its attention.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqbatch._base.arguments import Array
from seqbatch._frameworks.transformers import wrapping_sdpa
from seqbatch._nn.attention import Groups, group_by_length, join_groups, pad_groups

Allows = Callable[[Array, Array], Array]  # whether each query may read each key, by their steps


class Documents:
    """The parts of a row that a layer's mask keeps apart, and the mask within each."""

    def __init__(self, groups: Groups, masks: list[Tensor | None], make_whole: Any) -> None:
        self.groups = groups
        self.masks = masks  # of each group; None if it is plainly causal
        self.whole = cache(make_whole)  # the model's own mask, for a layer that cannot use groups


def attending_by_groups(model: nn.Module) -> AbstractContextManager[None]:
    """Meanwhile, this model's `sdpa` attends by groups. Its config is not changed.

    The context must span the backward pass, which runs checkpointed layers again.
    """
    configs = {id(vars(module)["config"]) for module in model.modules() if "config" in vars(module)}
    return wrapping_sdpa(_attend, partial(_mask, configs))


def call_by_groups(trainer: Any, function: Any, *arguments: Any, **options: Any) -> Any:
    with attending_by_groups(trainer.model):
        return function(*arguments, **options)


def _mask(configs: set[int], own_mask: Any, *arguments: Any, **options: Any) -> Any:
    make_whole = partial(own_mask, *arguments, **options)
    if id(options.get("config")) not in configs or not _is_one_unpadded_row(options):
        return make_whole()
    allows = partial(_allows, options["mask_function"], options["device"])
    steps = np.arange(options["q_length"])
    neighbours = np.stack([steps[:-1], steps[1:]])
    reads_next, reads_previous = allows(neighbours, neighbours[[1, 0]])
    edges = np.flatnonzero(np.concatenate([[True], ~(reads_next | reads_previous), [True]]))
    if len(edges) == 2:
        return make_whole()
    lengths = np.diff(edges)
    features = getattr(options["config"], "hidden_size", 512)
    groups = group_by_length(lengths, features, options["device"])
    # If a step may read its document's start, no sliding window limits it.
    is_causal = allows(steps, np.repeat(edges[:-1], lengths)) & ~reads_next.any()
    return Documents(groups, _masks_of(groups, allows, is_causal), make_whole)


def _is_one_unpadded_row(options: dict[str, Any]) -> bool:
    """Whether the batch is one row without padding, and its mask function takes index tensors."""
    return (
        options.get("batch_size") == 1
        and options.get("q_length", 0) == options.get("kv_length")
        and options.get("attention_mask") is None
        and options.keys() >= {"mask_function", "device"}
        and not options.get("use_vmap")
    )


def _allows(mask_function: Any, device: torch.device, queries: Array, keys: Array) -> Array:
    first = np.zeros(1, np.int64)  # row and head
    indices = (torch.from_numpy(one).to(device) for one in (first, first, queries, keys))
    allowed = mask_function(*indices).numpy(force=True)
    return np.broadcast_to(allowed, np.broadcast_shapes(queries.shape, keys.shape))


def _masks_of(groups: Groups, allows: Allows, is_causal: Array) -> list[Tensor | None]:
    if is_causal.all():
        return [None] * len(groups.groups)
    masks: list[Tensor | None] = []
    device = groups.places.device
    steps = torch.arange(len(is_causal), device=device)
    for group, padded in zip(groups.groups, pad_groups(steps, groups), strict=True):
        rows = padded.numpy(force=True)
        if is_causal[rows].all():
            masks.append(None)
        else:
            mask = torch.tensor(
                allows(rows[:, None, :, None], rows[:, None, None, :]), device=device
            )
            masks.append(mask if group.mask is None else mask & group.mask)
    return masks


def _attend(
    own_attention: Any,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    """The inputs are (1, heads, steps, size), and the output is (1, steps, heads, size)."""
    if not isinstance(attention_mask, Documents):
        return own_attention(module, query, key, value, attention_mask, *arguments, **options)
    groups = attention_mask.groups
    is_of_row = all(one.shape[::2] == (1, len(groups.places)) for one in (query, key))
    if not is_of_row or options.get("position_bias") is not None:
        whole = attention_mask.whole()
        return own_attention(module, query, key, value, whole, *arguments, **options)
    options["is_causal"] = True  # where there is no mask
    padded = [pad_groups(one.squeeze(0).transpose(0, 1), groups) for one in (query, key, value)]
    results = []
    for mask, *three in zip(attention_mask.masks, *padded, strict=True):
        heads_first = [one.transpose(1, 2) for one in three]
        results.append(own_attention(module, *heads_first, mask, *arguments, **options)[0])
    return join_groups(results, groups)[None], None
