"""Orientations and descriptors.

Both go in three passes: gather the window's gradients into flat rows of `samples`, do the
arithmetic there in a loop that vectorises, then scatter into a histogram.
"""

from math import ceil, cos, exp, floor, pi, sin

import numpy as np
from numpy import float32, int32, uint64

from gpukernels._simd import absolute, copysign, load, maximum, minimum, sqrt, store
from gpukernels.device.arrays import HostArray
from gpukernels.sift.numba_kernels import fast_inline, fast_kernel
from gpukernels.sift.scale_space import DESCRIPTOR_LENGTH, ORIENTATION_BINS

# The largest descriptor window is 15 sigma, or 61 pixels, a side. The odd number of cache lines
# keeps the rows of `samples` in different cache sets.
_ROW = 16 * 245
_GX, _GY, _U, _V, _SLOT = (row * _ROW for row in range(5))
SAMPLES_SIZE = 5 * _ROW
# A sample falls between 2 rows, 2 columns and 2 bins. It is added to all eight as one vector, in
# a table of 5 x 5 x 8 such *boxes*, which is folded into the descriptor at the end.
_BOXES = 5 * 5 * 8 * 8
SUMS_SIZE = _BOXES + DESCRIPTOR_LENGTH
# Neighbours often hit the same counter, so distant samples take turns.
_STREAMS = 4

_LANES = 16
_RAMP = np.arange(_LANES, dtype=float32)
# Lane k of a box is the corner (k >> 2, k >> 1 & 1, k & 1). Along each axis its share is
# start + slope * fraction: the fraction for an upper corner, and the rest for a lower.
_UPPER = (np.arange(8) >> np.array([[2], [1], [0]]) & 1).astype(float32)
_SHARE_START, _SHARE_SLOPE = 1 - _UPPER, 2 * _UPPER - 1


@fast_inline
def _to_polar(samples: HostArray, count: int) -> None:
    """Replace each gradient by its length and its direction in turns, from 0 to 1 within 2e-6."""
    for k in range(0, count, _LANES):
        x, y = load(samples, _GX + k, _LANES), load(samples, _GY + k, _LANES)
        across, down = absolute(x), absolute(y)
        t = minimum(across, down) / (maximum(across, down) + 1e-30)
        s = t * t
        tail = 0.02871339 + s * (-0.01359287 + s * 0.00333126)
        turns = t * (0.15913564 + s * (-0.05258564 + s * tail))
        # Unfold the eighth of a turn: about the diagonal, then about each axis.
        turns = 0.125 - copysign(0.125 - turns, across - down)
        turns = 0.5 - copysign(0.25 + copysign(0.25 - turns, x), y)
        store(samples, _GX + k, sqrt(x * x + y * y))
        store(samples, _GY + k, turns)


@fast_inline
def _decay(t: float32) -> float32:
    """exp(-t) for t from 0 to 1.6, to within 6e-6."""
    tail = float32(-0.16132) + t * (float32(0.0347109) + t * float32(-0.0038454))
    return float32(0.9999945) + t * (float32(-0.9997452) + t * (float32(0.4980846) + t * tail))


@fast_inline
def _gather(pyramid: HostArray, at: int, pitch: int, samples: HostArray, slot: int) -> None:
    for row, step in ((_GX, 1), (_GY, pitch)):
        store(
            samples, row + slot, load(pyramid, at + step, _LANES) - load(pyramid, at - step, _LANES)
        )


