"""Sizes, constants and small matrices that both back ends share.

Level l of a frame is its mean over blocks of 2**l pixels, less any ragged edge. Matrices and fields
are always in the pixels of level 0.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from math import ceil, hypot, radians
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpukernels._arithmetic import ceil_div

Floats: TypeAlias = NDArray[np.float64]
Model: TypeAlias = Literal["translation", "rigid", "similarity", "affine", "homography"]

#: The side of the cells that the refinement sums over, in pixels of a level.
CELL = 8
#: What is summed in a cell. With t the reference and a the resampled frame: the pull
#: (a grad t - t grad a) / 2, grad t times grad a, grad t squared, |grad a| squared, and the pixels.
PULL_X, PULL_Y, CROSS_XX, CROSS_XY, CROSS_YY, OWN_XX, OWN_XY, OWN_YY, THEIRS, COUNT = range(10)
N_SUMS = 10

#: Row p has the coefficients of fraction**p for the pixels from -1 to 2. The B-spline blurs alike
#: at every fraction, so it favours no shift. Catmull-Rom's cubic keeps an image sharp.
B_SPLINE = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]], np.float32) / 6
CATMULL_ROM = (
    np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]], np.float32) / 2
)

DEFAULT_DEGREES = 5.0
SMALLEST_PATCH = 2 * CELL
#: A reference keeps its spectra for so many angles of the first search.
KEPT_ANGLES = 16
_SEARCHED_PIXELS, _SCORED_PIXELS = 136**2, 362**2
_SMALLEST_SIDE = 24
_SCORED_LEVELS = 3
_PIXELS_BETWEEN_ANGLES = 3

# Directions in the first eight numbers of a matrix, row by row, that each model may move in.
_EVERY = np.eye(8)
_SHIFTS = [_EVERY[2], _EVERY[5]]
_TURN, _GROWTH = _EVERY[3] - _EVERY[1], _EVERY[0] + _EVERY[4]
DIRECTIONS: dict[str, Floats] = {
    "translation": np.array(_SHIFTS),
    "rigid": np.array([*_SHIFTS, _TURN]),
    "similarity": np.array([*_SHIFTS, _TURN, _GROWTH]),
    "affine": _EVERY[:6],
    "homography": _EVERY,
}


@dataclass(frozen=True)
class Geometry:
    """All that an engine needs to know besides the pixels. Most are `Correlator`'s options."""

    shape: tuple[int, int]
    model: Model = "rigid"
    max_shift: float | None = None
    max_rotation: float | None = None
    patch: int | None = None
    #: The sample has next to no detail above the noise at the level that is searched.
    is_smooth: bool = False

    @cached_property
    def coarsest_level(self) -> int:
        """The last that is of use."""
        return self._level_within(0)

    @cached_property
    def search_level(self) -> int:
        """The level that is searched first."""
        return self._level_within(_SEARCHED_PIXELS)

    @cached_property
    def score_levels(self) -> range:
        """The levels that are scored. The first is also that of a thorough search."""
        first = self._level_within(_SCORED_PIXELS)
        return range(first, min(first + _SCORED_LEVELS, self.coarsest_level + 1))

    @cached_property
    def refine_levels(self) -> range:
        """Coarse to fine. The search tries no change of scale, which so needs a coarser start."""
        further = 2 if self.is_smooth else 0 if self.model in ("translation", "rigid") else 1
        return range(min(self.search_level + further, self.coarsest_level), -1, -1)

    @cached_property
    def bend_levels(self) -> range:
        """Coarse to fine, while nodes are at least a cell apart."""
        coarsest = int(np.log2(self.node_spacing / CELL))
        return range(min(coarsest, 2, self.coarsest_level), -1, -1)

    @cached_property
    def n_levels(self) -> int:
        """How many levels any step uses."""
        bent = self.bend_levels[0] if self.patch else 0
        return 1 + max(self.score_levels[-1], self.refine_levels[0], bent)

    @property
    def node_spacing(self) -> float:
        """In pixels."""
        assert self.patch is not None
        return self.patch / 2

    @cached_property
    def field_shape(self) -> tuple[int, int, int]:
        """Nodes down and across, and x and y. There are no nodes without a patch."""
        if self.patch is None:
            return 0, 0, 2
        rows, cols = (ceil_div(2 * (side - 1), self.patch) + 1 for side in self.shape)
        return rows, cols, 2

    @cached_property
    def centre(self) -> Floats:
        """Its x and y."""
        return np.asarray((np.array(self.shape[::-1]) - 1) / 2)

    @cached_property
    def to_unit(self) -> Floats:
        """From pixels to coordinates about the centre, in which the longer side spans -1 to 1."""
        scale = 2 / max(self.shape)
        return np.asarray(np.diag([scale, scale, 1]) @ translation(-self.centre))

    @cached_property
    def from_unit(self) -> Floats:
        """The inverse of `to_unit`."""
        return np.asarray(np.linalg.inv(self.to_unit), float)

    def level_shape(self, level: int) -> tuple[int, int]:
        """Rows and columns."""
        return self.shape[0] >> level, self.shape[1] >> level

    def reach(self, level: int, bound: float | None = None) -> tuple[int, int]:
        """The longest shifts down and across at a level: half the side, or `bound` pixels."""
        rows, cols = self.level_shape(level)
        if bound is None:
            return rows // 2, cols // 2
        most = ceil(bound / 2**level)
        return min(most, rows - 1), min(most, cols - 1)

    def padded_shape(self, level: int, bound: float | None = None) -> tuple[int, int]:
        """Of an FFT in which no shift within `reach` wraps around."""
        sides = zip(self.level_shape(level), self.reach(level, bound), strict=True)
        rows, cols = (_smooth_length(side + reach) for side, reach in sides)
        return rows, cols

    def radians_apart(self, level: int) -> float:
        """The most that lies between the angles of a search."""
        return _PIXELS_BETWEEN_ANGLES / (hypot(*self.level_shape(level)) / 2)

    def turns(self, level: int) -> Floats:
        """The matrices of the angles that a search tries, the smallest first."""
        degrees = DEFAULT_DEGREES if self.max_rotation is None else self.max_rotation
        most = 0 if self.model == "translation" else radians(degrees)
        n_angles = 2 * max(0, ceil(most / self.radians_apart(level) - 0.5)) + 1
        angles = sorted((np.arange(n_angles) - n_angles // 2) * 2 * most / n_angles, key=abs)
        return np.array([self.turn(angle) for angle in angles])

    def turn(self, angle: float) -> Floats:
        """The matrix of a turn about the centre, in radians."""
        cosine, sine = np.cos(angle), np.sin(angle)
        matrix = np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])
        return np.asarray(translation(self.centre) @ matrix @ translation(-self.centre))

    def _level_within(self, pixels: int) -> int:
        """The first with so few pixels, or else the coarsest that is of use."""
        level = 0
        while np.prod(self.level_shape(level)) > pixels:
            if min(self.level_shape(level + 1)) < _SMALLEST_SIDE:
                break
            level += 1
        return level


