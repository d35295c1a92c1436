"""Checks of the arguments that several entry points share."""

from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpukernels._checks import as_array, whole_number
from gpukernels.device.arrays import Array


def ratio(value: object) -> float:
    """`value` as a float, if it suits the ratio test."""
    if not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise ValueError(f"ratio must be above 0 and at most 1, not {value!r}.")
    return float(value)


def real_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """`dtype` in native byte order, if it is one that pixels may have."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError(
            f"Pixels must be real numbers of up to 64 bits, not {dtype}; convert them."
        )
    return dtype.newbyteorder("=")


def image_shape(shape: Any) -> tuple[int, ...]:
    """`shape` as a tuple, if it is that of a grey, RGB or RGBA image."""
    sides = tuple(shape) if np.ndim(shape) == 1 else ()
    if len(sides) not in (2, 3) or sides[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            f"An image must have the shape (rows, cols), or for RGB (rows, cols, 3), not {shape}."
        )
    return tuple(whole_number("Each side of an image", side) for side in sides)


def checked_mask(mask: ArrayLike | Array | None, shape: tuple[int, ...]) -> Array | None:
    """`mask` as an array, if it suits images of `shape`."""
    if mask is None:
        return None
    array = as_array("mask", mask, missing="0")
    real_dtype(array.dtype)
    if array.shape != shape[:2]:
        raise ValueError(f"mask must have the shape {shape[:2]} of a frame, not {array.shape}.")
    return array
