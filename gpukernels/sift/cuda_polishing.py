"""The polish on the GPU: the host side of ``polishing.cu``."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from gpukernels.device.arrays import Array, DeviceArray, load_cupy, to_host
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.sift.cuda_frames import as_bytes, kind_of
from gpukernels.sift.fitting import Floats
from gpukernels.sift.scale_space import POLISH_TERMS

MODULE = CudaModule(
    Path(__file__).with_name("polishing.cu"),
    {name: [()] for name in ("despike", "resample", "sum_products")},
)


class CudaPixels:
    """Works on float32 planes, in which NaN marks the pixels that do not count."""

    def __init__(self, mask: Array | None) -> None:
        self._cupy = load_cupy()
        usable = to_device(np.ones(1, bool) if mask is None else mask)
        self._mask = (as_bytes(usable), kind_of(usable.dtype), mask is not None)

    def despike(self, image: Array, centre: float, scale: float) -> DeviceArray:
        """The plane of ``(image - centre) * scale``, without hot pixels."""
        image, plane = to_device(image), self._cupy.empty(image.shape[:2], np.float32)
        pixels = (as_bytes(image), kind_of(image.dtype), prod(image.shape[2:]), *plane.shape)
        self._per_pixel("despike", plane, *pixels, centre, scale, *self._mask, plane)
        return plane

    def resample(self, plane: DeviceArray, matrix: Floats, shape: tuple[int, int]) -> DeviceArray:
        """``out(p) = plane(matrix @ p)``, smoothed."""
        out = self._cupy.empty(shape, np.float32)
        self._per_pixel("resample", out, plane, *plane.shape, *matrix[:2].flat, out, *shape)
        return out

    def sum_products(self, fixed: DeviceArray, moved: DeviceArray, *levels: float) -> Floats:
        """The upper triangle of the terms' summed products, at a gain, offset and noise."""
        upper = np.triu_indices(POLISH_TERMS)
        rows = self._cupy.empty((len(fixed) - 2, len(upper[0])), np.float32)
        MODULE.kernel("sum_products").launch(
            *(fixed, moved, *fixed.shape, *levels, rows),
            threads=32 * len(rows),
            block=128,
            stream=self._cupy.cuda.get_current_stream(),
        )
        sums = np.zeros((POLISH_TERMS, POLISH_TERMS))
        sums[upper] = to_host(rows).sum(axis=0, dtype=float)
        return sums

    def _per_pixel(self, name: str, plane: DeviceArray, *arguments: Any) -> None:
        stream = self._cupy.cuda.get_current_stream()
        MODULE.kernel(name).launch(
            *arguments, threads=plane.shape[::-1], block=(32, 8), stream=stream
        )
