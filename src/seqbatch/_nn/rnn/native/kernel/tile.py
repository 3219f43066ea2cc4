"""The pieces of a matrix product that live in registers, written as LLVM instructions."""

from itertools import product
from typing import Any

from numba import types

from seqbatch._kernels.code.jit import MATRIX, cgutils, instructions
from seqbatch._kernels.code.matrix import emit_locator
from seqbatch._kernels.code.vector import (
    FLOAT,
    FLOATS,
    INTEGER,
    VECTOR,
    WIDTH,
    emit_broadcast,
    emit_load,
    emit_multiply_add,
    emit_shuffle,
    emit_store,
)

# The most rows whose sums fit in the registers beside the operands, if each row has four vectors.
# AVX-512 has 32 registers, and AVX2 has 16, of which six rows of two vectors fill 15.
WIDE_ROWS = 6 if WIDTH == 16 else 2
# The rows that a tile can have, for each number of vectors. Each one adds to the time to compile.
_HEIGHTS = {4: (6, 4, 3, 2, 1) if WIDE_ROWS == 6 else (2, 1), 2: (6, 5, 4, 3, 2, 1), 1: (6, 1)}
_DOTS_AT_ONCE = min(WIDTH, 8)  # each needs a register for its address


@instructions(types.int64, MATRIX, MATRIX, MATRIX, MATRIX, types.int64, types.int64, types.int64)
def tile(
    builder: Any, result: Any, start: Any, left: Any, right: Any, rows: Any, depth: Any, width: Any
) -> Any:
    """`result = start + left @ right`, for `width` vectors of up to `rows` rows. Says how many."""
    builder.function.attributes.add("optsize")  # unrolled loops run and compile more slowly
    taken = cgutils.alloca_once_value(builder, rows)
    end = builder.append_basic_block()
    for vectors, heights in _HEIGHTS.items():
        with builder.if_then(builder.icmp_signed("==", width, INTEGER(vectors))):
            for height in heights:
                with builder.if_then(builder.icmp_signed(">=", rows, INTEGER(height))):
                    _emit_tile(builder, [result, start, left, right], height, depth, vectors)
                    builder.store(INTEGER(height), taken)
                    builder.branch(end)
    builder.branch(end)
    builder.position_at_end(end)
    return builder.load(taken)


def _emit_tile(builder: Any, matrices: list[Any], rows: int, depth: Any, vectors: int) -> None:
    in_result, in_start, in_left, in_right = (emit_locator(builder, one) for one in matrices)
    cells = list(product(range(rows), range(vectors)))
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
    with builder.if_then(cgutils.is_not_null(builder, builder.extract_value(matrices[1], 0))):
        for row, at in cells:
            first = emit_load(builder, in_start(row, 0, at * WIDTH))
            builder.store(builder.fadd(builder.load(sums[row, at]), first), sums[row, at])
    for row, at in cells:
        emit_store(builder, in_result(row, 0, at * WIDTH), builder.load(sums[row, at]))


@instructions(VECTOR, MATRIX, MATRIX, types.int64)
def dot_products(builder: Any, left: Any, weight: Any, depth: Any) -> Any:
    """Of the first row of `left` with WIDTH columns of `weight`. `depth` is WIDTH or more."""
    in_left = emit_locator(builder, left)
    in_weight = emit_locator(builder, weight)
    # The first vector counts only in part, so that the last ends exactly where the rows do.
    last = builder.urem(builder.sub(depth, INTEGER(1)), INTEGER(WIDTH))
    limit = emit_broadcast(builder, builder.sitofp(last, FLOAT))
    counts = builder.fcmp_ordered("<=", FLOATS([*map(float, range(WIDTH))]), limit)
    second = builder.add(last, INTEGER(1))
    lines: list[Any] = []
    for top in range(0, WIDTH, _DOTS_AT_ONCE):
        sums = {}
        for row in range(top, top + _DOTS_AT_ONCE):
            pair = (emit_load(builder, pointer) for pointer in (in_left(0, 0), in_weight(0, row)))
            first = builder.select(counts, builder.fmul(*pair), FLOATS(None))
            sums[row] = cgutils.alloca_once_value(builder, first)
        with cgutils.for_range_slice(builder, second, depth, INTEGER(WIDTH)) as (at, _):
            factor = emit_load(builder, in_left(0, at))
            for row, total in sums.items():
                line = emit_load(builder, in_weight(at, row))
                builder.store(emit_multiply_add(builder, factor, line, builder.load(total)), total)
        lines += map(builder.load, sums.values())
    return _emit_sums(builder, lines)


def _emit_sums(builder: Any, lines: list[Any]) -> Any:
    """Each line's sum in a lane of its own, by adding neighbouring lanes log₂(WIDTH) times."""
    halves = [[*range(first, 2 * WIDTH, 2)] for first in (0, 1)]
    while len(lines) > 1:
        lines = [
            builder.fadd(*(emit_shuffle(builder, one, other, half) for half in halves))
            for one, other in zip(lines[::2], lines[1::2], strict=True)
        ]
    return lines[0]
