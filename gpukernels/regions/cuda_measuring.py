"""The steps of `measure` that read pixels, on the GPU: the host side of ``measuring.cu``."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import DeviceArray, load_cupy
from gpukernels.device.modules import CudaModule
from gpukernels.regions.criteria import Criteria, Selection
from gpukernels.regions.tables import N_LINKS, N_SUMS

_KERNELS = ("select_pixels", "link_pixels", "find_exponents", "sum_pixels", "finish_regions")
MODULE = CudaModule(
    Path(__file__).with_name("measuring.cu"), {name: [()] for name in _KERNELS}, ["--fmad=false"]
)

_WARP = 32
_KINDS = "buif"  # as the kernels number them


class Images:
    """A contiguous batch of (frames, rows, cols, channels). Work goes to the current stream."""

    def __init__(self, frames: DeviceArray, criteria: Criteria) -> None:
        dtype, channels = frames.dtype, frames.shape[3]
        self._shape = frames.shape[:3]
        self._selection = Selection.of(criteria, dtype, channels)
        kind, white = _KINDS.index(dtype.kind), self._selection.white
        self._image = (frames.reshape(-1).view(np.uint8), kind, dtype.itemsize, channels, white)

    def masks(self) -> DeviceArray:
        """The pixels that are taken, as bytes."""
        chosen, n_pixels = self._selection, prod(self._shape)
        words = load_cupy().empty(ceil_div(n_pixels, 4), np.uint32)
        bounds = [
            _bits(np.float64(bound)) if chosen.is_real else bound % 2**64
            for bound in (chosen.low, chosen.high)
        ]
        marked = chosen.invalid is not None
        invalid = _bits(chosen.invalid) if marked and chosen.invalid != 0 else 0
        rule = (*bounds, chosen.inside, marked, invalid)
        _launch("select_pixels", len(words), *self._image, n_pixels, *rule, words)
        return words.view(np.uint8)[:n_pixels].reshape(self._shape)

    def links(self) -> DeviceArray:
        """The links between equal pixels."""
        n_rows, cols = prod(self._shape[:2]), self._shape[2]
        n_words = n_rows * (cols // _WARP + 1)
        links = load_cupy().empty((n_words, N_LINKS), np.uint32)
        _launch("link_pixels", n_words * _WARP, *self._image, n_rows, cols, links)
        return links

    def measures(
        self, labels: DeviceArray, first_root: DeviceArray, areas: DeviceArray
    ) -> tuple[DeviceArray, DeviceArray]:
        """The centroids and intensities, in the order of `areas`."""
        cupy, n_slots, is_real = load_cupy(), len(areas), self._selection.is_real
        n_frames, rows, cols = self._shape
        sums, exponents = cupy.zeros((n_slots, N_SUMS), np.int64), cupy.zeros(n_slots, np.int32)
        regions = (*self._image, first_root, n_frames * rows, rows, cols, labels, exponents)
        if is_real:
            _launch("find_exponents", n_frames * rows * _WARP, *regions)
        _launch("sum_pixels", n_frames * rows * _WARP, *regions, sums)
        measures = cupy.empty((n_slots, 2), np.float64), cupy.empty(n_slots, np.float64)
        _launch("finish_regions", n_slots, areas, exponents, sums, n_slots, is_real, *measures)
        return measures


def _launch(name: str, threads: int, *arguments: Any) -> None:
    stream = load_cupy().cuda.get_current_stream()
    MODULE.kernel(name).launch(*arguments, threads=threads, stream=stream)


def _bits(number: np.generic) -> int:
    return int(number.view(f"u{number.itemsize}"))
