"""Sums of samples and of their squares, in integers, so that no order of adding changes them.

A sample is written in base 65,536 with a few signed *digits*, the first worth ``65536**level``.
The *terms* that are summed are 1, each digit, and each product of two digits. Integers fit
their digits exactly. For floats, a pixel's level follows its largest sample, and digits that
fall off the end are dropped. They are dropped from every sample alike, early or late, because no
term ever carries into another.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels._arithmetic import ceil_div

DIGIT_BITS = 16
# The level of a float pixel that has seen only zeros. 65536**-level must be a finite float64.
LOWEST_LEVEL = -63
# A product of two digits is below 2**32, and is summed in int64.
MAX_FRAMES = 1 << 31

_PIXELS_AT_A_TIME = 1 << 12
# The Python integers of one pixel in `_total_mean_noise`, for float64 samples.
_BIG_INTEGER_BYTES = 384
# Count, total, mean and noise, and the flags of pixels without samples.
_STATISTICS_BYTES = 4 * 8 + 1


def n_digits(dtype: np.dtype[Any]) -> int:
    """Floats keep at least 32 (float32) or 64 (float64) bits below a pixel's largest sample."""
    return ceil_div(8 * dtype.itemsize, DIGIT_BITS) + (dtype.kind == "f")


def first_level(dtype: np.dtype[Any]) -> int:
    """The level at which a pixel starts. That of integers never changes."""
    return LOWEST_LEVEL if dtype.kind == "f" else n_digits(dtype) - 1


def term_digits(digits: int) -> list[tuple[int, ...]]:
    """Which digits each term multiplies, in the order in which terms are stored."""
    pairs = [(i, j) for j in range(digits) for i in range(j + 1)]
    return [(), *((i,) for i in range(digits)), *pairs]


def sums_bytes(n_pixels: int, dtype: np.dtype[Any], n_stages: int) -> int:
    """The size of `DarkSums`: int64 terms, and an int32 level."""
    return n_pixels * (8 * n_stages * len(term_digits(n_digits(dtype))) + 4)


def statistics_bytes(n_pixels: int, n_stages: int) -> int:
    """The most that `DarkSums.statistics` allocates."""
    maps = n_pixels * n_stages * _STATISTICS_BYTES
    return maps + min(n_pixels, _PIXELS_AT_A_TIME) * _BIG_INTEGER_BYTES


class DarkStatistics(NamedTuple):
    """Maps ``(stages, rows, cols)``. `mean` and `noise` are NaN where `count` is 0.

    Attributes
    ----------
    count, total, mean
        The number of valid samples, their sum and their mean.
    noise
        Their population standard deviation.
    """

    count: NDArray[np.uint64]  # type: ignore[assignment]
    total: NDArray[np.float64]
    mean: NDArray[np.float64]
    noise: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class DarkSums:
    """What `Pedestal` has gathered. ``a + b`` merges two runs, exactly and in any order.

    Attributes
    ----------
    terms
        int64 ``(stages, terms, rows, cols)``.
    level
        int32 ``(rows, cols)``.
    """

    terms: NDArray[np.int64]
    level: NDArray[np.int32]

    def __add__(self, other: "DarkSums") -> "DarkSums":
        if self.terms.shape != other.terms.shape:
            raise ValueError("Dark sums merge only for one frame shape, dtype and set of stages.")
        level = np.maximum(self.level, other.level)
        return DarkSums(self._terms_at(level) + other._terms_at(level), level)

    def statistics(self) -> DarkStatistics:
        """Count, sum, mean and noise. Nothing is rounded before the cancellation in the noise."""
        n_stages, n_terms = self.terms.shape[:2]
        terms, level = self.terms.reshape(n_stages, n_terms, -1), self.level.reshape(-1)
        maps = np.empty((3, n_stages, len(level)))
        for stage in range(n_stages):
            for start in range(0, len(level), _PIXELS_AT_A_TIME):
                part = slice(start, start + _PIXELS_AT_A_TIME)
                maps[:, stage, part] = _total_mean_noise(terms[stage, :, part], level[part])
        count = self.terms[:, 0].astype(np.uint64)
        total, mean, noise = maps.reshape(3, *count.shape)
        mean[count == 0] = noise[count == 0] = np.nan
        return DarkStatistics(count, total, mean, noise)

    def _terms_at(self, level: NDArray[np.int32]) -> NDArray[np.int64]:
        rise = level - self.level
        if not rise.any():
            return self.terms
        layout = _layout(self.terms.shape[1])
        moved = np.zeros_like(self.terms)
        moved[:, 0] = self.terms[:, 0]
        for term, digits in enumerate(layout[1:], start=1):
            for steps in range(min(digits) + 1):
                source = layout.index(tuple(digit - steps for digit in digits))
                np.copyto(moved[:, term], self.terms[:, source], where=rise == steps)
        return moved


def _layout(n_terms: int) -> list[tuple[int, ...]]:
    return next(terms for k in range(1, n_terms) if len(terms := term_digits(k)) == n_terms)


def _total_mean_noise(terms: NDArray[np.int64], level: NDArray[np.int32]) -> NDArray[np.float64]:
    last_digit = _layout(len(terms))[-1][0]
    count = np.maximum(terms[0], 1)
    if not last_digit:
        # About the nearest whole mean, the squares fit int64 and little is left to cancel.
        centre = (2 * terms[1] + count) // (2 * count)
        excess = terms[1] - centre * count
        squares = terms[2] - centre * (terms[1] + excess)
        variance = (squares - excess**2 / count) / count
        return np.array([terms[1], terms[1] / count, np.sqrt(variance)])
    if last_digit == 1:
        maps, is_left = _of_two_digits(terms, count)
        maps[:, is_left] = _in_big_integers(terms[:, is_left], count[is_left])
    else:
        maps = _in_big_integers(terms, count)
    maps[2] = np.sqrt(maps[2])
    with np.errstate(over="ignore"):
        return np.ldexp(maps, DIGIT_BITS * (level - last_digit))


def _of_two_digits(
    terms: NDArray[np.int64], count: NDArray[np.int64]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """What `_in_big_integers` gives, to the bit, and the pixels that are too large for this way.

    Products that wrap around in int64 still have the right difference if that is small, which a
    rough calculation in floats tells.
    """

    def total_and_spread(terms: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        base = 1 << DIGIT_BITS
        total = terms[1] * base + terms[2]
        return total, count * ((terms[3] * base + 2 * terms[4]) * base + terms[5]) - total * total

    total, spread = total_and_spread(terms)
    rough_total, rough_spread = total_and_spread(terms.astype(np.float64))
    is_exact = (abs(rough_total) < 2.0**48) & (rough_spread < 2.0**52) & (count < 2**26)
    return np.array([total, total / count, spread / count**2]), ~is_exact


def _in_big_integers(terms: NDArray[np.int64], count: NDArray[np.int64]) -> NDArray[np.float64]:
    """Total, mean and variance, in units of the last digit."""
    layout = _layout(len(terms))
    last_digit = layout[-1][0]
    n, powers = count.astype(object), [0, 0, 0]
    for term, digits in zip(terms[1:], layout[1:], strict=True):
        twice = len(set(digits)) == 2
        shift = DIGIT_BITS * sum(last_digit - digit for digit in digits) + twice
        powers[len(digits)] += term.astype(object) << shift
    _, total, squares = powers
    return np.array([total, total / n, (n * squares - total * total) / (n * n)], np.float64)
