"""The mean of aligned frames, from which any one can be left out. It is made on the host."""

import numpy as np

from gpukernels.correlation.cpu_planes import clean, moved
from gpukernels.correlation.geometry import Geometry
from gpukernels.correlation.links import Links
from gpukernels.device.arrays import HostArray


class Template:
    """Each pixel is divided by its own count.

    Frames are given the brightness and contrast of the first, `guide`, where they overlap it.
    Bleaching or flicker would otherwise leave a seam at each frame's edge.
    """

    def __init__(
        self, geometry: Geometry, ground: HostArray | None, guide: HostArray, link: Links
    ) -> None:
        self._geometry, self._ground = geometry, ground
        plane, self._centre, self._spread = clean(guide, self._ground)
        self._guide = self._moved(plane, link)
        self._total = np.zeros(geometry.shape, np.float32)
        self._count = np.zeros(geometry.shape, np.float32)

    def add(self, frame: HostArray, link: Links) -> None:
        """Take in a frame, which `link` leads to from the template."""
        values, present = self._share(frame, link)
        self._total += values
        self._count += present

    def mean(self) -> HostArray:
        """float32, about 0 and with a spread of about 1. NaN where no frame reaches."""
        return _divided(self._total, self._count)

    def without(self, frame: HostArray, link: Links) -> HostArray:
        """The mean of the others, lest a frame's own noise hold it in place."""
        values, present = self._share(frame, link)
        return _divided(self._total - values, self._count - present)

    def image(self) -> HostArray:
        """The mean in the guide's units."""
        with np.errstate(over="ignore"):
            return np.asarray(self.mean().astype(float) * self._spread + self._centre, np.float32)

    def _share(self, frame: HostArray, link: Links) -> tuple[HostArray, HostArray]:
        plane = self._moved(clean(frame, self._ground).plane, link)
        present = ~np.isnan(plane)
        both = present & ~np.isnan(self._guide)
        ours, theirs = self._guide[both], plane[both]
        if both.any() and (deviation := theirs.std()):
            plane -= theirs.mean()
            plane *= ours.std() / deviation
            plane += ours.mean()
        plane[~present] = 0
        return plane, present

    def _moved(self, plane: HostArray, link: Links) -> HostArray:
        spacing = self._geometry.node_spacing if self._geometry.patch else 1.0
        return moved(plane, link["matrix"][0], link["field"][0], spacing)


def _divided(total: HostArray, count: HostArray) -> HostArray:
    return np.divide(total, count, out=np.full_like(total, np.nan), where=count > 0)
