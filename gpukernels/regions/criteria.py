"""What makes a region, checked once for both back ends."""

from dataclasses import dataclass
from math import floor, inf, isfinite, isnan
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gpukernels._checks import whole_number


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """Which pixels `measure` takes, and which of them belong together.

    Attributes
    ----------
    threshold
        Regions are the pixels above it; by default, those that are not zero.
    invert
        Take the other pixels. NaN and `invalid_value` are in no region either way.
    invalid_value
        Marks a sample that is not data. A colour pixel is lost if any of its samples is.
    connectivity
        4 joins pixels that share a side, and 8 also those that share a corner.
    by_value
        Join only pixels of equal value, or of equal colour. Clear pixels are all one colour.
    min_area
        Regions of fewer pixels are left out, and take no number.
    """

    threshold: float | None = None
    invert: bool = False
    invalid_value: float | None = None
    connectivity: int = 4
    by_value: bool = False
    min_area: int = 1

    def __post_init__(self) -> None:
        threshold, invalid = self.threshold, self.invalid_value
        if threshold is not None and (not isinstance(threshold, Real) or isnan(threshold)):
            raise ValueError(f"threshold must be a number, not {threshold!r}.")
        if invalid is not None and not isinstance(invalid, Real):
            raise ValueError(f"invalid_value must be a number, not {invalid!r}.")
        if not isinstance(self.connectivity, Integral) or self.connectivity not in (4, 8):
            raise ValueError(f"connectivity must be 4 or 8, not {self.connectivity!r}.")
        whole_number("min_area", self.min_area, 0)


PLAIN = Criteria()


class Selection(NamedTuple):
    """`Criteria` for one kind of image, in numbers that its pixels are compared with exactly.

    A pixel is taken if lying from `low` to `high` equals `inside`.
    """

    is_real: bool  # whether a pixel counts as a float64 or as an integer
    low: float
    high: float
    inside: bool
    invalid: Any  # a sample, or None
    white: float

    @classmethod
    def of(cls, criteria: Criteria, dtype: np.dtype[Any], channels: int) -> "Selection":
        """For images of `dtype`."""
        is_real = dtype.kind == "f" or channels > 1
        threshold, inside = criteria.threshold, bool(criteria.invert)
        least, most = _limits(dtype)
        low: float
        high: float
        if threshold is None:
            low, high = 0, 0
        elif is_real:
            low, high = -inf, float(threshold)
        elif _exact(threshold) < least:
            low, high, inside = least, most, not inside
        else:
            low, high = least, floor(min(_exact(threshold), most))
        return cls(is_real, low, high, inside, _sample(criteria.invalid_value, dtype), float(most))


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The range of integers, and of anything else from black to white."""
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)


def _exact(number: float) -> float:
    """As a Python number: those compare exactly, whatever their types."""
    return int(number) if isinstance(number, Integral) else float(number)


def _sample(value: float | None, dtype: np.dtype[Any]) -> Any:
    """`value` as images of `dtype` hold it, or None if they cannot."""
    if value is None:
        return None
    value = _exact(value)
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            sample = dtype.type(value)
        return sample if isfinite(sample) == isfinite(value) else None
    least, most = _limits(dtype)
    return dtype.type(value) if least <= value <= most and value == floor(value) else None
