"""Labelling on the CPU: tables and threads around the Numba kernels."""

import numpy as np

from gpukernels.device.arrays import HostArray, read_only
from gpukernels.device.threads import for_each_span
from gpukernels.regions.cpu_measuring import Image
from gpukernels.regions.criteria import PLAIN, Criteria
from gpukernels.regions.index import RegionIndex, StackIndex
from gpukernels.regions.numba_kernels import labelling, linked_labelling
from gpukernels.regions.tables import N_LINKS

_PIXELS_WORTH_A_THREAD = 1 << 21
_ALL_LINKED = np.uint64(2**64 - 1)


def label_stack(
    pixels: HostArray, dense: bool, threads: int, criteria: Criteria = PLAIN, measured: bool = False
) -> StackIndex:
    """Label a frame to a thread: (frames, rows, cols) bytes, or images if they are `measured`."""
    labels = np.empty(pixels.shape[:3], np.int32) if dense else None
    frames: dict[int, RegionIndex] = {}

    def work(start: int, stop: int) -> None:
        for frame in range(start, stop):
            out = None if labels is None else labels[frame]
            frames[frame] = _label_frame(pixels[frame], out, criteria, measured)

    grain = max(1, _PIXELS_WORTH_A_THREAD // max(1, pixels[:1].size))
    for_each_span(work, len(pixels), grain, threads)
    return StackIndex(labels, tuple(frames[frame] for frame in range(len(pixels))))


def _label_frame(
    pixels: HostArray, labels: HostArray | None, criteria: Criteria, measured: bool
) -> RegionIndex:
    rows, cols = pixels.shape[:2]
    image = Image(pixels, criteria) if measured else None
    words = np.empty((rows, cols // labelling.WORD + 1), np.uint64)
    n_runs = labelling.pack_rows(read_only(image.mask() if image else pixels), words)
    if criteria.by_value or criteria.connectivity == 8:
        links = np.full((*words.shape, N_LINKS), _ALL_LINKED)
        if image and criteria.by_value:
            image.unlink_unequal(links)
        runs, run_labels, count = _linked_runs(words, links, criteria.connectivity)
    else:
        runs, run_labels = np.empty((n_runs, 3), np.int32), np.empty(n_runs, np.uint32)
        labelling.list_runs(words, runs.reshape(-1))
        count = labelling.join_runs(words, run_labels)

    areas, boxes = np.empty(count + 1, np.int64), np.empty((count + 1, 4), np.int32)
    labelling.measure(runs, run_labels, areas, boxes)
    if criteria.min_area > 1:
        count = labelling.drop_small(int(criteria.min_area), run_labels, areas, boxes)
        areas, boxes = areas[: count + 1], boxes[: count + 1]
    areas[0] = rows * cols - areas.sum()
    if labels is not None:
        labelling.write_labels(runs, run_labels, cols, labels.reshape(-1))
    measures = image.measures(runs, run_labels, areas) if image else ()
    return RegionIndex(labels, areas, boxes, runs, run_labels.view(np.int32), *measures)


def _linked_runs(
    words: HostArray, links: HostArray, connectivity: int
) -> tuple[HostArray, HostArray, int]:
    """The runs, their labels, and the number of regions."""
    n_runs = linked_labelling.count_runs(words, links)
    runs, run_labels = np.empty((n_runs, 3), np.int32), np.empty(n_runs, np.uint32)
    linked_labelling.list_runs(words, links, runs)
    linked_labelling.join_runs(words, links, bool(connectivity == 8), run_labels)
    return runs, run_labels, labelling.number_roots(run_labels)
