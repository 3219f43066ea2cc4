"""What each thread runs: take jobs from a queue until none is left.

The queue is an int64 array: the number of jobs taken, the number in all, and then their fields.
"""

import importlib
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from seqbatch._nn.rnn.native import host
from seqbatch._nn.rnn.native.job import Job
from seqbatch._nn.rnn.native.kernel.jit import JOB, instructions
from seqbatch._nn.rnn.native.kernel.memory import read_integer
from seqbatch._nn.rnn.native.kernel.vector import INTEGER, emit_pointer

_FIELDS = len(Job._fields)
_FLUSH_TINY = 0x8040  # x86's flags that take numbers under 1e-38 as zero, in results and operands


@instructions(types.int64, types.int64)
def _take(builder: Any, queue: Any) -> Any:
    return builder.atomic_rmw("add", emit_pointer(builder, queue, INTEGER), INTEGER(1), "monotonic")


@instructions(JOB, types.int64)
def _read_job(builder: Any, address: Any) -> Any:
    return builder.load(emit_pointer(builder, address, ir.ArrayType(INTEGER, _FIELDS)))


@instructions(types.int32, types.int32, types.int32)
def _change_float_mode(builder: Any, keep: Any, add: Any) -> Any:
    """Set this thread's mode to `old & keep | add`, and return the old one."""
    if not host.is_x86():
        return add
    mode = cgutils.alloca_once(builder, ir.IntType(32))
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
    read, write = (
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{name}")
        for name in ("stmxcsr", "ldmxcsr")
    )
    builder.call(read, [builder.bitcast(mode, cgutils.voidptr_t)])
    old = builder.load(mode)
    builder.store(builder.or_(builder.and_(old, keep), add), mode)
    builder.call(write, [builder.bitcast(mode, cgutils.voidptr_t)])
    return old


def compile_worker(mode: str, direction: str) -> Any:
    """The C function for a module's `mode`, and for the "forward" or "backward" pass."""
    cell = getattr(importlib.import_module(f"{__package__}.{mode.lower()}"), direction)
    build = importlib.import_module(f"{__package__}.{direction}").build
    run = numba.njit(build(cell), inline="always")  # as a call, it would be compiled twice

    def work(pointer: int) -> None:
        # Vanishing gradients pass through tiny numbers, which are a hundred times slower on Intel.
        old = _change_float_mode(-1, _FLUSH_TINY)
        queue = pointer // 4
        number, count = _take(queue), read_integer(queue, 1)
        while number < count:
            run(_read_job(queue + 2 * (2 + number * _FIELDS)))
            number = _take(queue)
        _change_float_mode(0, old)

    return numba.cfunc(types.void(types.int64), error_model="numpy")(work)
