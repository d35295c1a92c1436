"""Resample images through a transform, on either back end."""

from math import prod
from typing import Any

import numpy as np
import psutil
from numpy.typing import ArrayLike

from gpukernels._checks import as_array, whole_number
from gpukernels.device import Device, select_backend
from gpukernels.device.arrays import Array, HostArray, is_device_array, to_host
from gpukernels.device.threads import thread_count
from gpukernels.sift import checks, cuda_warping


def warp(image: ArrayLike | Array, matrix: ArrayLike, **options: Any) -> Any:
    """Resample one image: ``output(p) = image(matrix @ p)``. The options are `warp_batch`'s.

    Examples
    --------
    >>> half_right = [[1, 0, 0.5], [0, 1, 0], [0, 0, 1]]
    >>> warp(np.uint16([[10, 20, 40]]), half_right, fill=7)
    array([[15, 30,  7]], dtype=uint16)
    """
    return warp_batch(as_array("image", image)[None], to_host(matrix)[None], **options)[0]


def warp_batch(
    frames: ArrayLike | Array,
    matrices: ArrayLike,
    *,
    fill: float = 0,
    margin: int = 0,
    shape: tuple[int, int] | None = None,
    device: Device = "auto",
    threads: int | None = None,
) -> Any:
    """Resample each frame bilinearly through its matrix, keeping the dtype. Integers are rounded.

    Parameters
    ----------
    frames
        (n, rows, cols), or with a last axis of colours.
    matrices
        (n, 3, 3). Each maps ``(x, y, 1)`` of the output to its frame, as a fit from a reference to
        that frame does.
    fill
        The value of output pixels that fall outside the frame.
    margin
        Pixels to add on every side, so that what has drifted out of view is kept.
    shape
        The rows and columns of the output, before the margin. By default, those of a frame.
    device, threads
        As for `SiftPlan`.

    Returns
    -------
    array
        (n, rows + 2 margin, cols + 2 margin) and any colours, on the GPU if `frames` is.
    """
    stack = as_array("frames", frames)
    sides, dtype = checks.image_shape(stack.shape[1:]), checks.real_dtype(stack.dtype)
    margin = whole_number("margin", margin, 0)
    rows, cols = (
        side + 2 * margin for side in checks.image_shape(sides if shape is None else shape)[:2]
    )
    shifted = checked_matrices(matrices, len(stack)) @ [[1, 0, -margin], [0, 1, -margin], [0, 0, 1]]
    filler = fill_value(fill, dtype)
    threads = thread_count(threads)
    out_shape = (len(stack), rows, cols, *sides[2:])
    n_bytes, free = prod(out_shape) * dtype.itemsize, psutil.virtual_memory().available
    if n_bytes > free and not is_device_array(stack):
        raise MemoryError(
            f"The output needs {n_bytes:,} bytes and {free:,} are free; use a smaller margin or "
            "fewer frames."
        )
    if select_backend(device, stack) == "cpu":
        from gpukernels.sift import cpu_warping  # Numba takes a while to import.

        return cpu_warping.warp_frames(stack, shifted, filler, _ceiling(dtype), out_shape, threads)
    out = cuda_warping.warp_frames(stack, shifted, filler, _ceiling(dtype), out_shape)
    return out if is_device_array(stack) else to_host(out)


def checked_matrices(matrices: ArrayLike, count: int) -> HostArray:
    """`matrices` as float64, if there is a finite one for each of `count` frames."""
    values = to_host(matrices).astype(float)
    if values.shape != (count, 3, 3):
        raise ValueError(
            f"Give a 3 x 3 matrix for each of {count} frames, not shape {values.shape}."
        )
    if not np.isfinite(values).all():
        raise ValueError("A matrix holds NaN or infinity; give finite numbers.")
    return values


def fill_value(fill: float, dtype: np.dtype[Any]) -> HostArray:
    """`fill` as an array of one pixel, if `dtype` can hold it."""
    given = np.array([fill])
    if given.shape == (1,) and given.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            value = given.astype(dtype)
        is_rounded = dtype.kind == "f" and np.isfinite(value[0]) == np.isfinite(given[0])
        if is_rounded or value.item() == given.item():
            return value
    raise ValueError(f"fill must be a value that {dtype} can hold, not {fill!r}.")


def _ceiling(dtype: np.dtype[Any]) -> float:
    """For integers, the largest float64 that they hold."""
    if dtype.kind == "f":
        return 0.0
    top = 1 if dtype.kind == "b" else np.iinfo(dtype).max
    return float(top if float(top) == top else np.nextafter(float(top), 0))
