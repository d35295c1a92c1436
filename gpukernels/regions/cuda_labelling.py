"""Labelling on the GPU: the host side of ``labelling.cu``."""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    copy_to_host,
    gpu_holding,
    is_device_array,
    load_cupy,
    to_host,
)
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.regions.index import RegionIndex, StackIndex

_PLAIN = ("pack_rows", "scan_rows", "list_runs", "join_runs", "rank_roots", "number_roots")
MODULE = CudaModule(
    Path(__file__).with_name("labelling.cu"),
    {name: [()] for name in (*_PLAIN, "measure_regions")} | {"write_labels": [("1",), ("4",)]},
)

_WARP = 32
# Enough to hide the launches and the two waits of a batch. It also keeps indices within 32 bits.
PIXELS_PER_BATCH = 1 << 27


def label_stack(masks: Array, dense: bool, fetch_labels: bool = True) -> StackIndex:
    """Label (frames, rows, cols) bytes.

    The result is on the host if they are, though the label image only with `fetch_labels`.
    """
    cupy, resident = load_cupy(), is_device_array(masks)
    place: Any = cupy if resident else np
    with gpu_holding(masks):
        labels = (place if fetch_labels else cupy).empty(masks.shape, np.int32) if dense else None
        frames: list[RegionIndex] = []
        step = max(1, PIXELS_PER_BATCH // max(1, masks[:1].size))
        for start in range(0, len(masks), step):
            part = slice(start, start + step)
            out = None if labels is None else labels[part]
            if masks.size:
                frames += _label_batch(masks[part], out, resident)
            else:
                frames += [_no_regions(place, out, n) for n in range(len(masks[part]))]
    return StackIndex(labels, tuple(frames))


def _no_regions(place: Any, labels: Array | None, frame: int) -> RegionIndex:
    tables = [place.zeros(shape, np.int32) for shape in ((1, 4), (0, 3), (0,))]
    return RegionIndex(None if labels is None else labels[frame], place.zeros(1, np.int64), *tables)


def _label_batch(masks: Array, labels: Array | None, resident: bool) -> list[RegionIndex]:
    cupy = load_cupy()
    stream = cupy.cuda.get_current_stream()
    pixels = to_device(masks)
    n_frames, rows, cols = pixels.shape
    n_rows, n_words = n_frames * rows, cols // 32 + 1
    new = partial(cupy.empty, dtype=np.uint32)

    def launch(name: str, threads: int, *arguments: Any, instance: tuple[str, ...] = ()) -> None:
        MODULE.kernel(name, *instance).launch(*arguments, threads=threads, stream=stream)

    def scan(counts: DeviceArray) -> list[int]:
        """Waits for the GPU, since the totals size the next arrays."""
        offsets = new(n_frames + 1)
        block = min(1024, ceil_div(n_rows, 8 * _WARP) * _WARP)
        MODULE.kernel("scan_rows").launch(
            counts, n_rows, rows, offsets, blocks=1, block=block, stream=stream
        )
        return list(map(int, to_host(offsets)))

    per_row, per_word = n_rows * _WARP, n_rows * n_words
    words, first_run, first_root = new((n_rows, n_words, 2)), new(n_rows + 1), new(n_rows + 1)
    aligned = cols % 16 == 0 and pixels.data.ptr % 16 == 0
    launch("pack_rows", per_row, pixels, n_rows, cols, aligned, words, first_run)
    frame_runs = scan(first_run)

    n_runs = frame_runs[-1]
    runs, run_labels = cupy.empty((n_runs, 3), np.int32), cupy.empty(n_runs, np.int32)
    parents, ranks = new(n_runs), new(n_runs)
    launch("list_runs", per_word, words, first_run, n_rows, rows, n_words, runs, parents)
    launch("join_runs", per_word, words, first_run, n_rows, rows, n_words, parents)
    launch("rank_roots", per_row, first_run, n_rows, parents, ranks, first_root)
    frame_slots = [roots + frame for frame, roots in enumerate(scan(first_root))]

    areas, boxes = cupy.zeros(frame_slots[-1], np.int64), cupy.empty((frame_slots[-1], 4), np.int32)
    layout = (first_run, first_root, n_rows, rows)
    launch("number_roots", per_row, *layout, runs, parents, ranks, boxes)
    launch(
        "measure_regions", per_row, *layout, cols, runs, parents, ranks, run_labels, areas, boxes
    )
    if labels is not None:
        image = labels if is_device_array(labels) else cupy.empty(pixels.shape, np.int32)
        width = 4 if cols % 4 == 0 else 1
        arguments = (words, first_run, n_rows, cols, run_labels, image)
        launch("write_labels", pixels.size // width, *arguments, instance=(str(width),))
        if image is not labels:
            copy_to_host(labels, image, stream)
    if not resident:
        areas, boxes, runs, run_labels = map(to_host, (areas, boxes, runs, run_labels))

    spans = zip(pairwise(frame_slots), pairwise(frame_runs), strict=True)
    return [
        RegionIndex(
            None if labels is None else labels[frame],
            areas[slice(*slots)],
            boxes[slice(*slots)],
            runs[slice(*span)],
            run_labels[slice(*span)],
        )
        for frame, (slots, span) in enumerate(spans)
    ]
