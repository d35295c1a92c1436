"""A few frames from all through a recording, and what was seen in them that is no animal."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.pose.background import lowest_surface
from gpukernels.pose.shapes import Shape, find_shapes

#: For each frame of a sample, its shapes.
ByFrame: TypeAlias = Sequence[Sequence[Shape]]
#: Shapes between these multiples of the animal's usual area may be the animal.
AREAS = (0.25, 3.0)


class NoAnimalError(ValueError):
    """Nothing in the frames could be an animal. The message says what was seen."""


class Sample:
    """Frames as elevations in mm: heights, or distances with their sign changed.

    Attributes
    ----------
    frames
        (n, rows, cols), NaN where missing.
    surface
        Their `lowest_surface`.
    lengths
        The least and greatest that the animal may have.
    """

    def __init__(
        self, frames: HostArray, pixel_size: float, min_height: float, lengths: tuple[float, float]
    ) -> None:
        self.frames, self.surface = frames, lowest_surface(frames)
        self.pixel_size, self.min_height, self.lengths = pixel_size, min_height, lengths
        self._complaints: list[tuple[bool, float, str]] = []

    def shapes(self, heights: HostArray, allowed: HostArray) -> list[Shape]:
        """The shapes of one image."""
        return find_shapes(heights, allowed, self.min_height, self.pixel_size)

    def animals(self, heights: HostArray, allowed: HostArray, *, moves: bool) -> list[Shape]:
        """Those that could be an animal."""
        return [shape for shape in self.shapes(heights, allowed) if self.admits(shape, moves=moves)]

    def admits(self, shape: Shape, *, moves: bool) -> bool:
        """Whether a shape could be an animal. If not, the reason is kept."""
        if fault := shape.fault(self.lengths, self.pixel_size):
            self.refuse(shape, fault, moves=moves)
        return not fault

    def refuse(self, shape: Shape, fault: str, *, moves: bool) -> None:
        """Keep the reason why a shape is no animal."""
        what = "something that moves" if moves else "something on the floor"
        # The edges of walls flicker, and say less about what is wrong.
        weight = 0 if fault == "too narrow" else shape.area
        self._complaints.append((moves, weight, f"{what} is {shape}, which is {fault}"))

    def complain(self, reason: str) -> None:
        """Keep a reason that comes before any shape's."""
        self._complaints.append((True, np.inf, reason))

    def failure(self) -> NoAnimalError:
        """The most telling of the reasons."""
        if self._complaints:
            return NoAnimalError(max(self._complaints)[2])
        values = np.abs(self.surface[np.isfinite(self.surface) & (self.surface != 0)])
        usual = f", and pixels are around {np.median(values):.3g} mm" if len(values) else ""
        return NoAnimalError(f"nothing stands {self.min_height:g} mm above the floor{usual}")


def usual_area(seen: ByFrame) -> float:
    """Of a frame's largest shape. Specks in frames without the animal do not drag it down."""
    areas = np.array([max(shape.area for shape in shapes) for shapes in seen if shapes])
    return float(np.median(areas[areas > np.quantile(areas, 0.8) / 3])) if len(areas) else 0.0


def is_like(shape: Shape, area: float) -> bool:
    """Whether a shape may be an animal of this usual area."""
    return AREAS[0] * area <= shape.area <= AREAS[1] * area
