"""The Numba kernel for dark runs. `dark_sums` describes digits, terms and levels.

A strip of pixels goes through all frames with its sums in float64, which is exact for whole
numbers below 2**53 and vectorises better than 64-bit integer products.
"""

import math

import numpy as np
from numpy import uint64

from gpukernels._jit import inline, kernel
from gpukernels.device.arrays import HostArray
from gpukernels.histogram.dark_sums import DIGIT_BITS
from gpukernels.histogram.numba_kernels.counting import PANEL_PIXELS, prefetch_ahead
from gpukernels.histogram.numba_kernels.samples import value_or_nan
from gpukernels.histogram.stages import StageBits

MAX_FRAMES_PER_CALL = 1 << 20
_BASE = float(1 << DIGIT_BITS)
_DIGIT_MASK = (1 << DIGIT_BITS) - 1


def scratch_bytes(n_stages: int, n_terms: int, n_digits: int) -> int:
    """What a call of `sum_darks` allocates: a strip's sums, digits with their rest, and scale."""
    return 8 * PANEL_PIXELS * (n_stages * n_terms + n_digits + 2)


@kernel
def sum_darks(
    frames: HostArray,
    start: int,
    stop: int,
    invalid: float,
    n_digits: int,
    terms: HostArray,
    level: HostArray,
    bits: StageBits,
) -> None:
    """Add pixels `start` to `stop` of (n, pixels) `frames` to (stages, terms, pixels) `terms`."""
    n_stages, n_terms, _ = terms.shape
    adc_range, top_code = bits
    n_codes = 4 if n_stages > 1 else 1
    sums = np.zeros((n_stages, n_terms, PANEL_PIXELS))
    digits = np.empty((n_digits + 1, PANEL_PIXELS))
    scale = np.empty(PANEL_PIXELS)
    for first in range(start, stop, PANEL_PIXELS):
        at, width = uint64(first), uint64(min(PANEL_PIXELS, stop - first))
        for column in range(width):
            scale[column] = math.ldexp(1.0, -DIGIT_BITS * level[at + column])
        for frame in range(uint64(len(frames))):
            prefetch_ahead(frames, frame, first)
            unclaimed = int(width)
            for code in range(n_codes):
                if 1 < code < top_code:
                    continue
                plane, offset = uint64(min(code, 2)), float(code * adc_range)
                lowest, highest = -np.inf, np.inf
                if adc_range:
                    lowest, highest = offset - 1, offset + adc_range
                n_valid = 0
                for column in range(width):
                    sample = np.float64(frames[frame, at + column])
                    is_valid = (sample > lowest) & (sample < highest) & (sample != invalid)
                    n_valid += is_valid
                    sums[plane, 0, column] += 1.0 if is_valid else 0.0
                    digits[0, column] = (sample - offset if is_valid else 0.0) * scale[column]
                if n_valid:
                    _add_digits(digits, width, sums, plane)
                unclaimed -= n_valid
                if not unclaimed:
                    break
        for stage in range(uint64(n_stages)):
            for term in range(uint64(n_terms)):
                for column in range(width):
                    terms[stage, term, at + column] += np.int64(sums[stage, term, column])
                    sums[stage, term, column] = 0


@inline
def _add_digits(digits: HostArray, width: uint64, sums: HostArray, stage: uint64) -> None:
    """Split the scaled samples in ``digits[0]``, and add all their terms but the count."""
    one, n_digits = uint64(1), uint64(len(digits) - 1)
    if n_digits == one:  # an 8- or 16-bit sample is its own digit
        for column in range(width):
            sums[stage, 1, column] += digits[0, column]
            sums[stage, 2, column] += digits[0, column] * digits[0, column]
        return
    term = n_digits + one
    for j in range(n_digits):
        for column in range(width):
            rest = digits[j, column]
            digits[j, column] = digit = np.trunc(rest)
            digits[j + one, column] = (rest - digit) * _BASE
        for column in range(width):
            sums[stage, j + one, column] += digits[j, column]
        for i in range(j + one):
            for column in range(width):
                sums[stage, term, column] += digits[i, column] * digits[j, column]
            term += one


@kernel
def sum_wide_darks(
    frames: HostArray, start: int, stop: int, invalid: float, terms: HostArray
) -> None:
    """Like `sum_darks`, for 64-bit integers, whose digits float64 would lose."""
    for first in range(start, stop, PANEL_PIXELS):
        for frame in range(len(frames)):
            for pixel in range(first, min(first + PANEL_PIXELS, stop)):
                sample = frames[frame, pixel]
                if math.isnan(value_or_nan(sample, invalid)):
                    continue
                bits = np.int64(sample)
                digits = (
                    np.int64(sample >> np.uint8(3 * DIGIT_BITS)),
                    (bits >> 2 * DIGIT_BITS) & _DIGIT_MASK,
                    (bits >> DIGIT_BITS) & _DIGIT_MASK,
                    bits & _DIGIT_MASK,
                )
                terms[0, 0, pixel] += 1
                term = 1 + len(digits)
                for j in range(len(digits)):
                    terms[0, 1 + j, pixel] += digits[j]
                    for i in range(j + 1):
                        terms[0, term, pixel] += digits[i] * digits[j]
                        term += 1


@kernel
def raise_levels(
    frames: HostArray,
    start: int,
    stop: int,
    invalid: float,
    n_digits: int,
    terms: HostArray,
    level: HostArray,
) -> None:
    """Make room in the sums for float `frames`, before `sum_darks` gets them."""
    at, largest = uint64(start), np.zeros(stop - start)
    for frame in range(uint64(len(frames))):
        for column in range(uint64(len(largest))):
            sample = np.float64(frames[frame, at + column])
            size = abs(sample) if (abs(sample) < np.inf) & (sample != invalid) else 0.0
            largest[column] = max(largest[column], size)
    for pixel in range(start, stop):
        size = largest[pixel - start]
        needed = (math.frexp(size)[1] - 1) // DIGIT_BITS
        if size and needed > level[pixel]:
            _move_digits_down(terms, pixel, n_digits, needed - level[pixel])
            level[pixel] = needed


@kernel
def _move_digits_down(terms: HostArray, pixel: int, n_digits: int, steps: int) -> None:
    pairs = 1 + n_digits
    for j in range(n_digits - 1, -1, -1):
        old = j - steps
        terms[0, 1 + j, pixel] = terms[0, 1 + old, pixel] if old >= 0 else 0
        for i in range(j + 1):
            source = pairs + old * (old + 1) // 2 + i - steps
            kept = terms[0, source, pixel] if i >= steps else 0
            terms[0, pairs + j * (j + 1) // 2 + i, pixel] = kept
