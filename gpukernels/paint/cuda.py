"""Closing, graphs and views on the GPU: the host side of the ``.cu`` files.

`cpu` describes the functions. Images stay on the card from one to the next.
"""

from pathlib import Path
from typing import Any

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import DeviceArray, HostArray, load_cupy, to_host
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.paint.tables import BANDS, BORDER, N_COLUMNS, PATCH, STRIDE, Sight
from gpukernels.regions import RegionIndex, label


def _module(file: str, *kernels: str) -> CudaModule:
    # Unfused, so that floats round as they do on the CPU.
    instances: dict[str, list[tuple[str, ...]]] = {name: [()] for name in kernels}
    return CudaModule(Path(__file__).with_name(file), instances, ["--fmad=false"])


CLOSING = _module(
    "closing.cu", "mark_walls", "widen", "fill_runs", "mark_waiting", "advance", "finish"
)
SHEET = _module("sheet.cu", "list_changes", "sum_contacts")
MOTION = _module("motion.cu", "mark_lines", "draw_view", "sum_hits")
FLOW = _module("flow.cu", "halve", "search_patches", "blend_patches", "refine", "enlarge")

_WARP, _LARGEST_BLOCK = 32, 1024
# Steps of a spread that get the whole card. They cross any line; what is left lies in passages.
_WIDE_STEPS = 8
_PIXELS_PER_THREAD = 16
_PLANES_OF_WORK = 12

upload = writable_copy = to_device


def _launch(module: CudaModule, name: str, *arguments: Any, **shape: Any) -> None:
    module.kernel(name).launch(*arguments, stream=load_cupy().cuda.get_current_stream(), **shape)


def _block_for(pixels: int) -> int:
    return min(_LARGEST_BLOCK, _WARP * ceil_div(pixels, _PIXELS_PER_THREAD * _WARP))


def mark_walls(areas: DeviceArray) -> DeviceArray:
    """The host does not wait."""
    walls = load_cupy().empty(areas.shape, np.uint8)
    _launch(CLOSING, "mark_walls", areas, *areas.shape, walls, threads=areas.size)
    return walls


def label_cores(walls: DeviceArray, before: int, after: int) -> RegionIndex:
    """The tables come back to the host."""
    image = walls
    for downwards in (True, False) if before or after else (False,):
        source, image = image, load_cupy().empty(walls.shape, np.uint8)
        window = (before, after, downwards)
        _launch(CLOSING, "widen", source, *walls.shape, *window, image, threads=walls.size)
    found = label(image, dense=False)
    tables = (found.areas, found.boxes, found.runs, found.run_labels)
    return RegionIndex(None, *map(to_host, tables))


def fill_runs(
    shape: tuple[int, int], blank: int, runs: HostArray, values: HostArray
) -> DeviceArray:
    """The host does not wait."""
    labels = load_cupy().empty(shape, np.int32)
    labels.fill(blank)
    tables = (to_device(runs), to_device(values), len(runs))
    _launch(CLOSING, "fill_runs", *tables, shape[1], labels, threads=_WARP * len(runs))
    return labels


def spread(
    labels: DeviceArray,
    blank: int,
    kinds: DeviceArray,
    allowed: range,
    zones: DeviceArray | None = None,
) -> None:
    """The host does not wait."""
    cupy, size = load_cupy(), labels.size
    steps, queue = cupy.empty(size, np.int32), cupy.empty(size, np.uint32)
    counts = cupy.zeros(_WIDE_STEPS + 1, np.uint32)
    waiting = (labels, size, blank, kinds, allowed[0], allowed[-1], steps)
    _launch(CLOSING, "mark_waiting", *waiting, threads=size)
    bounds = (labels, False) if zones is None else (zones, True)
    search = (labels, *labels.shape, *bounds, steps, queue, counts)
    threads = ceil_div(size, _PIXELS_PER_THREAD)
    for step in range(_WIDE_STEPS):
        _launch(CLOSING, "advance", *search, step, threads=threads if step else size)
    _launch(CLOSING, "finish", *search, _WIDE_STEPS, blocks=1, block=_block_for(size))


