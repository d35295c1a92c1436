"""Functions of lanes. Where one takes several values, all but one may be plain numbers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpukernels._simd.lanes import INT32, WIDTH, LanesType, as_lanes, common_lanes, compare, shuffle

#: Row m lists the set bits of m first: `permute` by it packs the lanes of a mask together.
PACKING_ORDER = np.argsort(
    ~np.arange(1 << WIDTH)[:, None] >> np.arange(WIDTH) & 1, axis=1, kind="stable"
).astype(np.int32)


@intrinsic
def spread(typing_context: Any, value: Any) -> Any:
    """One number in each of `WIDTH` lanes."""
    lanes = LanesType(value)
    return lanes(value), lambda c, b, _, arguments: as_lanes(c, b, arguments, [value], lanes)[0]


@intrinsic
def lane_numbers(typing_context: Any) -> Any:
    """0 to 7, as int32."""
    numbers = ir.VectorType(INT32, WIDTH)(list(range(WIDTH)))
    return LanesType(types.int32)(), lambda *_: numbers


@intrinsic
def select(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Like ``np.where``."""
    lanes = common_lanes(if_true, if_false)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        choices = as_lanes(context, builder, arguments[1:], signature.args[1:], lanes)
        return builder.select(arguments[0], *choices)

    return lanes(mask, if_true, if_false), generate


def _extreme(symbol: str) -> Any:
    def extreme(typing_context: Any, first: Any, second: Any) -> Any:
        lanes = common_lanes(first, second)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pair = as_lanes(context, builder, arguments, signature.args, lanes)
            return builder.select(compare(builder, lanes, symbol, *pair), *pair)

        return lanes(first, second), generate

    return intrinsic(extreme)


# These give their second argument where either is NaN.
minimum, maximum = _extreme("<"), _extreme(">")


def _llvm_function(name: str, *given: Any, reduces: bool = False) -> Any:
    """What an intrinsic returns to call ``llvm.<name>`` on values of the types `given`."""
    lanes = common_lanes(*given)
    result = lanes.dtype if reduces else lanes

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands, vector = (
            as_lanes(context, builder, arguments, given, lanes),
            context.get_value_type(lanes),
        )
        declared = ir.FunctionType(context.get_value_type(result), [vector] * len(given))
        full_name = f"llvm.{name}.v{lanes.width}{vector.element.intrinsic_name}"
        function = cgutils.get_or_insert_function(builder.module, declared, full_name)
        return builder.call(function, operands)

    return result(*given), generate


def _unary(name: str, reduces: bool = False) -> Any:
    def unary(typing_context: Any, lanes: Any) -> Any:
        return _llvm_function(name, lanes, reduces=reduces)

    return intrinsic(unary)


# For floats.
absolute, floor, round_to_even, sqrt = map(_unary, ("fabs", "floor", "rint", "sqrt"))
# For signed integers.
largest = _unary("vector.reduce.smax", reduces=True)


@intrinsic
def copysign(typing_context: Any, magnitude: Any, sign: Any) -> Any:
    """Like ``np.copysign``."""
    return _llvm_function("copysign", magnitude, sign)


@intrinsic
def fma(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """``left * right + addend``, rounded once if the CPU can."""
    return _llvm_function("fmuladd", left, right, addend)


@intrinsic
def total(typing_context: Any, lanes: Any) -> Any:
    """The sum of float lanes, halves first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, half = arguments[0], lanes.width
        while half := half // 2:
            swapped = shuffle(builder, sums, sums, (lane ^ half for lane in range(lanes.width)))
            sums = builder.fadd(sums, swapped)
        return builder.extract_element(sums, INT32(0))

    return lanes.dtype(lanes), generate


def _conversion(source: LanesType, target: LanesType) -> str:
    """The LLVM instruction. Between equal types, the builder emits none."""
    if source.dtype == types.boolean:
        return "sext"
    widens = target.dtype.bitwidth > source.dtype.bitwidth
    if source.is_float and target.is_float:
        return "fpext" if widens else "fptrunc"
    if source.is_float:
        return "fptosi" if target.dtype.signed else "fptoui"
    if target.is_float:
        return "sitofp" if source.dtype.signed else "uitofp"
    return ("sext" if source.dtype.signed else "zext") if widens else "trunc"


@intrinsic
def convert(typing_context: Any, lanes: Any, dtype: Any) -> Any:
    """Like ``astype``, for values that `dtype` can hold. Masks become -1 and 0."""
    result = LanesType(dtype.dtype, lanes.width)
    name = _conversion(lanes, result)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, name)(arguments[0], context.get_value_type(result))

    return result(lanes, dtype), generate


@intrinsic
def bits(typing_context: Any, mask: Any) -> Any:
    """A mask as an int64, with lane 0 in the lowest bit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(mask.width)), ir.IntType(64))

    return types.int64(mask), generate


@intrinsic
def permute(typing_context: Any, lanes: Any, order: Any) -> Any:
    """``lanes[order]``, for `WIDTH` lanes and an int32 `order` from 0 to 7."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # LLVM has no portable form of this that becomes one instruction.
        if lanes.dtype.bitwidth == 32 and "+avx2" in context.codegen().magic_tuple()[2]:
            words = arguments[1].type
            declared = ir.FunctionType(words, [words, words])
            permd = cgutils.get_or_insert_function(builder.module, declared, "llvm.x86.avx2.permd")
            permuted = builder.call(permd, [builder.bitcast(arguments[0], words), arguments[1]])
            return builder.bitcast(permuted, arguments[0].type)
        result = ir.Constant(arguments[0].type, ir.Undefined)
        for lane in map(INT32, range(WIDTH)):
            source = builder.extract_element(arguments[1], lane)
            value = builder.extract_element(arguments[0], source)
            result = builder.insert_element(result, value, lane)
        return result

    return lanes(lanes, order), generate
