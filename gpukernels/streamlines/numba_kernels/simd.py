"""What tracing needs of `gpukernels._lanes` values beyond that module's own operations."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpukernels._lanes import WIDTH, LanesType

_INT32 = ir.IntType(32)


@intrinsic
def sqrt(typing_context: Any, value: Any) -> Any:
    """The correctly rounded square root of float32 lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        declared = ir.FunctionType(arguments[0].type, [arguments[0].type])
        name = f"llvm.sqrt.v{WIDTH}f32"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, declared, name), arguments
        )

    return value(value), generate


@intrinsic
def xor(typing_context: Any, first: Any, second: Any) -> Any:
    """``first ^ second``."""
    return first(first, first), lambda context, builder, _, arguments: builder.xor(*arguments)


@intrinsic(prefer_literal=True)
def gather(typing_context: Any, pairs: Any, indices: Any, start: Any, shift: Any, n: Any) -> Any:
    """Read `n` neighbouring numbers at each of `WIDTH` places, as a tuple of `n` vectors.

    `pairs` is a contiguous array of pairs of 32-bit numbers, and the places are the pairs
    ``indices[start : start + WIDTH] + shift``. One wide load for each place and a transposition
    cost a fraction of what the processor's own gather instructions do.
    """
    count = n.literal_value

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, places, first, offset = arguments[:4]
        run = ir.VectorType(context.get_value_type(pairs.dtype), count)
        runs = []
        for lane in range(WIDTH):
            at = builder.add(first, first.type(lane))
            place = builder.load(_pointer(context, builder, indices, places, at, _INT32))
            pair = builder.add(builder.zext(place, first.type), offset)
            pointer = _pointer(context, builder, pairs, table, builder.add(pair, pair), run)
            runs.append(builder.load(pointer, align=4))
        return context.make_tuple(builder, signature.return_type, _transpose(builder, runs))

    result = types.UniTuple(LanesType(pairs.dtype), count)
    return result(pairs, indices, types.intp, types.intp, n), generate


def _transpose(builder: Any, runs: list[Any]) -> list[Any]:
    """Eight runs of two or four numbers as columns, by shuffles within 128-bit halves."""

    def join(first: Any, second: Any) -> Any:
        return _shuffle(builder, first, second, list(range(2 * first.type.count)))

    def unzip(first: Any, second: Any) -> list[Any]:
        evens = [0, 2, 8, 10, 4, 6, 12, 14]
        return [_shuffle(builder, first, second, [i + odd for i in evens]) for odd in (0, 1)]

    if runs[0].type.count == 2:
        runs = [join(*runs[at : at + 2]) for at in range(0, WIDTH, 2)]
        return unzip(join(runs[0], runs[2]), join(runs[1], runs[3]))
    rows = [join(runs[at], runs[at + 4]) for at in range(4)]
    (evens_a, odds_a), (evens_b, odds_b) = unzip(*rows[:2]), unzip(*rows[2:])
    (first, third), (second, fourth) = unzip(evens_a, evens_b), unzip(odds_a, odds_b)
    return [first, second, third, fourth]


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(
        first, second, ir.Constant(ir.VectorType(_INT32, len(order)), order)
    )


def _pointer(context: Any, builder: Any, kind: Any, array: Any, offset: Any, to: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), to.as_pointer())
