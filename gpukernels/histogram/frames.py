"""Checks on the frames of a stream."""

from typing import Any

import numpy as np

from gpukernels._checks import as_array
from gpukernels.device import Backend, select_backend
from gpukernels.device.arrays import Array, is_device_array
from gpukernels.histogram.counts import FRAME_DTYPES, one_of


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
