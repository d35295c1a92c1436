"""Float32 vectors for Numba, where a loop must keep its sums in registers.

LLVM splits a vector over as many registers as the CPU needs, so these run anywhere. The four
arithmetic operators take two vectors or a vector and a number. Nothing checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of `lanes` floats."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.lanes))


def _address(context: Any, builder: Any, array_type: Any, arguments: Any, lanes: int) -> Any:
    array, at = arguments[:2]
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [at])
    return builder.bitcast(element, ir.VectorType(ir.FloatType(), lanes).as_pointer())


def _broadcast(context: Any, builder: Any, value: Any, given: Any, lanes: int) -> Any:
    if isinstance(given, Vector):
        return value
    blank = ir.Constant(ir.VectorType(ir.FloatType(), lanes), ir.Undefined)
    number = context.cast(builder, value, given, types.float32)
    first = builder.insert_element(blank, number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(ir.IntType(32), lanes)(None))


@intrinsic(prefer_literal=True)
def load(typing_context: Any, array: Any, at: Any, lanes: Any) -> Any:
    """`lanes` (a constant) floats of a contiguous array, from the flat index `at`."""
    if not isinstance(lanes, types.IntegerLiteral) or array.dtype != types.float32:
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, arguments, lanes.literal_value)
        return builder.load(address, align=4)

    return Vector(lanes.literal_value)(array, types.int64, lanes), generate


@intrinsic
def store(typing_context: Any, array: Any, at: Any, vector: Any) -> Any:
    """Write `vector` to a contiguous array, from the flat index `at`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, array, arguments, vector.lanes)
        builder.store(arguments[2], address, align=4)

    return types.void(array, types.int64, vector), generate


@intrinsic(prefer_literal=True)
def total(typing_context: Any, vector: Any, count: Any) -> Any:
    """The sum of the first `count` (a constant) lanes, whatever the others hold."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes, indices = range(vector.lanes), ir.VectorType(ir.IntType(32), vector.lanes)
        kept = [lane + vector.lanes * (lane >= count.literal_value) for lane in lanes]
        sums = builder.shuffle_vector(arguments[0], arguments[0].type(None), indices(kept))
        half = vector.lanes
        while half := half // 2:
            swap = indices([lane ^ half for lane in lanes])
            sums = builder.fadd(sums, builder.shuffle_vector(sums, sums, swap))
        return builder.extract_element(sums, ir.IntType(32)(0))

    return types.float32(vector, count), generate


@intrinsic
def lowest_bit(typing_context: Any, bits: Any) -> Any:
    """The position of the lowest set bit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


def _lanewise(emit: Callable[[Any, Any, Any], Any], result: Any = None) -> Any:
    @intrinsic
    def operation(typing_context: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(arguments, signature.args, strict=True)
            return emit(builder, *(_broadcast(context, builder, *p, vector.lanes) for p in pairs))

        return (result or vector)(left, right), generate

    return operation


def _overload_arithmetic(python_operator: Any, instruction: str) -> None:
    operation = _lanewise(lambda b, x, y: getattr(b, instruction)(x, y, flags=["contract"]))

    @overload(python_operator, jit_options={"forceinline": True})
    def for_vectors(left, right):  # type: ignore[no-untyped-def]  # Numba compares signatures.
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: operation(left, right)
        return None


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    kind = vectors[0].type
    declared = ir.FunctionType(kind, [kind] * len(vectors))
    name = f"llvm.{name}.v{kind.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, declared, name), vectors)


def _unary(name: str) -> Any:
    @intrinsic
    def operation(typing_context: Any, vector: Any) -> Any:
        return vector(vector), lambda context, builder, _, values: _call(builder, name, *values)

    return operation


def _bits_at_least(builder: Any, left: Any, right: Any) -> Any:
    bits = builder.bitcast(builder.fcmp_ordered(">=", left, right), ir.IntType(left.type.count))
    return builder.zext(bits, ir.IntType(64))


_overload_arithmetic(operator.add, "fadd")
_overload_arithmetic(operator.sub, "fsub")
_overload_arithmetic(operator.mul, "fmul")
_overload_arithmetic(operator.truediv, "fdiv")
maximum = _lanewise(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
minimum = _lanewise(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
magnitude, square_root = _unary("fabs"), _unary("sqrt")
#: The magnitude of `left` with the sign of `right`.
with_sign = _lanewise(lambda b, x, y: _call(b, "copysign", x, y))
#: An integer with bit i set where ``left[i] >= right[i]``.
at_least = _lanewise(_bits_at_least, types.int64)
