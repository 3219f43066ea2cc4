"""Refuse shapes that do not belong in one batch, and say what would make them fit."""

from collections import Counter

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._batch.collate.channels import mixed_channel_axis
from seqbatch._batch.collate.rows import CHECK_HINT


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
        fix = f"If that is meant to vary, {rule}pass axis={axis}{last}."
    raise ValueError(
        f"samples differ on axis {wrong[0]}, which is not padded. {_contrast(shapes, wrong[0])} "
        f"{fix} {CHECK_HINT}"
    )


def refuse_padded_channels(shapes: Array) -> None:
    if (
        shapes.shape[1] == 3
        and shapes[:, 0].max() <= 4
        and mixed_channel_axis(shapes.tolist()) == 0
    ):
        raise ValueError(
            f"samples look like images with different numbers of channels. {_contrast(shapes, 0)} "
            "Convert them with the rule Stack(channels=3) or Pad(channels=3); if axis 0 really is "
            f"a length, pass axis=0. {CHECK_HINT}"
        )


def _contrast(shapes: Array, axis: int) -> str:
    sizes = shapes[:, axis].tolist()
    size, count = Counter(sizes).most_common(1)[0]
    odd = next(index for index, other in enumerate(sizes) if other != size)
    return (
        f"{count} {'has' if count == 1 else 'have'} size {size} there, like "
        f"{tuple(shapes[sizes.index(size)].tolist())}; sample {odd} of this batch has "
        f"{sizes[odd]}, {tuple(shapes[odd].tolist())}."
    )
