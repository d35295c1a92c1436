"""Between arrays and lanes. Arrays must be C-contiguous."""

from math import prod
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike, NDArray

from gpukernels._simd.lanes import INT32, WIDTH, LanesType, as_lanes, shuffle

CACHE_LINE = 64
_READ, _KEEP_IN_L2, _DATA_CACHE = 0, 2, 1


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that start on a cache line, so that no load of lanes straddles two."""
    size = prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


@intrinsic(prefer_literal=True)
def load(typing_context: Any, array: Any, index: Any, width: Any = WIDTH) -> Any:
    """`width` (a constant) elements from ``array[index]`` on. Missing indices are 0.

    The last index may run on into later rows, so ``(0, at)`` is a flat index into a plane.
    """
    count = width if isinstance(width, int) else getattr(width, "literal_value", None)
    if count is None or array.layout != "C":
        return None
    lanes = LanesType(array.dtype, count)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, lanes), align=1)

    return lanes(array, index, types.intp if isinstance(width, int) else width), generate


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """The reverse of `load`. A plain number fills `WIDTH` elements."""
    if array.layout != "C":
        return None
    lanes = LanesType(array.dtype, getattr(value, "width", WIDTH))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (vector,) = as_lanes(context, builder, arguments[2:], [value], lanes)
        builder.store(vector, _address(context, builder, signature, arguments, lanes), align=1)

    return types.void(array, index, value), generate


@intrinsic(prefer_literal=True)
def gather(typing_context: Any, array: Any, places: Any, shift: Any, n: Any) -> Any:
    """The tuple of lanes ``array.flat[places + shift + k]`` for k below `n`, a constant 2 or 4.

    `places` are `WIDTH` lanes, none negative. One wide load for each and a transposition cost a
    fraction of what the processor's own gather instructions do.
    """
    if getattr(n, "literal_value", None) not in (2, 4) or array.layout != "C":
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        first = builder.gep(data, [arguments[2]])
        run = ir.VectorType(context.get_value_type(array.dtype), n.literal_value)
        runs = []
        for lane in range(WIDTH):
            place = builder.zext(builder.extract_element(arguments[1], INT32(lane)), cgutils.intp_t)
            pointer = builder.bitcast(builder.gep(first, [place]), run.as_pointer())
            runs.append(builder.load(pointer, align=1))
        return context.make_tuple(builder, signature.return_type, _transpose(builder, runs))

    result = types.UniTuple(LanesType(array.dtype), n.literal_value)
    return result(array, places, types.intp, n), generate


@intrinsic
def transpose(
    typing_context: Any, source: Any, at: Any, gap: Any, target: Any, to: Any, target_gap: Any
) -> Any:
    """Copy a square of 16 x 16 between vectors, turned over. Its rows start a gap apart."""
    lanes, side = LanesType(source.dtype, 16), 16

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def rows_of(kind: Any, array: Any, start: Any, step: Any) -> list[Any]:
            data = context.make_array(kind)(context, builder, array).data
            starts = (builder.add(start, builder.mul(step, step.type(k))) for k in range(side))
            pointer = context.get_value_type(lanes).as_pointer()
            return [builder.bitcast(builder.gep(data, [each]), pointer) for each in starts]

        rows = [builder.load(row, align=1) for row in rows_of(source, *arguments[:3])]
        zipped = [lane // 2 + lane % 2 * side for lane in range(2 * side)]
        for _ in range(4):  # Each round rotates the bits of (row, column) by one.
            pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
            halves = zipped[:side], zipped[side:]
            rows = [shuffle(builder, *pair, half) for pair in pairs for half in halves]
        for row, address in zip(rows, rows_of(target, *arguments[3:]), strict=True):
            builder.store(row, address, align=1)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), generate


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading the cache line at an integer address. A bad address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = cgutils.voidptr_t
        declared = ir.FunctionType(ir.VoidType(), [pointer, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        hints = [INT32(_READ), INT32(_KEEP_IN_L2), INT32(_DATA_CACHE)]
        builder.call(function, [builder.inttoptr(arguments[0], pointer), *hints])

    return types.void(types.uint64), generate


def _address(context: Any, builder: Any, signature: Any, arguments: Any, lanes: LanesType) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    if isinstance(index_type, types.BaseTuple):
        given = list(zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True))
    else:
        given = [(arguments[1], index_type)]
    index = [context.cast(builder, value, kind, types.intp) for value, kind in given]
    index += [context.get_constant(types.intp, 0)] * (array_type.ndim - len(index))
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, context.get_value_type(lanes).as_pointer())


def _transpose(builder: Any, runs: list[Any]) -> list[Any]:
    """Eight runs of two or four numbers as columns. 32-bit ones move within 128-bit halves."""

    def join(first: Any, second: Any) -> Any:
        return shuffle(builder, first, second, range(2 * first.type.count))

    def unzip(first: Any, second: Any) -> list[Any]:
        evens = [0, 2, 8, 10, 4, 6, 12, 14]
        return [shuffle(builder, first, second, (i + odd for i in evens)) for odd in (0, 1)]

    if runs[0].type.count == 2:
        runs = [join(*runs[at : at + 2]) for at in range(0, WIDTH, 2)]
        return unzip(join(runs[0], runs[2]), join(runs[1], runs[3]))
    rows = [join(runs[at], runs[at + 4]) for at in range(4)]
    (evens_a, odds_a), (evens_b, odds_b) = unzip(*rows[:2]), unzip(*rows[2:])
    (first, third), (second, fourth) = unzip(evens_a, evens_b), unzip(odds_a, odds_b)
    return [first, second, third, fourth]