@fast_inline
def _pad(samples: HostArray, count: int) -> int:
    """Fill up to a whole number of vectors with samples of no weight."""
    for row in (_GX, _GY, _U, _V):
        store(samples, row + count, load(_RAMP, 0, _LANES) * 0)
    return -(-count // _LANES) * _LANES


@fast_kernel
def orient(
    pyramid: HostArray,
    octaves: HostArray,
    extrema: HostArray,
    samples: HostArray,
    sums: HostArray,
    angles: HostArray,
    n_angles: HostArray,
) -> None:
    """Find the dominant gradient directions of each extremum: at least one."""
    bins = ORIENTATION_BINS
    for index in range(len(extrema)):
        point = extrema[index]
        octave = octaves[point.octave]
        height, width, pitch = octave[1], octave[2], octave[3]
        origin = octave[0] + point.level * height * pitch
        radius = round(4.5 * point.sigma)
        row, column = divmod(point.cell - origin, pitch)
        left, right = max(column - radius, 1), min(column + radius + 1, width - 1)
        falloff = float32(-0.5 / (1.5 * point.sigma) ** 2)
        for x in range(left, right):
            samples[uint64(_V + x - left)] = exp(falloff * float32(x - point.x) ** 2)
        count = 0
        for y in range(max(row - radius, 1), min(row + radius + 1, height - 1)):
            weight = exp(falloff * float32(y - point.y) ** 2)
            for k in range(0, right - left, _LANES):
                _gather(pyramid, origin + y * pitch + left + k, pitch, samples, count + k)
                store(samples, _U + count + k, load(samples, _V + k, _LANES) * weight)
            count += right - left
        count = _pad(samples, count)

        slots = samples.view(int32)
        _to_polar(samples, count)
        for k in range(count):
            samples[uint64(_U + k)] *= samples[uint64(_GX + k)]
            slots[uint64(_SLOT + k)] = int32(
                samples[uint64(_GY + k)] * float32(bins) + float32(0.5)
            )
        # Each stream has its own histogram, with one more bin for a full turn.
        for k in range(_STREAMS * (bins + 1)):
            sums[k] = 0
        for k in range(0, count, _STREAMS):
            for stream in range(_STREAMS):
                slot = slots[uint64(_SLOT + k + stream)] * _STREAMS + stream
                sums[uint64(slot)] += samples[uint64(_U + k + stream)]
        n_angles[index] = _find_peaks(sums, samples, angles[index])


@fast_inline
def _find_peaks(sums: HostArray, scratch: HostArray, angles: HostArray) -> int:
    bins = ORIENTATION_BINS
    for k in range(bins + 1):
        at = uint64(_STREAMS * k)
        scratch[3 + k] = (sums[at] + sums[at + uint64(1)]) + (
            sums[at + uint64(2)] + sums[at + uint64(3)]
        )
    scratch[3] += scratch[3 + bins]
    for k in range(3):
        scratch[k], scratch[3 + bins + k] = scratch[bins + k], scratch[3 + k]
    top = float32(0)
    for k in range(bins + 2):
        near, far = scratch[k + 1] + scratch[k + 3], scratch[k] + scratch[k + 4]
        sums[k] = float32(6) * scratch[k + 2] + float32(4) * near + far
        top = max(top, sums[k])
    count, angles[0] = 0, 0
    for k in range(bins):
        before, here, after = sums[k], sums[k + 1], sums[k + 2]
        if here >= float32(0.8) * top and here > before and here >= after:
            position = k + 0.5 * (before - after) / ((before - here) + (after - here))
            angle = float32((position + bins * (position < 0)) * (2 * pi / bins))
            angles[count] = angle if angle < float32(2 * pi) else 0
            count += 1
    return max(count, 1)


@fast_kernel
def describe(
    pyramid: HostArray,
    octaves: HostArray,
    extrema: HostArray,
    angles: HostArray,
    n_angles: HostArray,
    first_slots: HostArray,
    zoom: int,
    root_sift: bool,
    samples: HostArray,
    sums: HostArray,
    keypoints: HostArray,
) -> None:
    """Write each extremum's keypoints from its first slot on, as far as `keypoints` reaches."""
    for index in range(len(extrema)):
        point = extrema[index]
        spacing = float32((1 << point.octave) / zoom)
        for k in range(min(n_angles[index], len(keypoints) - first_slots[index])):
            angle, keypoint = angles[index, k], keypoints[first_slots[index] + k]
            keypoint.x, keypoint.y = point.x * spacing, point.y * spacing
            keypoint.scale, keypoint.angle = point.sigma * spacing, angle
            keypoint.response = point.response
            count = _gather_square(pyramid, octaves[point.octave], point, angle, samples)
            _weigh(samples, count, float32(angle / (2 * pi)))
            _scatter(samples, count, sums)
            _normalise(sums[_BOXES:], root_sift, keypoint.desc)


@fast_inline
def _gather_square(
    pyramid: HostArray, octave: HostArray, point: HostArray, angle: float, samples: HostArray
) -> int:
    """Collect the pixels with |u| and |v| under 2.5, row span by row span."""
    height, width, pitch = octave[1], octave[2], octave[3]
    origin = octave[0] + point["level"] * height * pitch
    cell, x0, y0 = 3.0 * point["sigma"], float(point["x"]), float(point["y"])
    c, s = cos(angle) / cell, sin(angle) / cell
    # Each pair of sides is a slanted strip: a half width, about a centre that moves with the row.
    over_c, over_s = 1 / (c if abs(c) > 1e-9 else 1e-9), 1 / (s if abs(s) > 1e-9 else 1e-9)
    half_u, half_v = 2.5 * abs(over_c), 2.5 * abs(over_s)
    reach = 2.5 * cell * cell * (abs(c) + abs(s))
    count = 0
    for y in range(max(ceil(y0 - reach), 1), min(floor(y0 + reach) + 1, height - 1)):
        dy = y - y0
        centre_u, centre_v = x0 - dy * s * over_c, x0 + dy * c * over_s
        left = ceil(max(centre_u - half_u, centre_v - half_v, 1.0))
        length = floor(min(centre_u + half_u, centre_v + half_v, width - 2.0)) + 1 - left
        dx = load(_RAMP, 0, _LANES) + (left - x0)
        for k in range(0, length, _LANES):
            _gather(pyramid, origin + y * pitch + left + k, pitch, samples, count + k)
            store(samples, _U + count + k, dx * c + dy * s)
            store(samples, _V + count + k, dy * c - dx * s)
            dx = dx + _LANES
        count += max(length, 0)
    padded: int = _pad(samples, count)
    return padded


@fast_inline
def _weigh(samples: HostArray, count: int, turns: float) -> None:
    """Replace each sample by its weight, its three fractions and its box."""
    slots = samples.view(int32)
    _to_polar(samples, count)
    for k in range(count):
        u, v = samples[uint64(_U + k)], samples[uint64(_V + k)]
        column, row = u + float32(2.5), v + float32(2.5)
        direction = (turns - samples[uint64(_GY + k)]) * float32(8) + float32(16)
        # The limit keeps a sample that rounding has put on the far edge within the table.
        left, top = np.trunc(_at_most(column, float32(4))), np.trunc(_at_most(row, float32(4)))
        whole = np.trunc(direction)
        samples[uint64(_GX + k)] *= _decay((u * u + v * v) * float32(0.125))
        samples[uint64(_GY + k)] = direction - whole
        samples[uint64(_U + k)], samples[uint64(_V + k)] = column - left, row - top
        box = int32((top * float32(5) + left) * float32(8)) + (int32(whole) & 7)
        slots[uint64(_SLOT + k)] = box * 8


@fast_inline
def _at_most(value: float, limit: float) -> float:
    return value if value < limit else limit


@fast_inline
def _scatter(samples: HostArray, count: int, sums: HostArray) -> None:
    """Add up the boxes, then fold them into the descriptor that follows them in `sums`."""
    slots = samples.view(int32)
    for k in range(_BOXES):
        sums[k] = 0
    stride = count // _STREAMS
    for first in range(stride):
        for stream in range(_STREAMS):
            k = first + stream * stride
            rows = load(_SHARE_START, 0) + load(_SHARE_SLOPE, 0) * samples[uint64(_V + k)]
            columns = load(_SHARE_START, 1) + load(_SHARE_SLOPE, 1) * samples[uint64(_U + k)]
            bins = load(_SHARE_START, 2) + load(_SHARE_SLOPE, 2) * samples[uint64(_GY + k)]
            box = slots[uint64(_SLOT + k)]
            store(sums, box, load(sums, box) + (rows * columns) * (bins * samples[uint64(_GX + k)]))
    for row in range(4):
        for column in range(4):
            for direction in range(8):
                total = float32(0)
                for corner in range(8):
                    place = (row + 1 - (corner >> 2)) * 5 + column + 1 - (corner >> 1 & 1)
                    total += sums[uint64((place * 8 + (direction - (corner & 1) & 7)) * 8 + corner)]
                sums[uint64(_BOXES + (4 * row + column) * 8 + direction)] = total


@fast_inline
def _normalise(values: HostArray, root_sift: bool, descriptor: HostArray) -> None:
    squares = total = float32(1e-30)
    for k in range(DESCRIPTOR_LENGTH):
        squares += values[k] * values[k]
    cap, squares = float32(0.2) * np.sqrt(squares), float32(1e-30)
    for k in range(DESCRIPTOR_LENGTH):
        values[k] = _at_most(values[k], cap)
        squares += values[k] * values[k]
        total += values[k]
    factor = float32(512) / np.sqrt(total if root_sift else squares)
    for k in range(DESCRIPTOR_LENGTH):
        value = np.sqrt(abs(values[k])) if root_sift else values[k]
        descriptor[k] = int32(_at_most(value * factor + float32(0.5), float32(255)))
