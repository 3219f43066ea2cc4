"""The two pieces of a matrix product that live in registers, written as LLVM instructions."""

from collections.abc import Callable
from itertools import product
from typing import Any

from numba import types
from numba.core import cgutils

from seqbatch._nn.rnn.native.kernel.jit import MATRIX, instructions
from seqbatch._nn.rnn.native.kernel.vector import (
    FLOATS,
    INTEGER,
    WIDTH,
    emit_broadcast,
    emit_load,
    emit_multiply_add,
    emit_pointer,
    emit_shuffle,
    emit_store,
)


def _locator(builder: Any, matrix: Any) -> Callable[..., Any]:
    """A function from a row, a column and more floats beyond them, to a pointer."""
    address, down, across = cgutils.unpack_tuple(builder, matrix, 3)
    first = emit_pointer(builder, address)

    def locate(row: Any, column: Any, beyond: int = 0) -> Any:
        row, column = (INTEGER(at) if isinstance(at, int) else at for at in (row, column))
        offset = builder.add(builder.mul(row, down), builder.mul(column, across))
        return builder.gep(first, [builder.add(offset, INTEGER(beyond))])

    return locate


def make_tile(rows: int, vectors: int) -> Callable[..., None]:
    """`result = start + left @ right`, for this many rows and vectors of the result."""
    cells = list(product(range(rows), range(vectors)))

    @instructions(types.void, MATRIX, MATRIX, MATRIX, MATRIX, types.int64)
    def tile(builder: Any, result: Any, start: Any, left: Any, right: Any, depth: Any) -> None:
        in_result, in_start, in_left, in_right = (
            _locator(builder, matrix) for matrix in (result, start, left, right)
        )
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
        with cgutils.for_range(builder, depth) as loop:
            lines = [
                emit_load(builder, in_right(loop.index, at // 2, at % 2 * WIDTH))
                for at in range(vectors)
            ]
            for row in range(rows):
                factor = emit_broadcast(builder, builder.load(in_left(row, loop.index)))
                for at, line in enumerate(lines):
                    total = emit_multiply_add(builder, factor, line, builder.load(sums[row, at]))
                    builder.store(total, sums[row, at])
        # Last, so that a sum over many blocks is rounded once for each block, not for each step.
        with builder.if_then(cgutils.is_not_null(builder, builder.extract_value(start, 0))):
            for row, at in cells:
                first = emit_load(builder, in_start(row, 0, at * WIDTH))
                builder.store(builder.fadd(builder.load(sums[row, at]), first), sums[row, at])
        for row, at in cells:
            emit_store(builder, in_result(row, 0, at * WIDTH), builder.load(sums[row, at]))

    return tile


@instructions(types.void, MATRIX, MATRIX)
def transpose_square(builder: Any, target: Any, source: Any) -> None:
    """Of WIDTH × WIDTH floats. Interleaving the two halves' rows log₂(WIDTH) times does it."""
    in_target, in_source, half = _locator(builder, target), _locator(builder, source), WIDTH // 2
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
