"""The CPU back end: allocates for the Numba kernels and spreads them over threads."""

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import default_threads, for_each_span
from gpukernels.regions.index import RegionIndex, StackIndex
from gpukernels.regions.numba_kernels import labelling, sampling, shifts
from gpukernels.regions.tables import N_FIELDS, Batch, GuideTables

_PIXELS_WORTH_A_THREAD = 1 << 21
_RUNS_WORTH_A_THREAD = 1 << 16
_WINDOWS_WORTH_A_THREAD = 8


def label_stack(masks: HostArray, dense: bool) -> StackIndex:
    """Label (frames, rows, cols) bytes, a frame to a thread."""
    labels = np.empty(masks.shape, np.int32) if dense else None
    frames: dict[int, RegionIndex] = {}

    def work(start: int, stop: int) -> None:
        for frame in range(start, stop):
            frames[frame] = _label_frame(masks[frame], None if labels is None else labels[frame])

    grain = max(1, _PIXELS_WORTH_A_THREAD // max(1, masks[:1].size))
    for_each_span(work, len(masks), grain, default_threads())
    return StackIndex(labels, tuple(frames[frame] for frame in range(len(masks))))


def _label_frame(mask: HostArray, labels: HostArray | None) -> RegionIndex:
    rows, cols = mask.shape
    words = np.empty((rows, cols // labelling.WORD + 1), np.uint64)
    runs = np.empty((labelling.pack_rows(_frozen(mask), words), 3), np.int32)
    labelling.list_runs(words, runs.reshape(-1))
    run_labels = np.empty(len(runs), np.uint32)
    count = labelling.join_runs(words, run_labels)
    areas, boxes = np.empty(count + 1, np.int64), np.empty((count + 1, 4), np.int32)
    labelling.measure(runs, run_labels, areas, boxes)
    areas[0] = mask.size - areas.sum()
    if labels is not None:
        labelling.write_labels(runs, run_labels, cols, labels.reshape(-1))
    return RegionIndex(labels, areas, boxes, runs, run_labels.view(np.int32))


def sample_batch(guide: GuideTables, cols: int, n_bins: int, batch: Batch) -> HostArray:
    """The (requests, 9) records of a batch."""
    records = np.empty((len(batch.requests), N_FIELDS), np.int64)

    def work(start: int, stop: int) -> None:
        part = slice(start, stop)
        sampling.sample_requests(
            *guide, cols, batch.runs, batch.requests[part], n_bins, records[part]
        )

    grain = max(1, _RUNS_WORTH_A_THREAD * len(records) // max(1, len(batch.runs)))
    for_each_span(work, len(records), grain, default_threads())
    return records


def search_windows(
    lines: HostArray, guide_lines: HostArray, windows: HostArray, reach: int
) -> tuple[HostArray, HostArray]:
    """The best shift of the lines in each window, and its score."""
    found, scores = np.empty((len(windows), 2), np.int32), np.empty(len(windows), np.float64)
    ys, xs = np.divmod(np.flatnonzero(lines), max(1, lines.shape[1]))
    points = shifts.map_points(_frozen(guide_lines), reach)

    def work(start: int, stop: int) -> None:
        part = slice(start, stop)
        shifts.best_shifts(ys, xs, points, windows[part], reach, found[part], scores[part])

    for_each_span(work, len(windows), _WINDOWS_WORTH_A_THREAD, default_threads())
    return found, scores


def _frozen(array: HostArray) -> HostArray:
    """Contiguous and read-only, so that every caller's array needs the same compiled code."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
