"""Images: telling where their channels are, and converting between grey, RGB and RGBA."""

from collections.abc import Collection, Sequence

import torch

from seqbatch._batch.collate.dtypes import ArrayOrTensor, as_tensor, dtype_name

CHANNEL_COUNTS = (1, 3, 4)
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601
_OPAQUE = {"bool": 1, "int8": 127, "int16": 32767, "uint16": 65535}


def count_channels(shape: Sequence[int], axis: int) -> int | None:
    """None unless this could be an image with its channels on `axis`. A grey one may lack that."""
    sides = list(shape)
    count = sides.pop(axis) if len(sides) == 3 else 1
    return count if len(sides) == 2 and count in CHANNEL_COUNTS and min(sides) > 4 else None


def mixed_channel_axis(shapes: Collection[Sequence[int]]) -> int | None:
    """0 or 2 if these look like images whose channel counts differ on that axis."""
    for axis in (0, 2):
        counts = {count_channels(shape, axis) for shape in shapes}
        if len(counts) > 1 and None not in counts:
            return axis
    return None


def find_channel_axis(shapes: Sequence[Sequence[int]], given: int | None) -> int:
    for index, shape in enumerate(shapes):
        if len(shape) not in (2, 3):
            raise ValueError(
                f"channels= converts images of 2 or 3 axes, but sample {index} of this batch has "
                f"shape {tuple(shape)}."
            )
    if given is not None:
        return given % 3
    full = [shape for shape in shapes if len(shape) == 3]
    if not full:
        raise ValueError(
            "these images are all grey, with two axes, so they do not show where the channels go. "
            "Pass channel_axis=-1 for (H, W, C), or channel_axis=0 for (C, H, W)."
        )
    possible = [at for at in (0, 2) if all(shape[at] in CHANNEL_COUNTS for shape in full)]
    if len(possible) == 2:  # tiny images: the channels are what differs
        possible = [at for at in possible if len({shape[at] for shape in full}) > 1]
    if len(possible) != 1:
        examples = " and ".join(map(str, sorted({tuple(shape) for shape in full})[:3]))
        raise ValueError(
            f"cannot tell which axis holds 1, 3 or 4 channels in shapes like {examples}. Pass "
            "channel_axis=0 or channel_axis=-1."
        )
    return possible[0]


def convert_channels(row: ArrayOrTensor, channels: int, axis: int, index: int) -> ArrayOrTensor:
    if row.ndim == 2:
        row = row[(slice(None),) * axis + (None,)]
    count = row.shape[axis]
    if count not in CHANNEL_COUNTS:
        raise ValueError(
            f"sample {index} of this batch has {count} channels on axis {axis} of its shape "
            f"{tuple(row.shape)}, and only 1, 3 and 4 can be converted. Check channel_axis."
        )
    if count == channels:
        return row
    image = as_tensor(row).movedim(axis, -1)[..., :3]
    if channels == 1:
        grey = image.double() @ torch.tensor(_LUMA, dtype=torch.float64, device=image.device)
        image = (grey if image.is_floating_point() else grey.round()).to(image.dtype)[..., None]
    else:
        image = image.expand(*image.shape[:2], 3)
    if channels == 4:
        opaque = 1 if image.is_floating_point() else _OPAQUE.get(dtype_name(row.dtype), 255)
        image = torch.cat([image, torch.full_like(image[..., :1], opaque)], dim=-1)
    image = image.movedim(-1, axis)
    return image if isinstance(row, torch.Tensor) else image.numpy().astype(row.dtype, copy=False)
