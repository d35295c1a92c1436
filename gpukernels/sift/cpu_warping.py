"""Warping on the CPU: planes and threads around the Numba kernels."""

from functools import partial
from typing import Any

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels._simd import WIDTH
from gpukernels.device.arrays import HostArray, read_only
from gpukernels.device.threads import for_each_span
from gpukernels.sift.numba_kernels import warping
from gpukernels.sift.resampling import SPLINE_RADIUS, Resampling, spline_taps, value_limits

_PIXELS_WORTH_A_THREAD = 1 << 17
_EXACT_INTEGERS = 2.0**53
_NO_FIELD = read_only(np.empty((0, 0, 2), np.float32))


def warp_frames(frames: HostArray, how: Resampling, threads: int) -> HostArray:
    """Warp each channel of each frame in turn."""
    out = np.empty(how.shape, how.fill.dtype)
    for index in range(len(frames)):
        field = _NO_FIELD if how.field is None else read_only(how.field[index])
        motion = (how.matrices[index], field, how.node_spacing, how.margin)
        if frames.ndim == 3:
            _warp_plane(frames[index], motion, how, out[index], threads)
            continue
        for channel in range(frames.shape[3]):
            _warp_plane(frames[index, ..., channel], motion, how, out[index, ..., channel], threads)
    return out


def _warp_plane(
    image: HostArray, motion: warping.Motion, how: Resampling, target: HostArray, threads: int
) -> None:
    dtype = target.dtype
    if how.interpolation == "nearest":  # It copies bits, so one kernel serves each size.
        bits = np.dtype(f"u{dtype.itemsize}")
        pixels, fill = read_only(image, dtype).view(bits), how.fill.view(bits)
        target = target.view(bits)
    else:  # Numba has no float16, and would not round to a boolean.
        working = {"e": np.float32, "?": np.uint8}.get(dtype.char, dtype)
        pixels, fill = read_only(image, working), how.fill.astype(working)
    is_plain = target.dtype == pixels.dtype and target.flags.c_contiguous
    out = target if is_plain else np.empty(target.shape, pixels.dtype)
    least, most = value_limits(dtype)
    ceiling = 0.0 if dtype.kind == "f" else most

    def run(kernel: Any, *arguments: Any) -> None:
        def fill_rows(start: int, stop: int) -> None:
            kernel(*arguments, motion, start, stop, warping.new_scratch(out.shape[1]), out)

        for_each_span(fill_rows, len(out), max(1, _PIXELS_WORTH_A_THREAD // out.shape[1]), threads)

    if how.interpolation == "nearest":
        run(warping.nearest_rows, pixels, fill)
    elif _is_a_shift(motion) and ceiling < _EXACT_INTEGERS:
        run(warping.shifted_rows, pixels, fill, ceiling)
    else:
        run(warping.linear_rows, pixels, fill, ceiling)
    if how.interpolation == "cubic":
        run(warping.cubic_rows, _spline_of(pixels, threads), pixels.shape, least, most, ceiling)
    if not is_plain:
        target[...] = out


def _is_a_shift(motion: warping.Motion) -> bool:
    (xx, xy, _), (yx, yy, _), last = motion[0].tolist()
    return [xx, xy, yx, yy, *last] == [1, 0, 0, 1, 0, 0, 1] and not len(motion[1])


def _spline_of(image: HostArray, threads: int) -> HostArray:
    """The coefficients, from one pixel before the image to at least two after it."""
    rows, cols = len(image) + 3, ceil_div(image.shape[1] + 3, WIDTH) * WIDTH
    before = SPLINE_RADIUS + 1
    pads = ((before, before + 1), (before, cols - image.shape[1] - 1 + SPLINE_RADIUS))
    values: HostArray = np.pad(image, pads, mode="reflect").astype(float, "C", copy=False)
    for stride, n_rows in ((1, len(values)), (cols, rows)):
        filtered = np.empty((n_rows, cols))
        work = partial(warping.filter_rows, values, stride, spline_taps(), filtered)
        for_each_span(work, n_rows, max(1, _PIXELS_WORTH_A_THREAD // cols), threads)
        values = filtered
    return values
