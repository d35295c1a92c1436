"""The line shift search on the CPU: threads around the Numba kernels."""

import numpy as np

from gpukernels.device.arrays import HostArray, read_only
from gpukernels.device.threads import for_each_span
from gpukernels.regions.numba_kernels import shifts

_WINDOWS_WORTH_A_THREAD = 8


def search_windows(
    lines: HostArray, guide_lines: HostArray, windows: HostArray, reach: int, threads: int
) -> tuple[HostArray, HostArray]:
    """The best shift of the lines in each window, and its score."""
    found, scores = np.empty((len(windows), 2), np.int32), np.empty(len(windows), np.float64)
    ys, xs = np.divmod(np.flatnonzero(lines), max(1, lines.shape[1]))
    points = shifts.map_points(read_only(guide_lines), reach)

    def work(start: int, stop: int) -> None:
        part = slice(start, stop)
        shifts.best_shifts(ys, xs, points, windows[part], reach, found[part], scores[part])

    for_each_span(work, len(windows), _WINDOWS_WORTH_A_THREAD, threads)
    return found, scores
