"""Eight numbers as one Numba value, for loops that the auto-vectoriser cannot handle.

Lanes take the arithmetic, bitwise and comparison operators. A plain number beside them is
converted to their type, so nothing widens. Integers wrap around, and floats are never reordered
or fused except by `fma`. They compile for any CPU.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8

#: For annotations: the type exists only inside compiled code.
Lanes: TypeAlias = Any

#: Row m lists the set bits of m first: `permute` by it packs the lanes of a mask together.
PACKING_ORDER = np.argsort(
    ~np.arange(1 << WIDTH)[:, None] >> np.arange(WIDTH) & 1, axis=1, kind="stable"
).astype(np.int32)

_INT32 = ir.IntType(32)


class LanesType(types.Type):  # type: ignore[misc]
    """The Numba type of `WIDTH` values of `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, WIDTH))


def _is_float(lanes: LanesType) -> bool:
    return isinstance(lanes.dtype, types.Float)


def _first_lanes(*given: Any) -> Any:
    return next((kind for kind in given if isinstance(kind, LanesType)), None)


def _spread(context: Any, builder: Any, value: Any, given: Any, lanes: LanesType) -> Any:
    if given == lanes:
        return value
    blank = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    first = builder.insert_element(
        blank, context.cast(builder, value, given, lanes.dtype), _INT32(0)
    )
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_INT32, WIDTH), None))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    element = arguments[0].type.element
    declared = ir.FunctionType(result, [argument.type for argument in arguments])
    full_name = f"llvm.{name}.v{WIDTH}{element.intrinsic_name}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, declared, full_name), arguments
    )


def _define(operation: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    """Let a binary operator take lanes. ``emit(builder, is_float, left, right)`` makes its code."""

    @type_callable(operation)
    def infer(context: Any) -> Any:
        def result_type(left: Any, right: Any) -> Any:
            lanes = _first_lanes(left, right)
            if lanes and all(x == lanes or isinstance(x, types.Number) for x in (left, right)):
                return LanesType(types.boolean) if compares else lanes
            return None

        return result_type

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _first_lanes(*signature.args)
        pairs = zip(arguments, signature.args, strict=True)
        return emit(
            builder, _is_float(lanes), *(_spread(context, builder, *p, lanes) for p in pairs)
        )

    for pair in (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType):
        lower_builtin(operation, *pair)(generate)


def _instruction(for_integers: str, for_floats: str) -> Callable[..., Any]:
    return lambda builder, is_float, *operands: getattr(
        builder, for_floats if is_float else for_integers
    )(*operands)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, is_float, *operands: (
        builder.fcmp_ordered if is_float else builder.icmp_signed
    )(symbol, *operands)


for _name, _instructions in {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "truediv": ("", "fdiv"),
    "and_": ("and_", ""),
    "or_": ("or_", ""),
    "lshift": ("shl", ""),
    "rshift": ("ashr", ""),
}.items():
    _define(getattr(operator, _name), _instruction(*_instructions))
    _define(getattr(operator, "i" + _name.rstrip("_")), _instruction(*_instructions))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define(getattr(operator, _name), _comparison(_symbol), compares=True)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    if isinstance(index_type, types.BaseTuple):
        given = list(zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True))
    else:
        given = [(arguments[1], index_type)]
    index = [context.cast(builder, value, kind, types.intp) for value, kind in given]
    index += [context.get_constant(types.intp, 0)] * (array_type.ndim - len(index))
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(
        pointer, context.get_value_type(LanesType(array_type.dtype)).as_pointer()
    )


@intrinsic
def load(typing_context: Any, array: Any, index: Any) -> Any:
    """The eight elements from ``array[index]`` on, unchecked. Missing indices are 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=1)

    return LanesType(array.dtype)(array, index), generate


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """The reverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = _spread(context, builder, arguments[2], value, LanesType(array.dtype))
        builder.store(lanes, _address(context, builder, signature, arguments), align=1)

    return types.void(array, index, value), generate


@intrinsic
def spread(typing_context: Any, value: Any) -> Any:
    """One number in every lane."""
    lanes = LanesType(value)
    return lanes(value), lambda c, b, _, arguments: _spread(c, b, arguments[0], value, lanes)


@intrinsic
def lane_numbers(typing_context: Any) -> Any:
    """0 to 7, as int32."""
    numbers = ir.Constant(ir.VectorType(_INT32, WIDTH), list(range(WIDTH)))
    return LanesType(types.int32)(), lambda *_: numbers


@intrinsic
def select(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Like ``np.where``. At least one of the choices must be lanes."""
    lanes = _first_lanes(if_true, if_false)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments[1:], signature.args[1:], strict=True)
        return builder.select(arguments[0], *(_spread(context, builder, *p, lanes) for p in pairs))

    return lanes(mask, if_true, if_false), generate


def _extreme(symbol: str) -> Any:
    def extreme(typing_context: Any, first: Any, second: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pair = arguments[0], _spread(context, builder, arguments[1], second, first)
            return builder.select(_comparison(symbol)(builder, _is_float(first), *pair), *pair)

        return first(first, second), generate

    return intrinsic(extreme)


# These give their second argument where either is NaN.
minimum, maximum = _extreme("<"), _extreme(">")


@intrinsic
def fma(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """``left * right + addend``, rounded once if the CPU can."""
    lanes = _first_lanes(left, right, addend)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        operands = [_spread(context, builder, *pair, lanes) for pair in pairs]
        return _call(builder, "fmuladd", operands[0].type, *operands)

    return lanes(left, right, addend), generate


def _unary(name: str, reduces: bool = False) -> Any:
    def unary(typing_context: Any, lanes: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _call(builder, name, context.get_value_type(signature.return_type), *arguments)

        return (lanes.dtype if reduces else lanes)(lanes), generate

    return intrinsic(unary)


# For floats.
absolute, floor, round_to_even = _unary("fabs"), _unary("floor"), _unary("rint")
# For signed integers.
largest = _unary("vector.reduce.smax", reduces=True)


@intrinsic
def total(typing_context: Any, lanes: Any) -> Any:
    """The sum of float lanes, from the first to the last."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = builder.extract_element(arguments[0], _INT32(0))
        for lane in range(1, WIDTH):
            result = builder.fadd(result, builder.extract_element(arguments[0], _INT32(lane)))
        return result

    return lanes.dtype(lanes), generate


@intrinsic
def convert(typing_context: Any, lanes: Any, dtype: Any) -> Any:
    """Floats to or from signed integers or other floats. Masks become -1 and 0."""
    result = LanesType(dtype.instance_type)
    if _is_float(lanes) and _is_float(result):
        name = "fpext" if result.dtype.bitwidth > lanes.dtype.bitwidth else "fptrunc"
    else:
        name = "fptosi" if _is_float(lanes) else "sitofp" if _is_float(result) else "sext"

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, name)(arguments[0], context.get_value_type(result))

    return result(lanes, dtype), generate


@intrinsic
def bits(typing_context: Any, mask: Any) -> Any:
    """A mask as an integer, with lane 0 in the lowest bit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(WIDTH)), ir.IntType(64))

    return types.int64(mask), generate


@intrinsic
def count_bits(typing_context: Any, integer: Any) -> Any:
    """The number of set bits."""
    return integer(integer), lambda context, builder, _, arguments: builder.ctpop(arguments[0])


@intrinsic
def permute(typing_context: Any, lanes: Any, order: Any) -> Any:
    """``lanes[order]``, for int32 `order` from 0 to 7."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # LLVM has no portable form of this that becomes one instruction.
        if lanes.dtype.bitwidth == 32 and "+avx2" in context.codegen().magic_tuple()[2]:
            words = arguments[1].type
            declared = ir.FunctionType(words, [words, words])
            permd = cgutils.get_or_insert_function(builder.module, declared, "llvm.x86.avx2.permd")
            permuted = builder.call(permd, [builder.bitcast(arguments[0], words), arguments[1]])
            return builder.bitcast(permuted, arguments[0].type)
        result = ir.Constant(arguments[0].type, ir.Undefined)
        for lane in map(_INT32, range(WIDTH)):
            value = builder.extract_element(
                arguments[0], builder.extract_element(arguments[1], lane)
            )
            result = builder.insert_element(result, value, lane)
        return result

    return lanes(lanes, order), generate
