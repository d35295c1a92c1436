"""Correlation by FFT, for sixteen rows or columns at a time.

A *point* is 16 real parts and then 16 imaginary ones, so every butterfly is plain arithmetic on
lanes. There is only a forward transform, which works in place and leaves the frequencies in the
order of its plan's `places`. A spectrum has a row of points for each 16 frequencies down.
"""

from functools import cache
from math import cos, pi, sin
from typing import TypeAlias

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import helper, kernel, lean_helper, lean_inline
from gpukernels._simd import Lanes, load, select, store, transpose
from gpukernels.device.arrays import HostArray

#: The radices, the twiddle factors, and the place of each frequency.
Plan: TypeAlias = tuple[HostArray, HostArray, HostArray]
#: Those down and across.
Plans: TypeAlias = tuple[Plan, Plan]
_Point: TypeAlias = tuple[Lanes, Lanes]

_LANES, _POINT = 16, 32
_SIN_THIRD = sin(2 * pi / 3)
_COS_FIFTH, _SIN_FIFTH = cos(2 * pi / 5), sin(2 * pi / 5)
_COS_TWO_FIFTHS, _SIN_TWO_FIFTHS = cos(4 * pi / 5), sin(4 * pi / 5)


@cache
def plan_for(length: int) -> Plan:
    """For a length with no prime factor above 5."""
    radices, left = [], length
    digits, places = np.arange(length), np.zeros(length, np.int64)
    for radix in (5, 3, 4, 2):
        while left % radix == 0:
            radices.append(radix)
            left //= radix
            places += digits % radix * left
            digits //= radix
    if left > 1:
        raise ValueError(f"There is no FFT of length {length}.")
    twiddles = np.exp(-2j * np.pi * np.arange(length) / length).astype(np.complex64)
    return np.array(radices, np.int64), twiddles, places


