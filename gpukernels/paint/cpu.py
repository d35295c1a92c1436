"""Closing, graphs and views on the CPU: buffers around the Numba kernels.

Each takes a few milliseconds, so they use one thread and leave the others to other drawings.
"""

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels._simd import aligned_zeros
from gpukernels.device.arrays import HostArray, read_only
from gpukernels.paint.numba_kernels import closing, motion, patches, refinement, sheet
from gpukernels.paint.tables import BANDS, BORDER, N_COLUMNS, PATCH, STRAIGHT, STRIDE, Sight
from gpukernels.regions import RegionIndex, label

_NO_ZONES = np.zeros(0, np.int32)


def upload(array: HostArray) -> HostArray:
    """An input as the other functions take it."""
    return read_only(array)


def writable_copy(array: HostArray) -> HostArray:
    """An image for `spread` to change."""
    return np.array(array, order="C")


def mark_walls(areas: HostArray) -> HostArray:
    """Bytes that mark the upper left corner of each 2 x 2 block that is not within one area."""
    walls = np.empty(areas.shape, np.uint8)
    closing.mark_walls(areas, walls)
    return read_only(walls)


def label_cores(walls: HostArray, before: int, after: int) -> RegionIndex:
    """The places with no wall from `before` pixels up and left to `after` down and right."""
    row = np.zeros(before + walls.shape[1] + after, np.uint8)
    cores = np.empty(walls.shape, np.uint8)
    closing.find_cores(walls, before, after, row, cores)
    found: RegionIndex = label(cores, dense=False, device="cpu", threads=1)
    return found


def fill_runs(shape: tuple[int, int], blank: int, runs: HostArray, values: HostArray) -> HostArray:
    """An int32 image of runs (y, x0, x1) that do not overlap."""
    labels = np.full(shape, blank, np.int32)
    closing.fill_runs(read_only(runs), read_only(values), labels)
    return labels


def spread(
    labels: HostArray,
    blank: int,
    kinds: HostArray,
    allowed: range,
    zones: HostArray | None = None,
) -> None:
    """Spread the labels above `blank` over blank pixels of the allowed kinds, within `zones`."""
    flat, states = labels.reshape(-1), np.empty(labels.size + closing.WORD, np.uint8)
    states[labels.size :] = 0
    waiting = closing.mark_waiting(flat, blank, kinds.reshape(-1), allowed[0], allowed[-1], states)
    if waiting:
        bounds = read_only(_NO_ZONES if zones is None else zones.reshape(-1))
        closing.spread(flat, labels.shape[1], blank, bounds, states, np.empty(waiting, np.int32))


def list_changes(territories: HostArray, kinds: HostArray) -> tuple[HostArray, int]:
    """The flat indices that start a run, then those above a seam; and the number of the first."""
    flags = np.zeros((2, territories.shape[1] + sheet.WORD), np.uint8)
    # Only the pages that are written take memory.
    found, counts = np.empty((2, territories.size), np.int32), np.zeros(2, np.int64)
    sheet.list_changes(territories, kinds, flags, found, counts)
    return np.concatenate([found[0, : counts[0]], found[1, : counts[1]]]), int(counts[0])


def sum_contacts(
    territories: HostArray, kinds: HostArray, changes: HostArray, n_starts: int, slots: int
) -> HostArray | None:
    """A hash table of the contacts, or None if they need more slots. Those are a power of two."""
    table, flat = np.zeros((slots, N_COLUMNS), np.int64), (territories.ravel(), kinds.ravel())
    return table if sheet.sum_contacts(*flat, kinds.shape[1], changes, n_starts, table) else None


def draw_view(sight: Sight) -> tuple[HostArray, HostArray]:
    """The distances to the lines, and the pictures of lines and of masses."""
    side, drawing = len(sight.source_ys), sight.drawing[:2]
    framed = np.full((side + 2 * motion.FRAME,) * 2, side * STRAIGHT, np.int32)
    motion.mark_lines(*drawing, sight.seen_ys, sight.seen_xs, framed)
    for step in (1, -1):
        motion.sweep(framed, step, np.empty(side, np.int32))
    found = np.empty((side, side), np.int32), np.empty((2, side, side), np.uint8)
    sources = sight.source_ys, sight.source_xs
    motion.shade(*drawing, *sources, framed, sight.weights, sight.fade, *found)
    return found


def sum_hits(
    points: HostArray,
    owners: HostArray,
    n_owners: int,
    frames: HostArray,
    flow: HostArray,
    distances: HostArray,
    fade: HostArray,
) -> HostArray:
    """(owners, 2): their hits and their points. `frames` has each view's x, y and scale."""
    sums = np.zeros((n_owners, 2), np.int64)
    motion.sum_hits(points, owners, frames, flow, distances, fade, sums)
    return sums


def find_flows(pictures: HostArray, levels: int) -> HostArray:
    """(n, side, side, 2): from each picture to its partner, whose number differs in the last bit."""
    pyramid, halves = [], np.require(pictures, requirements="W")
    for _ in range(levels):
        sources, side = halves, halves.shape[1] // 2
        halves = np.empty((len(pictures), side, side), np.uint8)
        pyramid.append(np.empty((len(pictures), *[side + 2 * BORDER] * 2), np.float32))
        for images in zip(sources, halves, pyramid[-1], strict=True):
            patches.halve(*images)
    flows = np.zeros((*halves.shape, 2), np.float32)
    for level in reversed(pyramid):
        flows = _finer_flows(level, flows)
    return flows


def _finer_flows(pictures: HostArray, flows: HostArray) -> HostArray:
    """Improve the flows of one level, and double them for the next."""
    side, lanes = flows.shape[1], refinement.LANES
    covered = side - (side - PATCH) % STRIDE
    centres = slice(PATCH // 2, covered - PATCH // 2 + 1, STRIDE)
    slopes, images = np.empty((2, side, side + PATCH), np.float32), np.empty((2, side, side), "f4")
    state = np.empty((BANDS, patches.N_STATES), np.float32)
    pitch = lanes * (ceil_div(side // 2, lanes) + 1)
    work = aligned_zeros((side + 2, refinement.N_PLANES, 2, pitch), np.float32)
    larger = np.empty((len(flows), 2 * side, 2 * side, 2), np.float32)
    for number, flow in enumerate(flows):
        pair, shifts = (pictures[number], pictures[number ^ 1]), flow[centres, centres].copy()
        sums = np.zeros((3, covered, covered), np.float32)
        patches.find_slopes(pair[0], slopes)
        patches.search_patches(*pair, slopes, shifts, state)
        patches.blend_patches(*pair, shifts, sums)
        refinement.warp(*pair, sums, images, work)
        refinement.differentiate(images, work)
        refinement.refine(work, flow)
        patches.enlarge(flow, larger[number])
    return larger
