"""The dtypes of frames and counts, and counting that stops at a dtype's maximum."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpukernels.device.arrays import HostArray

_INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
FRAME_DTYPES = (*_INTEGERS, "float32", "float64")
STORAGE_DTYPES = ("uint8", "uint16", "uint32", "uint64", "float32", "float64")
COUNT_DTYPES = (*STORAGE_DTYPES, "int32", "int64")

# The rows of the (3, pixels) array of samples that fell in no bin.
N_OUTSIDE = 3
UNDERFLOW, OVERFLOW, INVALID = range(N_OUTSIDE)

# Both back ends count in 16 bits first, which cannot overflow within this many frames.
MAX_FRAMES_PER_PASS = 65_535


class SaturationWarning(UserWarning):
    """Some bins reached the maximum of the storage dtype and stopped counting."""


def one_of(name: str, dtype: DTypeLike | None, allowed: tuple[str, ...]) -> np.dtype[Any]:
    """`dtype` in native byte order, or a TypeError that lists what is allowed."""
    try:
        found = "None" if dtype is None else np.dtype(dtype).name  # NumPy reads None as float64
    except (TypeError, ValueError):
        found = repr(dtype)
    if found not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(allowed)}, not {found}.")
    return np.dtype(found)


def counter_dtype(storage_dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What to count in. Floats would stall (float32 at 2**24), so they are rounded on reading."""
    return storage_dtype if storage_dtype.kind == "u" else np.dtype(np.uint64)


def counts_bytes(n_pixels: int, n_bins: int, storage_dtype: np.dtype[Any]) -> int:
    """The size of the counters, with those of samples that fell in no bin."""
    outside = N_OUTSIDE * np.dtype(np.uint64).itemsize
    return n_pixels * (n_bins * counter_dtype(storage_dtype).itemsize + outside)


def kernel_dtype(frame_dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What kernels see: 8- and 16-bit samples only index a table, so their sign is irrelevant."""
    return np.dtype(f"u{frame_dtype.itemsize}") if frame_dtype.itemsize <= 2 else frame_dtype


def bits_of(value: float, dtype: np.dtype[Any]) -> int:
    """A value of an 8- or 16-bit dtype as `kernel_dtype` shows it, or -1 for NaN."""
    return -1 if math.isnan(value) else int(value) % (1 << 8 * dtype.itemsize)


def add_saturating(first: HostArray, second: HostArray) -> HostArray:
    """Add two arrays of one unsigned dtype into a new one, stopping at the dtype's maximum.

    The order and grouping of such additions never changes their result.

    Examples
    --------
    >>> add_saturating(np.uint8([200, 1]), np.uint8([100, 2]))
    array([255,   3], dtype=uint8)
    """
    if first.dtype != second.dtype or first.dtype.kind != "u":
        raise TypeError(f"Counts need one unsigned dtype, not {first.dtype} and {second.dtype}.")
    total: HostArray = np.invert(first)  # the room left below the maximum
    np.minimum(total, second, out=total)
    total += first
    return total
