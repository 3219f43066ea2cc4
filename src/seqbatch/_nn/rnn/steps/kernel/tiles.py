"""The pieces of the two products that live in registers, written as LLVM instructions.

A large weight comes from main memory at every step. So while a tile computes, it prefetches a
share of the weight's next rows: `ahead` is their address, with the floats between two prefetches.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types

from seqbatch._kernels.code.jit import MATRIX, cgutils, instructions
from seqbatch._kernels.code.matrix import emit_locator
from seqbatch._kernels.code.vector import (
    FLOAT,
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

OUTPUTS = {16: 6, 8: 3, 4: 2}[WIDTH]  # of a forward tile, so that four rows fill the registers
PANEL = (4 if WIDTH == 16 else 2) * WIDTH  # the inputs of a backward tile, so that six rows do
STREAMS = 2  # the places in the next rows from which a tile prefetches


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    number = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, number, number, number])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, number(0), number(2), number(1)])  # into the second cache


def _emit_totals(builder: Any, vectors: list[Any]) -> list[Any]:
    """The sum of each vector's lanes, in the lanes of fewer vectors."""
    halves = [list(range(first, 2 * WIDTH, 2)) for first in (0, 1)]
    for _ in range(WIDTH.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], FLOATS(None)], strict=False)
        vectors = [
            builder.fadd(*(emit_shuffle(builder, *pair, half) for half in halves)) for pair in pairs
        ]
    return vectors


def forward_tile(rows: int) -> Callable[..., None]:
    """`y = x @ weight.T + bias` for OUTPUTS outputs, each as a dot product along the inputs."""
    cells = list(product(range(rows), range(OUTPUTS)))
    short = ir.VectorType(FLOAT, OUTPUTS)

    @instructions(types.void, MATRIX, MATRIX, MATRIX, types.int64, MATRIX, types.int64)
    def tile(builder: Any, y: Any, x: Any, weight: Any, bias: Any, ahead: Any, inputs: Any) -> None:
        in_y, in_x, in_weight, in_ahead = (emit_locator(builder, m) for m in (y, x, weight, ahead))
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}

        def add_products(at: Any, lanes: Any = None) -> None:
            factors = [emit_load(builder, in_x(row, at)) for row in range(rows)]
            for output in range(OUTPUTS):
                line = emit_load(builder, in_weight(output, at))
                for row, factor in enumerate(factors):
                    old = builder.load(sums[row, output])
                    new = emit_multiply_add(builder, factor, line, old)
                    new = new if lanes is None else builder.select(lanes, new, old)
                    builder.store(new, sums[row, output])

        with cgutils.for_range(builder, builder.udiv(inputs, INTEGER(WIDTH))) as loop:
            add_products(builder.mul(loop.index, INTEGER(WIDTH)))
            for stream in range(STREAMS):
                _emit_prefetch(builder, in_ahead(stream, loop.index))
        rest = builder.urem(inputs, INTEGER(WIDTH))
        with builder.if_then(cgutils.is_not_null(builder, rest)):
            # The last vector overlaps the one before it, and only its new lanes count.
            rest = emit_broadcast(builder, builder.sitofp(rest, FLOAT))
            lanes = builder.fcmp_ordered("<=", FLOATS(list(range(WIDTH, 0, -1))), rest)
            add_products(builder.sub(inputs, INTEGER(WIDTH)), lanes)
        totals = _emit_totals(builder, [builder.load(sums[cell]) for cell in cells])
        start = cgutils.alloca_once_value(builder, short(None))
        with builder.if_then(cgutils.is_not_null(builder, bias)):
            builder.store(builder.load(emit_pointer(builder, bias, short), align=4), start)
        for row in range(rows):
            own = list(range(row * OUTPUTS, (row + 1) * OUTPUTS))
            total = builder.fadd(
                emit_shuffle(builder, totals[0], totals[-1], own), builder.load(start)
            )
            builder.store(total, builder.bitcast(in_y(row, 0), short.as_pointer()), align=4)

    return tile


def backward_tile(rows: int) -> Callable[..., None]:
    """`x += y @ weight` for PANEL inputs."""
    cells = list(product(range(rows), range(0, PANEL, WIDTH)))

    @instructions(types.void, MATRIX, MATRIX, MATRIX, MATRIX, types.int64)
    def tile(builder: Any, x: Any, y: Any, weight: Any, ahead: Any, outputs: Any) -> None:
        in_x, in_y, in_weight, in_ahead = (emit_locator(builder, m) for m in (x, y, weight, ahead))
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
        with cgutils.for_range(builder, outputs) as loop:
            lines = {
                at: emit_load(builder, in_weight(loop.index, at)) for at in range(0, PANEL, WIDTH)
            }
            for row, at in cells:
                factor = emit_broadcast(builder, builder.load(in_y(row, loop.index)))
                total = emit_multiply_add(builder, factor, lines[at], builder.load(sums[row, at]))
                builder.store(total, sums[row, at])
            for stream in range(STREAMS):
                _emit_prefetch(builder, in_ahead(stream, loop.index))
        for cell in cells:
            total = builder.fadd(emit_load(builder, in_x(*cell)), builder.load(sums[cell]))
            emit_store(builder, in_x(*cell), total)

    return tile
