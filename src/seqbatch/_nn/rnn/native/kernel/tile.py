"""The piece of a matrix product that lives in registers, written as LLVM instructions."""

from collections.abc import Callable
from itertools import product
from typing import Any

from numba import types

from seqbatch._kernels.code.jit import MATRIX, cgutils, instructions
from seqbatch._kernels.code.matrix import emit_locator
from seqbatch._kernels.code.vector import (
    FLOATS,
    WIDTH,
    emit_broadcast,
    emit_load,
    emit_multiply_add,
    emit_store,
)


def make_tile(rows: int, vectors: int) -> Callable[..., None]:
    """`result = start + left @ right`, for this many rows and vectors of the result."""
    cells = list(product(range(rows), range(vectors)))

    @instructions(types.void, MATRIX, MATRIX, MATRIX, MATRIX, types.int64)
    def tile(builder: Any, result: Any, start: Any, left: Any, right: Any, depth: Any) -> None:
        in_result, in_start, in_left, in_right = (
            emit_locator(builder, matrix) for matrix in (result, start, left, right)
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
