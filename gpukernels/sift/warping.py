"""Resample images through a transform, on either back end."""

from math import prod
from typing import Any, get_args

import numpy as np
import psutil
from numpy.typing import ArrayLike

from gpukernels._checks import as_array, positive_number, real_array, require_choice, whole_number
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, HostArray, is_device_array, to_host
from gpukernels.device.threads import thread_count
from gpukernels.sift import checks, cuda_warping
from gpukernels.sift.resampling import (
    SPLINE_BATCH_BYTES,
    SPLINE_RADIUS,
    Interpolation,
    Resampling,
    value_limits,
)

INTERPOLATIONS = get_args(Interpolation)


# Asking how much memory is free takes longer than warping a small frame.
_BYTES_WORTH_A_CHECK = 64 << 20
# Of one plane on the CPU: the padded image, and the filter's two passes.
_SPLINE_PLANES = 3


def warp(
    image: ArrayLike | Array,
    matrix: ArrayLike,
    *,
    field: ArrayLike | Array | None = None,
    **options: Any,
) -> Any:
    """Resample one image: ``output(p) = image(matrix @ (p + field(p)))``.

    `field` is (node_rows, node_cols, 2). It and the other options are as in `warp_batch`.

    Examples
    --------
    >>> half_right = [[1, 0, 0.5], [0, 1, 0], [0, 0, 1]]
    >>> warp(np.uint16([[10, 20, 40]]), half_right, fill=7)
    array([[15, 30,  7]], dtype=uint16)
    """
    fields = None if field is None else as_array("field", field)[None]
    frames, matrices = as_array("image", image)[None], to_host(matrix)[None]
    return warp_batch(frames, matrices, field=fields, **options)[0]


def warp_batch(
    frames: ArrayLike | Array,
    matrices: ArrayLike,
    *,
    interpolation: Interpolation = "linear",
    field: ArrayLike | Array | None = None,
    node_spacing: float | None = None,
    fill: float = 0,
    margin: int = 0,
    shape: tuple[int, int] | None = None,
    device: Device = "auto",
    threads: int | None = None,
) -> Any:
    """Resample each frame once, keeping the dtype. Integers are rounded and clipped.

    A place within 0.002 pixels of the frame is on its edge.

    Parameters
    ----------
    frames
        (n, rows, cols), or with a last axis of channels, which all move alike.
    matrices
        (n, 3, 3). Each maps ``(x, y, 1)`` of the output to its frame, as a fit from a reference to
        that frame does.
    interpolation
        ``"nearest"`` copies samples, as labels need. ``"linear"`` smooths: half a pixel along both
        axes halves white noise. ``"cubic"`` is a B-spline, mirrored at the edges, which leaves 0.76
        of it and may overshoot. NaN and infinity spread no further with that than with linear.
    field, node_spacing
        A bend, (n, node_rows, node_cols, 2): the ``(x, y)`` to add to a place before the matrix.
        Node ``(i, j)`` lies at row ``i * node_spacing`` and column ``j * node_spacing``, not
        counting the margin. The bend is bilinear between nodes, and constant beyond them.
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
        (n, rows + 2 margin, cols + 2 margin) and any channels, on the GPU if `frames` is.
    """
    stack = as_array("frames", frames)
    sides, dtype = frame_shape(stack.shape[1:]), checks.real_dtype(stack.dtype)
    require_choice("interpolation", interpolation, INTERPOLATIONS)
    margin = whole_number("margin", margin, 0)
    rows, cols = (
        side + 2 * margin for side in (sides if shape is None else frame_shape(shape))[:2]
    )
    shifted = checked_matrices(matrices, len(stack))
    if margin:
        shifted = shifted @ [[1, 0, -margin], [0, 1, -margin], [0, 0, 1]]
    how = Resampling(
        matrices=shifted,
        field=None if field is None else checked_field(field, len(stack)),
        node_spacing=1.0 if field is None else positive_number("node_spacing", node_spacing),
        margin=margin,
        interpolation=interpolation,
        fill=fill_value(fill, dtype),
        shape=(len(stack), rows, cols, *sides[2:]),
    )
    threads = thread_count(threads)
    if not is_device_array(stack):
        _require_memory(prod(how.shape) * dtype.itemsize)
    if select_backend(device, stack, how.field) == "cpu":
        from gpukernels.sift import cpu_warping  # Numba takes a while to import.

        return cpu_warping.warp_frames(stack, how, threads)
    out = cuda_warping.warp_frames(stack, how)
    return out if is_device_array(stack) else to_host(out)


