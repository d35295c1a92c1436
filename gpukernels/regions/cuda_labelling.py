"""Labelling on the GPU: the host side of ``labelling.cu``."""

from functools import partial
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    copy_to_host,
    fill_with_zeros,
    gpu_holding,
    is_device_array,
    load_cupy,
    to_host,
)
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.regions.criteria import PLAIN, Criteria
from gpukernels.regions.cuda_measuring import Images
from gpukernels.regions.index import RegionIndex, StackIndex
from gpukernels.regions.tables import INT32_MAX

_PLAIN = ("pack_rows", "scan_rows", "list_runs", "join_runs", "weigh_roots", "rank_roots")
MODULE = CudaModule(
    Path(__file__).with_name("labelling.cu"),
    {name: [()] for name in (*_PLAIN, "number_roots", "measure_regions")}
    | {"write_labels": [("1",), ("4",)]},
)

_WARP = 32
# Enough to hide the launches and the two waits of a batch. It also keeps indices within 32 bits.
PIXELS_PER_BATCH = 1 << 27


def label_stack(
    pixels: Array,
    dense: bool,
    fetch_labels: bool = True,
    criteria: Criteria = PLAIN,
    measured: bool = False,
) -> StackIndex:
    """Label (frames, rows, cols) bytes, or images if they are `measured`, which needs `dense`.

    The result is on the host if they are, though the label image only with `fetch_labels`.
    """
    cupy, shape = load_cupy(), pixels.shape[:3]
    place: Any = cupy if is_device_array(pixels) else np
    with gpu_holding(pixels):
        labels = (place if fetch_labels else cupy).empty(shape, np.int32) if dense else None
        frames: list[RegionIndex] = []
        step = max(1, PIXELS_PER_BATCH // max(1, prod(shape[1:])))
        for start in range(0, len(pixels), step):
            part = slice(start, start + step)
            out = None if labels is None else labels[part]
            if pixels.size:
                frames += _label_batch(pixels[part], out, criteria, measured)
            else:
                frames += [_no_regions(place, out, n, measured) for n in range(len(pixels[part]))]
    return StackIndex(labels, tuple(frames))


def _no_regions(place: Any, labels: Array | None, frame: int, measured: bool) -> RegionIndex:
    tables = [place.zeros(shape, np.int32) for shape in ((1, 4), (0, 3), (0,))]
    if measured:
        tables += [place.zeros((1, 2)), place.zeros(1)]
    return RegionIndex(None if labels is None else labels[frame], place.zeros(1, np.int64), *tables)


def _label_batch(
    batch: Array, labels: Array | None, criteria: Criteria, measured: bool
) -> list[RegionIndex]:
    cupy = load_cupy()
    stream = cupy.cuda.get_current_stream()
    images = Images(to_device(batch), criteria) if measured else None
    pixels = images.masks() if images else to_device(batch)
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
    # Without links, any array will do in their place.
    links = (images.links(), True) if images and criteria.by_value else (new(1), False)
    launch("pack_rows", per_row, pixels, n_rows, cols, aligned, *links, words, first_run)
    frame_runs = scan(first_run)

    n_runs = frame_runs[-1]
    runs, run_labels = cupy.empty((n_runs, 3), np.int32), cupy.empty(n_runs, np.int32)
    parents, ranks = new(n_runs), new(n_runs)
    packed = (words, *links, first_run, n_rows)
    launch("list_runs", per_word, *packed, rows, n_words, runs, parents)
    launch("join_runs", per_word, *packed, rows, n_words, criteria.connectivity == 8, parents)
    min_area = min(criteria.min_area, INT32_MAX + 1)
    if min_area > 1 and n_runs:
        fill_with_zeros(ranks, stream)
        launch("weigh_roots", n_runs, runs, n_runs, min_area, parents, ranks)
    launch("rank_roots", per_row, first_run, n_rows, min_area, parents, ranks, first_root)
    frame_slots = [roots + frame for frame, roots in enumerate(scan(first_root))]

    areas, boxes = cupy.zeros(frame_slots[-1], np.int64), cupy.empty((frame_slots[-1], 4), np.int32)
    layout = (first_run, first_root, n_rows, rows)
    launch("number_roots", per_row, *layout, runs, parents, ranks, boxes)
    launch(
        "measure_regions", per_row, *layout, cols, runs, parents, ranks, run_labels, areas, boxes
    )
    measures: tuple[Array, ...] = ()
    if labels is not None:
        image = labels if is_device_array(labels) else cupy.empty(pixels.shape, np.int32)
        width = 4 if cols % 4 == 0 else 1
        arguments = (*packed, cols, run_labels, image)
        launch("write_labels", pixels.size // width, *arguments, instance=(str(width),))
        if images:
            measures = images.measures(image, first_root, areas)
        if image is not labels:
            copy_to_host(labels, image, stream)
    if not is_device_array(batch):
        areas, boxes, runs, run_labels = map(to_host, (areas, boxes, runs, run_labels))
        measures = tuple(map(to_host, measures))

    spans = zip(pairwise(frame_slots), pairwise(frame_runs), strict=True)
    return [
        RegionIndex(
            None if labels is None else labels[frame],
            areas[slice(*slots)],
            boxes[slice(*slots)],
            runs[slice(*span)],
            run_labels[slice(*span)],
            *(each[slice(*slots)] for each in measures),
        )
        for frame, (slots, span) in enumerate(spans)
    ]
