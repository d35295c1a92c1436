"""Dense motion between two drawings, by optical flow between scaled views of them."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.backends import routed
from gpukernels.paint.flow import find_flows
from gpukernels.paint.sheet import Floats, Sheet, pick
from gpukernels.paint.tables import FINE_BITS, HIT, STRAIGHT, Sight

# Drawings are scaled to one size, so that no setting depends on the resolution.
VIEW_PIXELS = 384
_MARGIN = 0.12
_FADE = 6.0
_NEAR_A_LINE = 1.5


@dataclass(frozen=True)
class View:
    """A square of a drawing, scaled: a point p lies at ``(p - corner) * scale``.

    Attributes
    ----------
    distances
        To the nearest line, in units of which `STRAIGHT` make a pixel; at most the side.
    lines
        A picture that brightens towards the lines.
    masses
        A picture in which a figure stands out from the paper round it.
    """

    corner: complex
    scale: float
    distances: NDArray[np.int32]
    lines: NDArray[np.uint8]
    masses: NDArray[np.uint8]

    @classmethod
    def of(cls, sheet: Sheet, centre: complex, side: float, pixels: int) -> "View":
        """The square of this side round `centre`, as `pixels` x `pixels`."""
        corner, scale = centre - side * (0.5 + 0.5j), pixels / side
        seen, sources = [], []
        for start, length in zip((corner.imag, corner.real), sheet.kinds.shape, strict=True):
            at = np.rint((np.arange(length) - start) * scale)
            seen.append(np.where((at >= 0) & (at < pixels), at, -1).astype(np.int32))
            source = np.rint(start + np.arange(pixels) * (1 / scale))
            sources.append(source.clip(0, length - 1).astype(np.int32))
        # From 0 for a speck to 1 for a region as large as the square.
        sizes = (np.log1p(sheet.graph.areas * scale**2) / np.log(pixels**2 / 4)).clip(0, 1)
        weights = 0.7 * np.sqrt(1 - sizes.astype(np.float32))
        sight = Sight._make([sheet.guide.tables, *seen, *sources, weights, _fade(_FADE, pixels)])
        distances, pictures = routed(
            sheet.session, "views", [pixels], lambda backend: backend.draw_view(sight)
        )
        return cls(corner, scale, distances, *pictures)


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
        views, pixels = (self.origin, self.goal), len(self.flow)
        if not self.flow.shape == self.goal.distances.shape == (pixels, pixels):
            raise ValueError(f"The flow must have the shape of its views, not {self.flow.shape}.")
        given = (
            points.view(float).reshape(-1, 2),
            owners.astype(np.int32, copy=False),
            sheet.count,
            np.array([(view.corner.real, view.corner.imag, view.scale) for view in views]),
            np.ascontiguousarray(self.flow, np.complex64)[..., None].view(np.float32),
            self.goal.distances,
            _fade(_NEAR_A_LINE, pixels),
        )
        sums = routed(
            sheet.session, "fits", [len(owners)], lambda backend: backend.sum_hits(*given)
        )
        return np.asarray(sums[:, 0] / HIT / sums[:, 1].clip(1))


def estimate_motions(one: Sheet, other: Sheet) -> list[tuple[Motion, Motion]]:
    """Some guesses at the motion, each there and back. They fail in different places.

    Two start from the drawings laid centre on centre, which suits one figure. One starts from
    no movement, which suits a scene with parts that hold still.
    """
    (ours, our_centre), (theirs, their_centre) = _extent(one), _extent(other)

    def views(our_origin: complex, their_origin: complex) -> tuple[View, View]:
        middle, side = _square_round(np.r_[ours - our_origin, theirs - their_origin])
        first = View.of(one, our_origin + middle, side, VIEW_PIXELS)
        return first, View.of(other, their_origin + middle, side, VIEW_PIXELS)

    still, centred = views(0, 0), views(our_centre, their_centre)
    pictures = [[view.lines for view in centred]]
    pictures += [[view.masses for view in pair] for pair in (centred, still)]
    flows = find_flows(np.array(pictures), one.session)
    return [
        (Motion(a, b, there), Motion(b, a, back))
        for (a, b), (there, back) in zip((centred, centred, still), flows, strict=True)
    ]


@cache
def _fade(length: float, pixels: int) -> NDArray[np.float32]:
    """The two factors of ``exp(-distance / length)``. See `FINE_BITS`."""
    fine = 1 << FINE_BITS
    distances = np.r_[0:fine, 0 : pixels * STRAIGHT + 1 : fine] / STRAIGHT
    factors = np.exp(-distances / length)
    # Denormal products are slow on a CPU, and zero on a GPU.
    return np.where(factors < 1e-20, 0, factors).astype(np.float32)


def _extent(sheet: Sheet) -> tuple[Floats, complex]:
    """Two opposite corners of the box round the lines, and the mean of their pixels."""
    runs, _, is_line = sheet.strips
    if not is_line.any():
        return np.zeros(2, complex), 0j
    ys, x0s, x1s = runs.compress(is_line, axis=0).T.astype(np.int64, order="C")
    lengths = x1s - x0s
    total = np.complex128(lengths @ (x0s + x1s - 1) // 2, lengths @ ys)
    corners = np.array([complex(x0s.min(), ys[0]), complex(x1s.max() - 1, ys[-1])])
    return corners, complex(total / lengths.sum())


def _square_round(points: Floats) -> tuple[complex, float]:
    low = complex(points.real.min(), points.imag.min())
    extent = complex(points.real.max(), points.imag.max()) - low
    return low + extent / 2, max(extent.real, extent.imag, 16) * (1 + 2 * _MARGIN)
