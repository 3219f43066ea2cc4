"""A vector of floats as a Numba type. Loops that the compiler vectorises itself are far slower."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from seqbatch._kernels import host
from seqbatch._kernels.code.jit import cgutils, instructions

WIDTH = host.vector_width()

FLOAT = ir.FloatType()
INTEGER = ir.IntType(64)
FLOATS = ir.VectorType(FLOAT, WIDTH)
_BITS = ir.VectorType(ir.IntType(32), WIDTH)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = _VectorType(f"seqbatch_vector_{WIDTH}")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emit_pointer(builder: Any, address: Any, kind: Any = FLOAT) -> Any:
    return builder.inttoptr(builder.shl(address, INTEGER(2)), kind.as_pointer())


def emit_load(builder: Any, pointer: Any) -> Any:
    return builder.load(builder.bitcast(pointer, FLOATS.as_pointer()), align=4)


def emit_store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, FLOATS.as_pointer()), align=4)


def emit_shuffle(builder: Any, one: Any, other: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(one, other, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def emit_broadcast(builder: Any, number: Any) -> Any:
    first = builder.insert_element(FLOATS(ir.Undefined), number, ir.IntType(32)(0))
    return emit_shuffle(builder, first, first, [0] * WIDTH)


def emit_multiply_add(builder: Any, one: Any, other: Any, addend: Any) -> Any:
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{WIDTH}f32")
    return builder.call(function, [one, other, addend])


@lower_cast(types.Number, _VectorType)  # type: ignore[untyped-decorator]
def _from_number(context: Any, builder: Any, given: Any, _: Any, number: Any) -> Any:
    return emit_broadcast(builder, context.cast(builder, number, given, types.float32))


def _define_operator(function: Any, instruction: str) -> None:
    """Between two vectors, or a vector and a number. A product and a sum may be fused."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        vectors = (context.cast(builder, value, kind, VECTOR) for value, kind in pairs)
        return getattr(builder, instruction)(*vectors, flags=["contract"])

    type_callable(function)(lambda _: lambda one, other: VECTOR if VECTOR in (one, other) else None)
    for kinds in [(VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR)]:
        lower_builtin(function, *kinds)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@instructions(VECTOR, types.int64)
def load(builder: Any, address: Any) -> Any:
    return emit_load(builder, emit_pointer(builder, address))


@instructions(types.void, types.int64, VECTOR)
def store(builder: Any, address: Any, vector: Any) -> None:
    emit_store(builder, emit_pointer(builder, address), vector)


@instructions(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def where_at_most(builder: Any, value: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """`then` where `value <= limit`, so NaN gets `otherwise`."""
    return builder.select(builder.fcmp_ordered("<=", value, limit), then, otherwise)


@instructions(VECTOR, VECTOR, VECTOR, VECTOR)
def clamp(builder: Any, value: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""
    value = builder.select(builder.fcmp_ordered(">", low, value), low, value)
    return builder.select(builder.fcmp_ordered("<", high, value), high, value)


@instructions(VECTOR, VECTOR)
def low_bits_as_exponent(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(value, _BITS), _BITS([23] * WIDTH)), FLOATS)


@instructions(VECTOR, VECTOR, VECTOR)
def larger(builder: Any, one: Any, other: Any) -> Any:
    """`other` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", one, other), one, other)


@instructions(VECTOR, VECTOR)
def exponent_of(builder: Any, value: Any) -> Any:
    """The whole n for which a positive, normal `value` is from 2ⁿ up to 2ⁿ⁺¹."""
    biased = builder.lshr(builder.bitcast(value, _BITS), _BITS([23] * WIDTH))
    return builder.sitofp(builder.sub(biased, _BITS([127] * WIDTH)), FLOATS)


@instructions(VECTOR, VECTOR)
def mantissa_of(builder: Any, value: Any) -> Any:
    """`value / 2 ** exponent_of(value)`."""
    fraction = builder.and_(builder.bitcast(value, _BITS), _BITS([2**23 - 1] * WIDTH))
    return builder.bitcast(builder.or_(fraction, _BITS([127 << 23] * WIDTH)), FLOATS)


@instructions(VECTOR, VECTOR)
def spread(builder: Any, number: Any) -> Any:
    """A vector with this number in every lane."""
    return number


@instructions(types.float32, VECTOR)
def first_lane(builder: Any, value: Any) -> Any:
    return builder.extract_element(value, INTEGER(0))


@instructions(types.float32, VECTOR)
def sum_of_lanes(builder: Any, value: Any) -> Any:
    for bit in range(WIDTH.bit_length() - 1):
        partners = [lane ^ (1 << bit) for lane in range(WIDTH)]
        value = builder.fadd(value, emit_shuffle(builder, value, value, partners))
    return builder.extract_element(value, INTEGER(0))


@instructions(VECTOR, types.int64, types.int64)
def gather(builder: Any, address: Any, indices: Any) -> Any:
    """The floats at `address` plus each of the WIDTH int64 values that `indices` points to."""
    first_value = emit_pointer(builder, address)
    first_index = emit_pointer(builder, indices, INTEGER)
    vector = FLOATS(ir.Undefined)
    for lane in map(INTEGER, range(WIDTH)):
        index = builder.load(builder.gep(first_index, [lane]))
        vector = builder.insert_element(
            vector, builder.load(builder.gep(first_value, [index])), lane
        )
    return vector
