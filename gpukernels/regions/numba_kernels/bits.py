"""LLVM intrinsics for rows packed into 64-bit words."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

WORD = 64


@intrinsic
def nonzero_bits(typing_context: Any, array: Any, index: Any) -> Any:
    """Bit k says whether ``array[index + k]`` is not zero, for 64 contiguous bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        vector = ir.VectorType(ir.IntType(8), WORD)
        pointer = builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())
        is_set = builder.icmp_unsigned("!=", builder.load(pointer, align=1), vector(None))
        return builder.bitcast(is_set, ir.IntType(WORD))

    return types.uint64(array, types.uint64), generate


@intrinsic
def lowest_bit(typing_context: Any, word: Any) -> Any:
    """The position of the lowest set bit of a word that is not zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.uint64(types.uint64), generate