def warp_with_lost(
    frames: HostArray, matrices: HostArray, lost: float, **options: Any
) -> HostArray:
    """`warp_batch` for frames in which the value `lost` marks samples that are not data.

    A pixel that takes anything from a lost one is lost too, and a spline does not ring around it.
    """
    aligned: HostArray = warp_batch(frames, matrices, **options)
    interpolation, fields = options.get("interpolation", "linear"), options.get("field")
    if interpolation == "nearest":
        return aligned
    least, most = value_limits(frames.dtype)
    for index, (frame, matrix, target) in enumerate(zip(frames, matrices, aligned, strict=True)):
        is_lost = frame == lost
        how = options | {"field": None if fields is None else fields[index]}
        if interpolation == "cubic":
            if how.get("fill", 0) == lost:
                how["fill"] = np.nan
            values = warp(np.where(is_lost, np.nan, frame), matrix, **how)
            if frames.dtype.kind != "f":  # Overshoot must not be clipped to the mark.
                np.rint(values, out=values)
                np.clip(values, least + (lost == least), most - (lost == most), out=values)
            target[...] = lost
            np.copyto(target, values, "unsafe", where=~np.isnan(values))
        elif is_lost.any():
            target[warp(is_lost.astype(np.float32), matrix, **how | {"fill": 0}) > 0] = lost
    return aligned


def spline_bytes(sides: tuple[int, ...], backend: Backend) -> int:
    """The scratch that cubic interpolation takes for frames of this shape, on that back end."""
    if backend == "gpu":
        return max(SPLINE_BATCH_BYTES, 8 * prod(sides))
    return _SPLINE_PLANES * 8 * prod(side + 3 * SPLINE_RADIUS for side in sides[:2])


def frame_shape(shape: Any) -> tuple[int, ...]:
    """`shape` as a tuple, if it is that of an image with any number of channels."""
    if not isinstance(shape, tuple | list | np.ndarray) or len(shape) not in (2, 3):
        raise ValueError(
            f"An image must have the shape (rows, cols) or (rows, cols, channels), not {shape}."
        )
    return tuple(whole_number("Each side of an image", side) for side in shape)


def checked_field(field: ArrayLike | Array, count: int) -> Array:
    """`field` as float32, if it has nodes for each of `count` frames.

    One on the GPU is not read, since the host would wait. NaN in it gives the fill.
    """
    values = real_array("field", field, missing="0").astype(np.float32, copy=False)
    if values.ndim != 4 or values.shape[::3] != (count, 2) or 0 in values.shape[1:]:
        raise ValueError(
            f"Give a field of (node_rows, node_cols, 2) for each of {count} frames, not shape "
            f"{values.shape}."
        )
    if not is_device_array(values) and not np.isfinite(values).all():
        raise ValueError("The field holds NaN or infinity; give finite numbers.")
    return values


def checked_matrices(matrices: ArrayLike, count: int) -> HostArray:
    """`matrices` as float64, if there is a finite one for each of `count` frames."""
    values = to_host(matrices).astype(float, "C")
    if values.shape != (count, 3, 3):
        raise ValueError(
            f"Give a 3 x 3 matrix for each of {count} frames, not shape {values.shape}."
        )
    if not np.isfinite(values).all():
        raise ValueError("A matrix holds NaN or infinity; give finite numbers.")
    return values


def fill_value(fill: float, dtype: np.dtype[Any]) -> HostArray:
    """`fill` as an array of one pixel, if `dtype` can hold it."""
    if type(fill) is int and fill == 0:  # The checks take longer than a small frame does.
        return np.zeros(1, dtype)
    given = np.array([fill])
    if given.shape == (1,) and given.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            value = given.astype(dtype)
        is_rounded = dtype.kind == "f" and np.isfinite(value[0]) == np.isfinite(given[0])
        if is_rounded or value.item() == given.item():
            return value
    raise ValueError(f"fill must be a value that {dtype} can hold, not {fill!r}.")


def _require_memory(n_bytes: int) -> None:
    if n_bytes > _BYTES_WORTH_A_CHECK and n_bytes > (free := psutil.virtual_memory().available):
        raise MemoryError(
            f"The output needs {n_bytes:,} bytes and {free:,} are free; use a smaller margin or "
            "fewer frames."
        )
