"""Join the results of batches, as if the samples had come in dataset order."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqbatch._base.arguments import Array
from seqbatch._hf.evaluation.batches import Share
from seqbatch._hf.fields import IGNORED
from seqbatch._samples.structure import CONTAINERS, kind_in_batch, map_fields, walk


class Result(NamedTuple):
    share: Share
    width: int  # of inputs that are padded on the left, and otherwise 0
    loss: float  # the mean of its terms
    terms: float
    outputs: dict[str, Any]  # the arguments of an `EvalPrediction`, on the host


def mean_loss(results: list[Result], skips_nan: bool) -> float:
    """Over all terms. `skips_nan` is the trainer's option to leave out what is not finite."""
    losses, terms = np.array([(one.loss, one.terms) for one in results]).T
    kept = (terms > 0) & (np.isfinite(losses) | (not skips_nan))
    return float(np.average(losses[kept], weights=terms[kept])) if kept.any() else np.nan


def join(results: list[Result], args: Any) -> Any:
    """Their outputs, as those of one batch. `args` are the `TrainingArguments`."""
    walks = (walk(one.outputs, kind_at=kind_in_batch) for one in results)
    fields = ([field for _, kind, field in one if kind not in CONTAINERS] for one in walks)
    joined = (_join(parts, results, args) for parts in zip(*fields, strict=True))
    return map_fields(results[0].outputs, lambda _: next(joined), kind_in_batch)


def _join(parts: Any, results: list[Result], args: Any) -> Any:
    """Rows are filled up with −100, as `Trainer` does. After left padding they stay aligned."""
    if not isinstance(parts[0], Tensor):
        if len(parts) == 1 or parts[0] is None:
            return parts[0]
        raise TypeError(
            f"The batches' predictions must be tensors, but one is a {type(parts[0]).__name__}. "
            "Name that output in ignore_keys, or drop it in preprocess_logits_for_metrics."
        )
    parts = torch.atleast_1d(list(parts))
    sizes = [*map(len, parts)]
    batch_size = args.eval_batch_size
    keys = [_keys(one.share, rows, batch_size) for one, rows in zip(results, sizes, strict=True)]
    places = torch.from_numpy(np.concatenate(keys).argsort(kind="stable").argsort())
    starts = np.zeros((len(parts), parts[0].ndim - 1), int)
    has_steps = len({part.shape[1:2] for part in parts}) > 1
    if has_steps or getattr(args, "predict_with_generate", False):  # which pads to one width
        widths = np.array([[one.width] for one in results])
        starts[:, :1] = widths.max() - widths
    ends = starts + np.array([part.shape[1:] for part in parts], int)
    joined = parts[0].new_full((len(places), *ends.max(axis=0).tolist()), IGNORED)
    for rows, part, start, end in zip(places.split(sizes), parts, starts, ends, strict=True):
        joined[(rows, *map(slice, start, end))] = part
    return joined


def _keys(share: Share, rows: int, batch_size: int) -> Array:
    """What sorts an output's rows into the order that the trainer's own batches give."""
    indices, blocks, _ = share
    if rows % len(indices):  # it is of the batch as a whole
        return np.full(rows, indices[0])
    if rows != blocks * len(indices):  # such as several generated sequences for each sample
        return np.repeat(indices, rows // len(indices))
    batches, places = np.divmod(indices, batch_size)
    return np.ravel((batches * blocks + np.arange(blocks)[:, None]) * batch_size + places)
