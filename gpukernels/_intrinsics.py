"""LLVM intrinsics for the Numba kernels."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_READ, _KEEP_IN_L2, _DATA_CACHE = 0, 2, 1


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading the cache line at an integer address. A bad address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, int32 = cgutils.voidptr_t, ir.IntType(32)
        declared = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        hints = [int32(_READ), int32(_KEEP_IN_L2), int32(_DATA_CACHE)]
        builder.call(function, [builder.inttoptr(arguments[0], pointer), *hints])

    return types.void(types.uint64), generate


@intrinsic
def shift_right(typing_context: Any, value: Any, bits: Any) -> Any:
    """``value >> bits`` in their own unsigned type. Numba's operator widens both to 64 bits."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.lshr(*arguments)

    return value(value, value), generate
