"""One sample as the kernels take it. ``samples.cuh`` does the same on the GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload


def value_or_nan(sample: Any, invalid: float) -> float:
    """`sample` as float64, or NaN if it is `invalid`. Only kernels can call it."""
    raise NotImplementedError


@overload(value_or_nan)
def _value_or_nan(sample: Any, invalid: Any) -> Callable[..., Any]:
    def widened(sample: Any, invalid: Any) -> Any:
        value = np.float64(sample)
        return np.nan if value == invalid else value

    if sample not in (types.int64, types.uint64):
        return widened
    integer = np.int64 if sample.signed else np.uint64
    largest = integer(np.iinfo(integer).max)
    beyond = float(largest)  # As `invalid`, it stands for the largest.

    def rounded_down(sample: Any, invalid: Any) -> Any:
        """That keeps the sample on its own side of every edge."""
        value = np.float64(sample)
        nearest = largest if value >= beyond else integer(value)
        if value == invalid and sample == nearest:
            return np.nan
        return np.nextafter(value, -np.inf) if value >= beyond or nearest > sample else value

    return rounded_down
