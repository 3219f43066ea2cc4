"""What each thread runs: take jobs from a queue until none is left.

The queue is an int64 array: the number of jobs taken, the number in all, and then their fields.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types

from seqbatch._kernels import host
from seqbatch._kernels.code.jit import cgutils, instructions, merged, type_of_job
from seqbatch._kernels.code.memory import read_integer
from seqbatch._kernels.code.vector import INTEGER, emit_pointer

_FLUSH_TINY = 0x8040  # x86's flags that take numbers under 1e-38 as zero, in results and operands


@instructions(types.int64, types.int64)
def _take(builder: Any, queue: Any) -> Any:
    return builder.atomic_rmw("add", emit_pointer(builder, queue, INTEGER), INTEGER(1), "monotonic")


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


def flushing_tiny_numbers(run: Callable[[Any], None]) -> Callable[[Any], None]:
    """On x86 it takes numbers under 1e-38 as zero, as those are a hundred times slower on Intel."""
    run = merged(run)

    def flushing(job: Any) -> None:
        old = _change_float_mode(-1, _FLUSH_TINY)
        run(job)
        _change_float_mode(0, old)

    return flushing


def compile_worker(run: Callable[[Any], None], job_type: Any) -> Any:
    """The C function that calls `run` for each job in a queue."""
    run = merged(run)
    fields = len(job_type._fields)

    @instructions(type_of_job(job_type), types.int64)
    def read_job(builder: Any, address: Any) -> Any:
        return builder.load(emit_pointer(builder, address, ir.ArrayType(INTEGER, fields)))

    def work(pointer: int) -> None:
        queue = pointer // 4
        number = _take(queue)
        count = read_integer(queue, 1)
        while number < count:
            run(read_job(queue + 2 * (2 + number * fields)))
            number = _take(queue)

    return numba.cfunc(types.void(types.int64), error_model="numpy")(work)
