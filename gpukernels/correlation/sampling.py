"""A few frames of a stack, and the links between them, each found once."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from gpukernels.correlation.correlator import BEYOND_DOUBT, Batch, Correlator, Image
from gpukernels.correlation.cpu_planes import clean, moved
from gpukernels.correlation.links import Links, unmoved
from gpukernels.device.arrays import HostArray
from gpukernels.sift import AlignStatus

#: Frames that are compared in pairs besides the reference, and the most in a template.
PROBES, MOST_SAMPLES = 8, 200
_ALL_SAMPLED = 16
_NEARLY_ONE = 0.998
_NEAR_RANKS = (1, 3, 7, 14)
#: The most that `Sampler.near_and_far` gives.
MOST_NEAR_AND_FAR = PROBES + 2 + len(_NEAR_RANKS)


def frames_surveyed(n_frames: int, reference: int) -> list[int]:
    """All that `survey` may read."""
    frames = (reference, *_candidates(n_frames))
    return sorted({*frames, *(_neighbour(frame, n_frames) for frame in frames)})


def probes_of(n_frames: int, reference: int) -> list[int]:
    """A few frames that are spread evenly, and the reference."""
    return sorted({*_evenly(_candidates(n_frames), PROBES), reference})


class Sampler:
    """Its `probes` are spread evenly over the stack, and include the reference."""

    def __init__(
        self,
        correlator: Correlator,
        read: Callable[[int], HostArray],
        n_frames: int,
        reference: int,
        batch_size: int,
    ) -> None:
        self.correlator, self.geometry, self.read = correlator, correlator.geometry, read
        self._n_frames, self.reference, self._batch_size = n_frames, reference, batch_size
        self.probes = probes_of(n_frames, reference)
        #: The reference, unless it is blank.
        self.first = reference
        #: Of `plane`, so that products fit in float32 whatever the frames' own.
        self.unit = 1.0
        for frame in (reference, *self.probes, *_candidates(n_frames)):
            if spread := clean(read(frame), correlator.ground).spread:
                self.first, self.unit = frame, spread
                break
        self.probes = sorted({*self.probes, self.first})
        self.others = [probe for probe in self.probes if probe != self.first]
        self.images = {probe: Image(read(probe)[None]) for probe in self.probes}
        self._links: dict[tuple[int, int], Links] = {}
        # A symmetric outline fits when turned too, so only keypoints can tell the angle.
        may_turn = correlator.method != "features" and self.geometry.model != "translation"
        self.is_symmetric = may_turn and self.likeness_when_turned(180) > 0

    def clear_likeness(self, links: Links) -> float:
        """Three quarters of the usual likeness, or twice the usual unlikeness."""
        if self.is_symmetric and links["inliers"][links["status"] == AlignStatus.OK].any():
            return _NEARLY_ONE
        usual = usual_likeness(links)
        return min(max(0.75 * usual, 1 - 2 * (1 - usual)), BEYOND_DOUBT)

    def likeness_when_turned(self, degrees: float) -> float:
        """Of the first frame to itself, or 0 if the two do not match."""
        plane = clean(self.read(self.first), self.correlator.ground).plane
        turned = moved(plane, self.geometry.turn(np.radians(degrees)))
        (link,) = self.correlator.search(*(prepared(self.correlator, [p]) for p in (plane, turned)))
        return float(link["likeness"]) if link["status"] == AlignStatus.OK else 0.0

    def links_from(self, seed: int) -> Links:
        """To the other probes that are not blank."""
        links = self.between([(seed, probe) for probe in self.probes if probe != seed])
        return np.compress(links["status"] != AlignStatus.NO_FEATURES, links)

    def near_links(self) -> Links:
        """From each probe to a frame beside it."""
        return self.between([(k, _neighbour(k, self._n_frames)) for k in self.probes])

    def near_and_far(self) -> list[int]:
        """The first frame, the probes, and some nearer ones for a sample that drifts fast."""
        nearest = sorted(_candidates(self._n_frames), key=lambda frame: abs(frame - self.first))
        others = {*self.probes, *(nearest[k] for k in _NEAR_RANKS if k < len(nearest))}
        return [self.first, *sorted(others - {self.first})]

    def samples(self, wanted: int) -> list[int]:
        """The probes, and about `wanted` frames spread over the stack. Of a short one, all."""
        candidates = _candidates(self._n_frames)
        if len(candidates) > _ALL_SAMPLED:
            candidates = _evenly(candidates, wanted) if wanted > PROBES else []
        return sorted({*candidates, *self.probes})

    def between(self, pairs: Sequence[tuple[int, int]], clear: float | None = None) -> Links:
        """The links of (reference, frame) pairs. Each is found once."""
        if clear is None:
            clear = _NEARLY_ONE if self.is_symmetric else BEYOND_DOUBT
        wanted = sorted(set(pairs) - self._links.keys())
        for reference, group in groupby(wanted, key=lambda pair: pair[0]):
            ours = self.batch([reference])
            for frames in self.batches([frame for _, frame in group]):
                theirs = self.batch(frames)
                links = self.correlator.register(ours, theirs, clear_likeness=clear, bend=False)
                self._links |= {(reference, k): links[at : at + 1] for at, k in enumerate(frames)}
        return np.concatenate([unmoved(self.geometry, 0), *(self._links[pair] for pair in pairs)])

    def plane(self, frame: int, part: tuple[slice, ...] = ()) -> HostArray:
        """Cleaned, but all in one `unit`."""
        ground = self.correlator.ground
        plane, _, spread = clean(self.read(frame)[part], None if ground is None else ground[part])
        return plane * (spread / self.unit)

    def batch(self, frames: list[int]) -> Batch:
        """The probes keep their keypoints."""
        images, planes = self.correlator.prepare(np.stack([self.read(k) for k in frames]))
        kept = [self.images.get(k, image) for k, image in zip(frames, images, strict=True)]
        return Batch(kept, planes)

    def batches(self, items: list[int]) -> list[list[int]]:
        """Cut to the size that is registered at a time."""
        return [items[at : at + self._batch_size] for at in range(0, len(items), self._batch_size)]


def prepared(correlator: Correlator, means: list[HostArray]) -> Batch:
    """Planes to which neither mask nor pattern applies."""
    return correlator.prepare(np.stack(means), is_template=True)


def usual_likeness(links: Links) -> float:
    """The median of those that hold."""
    good = links["likeness"][links["status"] == AlignStatus.OK]
    return float(np.median(good)) if len(good) else 1.0


def _evenly(items: Sequence[int], count: int) -> list[int]:
    places = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(place)] for place in places]


def _candidates(n_frames: int) -> list[int]:
    return _evenly(range(n_frames), MOST_SAMPLES)


def _neighbour(frame: int, n_frames: int) -> int:
    return frame + 1 if frame + 1 < n_frames else max(frame - 1, 0)
