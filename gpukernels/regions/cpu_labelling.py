"""Labelling on the CPU: tables and threads around the Numba kernels."""

import numpy as np

from gpukernels.device.arrays import HostArray, read_only
from gpukernels.device.threads import for_each_span
from gpukernels.regions.index import RegionIndex, StackIndex
from gpukernels.regions.numba_kernels import labelling

_PIXELS_WORTH_A_THREAD = 1 << 21


def label_stack(masks: HostArray, dense: bool, threads: int) -> StackIndex:
    """Label (frames, rows, cols) bytes, a frame to a thread."""
    labels = np.empty(masks.shape, np.int32) if dense else None
    frames: dict[int, RegionIndex] = {}

    def work(start: int, stop: int) -> None:
        for frame in range(start, stop):
            frames[frame] = _label_frame(masks[frame], None if labels is None else labels[frame])

    grain = max(1, _PIXELS_WORTH_A_THREAD // max(1, masks[:1].size))
    for_each_span(work, len(masks), grain, threads)
    return StackIndex(labels, tuple(frames[frame] for frame in range(len(masks))))


def _label_frame(mask: HostArray, labels: HostArray | None) -> RegionIndex:
    rows, cols = mask.shape
    words = np.empty((rows, cols // labelling.WORD + 1), np.uint64)
    runs = np.empty((labelling.pack_rows(read_only(mask), words), 3), np.int32)
    labelling.list_runs(words, runs.reshape(-1))
    run_labels = np.empty(len(runs), np.uint32)
    count = labelling.join_runs(words, run_labels)
    areas, boxes = np.empty(count + 1, np.int64), np.empty((count + 1, 4), np.int32)
    labelling.measure(runs, run_labels, areas, boxes)
    areas[0] = mask.size - areas.sum()
    if labels is not None:
        labelling.write_labels(runs, run_labels, cols, labels.reshape(-1))
    return RegionIndex(labels, areas, boxes, runs, run_labels.view(np.int32))
