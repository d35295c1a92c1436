"""The polish on the CPU: buffers around the Numba kernels."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.sift import contrast
from gpukernels.sift.fitting import Floats
from gpukernels.sift.numba_kernels import polishing
from gpukernels.sift.scale_space import POLISH_TERMS


class CpuPixels:
    """Works on float32 planes, in which NaN marks the pixels that do not count."""

    def __init__(self, mask: Array | None) -> None:
        self._unused = None if mask is None else to_host(mask) == 0

    def despike(self, image: HostArray, centre: float, scale: float) -> HostArray:
        """The plane of ``(image - centre) * scale``, without hot pixels."""
        levels = contrast.grey(image)
        with np.errstate(over="ignore", invalid="ignore"):
            levels -= centre
            levels *= scale
            levels = np.ascontiguousarray(levels, np.float32)
        plane = np.full_like(levels, np.nan)
        polishing.despike(levels, plane)
        if self._unused is not None:
            plane[self._unused] = np.nan
        return plane

    def resampler(self, plane: HostArray, shape: tuple[int, int]) -> Callable[[Floats], HostArray]:
        """Maps a matrix to ``out(p) = plane(matrix @ p)``, smoothed."""
        return partial(_resample, plane, shape)

    def product_summer(
        self, fixed: HostArray
    ) -> Callable[[HostArray, float, float, float], Floats]:
        """Maps a plane, gain, offset and noise to the upper triangle of the summed products."""
        return partial(_sum_products, fixed)


def _resample(plane: HostArray, shape: tuple[int, int], matrix: Floats) -> HostArray:
    out = np.empty(shape, np.float32)
    polishing.resample(plane, np.ascontiguousarray(matrix), np.empty(8, np.float32), out)
    return out


def _sum_products(fixed: HostArray, moved: HostArray, *levels: float) -> Floats:
    terms = np.zeros((POLISH_TERMS, ceil_div(fixed.shape[1], 32) * 32), np.float32)
    sums = np.zeros((POLISH_TERMS, POLISH_TERMS))
    polishing.sum_products(fixed, moved, *levels, terms, sums)
    return sums
