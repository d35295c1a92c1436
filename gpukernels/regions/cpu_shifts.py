"""The line shift search on the CPU: threads around the Numba kernels."""

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import for_each_span
from gpukernels.regions.numba_kernels import shifts
from gpukernels.regions.numba_kernels.shifts import POOL, VECTOR

_WINDOWS_WORTH_A_THREAD = 8


def search_windows(
    lines: HostArray, guide_lines: HostArray, windows: HostArray, reach: int, threads: int
) -> tuple[HostArray, HostArray]:
    """The best shift of the lines in each window, and its score."""
    found, scores = np.empty((len(windows), 2), np.int32), np.empty(len(windows), np.float64)
    ys, xs = _line_pixels(lines)
    row_starts, maps = np.searchsorted(ys, np.arange(len(lines) + 1)), _maps(guide_lines, reach)
    patches = ceil_div(2 * reach + 1, POOL), ceil_div(2 * reach + 1, VECTOR)

    def work(start: int, stop: int) -> None:
        part, corners = slice(start, stop), np.empty((2, len(xs)), np.int32)
        scratch = corners, np.empty((POOL, VECTOR), np.uint32), np.empty(patches, np.int64)
        shifts.best_shifts(
            row_starts, xs, maps, windows[part], reach, *scratch, found[part], scores[part]
        )

    for_each_span(work, len(windows), _WINDOWS_WORTH_A_THREAD, threads)
    return found, scores


def _line_pixels(lines: HostArray) -> tuple[HostArray, HostArray]:
    pixels, cols = np.flatnonzero(lines != 0), max(1, lines.shape[1])
    ys = pixels // cols
    return ys, pixels - ys * cols


def _maps(lines: HostArray, reach: int) -> HostArray:
    """The points and the pooled points, with room for the patches that overhang the shifts."""
    rows, cols = lines.shape
    pitch = POOL * ceil_div(cols + 2 * reach + VECTOR, POOL)
    maps = np.zeros((2, rows + 2 * reach + POOL * POOL + 1, pitch), np.uint8)
    shifts.map_points(*_line_pixels(lines), rows, cols, reach, maps[0])
    shifts.pool_points(maps[0], np.zeros(pitch + POOL, np.uint8), maps[1])
    return maps
