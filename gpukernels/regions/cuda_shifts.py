"""The line shift search on the GPU: the host side of ``shifts.cu``."""

from pathlib import Path

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array, DeviceArray, HostArray, load_cupy
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device

MODULE = CudaModule(
    Path(__file__).with_name("shifts.cu"),
    {"map_points": [()], "search_windows": [()], "unpack_shifts": [()]},
)

_BLOCK, _ROWS_PER_THREAD = 256, 8


def search_windows(
    lines: Array, guide_lines: Array, windows: HostArray, reach: int
) -> tuple[DeviceArray, DeviceArray]:
    """The best shift of the lines in each window, and its score. The host does not wait."""
    cupy = load_cupy()
    stream = cupy.cuda.get_current_stream()
    lines, guide_lines = to_device(lines), to_device(guide_lines)
    (rows, cols), n, side = lines.shape, len(windows), 2 * reach + 1
    points = cupy.empty((rows + 2 * reach + _ROWS_PER_THREAD, cols + 2 * reach), np.uint8)
    best, line_pixels = cupy.zeros(n, np.uint64), cupy.empty(n, np.uint32)
    shifts, scores = cupy.empty((n, 2), np.int32), cupy.empty(n, np.float64)
    tasks = side * ceil_div(side, _ROWS_PER_THREAD)
    MODULE.kernel("map_points").launch(
        guide_lines, rows, cols, reach, points, threads=points.size, stream=stream
    )
    MODULE.kernel("search_windows").launch(
        *(lines, points, cols, reach, to_device(windows), best, line_pixels),
        blocks=(n, ceil_div(tasks, _BLOCK)),
        block=_BLOCK,
        stream=stream,
    )
    MODULE.kernel("unpack_shifts").launch(
        best, line_pixels, n, reach, shifts, scores, threads=n, stream=stream
    )
    return shifts, scores
