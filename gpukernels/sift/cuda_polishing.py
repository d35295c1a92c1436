"""The polish on the GPU: the host side of ``polishing.cu``."""

from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from gpukernels.device.arrays import Array, DeviceArray, load_cupy, to_host
from gpukernels.device.launcher import LATER, BoundLaunch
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
        self._bind_per_pixel("despike", plane, *pixels, centre, scale, *self._mask, plane)()
        return plane

    def resampler(
        self, plane: DeviceArray, shape: tuple[int, int]
    ) -> Callable[[Floats], DeviceArray]:
        """Maps a matrix to ``out(p) = plane(matrix @ p)``, smoothed. Each call reuses `out`."""
        out = self._cupy.empty(shape, np.float32)
        launch = self._bind_per_pixel(
            "resample", out, plane, *plane.shape, *[LATER] * 6, out, *shape
        )

        def resample(matrix: Floats) -> DeviceArray:
            (xx, xy, xt), (yx, yy, yt) = matrix[:2].tolist()
            launch(xx=xx, xy=xy, xt=xt, yx=yx, yy=yy, yt=yt)
            return out

        return resample

    def product_summer(
        self, fixed: DeviceArray
    ) -> Callable[[DeviceArray, float, float, float], Floats]:
        """Maps a plane, gain, offset and noise to the upper triangle of the summed products."""
        upper = np.triu_indices(POLISH_TERMS)
        rows = self._cupy.empty((len(fixed) - 2, len(upper[0])), np.float32)
        launch = MODULE.kernel("sum_products").bind(
            *(fixed, LATER, *fixed.shape, LATER, LATER, LATER, rows),
            threads=32 * len(rows),
            block=128,
            stream=self._cupy.cuda.get_current_stream(),
        )

        def sum_products(moved: DeviceArray, gain: float, offset: float, noise: float) -> Floats:
            launch(moved=moved, gain=gain, offset=offset, noise=noise)
            sums = np.zeros((POLISH_TERMS, POLISH_TERMS))
            sums[upper] = to_host(rows).sum(axis=0, dtype=float)
            return sums

        return sum_products

    def _bind_per_pixel(self, name: str, plane: DeviceArray, *arguments: Any) -> BoundLaunch:
        stream = self._cupy.cuda.get_current_stream()
        return MODULE.kernel(name).bind(
            *arguments, threads=plane.shape[::-1], block=(32, 8), stream=stream
        )
