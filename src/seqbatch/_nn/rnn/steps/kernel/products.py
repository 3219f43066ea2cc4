"""A few rows times a weight, or its transpose. Each product reads the weight once, in order."""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types

from seqbatch._kernels.arrays import WIDEST
from seqbatch._kernels.code import vector
from seqbatch._kernels.code.jit import MATRIX, Matrix, cgutils, compiled, instructions
from seqbatch._kernels.code.matrix import by_rows, emit_locator
from seqbatch._kernels.code.memory import emit_prefetch, fill_row
from seqbatch._kernels.code.vector import FLOAT, FLOATS, INTEGER, WIDTH, emit_load, emit_shuffle
from seqbatch._nn.rnn.native.kernel.product import by_panels, multiply

_OUTPUTS = {16: 6, 8: 3, 4: 2}[WIDTH]  # of a forward tile, so that four rows fill the registers
_BLOCK = 32  # rows of the weight, which is as many streams as a CPU prefetches by itself


def _emit_totals(builder: Any, vectors: list[Any]) -> list[Any]:
    """The sum of each vector's lanes, in the lanes of fewer vectors."""
    halves = [list(range(first, 2 * WIDTH, 2)) for first in (0, 1)]
    for _ in range(WIDTH.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], FLOATS(None)], strict=False)
        vectors = [
            builder.fadd(*(emit_shuffle(builder, *pair, half) for half in halves)) for pair in pairs
        ]
    return vectors


def _make_tile(rows: int, streams: int) -> Callable[..., None]:
    """`y = x @ weight.T + bias` for _OUTPUTS outputs. It prefetches `streams` rows of `ahead`."""
    cells = list(product(range(rows), range(_OUTPUTS)))
    short = ir.VectorType(FLOAT, _OUTPUTS)

    @instructions(types.void, MATRIX, MATRIX, MATRIX, types.int64, MATRIX, types.int64)
    def tile(builder: Any, y: Any, x: Any, weight: Any, bias: Any, ahead: Any, inputs: Any) -> None:
        in_y, in_x, in_weight, in_ahead = (emit_locator(builder, m) for m in (y, x, weight, ahead))
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}

        def add_products(at: Any, lanes: Any = None) -> None:
            factors = [emit_load(builder, in_x(row, at)) for row in range(rows)]
            for output in range(_OUTPUTS):
                line = emit_load(builder, in_weight(output, at))
                for row, factor in enumerate(factors):
                    old = builder.load(sums[row, output])
                    new = vector.emit_multiply_add(builder, factor, line, old)
                    new = new if lanes is None else builder.select(lanes, new, old)
                    builder.store(new, sums[row, output])

        with cgutils.for_range(builder, builder.udiv(inputs, INTEGER(WIDTH))) as loop:
            add_products(builder.mul(loop.index, INTEGER(WIDTH)))
            for row in range(streams):
                emit_prefetch(builder, in_ahead(row, loop.index))
        rest = builder.urem(inputs, INTEGER(WIDTH))
        with builder.if_then(cgutils.is_not_null(builder, rest)):
            # The last vector overlaps the one before it, and only its new lanes count.
            rest = vector.emit_broadcast(builder, builder.sitofp(rest, FLOAT))
            lanes = builder.fcmp_ordered("<=", FLOATS(list(range(WIDTH, 0, -1))), rest)
            add_products(builder.sub(inputs, INTEGER(WIDTH)), lanes)
        totals = _emit_totals(builder, [builder.load(sums[cell]) for cell in cells])
        start = cgutils.alloca_once_value(builder, short(None))
        with builder.if_then(cgutils.is_not_null(builder, bias)):
            builder.store(builder.load(vector.emit_pointer(builder, bias, short), align=4), start)
        for row in range(rows):
            own = list(range(row * _OUTPUTS, (row + 1) * _OUTPUTS))
            total = emit_shuffle(builder, totals[0], totals[-1], own)
            target = builder.bitcast(in_y(row, 0), short.as_pointer())
            builder.store(builder.fadd(total, builder.load(start)), target, align=4)

    return tile


_one_row = _make_tile(1, _OUTPUTS)
_four_of_few_rows = _make_tile(4, _OUTPUTS)
_four_of_many_rows = _make_tile(4, 2)


@compiled
def forward(y: Matrix, x: int, weight: int, bias: int, rows: int, inputs: int, count: int) -> None:
    """`y = x @ weight.T + bias`, for `count` outputs. A last tile overlaps the one before it."""
    height = 4 if rows >= 4 else 1
    # A large weight comes from main memory, so each tile prefetches a share of its next rows.
    # Memory is faster with more streams, but many rows need the time for their own loads.
    streams = _OUTPUTS if rows <= 16 else 2
    stream = _OUTPUTS * inputs // streams
    pace = min(_OUTPUTS * WIDTH // streams // -(-rows // height), WIDEST)
    for first in range(0, count, _OUTPUTS):
        output = min(first, count - _OUTPUTS)
        lines = by_rows(weight + output * inputs, inputs)
        start = bias + output if bias else 0
        for top in range(0, rows, height):
            row = min(top, rows - height)
            result = by_rows(y[0] + row * y[1] + output, y[1])
            factors = by_rows(x + row * inputs, inputs)
            ahead = (lines[0] + _OUTPUTS * inputs + top * stream // rows, stream, pace)
            if rows > 16:
                _four_of_many_rows(result, factors, lines, start, ahead, inputs)
            elif rows >= 4:
                _four_of_few_rows(result, factors, lines, start, ahead, inputs)
            else:
                _one_row(result, factors, lines, start, ahead, inputs)


@compiled
def backward(x: Matrix, y: Matrix, weight: int, rows: int, inputs: int, count: int) -> None:
    """`x += y @ weight`, for `count` outputs. `x` has padded rows, and a spare one."""
    # `multiply` reads whole vectors, so a last row that ends inside of one is a padded copy.
    last = count - 1 if inputs % WIDTH else count
    for first in range(0, last, _BLOCK):
        lines = by_panels(weight + first * inputs, inputs)
        multiply(x, x, by_rows(y[0] + first, y[1]), lines, rows, min(last - first, _BLOCK), inputs)
    if last < count:
        spare = x[0] + rows * x[1]
        fill_row(spare, weight + last * inputs, inputs)
        multiply(x, x, by_rows(y[0] + last, y[1]), by_panels(spare, 0), rows, 1, inputs)
