"""Find and refine the extrema of the differences of Gaussians (DoG).

`levels` is one octave, (LEVELS, height, pitch). No DoG plane is stored, only three rows of each.
"""

from numpy import float32, float64, uint64

from gpukernels._simd import bits, load, lowest_bit, maximum, minimum, store
from gpukernels.device.arrays import HostArray
from gpukernels.sift.numba_kernels import fast_inline, fast_kernel
from gpukernels.sift.scale_space import (
    BORDER,
    LEVELS,
    MAX_MOVES,
    NEARLY_SETTLED,
    SCALES,
    SIGMA,
    Octave,
)

RING_ROWS = 3 * (LEVELS - 1)
_LANES = 16


@fast_kernel
def find_extrema(
    pyramid: HostArray,
    octave: Octave,
    number: int,
    start: int,
    stop: int,
    min_peak: float,
    max_curvature: float,
    ring: HostArray,
    found: HostArray,
) -> int:
    """Append those that start in rows `start` to `stop` to `found`, while there is room.

    Returns how many there are. `ring` holds `RING_ROWS` rows.
    """
    pitch, plane = octave.pitch, octave.height * octave.pitch
    floor = float32(min_peak / 2)
    count = 0
    for y in range(start - 2, stop):
        above, here, below = (y + 2) % 3 * pitch, y % 3 * pitch, (y + 1) % 3 * pitch
        for x in range(0, octave.width, _LANES):
            at = octave.offset + (y + 1) * pitch + x
            lower = load(pyramid, at, _LANES)
            for level in range(LEVELS - 1):
                upper = load(pyramid, at + (level + 1) * plane, _LANES)
                store(ring, 3 * level * pitch + below + x, upper - lower)
                lower = upper
        if y < start:
            continue
        for level in range(1, SCALES + 1):
            for x in range(BORDER, octave.width - BORDER, _LANES):
                at = 3 * level * pitch + x
                lanes = _likely_lanes(ring, at + above, at + here, at + below, 3 * pitch, floor)
                while lanes:
                    lane = lowest_bit(lanes)
                    lanes &= lanes - 1
                    if x + lane < octave.width - BORDER and _beats_other_levels(
                        ring, at + lane, (above, here, below), 3 * pitch
                    ):
                        slot = found[min(count, len(found) - 1)]
                        slot.octave = number
                        start_at = (level, y, x + lane)
                        count += _refine(pyramid, octave, start_at, min_peak, max_curvature, slot)
    return count


@fast_inline
def _likely_lanes(
    ring: HostArray, above: int, here: int, below: int, step: int, floor: float
) -> int:
    """Without a branch, test the eight neighbours in the plane and the two across it."""
    finer, coarser = load(ring, here - step, _LANES), load(ring, here + step, _LANES)
    high, low = maximum(maximum(finer, coarser), floor), minimum(minimum(finer, coarser), -floor)
    for at in (above - 1, above, above + 1, here - 1, here + 1, below - 1, below, below + 1):
        neighbour = load(ring, at, _LANES)
        high, low = maximum(high, neighbour), minimum(low, neighbour)
    centre = load(ring, here, _LANES)
    lanes: int = bits((centre >= high) | (centre <= low))
    return lanes


@fast_inline
def _beats_other_levels(ring: HostArray, at: int, rows: tuple[int, int, int], step: int) -> bool:
    centre = ring[uint64(at + rows[1])]
    high = low = load(ring, at + rows[1] - 1, 4) * 0 + centre
    for row in rows:
        finer, coarser = load(ring, at + row - step - 1, 4), load(ring, at + row + step - 1, 4)
        high, low = maximum(high, maximum(finer, coarser)), minimum(low, minimum(finer, coarser))
    lanes: int = bits(high <= centre) if centre > 0 else bits(low >= centre)
    return lanes & 7 == 7


@fast_inline
def _dog(pyramid: HostArray, at: int, plane: int) -> float:
    return float64(pyramid[uint64(at + plane)] - pyramid[uint64(at)])


@fast_inline
def _slope_and_bend(pyramid: HostArray, at: int, step: int, plane: int) -> tuple[float, float]:
    before, after = _dog(pyramid, at - step, plane), _dog(pyramid, at + step, plane)
    return 0.5 * (after - before), after + before - 2.0 * _dog(pyramid, at, plane)


@fast_inline
def _twist(pyramid: HostArray, at: int, one: int, other: int, plane: int) -> float:
    alike = _dog(pyramid, at + one + other, plane) + _dog(pyramid, at - one - other, plane)
    unlike = _dog(pyramid, at + one - other, plane) + _dog(pyramid, at - one + other, plane)
    return float(alike - unlike) / 4


@fast_inline
def _refine(
    pyramid: HostArray,
    octave: Octave,
    start_at: tuple[int, int, int],
    min_peak: float,
    max_curvature: float,
    slot: HostArray,
) -> bool:
    """Follow a 3-D quadratic fit to its peak. Fills in `slot` if that is worth keeping."""
    level, y, x = start_at
    pitch, plane = octave.pitch, octave.height * octave.pitch
    best, least = start_at, NEARLY_SETTLED
    for moves in range(MAX_MOVES + 1):
        if moves == MAX_MOVES:
            if least == NEARLY_SETTLED:
                break
            level, y, x = best
        cell = octave.offset + level * plane + y * pitch + x
        gx, xx = _slope_and_bend(pyramid, cell, 1, plane)
        gy, yy = _slope_and_bend(pyramid, cell, pitch, plane)
        gs, ss = _slope_and_bend(pyramid, cell, plane, plane)
        xy, xs = _twist(pyramid, cell, 1, pitch, plane), _twist(pyramid, cell, 1, plane, plane)
        ys = _twist(pyramid, cell, pitch, plane, plane)
        # The cofactors of the symmetric Hessian.
        cxx, cyy, css = yy * ss - ys * ys, xx * ss - xs * xs, xx * yy - xy * xy
        cxy, cxs, cys = xs * ys - xy * ss, xy * ys - xs * yy, xy * xs - xx * ys
        inverse = -1.0 / (xx * cxx + xy * cxy + xs * cxs)
        dx = inverse * (cxx * gx + cxy * gy + cxs * gs)
        dy = inverse * (cxy * gx + cyy * gy + cys * gs)
        ds = inverse * (cxs * gx + cys * gy + css * gs)
        if not (abs(dx) < octave.width and abs(dy) < octave.height and abs(ds) < LEVELS):
            return False
        farthest = max(abs(dx), abs(dy), abs(ds))
        if farthest < 0.5 or moves == MAX_MOVES:
            peak = abs(_dog(pyramid, cell, plane) + 0.5 * (gx * dx + gy * dy + gs * ds))
            if peak < min_peak or css <= 0 or (xx + yy) ** 2 >= max_curvature * css:
                return False
            slot["cell"], slot["level"], slot["response"] = cell, level, peak / 255
            slot["x"], slot["y"] = x + dx, y + dy
            slot["sigma"] = SIGMA * 2.0 ** ((level + ds) / SCALES)
            return True
        if farthest < least or (farthest == least and (level, y, x) < best):
            best, least = (level, y, x), farthest
        x, y, level = x + round(dx), y + round(dy), level + round(ds)
        inside = BORDER <= x < octave.width - BORDER and BORDER <= y < octave.height - BORDER
        if not (inside and 1 <= level <= SCALES):
            return False
    return False
