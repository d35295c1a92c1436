"""LLVM intrinsics for rows packed into 64-bit words."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

WORD = 64
LANES = 8


def _vector_at(context: Any, builder: Any, kind: Any, arguments: Any, lanes: int) -> Any:
    array, index = arguments[:2]
    data = context.make_array(kind)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(kind.dtype), lanes)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer()), vector


@intrinsic
def nonzero_bits(typing_context: Any, array: Any, index: Any) -> Any:
    """Bit k says whether ``array[index + k]`` is not zero, for 64 contiguous bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, vector = _vector_at(context, builder, array, arguments, WORD)
        is_set = builder.icmp_unsigned("!=", builder.load(pointer, align=1), vector(None))
        return builder.bitcast(is_set, ir.IntType(WORD))

    return types.uint64(array, types.uint64), generate


@intrinsic
def store_lanes(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """``array[index : index + LANES] = value`` in one store, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, vector = _vector_at(context, builder, array, arguments, LANES)
        first = builder.insert_element(vector(None), arguments[2], ir.IntType(32)(0))
        everywhere = ir.VectorType(ir.IntType(32), LANES)(None)
        builder.store(builder.shuffle_vector(first, first, everywhere), pointer, align=1)

    return types.void(array, types.uint64, array.dtype), generate


@intrinsic
def count_bits(typing_context: Any, word: Any) -> Any:
    """How many bits are set."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.uint64(types.uint64), generate


@intrinsic
def lowest_bit(typing_context: Any, word: Any) -> Any:
    """The position of the lowest set bit of a word that is not zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.uint64(types.uint64), generate
