"""Depth rasterising, eight poses at a time.

Snapped coordinates are in subpixels from the centre of the first pixel, so samples lie on
multiples of 256. Depth buffers hold q, which is 0 where nothing is drawn.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, float64, int32, uint64

from gpukernels._jit import lean_helper, lean_inline, lean_kernel
from gpukernels._simd import (
    PACKING_ORDER,
    WIDTH,
    Lanes,
    absolute,
    aligned_zeros,
    bits,
    convert,
    count_bits,
    fma,
    lane_numbers,
    largest,
    load,
    maximum,
    minimum,
    permute,
    round_to_even,
    select,
    spread,
    store,
)
from gpukernels.device.arrays import HostArray
from gpukernels.pose.cameras import MAX_COORDINATE, SUBPIXELS, View

_LEFT, _TOP, _RIGHT, _BOTTOM, VALID = range(5)
_LARGEST_Q = 1e30
# A small face has few enough samples to walk one by one, and edge functions that fit int32.
_SMALL_SAMPLES = 64
_SMALL_EXTENT = 1 << 15
_HITS = 1024


class Canvas(NamedTuple):
    """One thread's scratch. `depth` is all zero between uses.

    Attributes
    ----------
    points, snapped, q
        The vertices: (V, 3, lane), (V, 2, lane) and (V, lane).
    box
        (5, lane): the pixels that each pose can cover, and whether it is valid.
    depth
        (lane, pixels), with rows padded to whole runs.
    hit_at, hit_q
        Covered samples that wait to be written to `depth`.
    run_at, run_depth
        One pose's image, as the runs of eight pixels that it touches.
    """

    points: HostArray
    snapped: HostArray
    q: HostArray
    box: HostArray
    depth: HostArray
    hit_at: HostArray
    hit_q: HostArray
    run_at: HostArray
    run_depth: HostArray


def padded_width(cols: int) -> int:
    """The length of a row in the images that the kernels read and write."""
    return -(-cols // WIDTH) * WIDTH


def new_canvas(n_vertices: int, view: View) -> Canvas:
    """Scratch for a mesh and a view whose background has been padded."""
    pixels = view.background.size
    hits = _HITS + WIDTH * (_SMALL_SAMPLES + 1)
    return Canvas(
        aligned_zeros((n_vertices, 3, WIDTH), float32),
        aligned_zeros((n_vertices, 2, WIDTH), int32),
        aligned_zeros((n_vertices, WIDTH), float32),
        aligned_zeros((5, WIDTH), int32),
        # The odd length keeps the lanes' images from competing for the same cache sets.
        aligned_zeros((WIDTH, pixels + 17 * WIDTH), float32),
        aligned_zeros((hits,), int32),
        aligned_zeros((hits,), float32),
        aligned_zeros((pixels // WIDTH + 1,), int32),
        aligned_zeros((pixels // WIDTH + 1, WIDTH), float32),
    )


@lean_kernel
def draw(faces: HostArray, view: View, cols: int, canvas: Canvas) -> None:
    """Draw ``canvas.points`` into ``canvas.depth``."""
    _project(view, cols, canvas)
    _draw_faces(faces, view.cull, view.background.shape[1], canvas)


@lean_kernel
def collect_runs(view: View, canvas: Canvas, lane: int) -> int:
    """Move one lane's image into the canvas's runs, as the camera sees it. Returns their count."""
    box, depth, run_at, run_depth = canvas.box, canvas.depth, canvas.run_at, canvas.run_depth
    pitch = view.background.shape[1]
    left, right = box[_LEFT, lane] // WIDTH * WIDTH, box[_RIGHT, lane]
    n_runs = 0
    for row in range(box[_TOP, lane], box[_BOTTOM, lane] + 1):
        at, last = row * pitch + left, row * pitch + right
        while at <= last:
            q = load(depth, (lane, at))
            store(depth, (lane, at), 0)
            store(run_depth, n_runs, q)
            run_at[uint64(n_runs)] = at
            n_runs += bits(q > 0) != 0
            at += WIDTH
    if view.pinhole:
        for run in range(n_runs):
            behind = load(view.background, (0, run_at[run]))
            store(run_depth, run, minimum(1 / load(run_depth, run), behind))
    return n_runs


@lean_helper
def _project(view: View, cols: int, canvas: Canvas) -> None:
    points, snapped, depths, box = canvas.points, canvas.snapped, canvas.q, canvas.box
    m, lens = view.transform, view.lens
    fx, fy, cx, cy, near = lens[0], lens[1], lens[2], lens[3], lens[4]
    left = top = spread(int32(MAX_COORDINATE * SUBPIXELS))
    right = bottom = 0 - left
    valid = left > 0
    for vertex in range(len(points)):
        x, y, q = load(points, (vertex, 0)), load(points, (vertex, 1)), load(points, (vertex, 2))
        if view.pinhole:
            z = fma(q, m[2, 2], fma(y, m[2, 1], fma(x, m[2, 0], m[2, 3])))
            x, y = (
                fma(q, m[0, 2], fma(y, m[0, 1], fma(x, m[0, 0], m[0, 3]))),
                fma(q, m[1, 2], fma(y, m[1, 1], fma(x, m[1, 0], m[1, 3]))),
            )
            valid &= (z >= near) & (z < _LARGEST_Q)
            q = 1 / z
            x, y = x * q, y * q
        x, y = fma(x, fx, cx), fma(y, fy, cy)
        valid &= absolute(x) <= MAX_COORDINATE * SUBPIXELS
        valid &= (absolute(y) <= MAX_COORDINATE * SUBPIXELS) & (absolute(q) < _LARGEST_Q)
        u = convert(round_to_even(select(valid, x, 0)), int32) - SUBPIXELS // 2
        v = convert(round_to_even(select(valid, y, 0)), int32) - SUBPIXELS // 2
        left, right = minimum(left, u), maximum(right, u)
        top, bottom = minimum(top, v), maximum(bottom, v)
        store(snapped, (vertex, 0), u)
        store(snapped, (vertex, 1), v)
        store(depths, vertex, q)
    store(box, _LEFT, maximum((left + 255) >> 8, 0))
    store(box, _TOP, maximum((top + 255) >> 8, 0))
    store(box, _RIGHT, minimum(right >> 8, cols - 1))
    store(box, _BOTTOM, select(valid, minimum(bottom >> 8, len(view.background) - 1), -1))
    store(box, VALID, convert(valid, int32))


@lean_helper
def _draw_faces(faces: HostArray, cull: bool, pitch: int, canvas: Canvas) -> None:
    """Walk each face's box in all lanes at once, and pack the hits without branching."""
    snapped, depths, box = canvas.snapped, canvas.q, canvas.box
    hit_at, hit_q = canvas.hit_at, canvas.hit_q
    plane = lane_numbers() * canvas.depth.shape[1]
    n_hits = 0
    for face in range(uint64(len(faces))):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        ua, ub, uc = load(snapped, (a, 0)), load(snapped, (b, 0)), load(snapped, (c, 0))
        va, vb, vc = load(snapped, (a, 1)), load(snapped, (b, 1)), load(snapped, (c, 1))
        u_min, u_max = minimum(ua, minimum(ub, uc)), maximum(ua, maximum(ub, uc))
        v_min, v_max = minimum(va, minimum(vb, vc)), maximum(va, maximum(vb, vc))
        left = maximum((u_min + 255) >> 8, 0)
        top = maximum((v_min + 255) >> 8, 0)
        width = maximum(minimum(u_max >> 8, load(box, _RIGHT)) - left + 1, 0)
        height = maximum(minimum(v_max >> 8, load(box, _BOTTOM)) - top + 1, 0)
        samples = width * height

        large = (samples > _SMALL_SAMPLES) | (((u_max - u_min) | (v_max - v_min)) >= _SMALL_EXTENT)
        if bits(large):
            for lane in range(WIDTH):
                if bits(large & (samples > 0)) >> lane & 1:
                    _draw_large_face(a, b, c, lane, cull, pitch, canvas)
            samples = select(large, 0, samples)

        area = (ub - ua) * (vc - va) - (vb - va) * (uc - ua)
        samples = select(area == 0, 0, samples)
        if cull:
            samples = select(area > 0, 0, samples)
        n_steps = largest(samples)
        if n_steps == 0:
            continue
        swap = area < 0
        qa, qb, qc = load(depths, a), load(depths, b), load(depths, c)
        ub, uc = select(swap, uc, ub), select(swap, ub, uc)
        vb, vc = select(swap, vc, vb), select(swap, vb, vc)
        qb, qc = select(swap, qc, qb), select(swap, qb, qc)
        area = maximum(area, 0 - area)
        per_area = 1 / convert(area, float32)
        slope_b, slope_c = (qb - qa) * per_area, (qc - qa) * per_area

        # Each edge function is named after the corner that it weighs. They add up to the area.
        u, v = left << 8, top << 8
        limit = area - _edge(ub, vb, uc, vc, u, v, width)[1]
        eb, least_b, across_b, down_b = _edge(uc, vc, ua, va, u, v, width)
        ec, least_c, across_c, down_c = _edge(ua, va, ub, vb, u, v, width)
        at = plane + top * pitch + left
        row_end, to_next_row = at + width - 1, pitch + 1 - width
        end = at + select(samples > 0, height * pitch, 0)
        for _ in range(n_steps):
            inside = bits((eb > least_b) & (ec > least_c) & (eb + ec < limit) & (at < end))
            q = fma(convert(ec, float32), slope_c, fma(convert(eb, float32), slope_b, qa))
            order = load(PACKING_ORDER, inside)
            store(hit_at, n_hits, permute(at, order))
            store(hit_q, n_hits, permute(q, order))
            n_hits += count_bits(inside)
            wraps = at == row_end
            eb += select(wraps, down_b, across_b)
            ec += select(wraps, down_c, across_c)
            at += select(wraps, to_next_row, 1)
            row_end += convert(wraps, int32) & pitch
        if n_hits >= _HITS:
            _write_hits(canvas, n_hits)
            n_hits = 0
    _write_hits(canvas, n_hits)


