"""Matrices in raw memory."""

from collections.abc import Callable
from typing import Any

from numba import types

from seqbatch._kernels.code.jit import MATRIX, Matrix, cgutils, inlined, instructions
from seqbatch._kernels.code.vector import (
    INTEGER,
    WIDTH,
    emit_load,
    emit_pointer,
    emit_shuffle,
    emit_store,
)


@inlined
def by_rows(address: int, stride: int) -> Matrix:
    return address, stride, 1


def emit_locator(builder: Any, matrix: Any) -> Callable[..., Any]:
    """A function from a row, a column and more floats beyond them, to a pointer."""
    address, down, across = cgutils.unpack_tuple(builder, matrix, 3)
    first = emit_pointer(builder, address)

    def locate(row: Any, column: Any, beyond: int = 0) -> Any:
        row, column = (INTEGER(at) if isinstance(at, int) else at for at in (row, column))
        offset = builder.add(builder.mul(row, down), builder.mul(column, across))
        return builder.gep(first, [builder.add(offset, INTEGER(beyond))])

    return locate


@instructions(types.void, MATRIX, MATRIX)
def transpose_square(builder: Any, target: Any, source: Any) -> None:
    """Transpose WIDTH × WIDTH floats, by interleaving the two halves' rows log₂(WIDTH) times."""
    in_target = emit_locator(builder, target)
    in_source = emit_locator(builder, source)
    half = WIDTH // 2
    lines = [emit_load(builder, in_source(row, 0)) for row in range(WIDTH)]
    patterns = [[first + at // 2 + at % 2 * WIDTH for at in range(WIDTH)] for first in (0, half)]
    for _ in range(WIDTH.bit_length() - 1):
        lines = [
            emit_shuffle(builder, lines[row], lines[row + half], pattern)
            for row in range(half)
            for pattern in patterns
        ]
    for row, line in enumerate(lines):
        emit_store(builder, in_target(row, 0), line)