def list_changes(territories: DeviceArray, kinds: DeviceArray) -> tuple[DeviceArray, int]:
    """The host waits once, for the counts that size the list."""
    cupy, (rows, cols) = load_cupy(), kinds.shape
    image, counts = (territories, kinds, rows, cols), cupy.empty(2 * rows, np.int32)
    _launch(SHEET, "list_changes", *image, False, counts, counts, threads=_WARP * rows)
    ends = np.cumsum(np.r_[0, to_host(counts)], dtype=np.int32)
    changes = cupy.empty(int(ends[-1]), np.int32)
    _launch(SHEET, "list_changes", *image, True, to_device(ends), changes, threads=_WARP * rows)
    return changes, int(ends[rows])


def sum_contacts(
    territories: DeviceArray, kinds: DeviceArray, changes: DeviceArray, n_starts: int, slots: int
) -> HostArray | None:
    """A further row of the table tells whether it overflowed."""
    table = load_cupy().zeros((slots + 1, N_COLUMNS), np.int64)
    seams = (territories, kinds, kinds.shape[1], changes, n_starts, len(changes))
    _launch(SHEET, "sum_contacts", *seams, slots, table, threads=len(changes))
    found = to_host(table)
    return None if found[-1].any() else found[:-1]


def draw_view(sight: Sight) -> tuple[HostArray, HostArray]:
    """Only the drawing's runs go up, not its pixels."""
    cupy, side, rows = load_cupy(), len(sight.source_ys), len(sight.seen_ys)
    drawing = [to_device(table) for table in sight.drawing[:2]]
    seen_ys, seen_xs, *shading = map(to_device, sight[1:])
    marks = cupy.zeros((ceil_div(side, _WARP), side), np.uint32)
    lines = (*drawing, rows, seen_ys, seen_xs, side)
    _launch(MOTION, "mark_lines", *lines, marks, threads=_WARP * rows)
    found = cupy.empty((side, side), np.int32), cupy.empty((2, side, side), np.uint8)
    shape = {"blocks": side, "block": side, "shared_bytes": 4 * side}
    _launch(MOTION, "draw_view", *drawing, marks, *shading, *found, **shape)
    return to_host(found[0]), to_host(found[1])


def sum_hits(
    points: HostArray,
    owners: HostArray,
    n_owners: int,
    frames: HostArray,
    flow: HostArray,
    distances: HostArray,
    fade: HostArray,
) -> HostArray:
    """The host waits for the sums."""
    sums = load_cupy().zeros((n_owners, 2), np.int64)
    tables = map(to_device, (points, owners, frames, flow, distances, fade))
    _launch(MOTION, "sum_hits", *tables, len(points), len(flow), sums, threads=len(points))
    return to_host(sums)


def find_flows(pictures: HostArray, levels: int) -> HostArray:
    """Five launches for each level take the whole batch. The host waits once, for the flows."""
    cupy, n, pyramid, halves = load_cupy(), len(pictures), [], to_device(pictures)
    for _ in range(levels):
        sources, side = halves, halves.shape[1] // 2
        halves, size = cupy.empty((n, side, side), np.uint8), (side + 2 * BORDER) ** 2
        pyramid.append(cupy.empty((n, size), np.float32))
        _launch(FLOW, "halve", sources, side, halves, pyramid[-1], threads=(size, n))
    flows = cupy.zeros((*halves.shape, 2), np.float32)
    for level in reversed(pyramid):
        side = flows.shape[1]
        patches, size = (side - PATCH) // STRIDE + 1, side * side
        shifts = cupy.empty((n, patches, patches, 2), np.float32)
        work = cupy.empty((n, _PLANES_OF_WORK, size), np.float32)
        bands = {"blocks": (BANDS, n), "block": PATCH * ceil_div(patches, BANDS)}
        _launch(FLOW, "search_patches", level, flows, side, shifts, **bands)
        _launch(FLOW, "blend_patches", level, shifts, side, work, threads=(size, n))
        _launch(FLOW, "refine", work, side, blocks=n, block=_block_for(size))
        flows = cupy.empty((n, 2 * side, 2 * side, 2), np.float32)
        _launch(FLOW, "enlarge", work, side, flows, threads=(4 * size, n))
    return to_host(flows)
