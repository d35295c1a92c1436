"""Warping on the CPU: planes and threads around the Numba kernel."""

from typing import Any

import numpy as np

from gpukernels.device.arrays import HostArray, read_only
from gpukernels.device.threads import for_each_span
from gpukernels.sift.numba_kernels import warping

_PIXELS_WORTH_A_THREAD = 1 << 17


def warp_frames(
    frames: HostArray,
    matrices: HostArray,
    fill: HostArray,
    ceiling: float,
    shape: tuple[int, ...],
    threads: int,
) -> HostArray:
    """Frames of `shape`, in the dtype of `fill`. Integers stop at `ceiling`; for floats it is 0."""
    # Numba has no float16, and would not round to a boolean.
    working = np.dtype({"e": "f4", "?": "u1"}.get(fill.dtype.char, fill.dtype.str))
    out = np.empty(shape, fill.dtype)
    for frame, matrix, target in zip(frames, matrices, out, strict=True):
        how = (matrix, fill.astype(working), ceiling)
        for channel in np.ndindex(shape[3:]):
            _warp_plane(frame[..., *channel], how, working, target[..., *channel], threads)
    return out


def _warp_plane(
    image: HostArray, how: tuple[Any, ...], working: np.dtype[Any], target: HostArray, threads: int
) -> None:
    pixels = read_only(image, working)
    is_plain = target.dtype == working and target.flags.c_contiguous
    out = target if is_plain else np.empty(target.shape, working)
    rows, cols = out.shape

    def fill_rows(start: int, stop: int) -> None:
        warping.warp_rows(pixels, *how, start, stop, *warping.new_scratch(cols), out)

    for_each_span(fill_rows, rows, max(1, _PIXELS_WORTH_A_THREAD // cols), threads)
    if not is_plain:
        target[...] = out
