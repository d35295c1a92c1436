"""Hang each frame on the last good one before it."""

from collections.abc import Callable
from itertools import islice

import numpy as np

from gpukernels.correlation.geometry import Geometry
from gpukernels.correlation.links import Links, after, copy_motion, unmoved
from gpukernels.sift import AlignStatus

_TRIES_FOR_AN_ORIGIN = 2


class Chain:
    """Takes the frames in turn, and gives each one's link to the first good frame.

    A stranger is skipped. Where it agrees with the next frame, the chain is broken: that frame is
    flagged, keeps the last good motion, is its own reference, and begins a new chain.

    Parameters
    ----------
    link
        Registers the second frame to the first. It is asked mostly for neighbours, which can be
        done beforehand and in parallel, and for frame 0 with itself.
    ends
        The attribute of an earlier chain, to go on from there.

    Attributes
    ----------
    ends
        The last good link of this chain, and of the one before it. Here ``reference`` is the
        frame's own number, or -1 if there is none.
    """

    def __init__(
        self,
        geometry: Geometry,
        n_frames: int,
        link: Callable[[int, int], Links],
        ends: Links | None = None,
    ) -> None:
        self._geometry, self._n_frames, self._link = geometry, n_frames, link
        self.ends = unmoved(geometry, 2) if ends is None else ends.copy()
        if ends is None:
            self.ends["reference"] = -1

    def add(self, frame: int) -> Links:
        """The link of the next frame. One that is flagged has the last good motion."""
        if self._is_blank(frame):
            return self._flagged(self._neighbour(frame))
        if self.ends["reference"][0] < 0:
            return self._begin(frame)
        failure = None
        for which, end in enumerate(self.ends["reference"].tolist()):
            if end < 0:
                break
            link = self._between(end, frame)
            if _holds(link):
                link = after(self._geometry, link, self.ends[which : which + 1])
                return self._extend(frame, link, is_another=which > 0)
            failure = link if failure is None else failure
        assert failure is not None
        failure = self._flagged(failure)
        if frame + 1 < self._n_frames and _holds(self._neighbour(frame + 1)):
            failure["reference"] = frame
            self._extend(frame, failure, is_another=True)
        return failure

    def _begin(self, frame: int) -> Links:
        """A stack may open with noise, so the origin must agree with a later frame."""
        later = (k for k in range(frame + 1, self._n_frames) if not self._is_blank(k))
        link = self._neighbour(frame)
        for other in islice(later, _TRIES_FOR_AN_ORIGIN):
            if _holds(link := self._between(frame, other)):
                break
        if not (_holds(link) or self._n_frames == 1):
            link["reference"] = max(frame - 1, 0)
            return self._flagged(link)
        origin = unmoved(self._geometry)
        for name in ("score", "likeness", "polished"):
            origin[name] = link[name]
        origin["reference"] = frame
        return self._extend(frame, origin, is_another=False)

    def _extend(self, frame: int, link: Links, *, is_another: bool) -> Links:
        if is_another:
            self.ends[1] = self.ends[0]
        self.ends[:1] = link
        self.ends["reference"][0] = frame
        return link

    def _flagged(self, link: Links) -> Links:
        copy_motion(self.ends[:1], link)
        return link

    def _is_blank(self, frame: int) -> bool:
        return bool(self._neighbour(frame)["status"][0] == AlignStatus.NO_FEATURES)

    def _neighbour(self, frame: int) -> Links:
        return self._between(max(frame - 1, 0), frame)

    def _between(self, reference: int, frame: int) -> Links:
        link = self._link(reference, frame).copy()
        link["reference"] = reference
        return link


def _holds(link: Links) -> bool:
    return bool(np.all(link["status"] == AlignStatus.OK))
