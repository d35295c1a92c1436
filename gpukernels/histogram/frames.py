"""What a stream's frames may be, and the marks in their samples."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpukernels._checks import as_array
from gpukernels.device import Backend, select_backend
from gpukernels.device.arrays import Array, is_device_array
from gpukernels.histogram.counts import FRAME_DTYPES, one_of

N_STAGES = 3


def as_stack(frames: Any, frame_shape: tuple[int, int], backend: Backend) -> Array:
    """One frame or several as an array (n, rows, cols) that `backend` can read."""
    frames = as_array("frames", frames)
    if is_device_array(frames):
        select_backend(backend, frames)
    if frames.shape == frame_shape:
        return frames[None]
    if frames.shape[1:] != frame_shape:
        rows, cols = frame_shape
        raise ValueError(
            f"Frames must have shape (n, {rows}, {cols}) or ({rows}, {cols}), not {frames.shape}."
        )
    return frames


def accept_dtype(given: np.dtype[Any], fixed: np.dtype[Any] | None, taker: str) -> np.dtype[Any]:
    """The stream's dtype: `fixed`, or if that is still open, the first one `given`."""
    if fixed is None:
        return one_of("The frames' dtype", given, FRAME_DTYPES)
    if given.name != fixed.name:
        raise TypeError(
            f"This {taker} takes {fixed} frames, not {given.name}; "
            "convert them yourself or create one with their dtype."
        )
    return fixed


def invalid_sample(value: float | None, dtype: np.dtype[Any]) -> float:
    """`value` as frames of `dtype` hold it. None becomes NaN, which equals nothing.

    The largest 64-bit integer is no float, so the power of two above it stands for it.
    """
    if value is None:
        return math.nan
    if not isinstance(value, Real):
        raise TypeError(f"invalid_value must be a number, not {value!r}.")
    number = int(value) if isinstance(value, Integral) else float(value)  # These compare exactly.
    if dtype.kind == "f":
        if not float(np.finfo(dtype).max) < abs(value) < math.inf:
            return float(dtype.type(value))
    elif number in (np.iinfo(dtype).max, float(np.iinfo(dtype).max)):
        return float(value)
    elif np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number):
        if float(number) != number:
            raise ValueError(
                f"float64 cannot tell the invalid_value {value} from its neighbours; mark such "
                f"samples with the largest {dtype}, or with a value within 2**53."
            )
        return float(value)
    raise ValueError(f"{dtype} frames cannot hold the invalid_value {value}; give one they can.")


def require_stage_bits(dtype: np.dtype[Any]) -> None:
    """Refuse frames that cannot carry stage bits."""
    if dtype.name != "uint16":
        raise TypeError(f"Gain stages are read from raw uint16 frames, not from {dtype}.")
