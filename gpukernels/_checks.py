"""Checks of scalar arguments, worded alike in every family."""

import math
from numbers import Integral, Real


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """`value` as an int, if it is one within the bounds."""
    if not isinstance(value, bool) and isinstance(value, Integral):
        number = int(value)
        if least <= number <= (2**63 - 1 if most is None else most):
            return number
    bounds = f"of {least:,} or more" if most is None else f"from {least:,} to {most:,}"
    raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}.")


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


def _as_float(value: object) -> float:
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
