"""The steps of `measure` that read a frame's pixels, on the CPU."""

import numpy as np

from gpukernels.device.arrays import HostArray, read_only
from gpukernels.regions.criteria import Criteria, Selection
from gpukernels.regions.numba_kernels import measuring
from gpukernels.regions.numba_kernels.labelling import WORD
from gpukernels.regions.tables import N_SUMS


class Image:
    """One frame of (rows, cols, channels)."""

    def __init__(self, frame: HostArray, criteria: Criteria) -> None:
        self._selection = Selection.of(criteria, frame.dtype, frame.shape[2])
        self._samples = _as_numba_reads(frame)
        self._invalid = self._selection.invalid
        if frame.shape[2] == 1:
            self._values = self._samples.reshape(frame.shape[:2])
        else:
            self._values, self._invalid = self._brightness(), None

    def mask(self) -> HostArray:
        """The pixels that are taken, as bytes."""
        chosen, mask = self._selection, np.empty(self._values.shape, np.uint8)
        numbers = [chosen.low, chosen.high, 0 if self._invalid is None else self._invalid]
        bounds = np.array(numbers, np.float64 if chosen.is_real else self._values.dtype)
        marked = self._invalid is not None
        measuring.select(self._values.reshape(-1), bounds, chosen.inside, marked, mask.reshape(-1))
        return mask

    def unlink_unequal(self, links: HostArray) -> None:
        """Clear the links between pixels that differ."""
        planes = self._samples
        rows, cols, channels = planes.shape
        is_clear = None if channels % 2 else planes[..., -1] == 0
        if planes.dtype.kind != "f":  # Integers are equal if their bits are: take a pixel at once.
            size = channels * planes.itemsize
            planes = planes.view(f"u{size if size in (2, 4, 8) else planes.itemsize}")
        padded = np.zeros(cols + 1 + rows * cols + WORD, planes.dtype)
        plane = padded[cols + 1 : -WORD].reshape(rows, cols)
        for channel in range(planes.shape[2]):
            plane[...] = planes[..., channel]
            if is_clear is not None:
                np.copyto(plane, 0, where=is_clear)
            measuring.unlink_unequal(padded, cols, links)

    def measures(
        self, runs: HostArray, run_labels: HostArray, areas: HostArray
    ) -> tuple[HostArray, HostArray]:
        """The centroid and the intensity of each label."""
        sums, exponents = np.zeros((len(areas), N_SUMS), np.int64), np.zeros(len(areas), np.int32)
        if self._selection.is_real:
            measuring.sum_reals(self._values, runs, run_labels, exponents, sums)
        else:
            exponents.fill(measuring.EXPONENT_OF_INTEGERS)
            measuring.sum_integers(self._values, runs, run_labels, sums)
        centroids, intensities = np.empty((len(areas), 2)), np.empty(len(areas))
        measuring.finish(runs, run_labels, areas, exponents, sums, centroids, intensities)
        return centroids, intensities

    def _brightness(self) -> HostArray:
        samples, marked = self._samples, self._invalid is not None
        invalid = samples.dtype.type(self._invalid if marked else 0)
        values = np.empty(samples.shape[:2])
        flat = samples.reshape(-1), samples.shape[2]
        measuring.brightness(*flat, self._selection.white, marked, invalid, values.reshape(-1))
        return read_only(values)


def _as_numba_reads(frame: HostArray) -> HostArray:
    if frame.dtype.kind == "b":  # Pillow's true is 255.
        return read_only((frame.view(np.uint8) != 0).view(np.uint8))
    is_half = frame.dtype.kind == "f" and frame.dtype.itemsize == 2
    return read_only(frame, np.float32 if is_half else frame.dtype.newbyteorder("="))
