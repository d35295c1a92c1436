"""Dense motion between two drawings, by OpenCV's DIS optical flow."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.sheet import Floats, Sheet, pick

# Drawings are scaled to one size, so that no setting depends on the resolution.
_SIDE = 384
_MARGIN = 0.12
_FADE = 6.0
_NEAR_A_LINE = 1.5


def load_opencv() -> Any:
    """OpenCV is optional, and slow to import."""
    return import_module("cv2")


def limit_threads(threads: int) -> None:
    """Left alone, OpenCV starts a thread for each core in every worker. The flow is the same."""
    if (cv2 := load_opencv()).getNumThreads() > threads:
        cv2.setNumThreads(threads)


@dataclass(frozen=True)
class View:
    """A square of a drawing, scaled to `_SIDE`: a point p lies at ``(p - corner) * scale``."""

    corner: complex
    scale: float
    distances: NDArray[np.float32]  # to the nearest line
    sizes: NDArray[np.float32]  # of the region there, from 0 for a speck to 1 for the whole square

    @classmethod
    def of(cls, sheet: Sheet, centre: complex, side: float) -> "View":
        """The square of this side round `centre`."""
        cv2, corner, scale = load_opencv(), centre - side * (0.5 + 0.5j), _SIDE / side
        ys, xs = np.ogrid[:_SIDE, :_SIDE]
        territories = sheet.at(corner + (xs + 1j * ys) / scale)
        paper = np.ones((_SIDE, _SIDE), np.uint8)
        lines = np.rint((_line_points(sheet) - corner) * scale)
        lines = lines[(np.minimum(lines.real, lines.imag) >= 0)]
        lines = lines[np.maximum(lines.real, lines.imag) < _SIDE]
        paper[lines.imag.astype(int), lines.real.astype(int)] = 0
        distances = np.minimum(cv2.distanceTransform(paper, cv2.DIST_L2, 5), _SIDE)
        sizes = (np.log1p(sheet.graph.areas * scale**2) / np.log(_SIDE**2 / 4)).clip(0, 1)
        return cls(corner, scale, distances, sizes.astype(np.float32)[territories])

    def lines(self) -> Floats:
        """A picture that brightens towards the lines."""
        return np.asarray(np.exp(-self.distances / _FADE))

    def masses(self) -> Floats:
        """A picture in which a figure stands out from the paper round it."""
        return np.asarray(0.7 * (1 - self.sizes) ** 0.5 + 0.3 * self.lines())


@dataclass(frozen=True)
class Motion:
    """Where the points of one drawing lie in another."""

    origin: View
    goal: View
    flow: Floats

    def carry(self, points: Floats) -> Floats:
        """The place of each point in the other drawing."""
        seen = (points - self.origin.corner) * self.origin.scale
        return np.asarray(self.goal.corner + (seen + pick(self.flow, seen)) / self.goal.scale)

    def fit(self, sheet: Sheet) -> Floats:
        """For each region, how much of its outline lands on lines: 0 to 1."""
        owners, points = sheet.outlines
        missed = pick(
            self.goal.distances, (self.carry(points) - self.goal.corner) * self.goal.scale
        )
        hits = np.bincount(owners, np.exp(-missed / _NEAR_A_LINE), sheet.count)
        return np.asarray(hits / np.bincount(owners, minlength=sheet.count).clip(1))


def estimate_motions(one: Sheet, other: Sheet) -> list[tuple[Motion, Motion]]:
    """Some guesses at the motion, each there and back. They fail in different places.

    Two start from the drawings laid centre on centre, which suits one figure. One starts from
    no movement, which suits a scene with parts that hold still.
    """
    points = [_line_points(sheet) for sheet in (one, other)]
    centres = [complex(each.mean()) for each in points]
    middle, side = _square_round(np.concatenate(points))
    still = View.of(one, middle, side), View.of(other, middle, side)
    middle, side = _square_round(np.r_[points[0] - centres[0], points[1] - centres[1]])
    centred = View.of(one, centres[0] + middle, side), View.of(other, centres[1] + middle, side)
    guesses = ((centred, View.lines), (centred, View.masses), (still, View.masses))
    return [(_flow(a, b, picture), _flow(b, a, picture)) for (a, b), picture in guesses]


def _flow(origin: View, goal: View, picture: Callable[[View], Floats]) -> Motion:
    cv2 = load_opencv()
    solver = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flow = solver.calc(*((255 * picture(view)).astype(np.uint8) for view in (origin, goal)), None)
    return Motion(origin, goal, flow.view(np.complex64)[..., 0])


def _line_points(sheet: Sheet) -> Floats:
    ys, xs = np.divmod(np.flatnonzero(sheet.lines), sheet.lines.shape[1])
    return np.asarray(xs + 1j * ys) if len(xs) else np.zeros(1, complex)


def _square_round(points: Floats) -> tuple[complex, float]:
    low = complex(points.real.min(), points.imag.min())
    extent = complex(points.real.max(), points.imag.max()) - low
    return low + extent / 2, max(extent.real, extent.imag, 16) * (1 + 2 * _MARGIN)
