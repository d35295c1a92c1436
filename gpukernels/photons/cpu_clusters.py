"""Clusters on the CPU. A few frames at a time become planes of signals, which stay in cache."""

from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels._simd import aligned_zeros
from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import for_each_span
from gpukernels.histogram.keys import Keys
from gpukernels.photons.check import N_SIGNS
from gpukernels.photons.cpu_signals import CpuStream
from gpukernels.photons.numba_kernels import clusters, signals
from gpukernels.photons.numba_kernels.signals import LANES
from gpukernels.photons.records import HEADROOM, Found, Search, joined, most_clusters, new_arrays
from gpukernels.photons.signals import SignalMaps

_SAMPLES_AT_A_TIME = 1 << 17


class _Scratch(NamedTuple):
    planes: HostArray
    columns: HostArray
    marked: HostArray
    centres: HostArray
    tiles: HostArray


def scratch_bytes(rows: int, cols: int, size: int) -> int:
    """What one thread works in."""
    shapes = _scratch_shapes(rows, cols, size)
    marked = 8 * ceil_div(cols, LANES)
    return signals.SCRATCH_BYTES + marked + sum(4 * (n * length + LANES) for n, length in shapes)


class CpuFinder(CpuStream):
    """Threads take different frames, unless the pedestal is tracked."""

    def __init__(
        self,
        maps: SignalMaps,
        thresholds: HostArray,
        search: Search,
        batch_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        threads: int,
    ) -> None:
        super().__init__(maps, dtype, 1 if maps.weight else threads)
        self._search = search
        self._thresholds = aligned_zeros((len(thresholds), _padded(thresholds.shape[1])), "f4")
        self._thresholds[:, : thresholds.shape[1]] = thresholds
        self._shapes = _scratch_shapes(search.rows, search.cols, search.size)
        self._margin = _margin(search.cols, search.size)
        self._spare: SimpleQueue[_Scratch] = SimpleQueue()

    def find(self, frames: HostArray, keys: Keys, first_frame: int) -> Found:
        """The clusters of `frames`, which are numbered from `first_frame`."""
        search, margin, step = self._search, self._margin, self._shapes[0][0]
        own = (search.first_row * search.cols, search.stop_row * search.cols)
        n_clusters = np.zeros(len(frames), np.int64)
        signs = np.zeros((len(frames), N_SIGNS), np.int64)
        pieces: dict[int, tuple[HostArray, ...]] = {}

        def search_frames(start: int, stop: int) -> None:
            planes, columns, marked, centres, tiles = scratch = self._take_scratch()
            arrays, n_kept = new_arrays(0, search.size), 0
            for first in range(start, stop, step):
                part = slice(first, min(stop, first + step))
                samples, counts = self._samples(frames[part]), n_clusters[part]
                signals.fill_planes(
                    samples, keys[part], *own, self._maps, tiles, margin, planes, signs[part]
                )
                n_found = clusters.find_centres(
                    *(planes, margin, keys[part], self._thresholds, search),
                    *(columns, marked, centres, counts),
                )
                if n_kept + n_found + clusters.SPARE_PATCHES > len(arrays[0]):
                    arrays = self._grown(arrays, n_kept, n_found, part.stop - start, stop - start)
                clusters.describe(
                    *(planes, margin, search, centres, counts, first_frame + first),
                    *(tiles[0], n_kept, arrays),
                )
                n_kept += n_found
            pieces[start] = tuple(array[:n_kept] for array in arrays)
            self._spare.put(scratch)

        for_each_span(search_frames, len(frames), step, self._threads_for(frames))
        in_order = [pieces[start] for start in sorted(pieces)]
        return Found(joined(in_order, search.size), n_clusters, signs)

    def _grown(
        self, arrays: tuple[HostArray, ...], n_kept: int, n_more: int, n_done: int, n_frames: int
    ) -> tuple[HostArray, ...]:
        """Room for `n_frames` at the rate of those done. What is never written costs nothing."""
        search = self._search
        most = n_frames * most_clusters(search.rows, search.cols, search.size)
        expected = min(most, int(HEADROOM * (n_kept + n_more) * n_frames / n_done))
        grown = new_arrays(expected + clusters.SPARE_PATCHES, search.size)
        for new, old in zip(grown, arrays, strict=True):
            new[:n_kept] = old[:n_kept]
        return grown

    def _take_scratch(self) -> _Scratch:
        try:
            return self._spare.get_nowait()
        except Empty:
            planes, columns = (aligned_zeros(shape, np.float32) for shape in self._shapes[:2])
            planes[...] = -0.0
            marked = np.empty(ceil_div(self._search.cols, LANES), np.int64)
            centres = np.empty(self._shapes[2], np.int32)
            return _Scratch(planes, columns, marked, centres, signals.new_scratch())


def _scratch_shapes(rows: int, cols: int, size: int) -> list[tuple[int, int]]:
    """Those of the planes, the columns and the centres, whose elements have 4 bytes."""
    plane = _padded(rows * cols + 2 * _margin(cols, size))
    n_frames = max(1, _SAMPLES_AT_A_TIME // plane)
    n_centres = n_frames * most_clusters(rows, cols, size)
    return [(n_frames, plane), (3, _padded(LANES + cols + size)), (n_centres, 2)]


def _margin(cols: int, size: int) -> int:
    return _padded(size // 2 * cols)


def _padded(length: int) -> int:
    """Whole cache lines, with room for lanes that start at the last element."""
    return (ceil_div(length, LANES) + 1) * LANES
