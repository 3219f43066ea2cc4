"""Reading and copying by address. An address counts floats."""

from typing import Any

from llvmlite import ir
from numba import types

from seqbatch._kernels.arrays import WIDEST
from seqbatch._kernels.code.jit import cgutils, compiled, inlined, instructions
from seqbatch._kernels.code.vector import INTEGER, WIDTH, emit_pointer, load, store


@instructions(types.int64, types.int64, types.int64)
def read_integer(builder: Any, address: Any, index: Any) -> Any:
    return builder.load(builder.gep(emit_pointer(builder, address, INTEGER), [index]))


@instructions(types.float32, types.int64)
def read_float(builder: Any, address: Any) -> Any:
    return builder.load(emit_pointer(builder, address))


@instructions(types.void, types.int64, types.float32)
def write_float(builder: Any, address: Any, number: Any) -> None:
    builder.store(number, emit_pointer(builder, address))


def emit_prefetch(builder: Any, pointer: Any) -> None:
    pointer = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    number = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, number, number, number])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, number(0), number(3), number(1)])  # read, keep, data


@instructions(types.void, types.int64)
def _prefetch_line(builder: Any, address: Any) -> None:
    emit_prefetch(builder, emit_pointer(builder, address))


@inlined
def prefetch(address: int, count: int) -> None:
    """A hint, which is harmless at any address."""
    for at in range(0, count, WIDEST):
        _prefetch_line(address + at)


@inlined
def copy(target: int, source: int, count: int) -> None:
    """Touches exactly `count` floats on both sides, so it is safe on a tensor's last row."""
    if count < WIDTH:
        for at in range(WIDTH - 1):
            if at < count:
                write_float(target + at, read_float(source + at))
        return
    for at in range(0, count - WIDTH, WIDTH):
        store(target + at, load(source + at))
    store(target + count - WIDTH, load(source + count - WIDTH))


@compiled
def fill_row(target: int, source: int, count: int) -> None:
    """Copy into a padded buffer, with zeros up to a whole vector. Without a source, all zeros."""
    for at in range(0, count, WIDTH):
        store(target + at, 0)
    if source:
        copy(target, source, count)
