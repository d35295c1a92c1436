"""Sighting on the GPU: the host side of ``sighting.cu``."""

from pathlib import Path
from typing import Any

import numpy as np

from gpukernels.device.arrays import Array, HostArray, gpu_holding, load_cupy, to_host
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.pose.blobs import (
    BLOB_COLUMNS,
    MOST_BLOBS,
    N_SUMS,
    Cuts,
    kernel_numbers,
    plan_cuts,
)
from gpukernels.pose.survey import Layout

_TYPES = {"uint8": "u8", "uint16": "u16", "float32": "float"}
_PLAIN = (
    *("mark_cells", "erode_marks", "dilate_cores", "join_cells", "count_cells", "rank_blobs"),
    *("sum_blobs", "cut_patches", "reproject_patches", "measure_windows"),
)
MODULE = CudaModule(
    Path(__file__).with_name("sighting.cu"),
    {"bin_heights": [(name,) for name in _TYPES.values()]} | {name: [()] for name in _PLAIN},
    ("--fmad=false",),
)
_MEASURING_BLOCK = 128


def cut_windows(layout: Layout, frames: Array) -> tuple[Cuts, HostArray, HostArray]:
    """Where the frames' blobs are, their windows, and the sums over their outlines.

    The host waits twice for a batch: for the blobs, and for the windows.
    """
    with gpu_holding(frames):
        return _cut_windows(layout, to_device(frames))


def _cut_windows(layout: Layout, frames: Array) -> tuple[Cuts, HostArray, HostArray]:
    cupy = load_cupy()
    stream = cupy.cuda.get_current_stream()
    reading, limits, sizes = map(to_device, kernel_numbers(layout))
    ground, gain, scenery = map(to_device, (layout.ground, layout.gain, layout.scenery))
    n_frames, (rows, cols), side = len(frames), layout.ground.shape, layout.side
    shape = n_frames, rows, cols

    def for_cells(name: str, *arguments: Any, instance: tuple[str, ...] = ()) -> None:
        MODULE.kernel(name, *instance).launch(
            *shape, *arguments, threads=n_frames * rows * cols, stream=stream
        )

    heights, labels = cupy.empty(shape, np.float32), cupy.empty(shape, np.int32)
    marks, cores = cupy.empty(shape, np.uint8), cupy.empty(shape, np.uint8)
    areas = cupy.empty(shape, np.int32)
    ranking = cupy.zeros((n_frames, MOST_BLOBS), np.uint64)
    blobs = cupy.zeros((n_frames, MOST_BLOBS, BLOB_COLUMNS), np.uint64)
    source = frames, *frames.shape[1:], *layout.corner, layout.binning, reading
    for_cells("bin_heights", *source, ground, gain, heights, instance=(_TYPES[frames.dtype.name],))
    for_cells("mark_cells", heights, scenery, limits, sizes, marks)
    for_cells("erode_marks", marks, sizes, cores)
    for_cells("dilate_cores", marks, cores, sizes, labels, areas)
    for_cells("join_cells", labels)
    for_cells("count_cells", labels, areas)
    for_cells("rank_blobs", areas, sizes, ranking)
    for_cells("sum_blobs", heights, labels, ranking, limits, blobs)

    cuts = plan_cuts(layout, to_host(blobs).astype(np.int64))
    n_cuts = len(cuts.frame)
    places = to_device(np.column_stack([cuts.frame, cuts.label, cuts.top, cuts.left]))
    windows, sums = cupy.empty((n_cuts, side, side), np.float32), cupy.zeros((n_cuts, N_SUMS), "i4")
    MODULE.kernel("cut_patches").launch(
        *(n_cuts, side, rows, cols, heights, labels, scenery, limits, sizes, places, windows),
        threads=windows.size,
        stream=stream,
    )
    if layout.has_perspective:
        patches, windows = windows, cupy.empty(windows.shape, np.float32)
        views = map(to_device, (cuts.view, cuts.n_steps, cuts.drop))
        MODULE.kernel("reproject_patches").launch(
            n_cuts, side, patches, *views, limits, windows, threads=windows.size, stream=stream
        )
    MODULE.kernel("measure_windows").launch(
        side, windows, limits, sums, blocks=n_cuts, block=_MEASURING_BLOCK, stream=stream
    )
    return cuts, to_host(windows), to_host(sums).astype(np.int64)
