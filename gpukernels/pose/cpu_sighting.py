"""Sighting on the CPU, a frame at a time, so that its images stay in cache."""

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.pose.blobs import (
    BLOB_COLUMNS,
    HEIGHT_BINS,
    MOST_BLOBS,
    N_SUMS,
    Cuts,
    kernel_numbers,
    plan_cuts,
)
from gpukernels.pose.numba_kernels import sighting as kernels
from gpukernels.pose.survey import Layout


def cut_windows(layout: Layout, frames: HostArray) -> tuple[Cuts, HostArray, HostArray]:
    """Where the frames' blobs are, their windows, and the sums over their outlines."""
    reading, limits, sizes = kernel_numbers(layout)
    grid, side = layout.ground.shape, layout.side
    # One type for the kernels, whether or not the arrays came through a pickle.
    ground, gain, scenery = map(np.array, (layout.ground, layout.gain, layout.scenery))
    heights, labels = np.empty(grid, np.float32), np.empty(grid, np.int32)
    flags, queue = np.empty((2, *grid), np.uint8), np.empty(heights.size, np.int32)
    patch, counts = np.empty((side, side), np.float32), np.empty(HEIGHT_BINS, np.int32)
    blobs = np.zeros((len(frames), MOST_BLOBS, BLOB_COLUMNS), np.int64)
    windows, sums = [np.empty((0, side, side), np.float32)], [np.empty((0, N_SUMS), np.int64)]
    for index, frame in enumerate(frames):
        frame.flags.writeable = False
        kernels.bin_heights(frame, *layout.corner, layout.binning, reading, ground, gain, heights)
        kernels.find_blobs(heights, scenery, limits, sizes, flags, queue, labels, blobs[index])
        cuts = plan_cuts(layout, blobs[index : index + 1])
        windows.append(np.empty((len(cuts.frame), side, side), np.float32))
        sums.append(np.zeros((len(cuts.frame), N_SUMS), np.int64))
        for at, window in enumerate(windows[-1]):
            place = cuts.label[at], cuts.top[at], cuts.left[at]
            target = patch if layout.has_perspective else window
            kernels.cut_patch(heights, labels, scenery, limits, sizes, *place, target)
            if layout.has_perspective:
                view = cuts.view[at], cuts.n_steps[at], cuts.drop[at]
                kernels.reproject(patch, *view, limits, window)
            kernels.measure_window(window, limits, counts, sums[-1][at])
    return plan_cuts(layout, blobs), np.concatenate(windows), np.concatenate(sums)
