"""One width for a batch's padded fields, out of a sampler's fixed shapes."""

import reprlib
from typing import Any

from seqbatch._base.arguments import require_int
from seqbatch._base.messages import first_few

Shapes = list[tuple[int, int]]


def read_shapes(shapes: Any, multiple_of: Any) -> Shapes | None:
    if shapes is None:
        return None
    try:
        pairs = [(count, width) for count, width in shapes]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise TypeError(
            f"shapes must list (count, width) pairs, but is {reprlib.repr(shapes)}. Give the "
            "number to the sampler, and pass shapes=sampler.shapes here."
        )
    if multiple_of is not None:
        raise ValueError(
            "shapes and multiple_of both set the width. Leave out multiple_of, or give it to the "
            "rule of a field that is to have a width of its own."
        )
    return [
        (require_int("a shape's count", count), require_int("a shape's width", width, least=0))
        for count, width in pairs
    ]


class SharedWidth:
    """The narrowest width that is listed for this count of samples, and holds each field so far."""

    def __init__(self, shapes: Shapes, count: int) -> None:
        self._count = count
        self._listed = sorted(width for listed, width in shapes if listed == count)
        self._listed = self._listed or [max(width for _, width in shapes)]
        self.value = self._listed[0]
        self.uses = 0

    def fit(self, longest: int) -> int:
        if longest > self._listed[-1]:
            raise ValueError(
                f"a sample has length {longest:,}, but shapes allows a batch of {self._count:,} "
                f"only the widths {first_few(self._listed[::-1])}. Give the sampler the lengths of "
                "the longest field, with any added tokens, or give this field a width of its own "
                "with Pad(truncate=n, multiple_of=n)."
            )
        self.value = next(width for width in self._listed if width >= max(longest, self.value))
        self.uses += 1
        return self.value
