"""Checks of arguments, worded alike in every family."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpukernels.device.arrays import Array, is_device_array


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """`value` as an int, if it is one within the bounds."""
    if not isinstance(value, bool) and isinstance(value, Integral):
        number = int(value)
        if least <= number <= (2**63 - 1 if most is None else most):
            return number
    bounds = f"of {least:,} or more" if most is None else f"from {least:,} to {most:,}"
    raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}.")


def optional_whole_number(name: str, value: object, least: int = 1) -> int | None:
    """Like `whole_number`, letting None through."""
    return None if value is None else whole_number(name, value, least)


def real_number(name: str, value: object, least: float, most: float = math.inf) -> float:
    """`value` as a float, if it is a finite one within the bounds."""
    number = _as_float(value)
    if not (least <= number <= most and math.isfinite(number)):
        bounds = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}.")
    return number


def positive_number(name: str, value: object, may_be_infinite: bool = False) -> float:
    """`value` as a float, if it is above zero."""
    number = _as_float(value)
    if not (number > 0 and (may_be_infinite or math.isfinite(number))):
        kind = "number" if may_be_infinite else "finite number"
        raise ValueError(f"{name} must be a {kind} above 0, not {value!r}.")
    return number


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a `value` that is not among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def as_array(name: str, values: Any, missing: str = "NaN") -> Array:
    """A CuPy array as it is, and anything else as a NumPy array.

    A masked array is refused, with the advice to put `missing` where it is masked.
    """
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError(
            f"A mask would be ignored; pass {name} as a plain array, with {missing} where masked."
        )
    return values if is_device_array(values) else np.asarray(values)


def real_array(name: str, values: Any, missing: str = "NaN") -> Array:
    """Like `as_array`, for booleans or real numbers."""
    array = as_array(name, values, missing)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def _as_float(value: object) -> float:
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
