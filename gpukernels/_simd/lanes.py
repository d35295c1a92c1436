"""The Numba type of lanes, and its operators."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

#: The number of lanes, unless `load` is asked for another.
WIDTH = 8
#: For annotations: the type exists only inside compiled code.
Lanes: TypeAlias = Any

INT32 = ir.IntType(32)


class LanesType(types.Type):  # type: ignore[misc]
    """The Numba type of `width` values of `dtype`."""

    def __init__(self, dtype: Any, width: int = WIDTH) -> None:
        self.dtype, self.width = dtype, width
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))


def common_lanes(*given: Any) -> Any:
    """The type of the lanes among `given`, if they agree and the rest are numbers."""
    found = {kind for kind in given if not isinstance(kind, types.Number)}
    lanes = found.pop() if len(found) == 1 else None
    return lanes if isinstance(lanes, LanesType) else None


def as_lanes(
    context: Any, builder: Any, values: Sequence[Any], kinds: Sequence[Any], lanes: LanesType
) -> list[Any]:
    """LLVM `values` of Numba types `kinds`, with each plain number spread over `lanes`."""
    blank = ir.Constant(context.get_value_type(lanes), ir.Undefined)

    def spread(value: Any, kind: Any) -> Any:
        number = context.cast(builder, value, kind, lanes.dtype)
        first = builder.insert_element(blank, number, INT32(0))
        return shuffle(builder, first, blank, [0] * lanes.width)

    pairs = zip(values, kinds, strict=True)
    return [value if kind == lanes else spread(value, kind) for value, kind in pairs]


def shuffle(builder: Any, first: Any, second: Any, order: Iterable[int]) -> Any:
    """The lanes of `first` and then `second` that `order` names."""
    picks = list(order)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(picks))(picks))


def compare(builder: Any, lanes: LanesType, symbol: str, left: Any, right: Any) -> Any:
    """A mask. As in NumPy, NaN passes only ``!=``."""
    if not lanes.is_float:
        return builder.icmp_signed(symbol, left, right)
    return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, left, right)


def _define(operation: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    """Let a binary operator take lanes. `emit` makes its code."""

    @type_callable(operation)
    def infer(context: Any) -> Any:
        def result_type(left: Any, right: Any) -> Any:
            lanes = common_lanes(left, right)
            return LanesType(types.boolean, lanes.width) if lanes and compares else lanes

        return result_type

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = common_lanes(*signature.args)
        operands = as_lanes(context, builder, arguments, signature.args, lanes)
        return emit(context, builder, lanes, *operands)

    for pair in (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType):
        lower_builtin(operation, *pair)(generate)


def _instruction(for_integers: str, for_floats: str) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, lanes: LanesType, *operands: Any) -> Any:
        if not lanes.is_float:
            return getattr(builder, for_integers)(*operands)
        # An instruction with no flag of its own would get all of the function's, reordering too.
        flags = ["contract"] if context.fastmath else []
        return getattr(builder, for_floats)(*operands, flags=flags)

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda context, builder, lanes, *operands: compare(builder, lanes, symbol, *operands)


for _name, _instructions in {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "truediv": ("", "fdiv"),
    "and_": ("and_", ""),
    "or_": ("or_", ""),
    "xor": ("xor", ""),
    "lshift": ("shl", ""),
    "rshift": ("ashr", ""),
}.items():
    _define(getattr(operator, _name), _instruction(*_instructions))
    _define(getattr(operator, "i" + _name.rstrip("_")), _instruction(*_instructions))
for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _define(getattr(operator, _name), _comparison(_symbol), compares=True)