@cache
def _smooth_length(least: int) -> int:
    """The first with no prime factor above 5."""
    return next(n for n in count(least) if 30 ** n.bit_length() % n == 0)


def translation(shift: Any) -> Floats:
    """The matrix that adds this x and y."""
    return np.array([[1, 0, shift[0]], [0, 1, shift[1]], [0, 0, 1]], float)


def from_level(level: int) -> Floats:
    """From a level's pixels to those of the frame."""
    size = 2.0**level
    return np.array([[size, 0, (size - 1) / 2], [0, size, (size - 1) / 2], [0, 0, 1]])


def to_level(level: int) -> Floats:
    """The inverse of `from_level`."""
    return from_level(-level)


def on_level(matrices: Floats, level: int) -> Floats:
    """The same motions in the pixels of a level, as a copy. A negative one leads back."""
    return np.asarray(to_level(level) @ matrices @ from_level(level)) if level else matrices.copy()


def drift(matrices: Floats, shape: tuple[int, ...]) -> tuple[Floats, Floats, Floats]:
    """How far each of (..., 3, 3) matrices moves the centre in x and in y, and turns in degrees."""
    centre = np.array([(shape[1] - 1) / 2, (shape[0] - 1) / 2, 1])
    x, y, w = np.moveaxis((matrices * centre).sum(axis=-1), -1, 0)
    sine = matrices[..., 1, 0] - matrices[..., 0, 1]
    cosine = matrices[..., 0, 0] + matrices[..., 1, 1]
    return x / w - centre[0], y / w - centre[1], np.degrees(np.arctan2(sine, cosine))