@kernel
def spectrum(plane: HostArray, squared: bool, plans: Plans) -> HostArray:
    """Twice that of a plane or of its square, padded with zeros. NaN count as 0."""
    width, places = plane.shape[1], plans[0][2]
    n_rows, n_cols = len(places), len(plans[1][2])
    n_bands, filled = n_rows // 2 // _LANES + 1, -(-width // _POINT) * _POINT
    length = max(n_cols, filled) * _POINT
    out = _aligned(n_bands * length).reshape(n_bands, length)
    line, halves = _aligned(n_rows * _POINT), _aligned(2 * n_bands * _LANES * _POINT)
    _clear(halves, 0)
    # Of each 32 columns, the second 16 pass for imaginary parts. Symmetry parts them again.
    for left in range(0, width, _POINT):
        _take_columns(plane, left, squared, line)
        _transform(line, plans[0])
        for k in range(n_rows // 2 + 1):
            (a, b), (c, d) = _get(line, places[k]), _get(line, places[-k])
            _put(halves, 2 * k, (a + c, b - d))
            _put(halves, 2 * k + 1, (b + d, c - a))
        for band in range(n_bands):
            for part in range(4):
                at, to = _corners(band, part, left)
                transpose(halves, at, 2 * _POINT, out[band], to, _POINT)
    for band in range(n_bands):
        _clear(out[band], filled * _POINT)
        _transform(out[band], plans[1])
    return out  # type: ignore[no-any-return]


@kernel
def correlation(
    ours: HostArray, theirs: HostArray, plans: Plans, reach: tuple[int, int]
) -> HostArray:
    """From two spectra, ``sum ours(p) theirs(p + d)`` within `reach`, with d = 0 in the middle.

    The inverse transform of the product is the forward one of its conjugate, as the answer is real.
    """
    (down, across), row_places, col_places = reach, plans[0][2], plans[1][2]
    n_rows, n_cols, n_bands = len(row_places), len(col_places), len(ours)
    out = np.empty((2 * down + 1, 2 * across + 1), float32)
    length = -(-out.shape[1] // _POINT) * _POINT * _POINT
    picked = _aligned(n_bands * length).reshape(n_bands, length)
    line, halves = _aligned(max(n_rows, n_cols) * _POINT), _aligned(2 * n_bands * _LANES * _POINT)
    scale = 0.25 / (n_rows * n_cols)
    for band in range(n_bands):
        first, second, kept = ours[band], theirs[band], picked[band]
        for k in range(n_cols):
            (a, b), (c, d) = _get(first, col_places[k]), _get(second, col_places[k])
            _put(line, k, ((a * c + b * d) * scale, (b * c - a * d) * scale))
        _transform(line, plans[1])
        for col in range(out.shape[1]):
            _put(kept, col, _get(line, col_places[col - across]))
        _clear(kept, out.shape[1] * _POINT)
    for left in range(0, out.shape[1], _POINT):
        for band in range(n_bands):
            for part in range(4):
                to, at = _corners(band, part, left)
                transpose(picked[band], at, _POINT, halves, to, 2 * _POINT)
        for k in range(n_rows // 2 + 1):
            (a, b), (c, d) = _get(halves, 2 * k), _get(halves, 2 * k + 1)
            _put(line, n_rows - k if k else 0, (a + d, c - b))
            _put(line, k, (a - d, b + c))
        _transform(line, plans[0])
        _give_columns(line, row_places, left, out)
    return out


@helper
def _aligned(size: int) -> HostArray:
    """Lanes that straddle two cache lines take twice as long to move."""
    memory = np.empty(size + _LANES, float32)
    start = -np.int64(memory.ctypes.data // 4) % _LANES
    return memory[start : start + size]


@lean_inline
def _clear(points: HostArray, start: int) -> None:
    for at in range(uint64(start), uint64(len(points))):
        points[at] = 0


@lean_inline
def _corners(band: int, part: int, left: int) -> tuple[int, int]:
    """Of a square of 16 x 16: among the pairs of points of a frequency down, and in its band."""
    in_band = (left + part // 2 * _LANES) * _POINT + part % 2 * _LANES
    return (2 * band * _POINT + part) * _LANES, in_band


@lean_inline
def _take_columns(plane: HostArray, left: int, squared: bool, line: HostArray) -> None:
    count = min(_POINT, plane.shape[1] - left)
    _clear(line, len(plane) * _POINT if count == _POINT else 0)
    for y in range(len(plane)):
        if count == _POINT:
            lanes = load(plane, (y, left), _POINT)
            store(line, y * _POINT, select(lanes == lanes, lanes * lanes if squared else lanes, 0))
            continue
        for x in range(uint64(count)):
            value = plane[y, uint64(left) + x]
            if value == value:
                line[uint64(y * _POINT) + x] = value * value if squared else value


@lean_inline
def _give_columns(line: HostArray, places: HostArray, left: int, out: HostArray) -> None:
    count = min(_POINT, out.shape[1] - left)
    for y in range(len(out)):
        at = places[y - len(out) // 2] * _POINT
        if count == _POINT:
            store(out, (y, left), load(line, at, _POINT))
            continue
        for x in range(uint64(count)):
            out[y, uint64(left) + x] = line[uint64(at) + x]


@lean_helper
def _transform(line: HostArray, plan: Plan) -> None:
    """Decimation in frequency. A butterfly's points are `gap` apart."""
    radices, twiddles, length = plan[0], plan[1], len(plan[2])
    size = length
    for radix in radices:
        gap, stride = size // radix, length // size
        for first in range(gap):
            turn = uint64(first * stride)
            for at in range(first, length, size):
                if radix == 4:
                    _butterfly_of_4(line, at, gap, twiddles, turn)
                elif radix == 3:
                    _butterfly_of_3(line, at, gap, twiddles, turn)
                elif radix == 5:
                    _butterfly_of_5(line, at, gap, twiddles, turn)
                else:  # It comes last, where no twiddle is left.
                    a, b = _get(line, at), _get(line, at + 1)
                    _put(line, at, _sum(a, b))
                    _put(line, at + 1, _difference(a, b))
        size = gap


@lean_inline
def _butterfly_of_3(line: HostArray, at: int, gap: int, twiddles: HostArray, turn: int) -> None:
    a, b, c = _get(line, at), _get(line, at + gap), _get(line, at + 2 * gap)
    both = _sum(b, c)
    _put(line, at, _sum(a, both))
    even, odd = _sum(a, _scaled(both, -0.5)), _scaled(_difference(b, c), _SIN_THIRD)
    _put_pair(line, at, gap, 1, 2, even, odd, twiddles, turn)


@lean_inline
def _butterfly_of_4(line: HostArray, at: int, gap: int, twiddles: HostArray, turn: int) -> None:
    a, b = _get(line, at), _get(line, at + gap)
    c, d = _get(line, at + 2 * gap), _get(line, at + 3 * gap)
    evens, odds = _sum(a, c), _sum(b, d)
    _put(line, at, _sum(evens, odds))
    _put(line, at + 2 * gap, _turned(_difference(evens, odds), twiddles[turn + turn]))
    _put_pair(line, at, gap, 1, 3, _difference(a, c), _difference(b, d), twiddles, turn)


@lean_inline
def _butterfly_of_5(line: HostArray, at: int, gap: int, twiddles: HostArray, turn: int) -> None:
    a, b, c = _get(line, at), _get(line, at + gap), _get(line, at + 2 * gap)
    d, e = _get(line, at + 3 * gap), _get(line, at + 4 * gap)
    outer, inner = _sum(b, e), _sum(c, d)
    outer_odd, inner_odd = _difference(b, e), _difference(c, d)
    _put(line, at, _sum(a, _sum(outer, inner)))
    even = _sum(a, _sum(_scaled(outer, _COS_FIFTH), _scaled(inner, _COS_TWO_FIFTHS)))
    odd = _sum(_scaled(outer_odd, _SIN_FIFTH), _scaled(inner_odd, _SIN_TWO_FIFTHS))
    _put_pair(line, at, gap, 1, 4, even, odd, twiddles, turn)
    even = _sum(a, _sum(_scaled(outer, _COS_TWO_FIFTHS), _scaled(inner, _COS_FIFTH)))
    odd = _difference(_scaled(outer_odd, _SIN_TWO_FIFTHS), _scaled(inner_odd, _SIN_FIFTH))
    _put_pair(line, at, gap, 2, 3, even, odd, twiddles, turn)


@lean_inline
def _put_pair(
    line: HostArray,
    at: int,
    gap: int,
    low: int,
    high: int,
    even: _Point,
    odd: _Point,
    twiddles: HostArray,
    turn: int,
) -> None:
    """A butterfly's outputs `low` and `high`, which are even - i odd and even + i odd."""
    less, more = (even[0] + odd[1], even[1] - odd[0]), (even[0] - odd[1], even[1] + odd[0])
    _put(line, at + low * gap, _turned(less, twiddles[uint64(low) * turn]))
    _put(line, at + high * gap, _turned(more, twiddles[uint64(high) * turn]))


@lean_inline
def _get(line: HostArray, at: int) -> _Point:
    return load(line, at * _POINT, _LANES), load(line, at * _POINT + _LANES, _LANES)


@lean_inline
def _put(line: HostArray, at: int, point: _Point) -> None:
    store(line, at * _POINT, point[0])
    store(line, at * _POINT + _LANES, point[1])


@lean_inline
def _sum(a: _Point, b: _Point) -> _Point:
    return a[0] + b[0], a[1] + b[1]


@lean_inline
def _difference(a: _Point, b: _Point) -> _Point:
    return a[0] - b[0], a[1] - b[1]


@lean_inline
def _scaled(a: _Point, factor: float) -> _Point:
    return a[0] * factor, a[1] * factor


@lean_inline
def _turned(a: _Point, by: complex) -> _Point:
    return a[0] * by.real - a[1] * by.imag, a[0] * by.imag + a[1] * by.real
