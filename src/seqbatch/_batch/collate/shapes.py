"""Refuse shapes that do not belong in one batch, and say what would make them fit."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._batch.collate.channels import mixed_channel_axis
from seqbatch._batch.collate.dtypes import ArrayOrTensor
from seqbatch._batch.collate.errors import CHECK_HINT, SampleError, find_odd


def shapes_of(rows: Sequence[ArrayOrTensor], blanks_fit: bool = False) -> tuple[Array, list[int]]:
    """The rows' shapes as (B, rank), and the blank rows.

    Those are `[]` or of shape (0,). If they fit any rank, they take another row's shape for now.
    """
    shapes = [row.shape for row in rows]
    blank = []
    ranks = set(map(len, shapes))
    if blanks_fit and 1 in ranks and (len(ranks) > 1 or shapes[0] == (0,)):
        blank = [index for index, shape in enumerate(shapes) if shape == (0,)]
        model = next((shape for shape in shapes if shape != (0,)), (0,))
        shapes = [model if shape == (0,) else shape for shape in shapes]
        ranks = set(map(len, shapes))
    if len(ranks) > 1:
        rank, count, odd = find_odd([len(shape) for shape in shapes])
        usual = next(shape for shape in shapes if len(shape) == rank)
        raise SampleError(
            f"samples differ in rank. {_samples_have(count)} {rank} "
            f"{'axis' if rank == 1 else 'axes'}, like {tuple(usual)}; ",
            odd,
            f" has {len(shapes[odd])}, {tuple(shapes[odd])}. {CHECK_HINT}",
        )
    sizes = np.fromiter(chain.from_iterable(shapes), np.int64)
    return sizes.reshape(len(shapes), len(shapes[0])), blank


def check_fixed_axes(shapes: Array, padded: tuple[int, ...]) -> None:
    """All axes of the (B, rank) `shapes` but the `padded` ones must agree."""
    if shapes.shape[1] == len(padded):
        return
    varying = np.flatnonzero((shapes != shapes[0]).any(axis=0)).tolist()
    wrong = [at for at in varying if at not in padded]
    if not wrong:
        return
    if mixed_channel_axis(shapes.tolist()) in wrong:
        fix = "These look like images: convert them with Stack(channels=3) or Pad(channels=3)."
    else:
        axis = varying[0] if len(varying) == 1 else tuple(varying)
        last = " (or axis=-1)" if varying == [shapes.shape[1] - 1] else ""
        rule = "" if padded else "use Pad instead of Stack, and "
        fix = f"If that is meant to vary, {rule}pass axis={axis}{last} to PadCollator or Pad."
    fault = f"samples differ on axis {wrong[0]}, which is not padded."
    raise _sizes_differ(shapes, wrong[0], fault, fix)


def refuse_padded_channels(shapes: Array) -> None:
    may_be_images = shapes.shape[1] == 3 and shapes[:, 0].max() <= 4
    if may_be_images and mixed_channel_axis(shapes.tolist()) == 0:
        fault = "samples look like images with different numbers of channels."
        fix = (
            "Convert them with the rule Stack(channels=3) or Pad(channels=3); if axis 0 really is "
            "a length, pass axis=0."
        )
        raise _sizes_differ(shapes, 0, fault, fix)


def _sizes_differ(shapes: Array, axis: int, fault: str, fix: str) -> SampleError:
    sizes = shapes[:, axis].tolist()
    size, count, odd = find_odd(sizes)
    return SampleError(
        f"{fault} {_samples_have(count)} size {size} there, like "
        f"{tuple(shapes[sizes.index(size)].tolist())}; ",
        odd,
        f" has {sizes[odd]}, {tuple(shapes[odd].tolist())}. {fix} {CHECK_HINT}",
    )


def _samples_have(count: int) -> str:
    return "One sample has" if count == 1 else f"{count} samples have"