@lean_inline
def _edge(
    u0: Lanes, v0: Lanes, u1: Lanes, v1: Lanes, u: Lanes, v: Lanes, width: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """E at (u, v), the value it must exceed, and its steps along a row and to the next row."""
    du, dv = u1 - u0, v1 - v0
    least = (dv + convert(du > 0, int32)) >> 31  # -1 on top and left edges, else 0
    return du * (v - v0) - dv * (u - u0), least, (0 - dv) << 8, (du + dv * (width - 1)) << 8


@lean_helper
def _write_hits(canvas: Canvas, n_hits: int) -> None:
    depth, q = canvas.depth, canvas.hit_q
    for hit in range(uint64(n_hits)):
        at = np.uint32(canvas.hit_at[hit])
        depth[0, at] = q[hit] if q[hit] > depth[0, at] else depth[0, at]


@lean_helper
def _draw_large_face(
    a: int, b: int, c: int, lane: int, cull: bool, pitch: int, canvas: Canvas
) -> None:
    """One pose, with lanes along the row. Float64 holds these edge functions exactly."""
    snapped, depths, depth = canvas.snapped, canvas.q, canvas.depth
    ua, ub, uc = snapped[a, 0, lane], snapped[b, 0, lane], snapped[c, 0, lane]
    va, vb, vc = snapped[a, 1, lane], snapped[b, 1, lane], snapped[c, 1, lane]
    qa, qb, qc = depths[a, lane], depths[b, lane], depths[c, lane]
    area = (ub - ua) * (vc - va) - (vb - va) * (uc - ua)
    if area == 0 or (cull and area > 0):
        return
    if area < 0:
        ub, vb, qb, uc, vc, qc = uc, vc, qc, ub, vb, qb
    per_area = float32(1) / float32(abs(area))
    slope_b, slope_c = (qb - qa) * per_area, (qc - qa) * per_area
    left, top = max((min(ua, ub, uc) + 255) >> 8, 0), max((min(va, vb, vc) + 255) >> 8, 0)
    right = min(max(ua, ub, uc) >> 8, canvas.box[_RIGHT, lane])
    bottom = min(max(va, vb, vc) >> 8, canvas.box[_BOTTOM, lane])
    for row in range(top, bottom + 1):
        for first in range(left // WIDTH * WIDTH, right + 1, WIDTH):
            columns = lane_numbers() + first
            u = convert(columns << 8, float64)
            _, inside_a = _wide_edge(ub, vb, uc, vc, u, row << 8)
            eb, inside_b = _wide_edge(uc, vc, ua, va, u, row << 8)
            ec, inside_c = _wide_edge(ua, va, ub, vb, u, row << 8)
            q = fma(convert(ec, float32), slope_c, fma(convert(eb, float32), slope_b, qa))
            q = select(inside_a & inside_b & inside_c & (columns <= right), q, 0)
            at = (lane, row * pitch + first)
            store(depth, at, maximum(q, load(depth, at)))


@lean_inline
def _wide_edge(u0: int, v0: int, u1: int, v1: int, u: Lanes, v: int) -> tuple[Lanes, Lanes]:
    du, dv = u1 - u0, v1 - v0
    value = fma(u, -dv, du * (v - v0) + dv * u0)
    return value, value > (dv - (du > 0)) >> 63
