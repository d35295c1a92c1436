"""Validation that the public functions share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukernels.device.arrays import Array, HostArray, is_device_array, to_host


def pixel_sides(pixel_size: Any) -> tuple[float, float]:
    """``(dx, dy)`` from one number or two. Their signs are kept."""
    sides = np.atleast_1d(pixel_size)
    if sides.shape not in ((1,), (2,)) or sides.dtype.kind not in "iuf":
        raise TypeError(f"pixel_size must be a number or (dx, dy), not {pixel_size!r}.")
    dx, dy = float(sides[0]), float(sides[-1])
    if not all(1e-30 < abs(side) < 1e30 for side in (dx, dy)) or not 1e-3 <= abs(dx / dy) <= 1e3:
        raise ValueError(
            f"pixel_size must be finite and not 0, with sides at most 1,000 to 1, not {pixel_size}."
        )
    return dx, dy


def sides_by_row(pixel_size: Any, n_rows: int) -> NDArray[np.float64]:
    """``(n_rows, 2)`` without signs, from one number, ``(dx, dy)``, or such a pair for each row."""
    if np.ndim(pixel_size) < 2:
        return np.tile(np.abs(pixel_sides(pixel_size)), (n_rows, 1))
    sides = np.abs(maskable_array("pixel_size", pixel_size).astype(np.float64))
    if sides.shape != (n_rows, 2):
        raise ValueError(f"pixel_size must have shape {(n_rows, 2)}, not {sides.shape}.")
    if not (sides.min() > 1e-30 and sides.max() < 1e30):
        raise ValueError("pixel_size must be finite and not 0 in every row.")
    return sides


def raster_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """`shape`, if a raster can have it."""
    if len(shape) != 2 or min(shape) < 2:
        raise ValueError(f"A raster needs two dimensions, each of 2 cells or more, not {shape}.")
    return shape[0], shape[1]


def maskable_array(name: str, values: Any) -> HostArray:
    """`values` in host memory, with any mask kept."""
    array = values if isinstance(values, np.ma.MaskedArray) else to_host(values)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def as_mask(name: str, values: Any, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """True where `values` is neither zero, NaN nor masked."""
    array = values.filled(0) if isinstance(values, np.ma.MaskedArray) else to_host(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold booleans or numbers, not {array.dtype}.")
    if array.shape != shape:
        raise ValueError(f"{name} must have the raster's shape {shape}, not {array.shape}.")
    mask: NDArray[np.bool_] = (array != 0) & (array == array)
    return mask


def as_seeds(seeds: Any) -> Array:
    """``(n, 2)`` real numbers, left on the device if they are there."""
    if not is_device_array(seeds):
        seeds = maskable_array("seeds", seeds)
        if isinstance(seeds, np.ma.MaskedArray):
            seeds = np.ma.filled(seeds.astype(np.float64), np.nan)
        seeds = seeds.reshape(0, 2) if seeds.shape == (0,) else seeds
    elif seeds.dtype.kind not in "iuf":
        raise TypeError(f"seeds must hold real numbers, not {seeds.dtype}.")
    if seeds.ndim != 2 or seeds.shape[1] != 2:
        raise ValueError(f"seeds must have shape (n, 2), as column and row, not {seeds.shape}.")
    return seeds
