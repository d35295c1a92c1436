"""Look at a sample of a stack, to choose what its frames are compared with."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import combinations, groupby
from math import ceil, prod

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.correlation.correlator import BEYOND_DOUBT, Batch, Correlator, Image
from gpukernels.correlation.cpu_planes import clean, moved
from gpukernels.correlation.engine import SIGNIFICANT
from gpukernels.correlation.geometry import Geometry
from gpukernels.correlation.links import Links, after, copy_motion, inverse, unmoved
from gpukernels.correlation.pattern import find_layers
from gpukernels.correlation.template import Template
from gpukernels.correlation.verdict import is_still
from gpukernels.device.arrays import HostArray
from gpukernels.sift import AlignStatus

#: Frames that are compared in pairs besides the reference, and the most in a template.
PROBES, MOST_SAMPLES = 8, 200
_ALL_SAMPLED = 16
# With this many samples for each unit of noise over signal, the template's noise hardly counts.
_SAMPLES_PER_NOISE = 24
_AMPLE_SCORE = 12.0
_REFERENCE_AS_SEED = 0.8
_FEWEST_LOST, _FEWEST_TO_SHOW_STILLNESS = 2, 4
_ODD_DEGREES = 37
_NEAR_RANKS = (1, 3, 7, 14)
_LITTLE_NOISE, _NEARLY_ONE = 0.75, 0.998
_PASSES, _BENDING_PASSES = 2, 3
# Three templates of three planes each, and the planes of a frame on its way into one.
_TEMPLATE_PLANES = 3 * 3 + 6
_PLANES_BESIDE_LAYERS = 10
_COPIES_OF_THE_LINKS = 6


class Scene(IntEnum):
    """What a stack shows that changes how it is registered."""

    #: Nothing that is known to matter.
    PLAIN = 0
    #: All stays put but small things.
    STILL = 1
    #: A fixed pattern that has been separated from the sample.
    PATTERNED = 2
    #: One that could not be, so that no motion can be trusted.
    TWO_MOTIONS = 3
    #: The sample looks the same at any angle, so no turn can be found.
    ROUND = 4


@dataclass
class Survey:
    """What was learnt of a stack.

    Attributes
    ----------
    is_chain
        Frames are like their neighbours only.
    scene, pattern
        The kind of scene, and the pattern that is to be taken off the frames if there is one.
    clear_likeness
        For `Correlator.register`.
    """

    is_chain: bool
    scene: Scene
    clear_likeness: float
    pattern: HostArray | None = None
    templates: "Templates | None" = None


@dataclass
class Templates:
    """What frames are registered to, unless they form a chain.

    Attributes
    ----------
    seed, rigid
        The frame that is most like the others, and the template in its coordinates.
    origin, to_seed
        The frame that fixes the coordinates, and the link that leads from it to `rigid`.
    bent, to_bent
        The template that fields are found against, and the link from the origin to it.
    image
        The template in the origin's coordinates and the seed's units.
    samples, links
        The frames that were tried for the template, and the links from the origin to them.
    """

    seed: int
    rigid: HostArray
    origin: int
    to_seed: Links
    bent: HostArray
    to_bent: Links
    image: HostArray
    samples: HostArray
    links: Links


def survey_bytes(geometry: Geometry, n_frames: int, batch_size: int) -> int:
    """The most that `survey` needs on the host, besides frames, keypoints and its correlator."""
    layers = min(PROBES + 1 + len(_NEAR_RANKS), n_frames) + _PLANES_BESIDE_LAYERS
    templates = 2 * batch_size + _TEMPLATE_PLANES  # A batch of means is held twice.
    planes = min(PROBES + 1, n_frames) + max(layers, templates)  # A probe keeps one for its spots.
    links = _COPIES_OF_THE_LINKS * min(MOST_SAMPLES, n_frames) + PROBES**2
    return planes * np.float32().nbytes * prod(geometry.shape) + links * unmoved(geometry).nbytes


def frames_surveyed(n_frames: int, reference: int) -> list[int]:
    """All that `survey` may read."""
    frames = (reference, *_candidates(n_frames))
    return sorted({*frames, *(_neighbour(frame, n_frames) for frame in frames)})


def survey(
    correlator: Correlator,
    read: Callable[[int], HostArray],
    n_frames: int,
    reference: int = 0,
    *,
    choose: bool = True,
    batch_size: int = 1,
) -> Survey:
    """Choose between a chain and a template, and build the template.

    Parameters
    ----------
    read
        Gives a frame. It is asked for each several times.
    reference
        The frame that fixes the coordinates, unless it matches no other.
    choose
        False only looks for two motions and for the usual likeness.
    """
    surveyor = _Surveyor(correlator, read, n_frames, reference, batch_size)
    scene, pattern = surveyor.look_for_layers()
    if scene in (Scene.PLAIN, Scene.STILL) and surveyor.has_no_angle():
        scene = Scene.ROUND
    if scene in (Scene.STILL, Scene.PATTERNED, Scene.ROUND):
        allow_for(correlator, scene, pattern)
        surveyor = _Surveyor(correlator, read, n_frames, reference, batch_size)
    seed, is_chain = surveyor.choose_seed() if choose else (surveyor.first, False)
    links = surveyor.links_from(seed)
    if is_chain or not choose:
        links = np.concatenate([links, surveyor.near_links()])
    found = Survey(is_chain, scene, surveyor.clear_likeness(links), pattern)
    if choose and not is_chain:
        found.templates = surveyor.build(seed)
        found.clear_likeness = surveyor.clear_likeness(found.templates.links)
    return found


def allow_for(correlator: Correlator, scene: Scene, pattern: HostArray | None) -> None:
    """Tell a correlator what a survey has found. `survey` does so with its own."""
    correlator.is_scene_still = scene == Scene.STILL
    if scene == Scene.ROUND:
        correlator.stop_turning()
    if pattern is not None:
        correlator.take_off(pattern)


def template_registrar(
    correlator: Correlator, templates: Templates, seed: HostArray, clear_likeness: float
) -> Callable[[Batch], Links]:
    """A function that gives the links from the origin to frames that are no samples.

    Keypoints are matched with the pixels of the `seed`.
    """
    geometry = correlator.geometry
    rigid = Batch([Image(seed[None])], _prepared(correlator, [templates.rigid]).planes)
    bent = _prepared(correlator, [templates.bent]) if geometry.patch else None

    def register(frames: Batch) -> Links:
        links = correlator.register(rigid, frames, clear_likeness=clear_likeness, bend=False)
        links = after(geometry, links, templates.to_seed)
        if bent is not None:
            correlator.bend(bent, frames, links)
            links = after(geometry, links, templates.to_bent)
        return links

    return register


class _Surveyor:
    def __init__(
        self,
        correlator: Correlator,
        read: Callable[[int], HostArray],
        n_frames: int,
        reference: int,
        batch_size: int,
    ) -> None:
        self._correlator, self._geometry, self._read = correlator, correlator.geometry, read
        self._n_frames, self._reference, self._batch_size = n_frames, reference, batch_size
        self._probes = _probes(n_frames, reference)
        #: The reference, unless it is blank.
        self.first = reference
        for frame in (reference, *self._probes, *_candidates(n_frames)):
            if clean(read(frame), correlator.ground).spread:
                self.first = frame
                break
        self._probes = sorted({*self._probes, self.first})
        self._images = {probe: Image(read(probe)[None]) for probe in self._probes}
        self._links: dict[tuple[int, int], Links] = {}
        # A symmetric outline fits when turned too, so only keypoints can tell the angle.
        may_turn = correlator.method != "features" and self._geometry.model != "translation"
        self._is_symmetric = may_turn and self._likeness_when_turned(180) > 0

    def clear_likeness(self, links: Links) -> float:
        """Three quarters of the usual likeness, or twice the usual unlikeness."""
        if self._is_symmetric and links["inliers"][links["status"] == AlignStatus.OK].any():
            return _NEARLY_ONE
        usual = _usual_likeness(links)
        return min(max(0.75 * usual, 1 - 2 * (1 - usual)), BEYOND_DOUBT)

    def has_no_angle(self) -> bool:
        """Whether a rigid fit's reference is as like itself turned as it is like other frames."""
        if not (self._is_symmetric and self._geometry.model == "rigid"):
            return False
        usual = _usual_likeness(self.links_from(self.first))
        return self._likeness_when_turned(_ODD_DEGREES) >= max(0.85 * usual, 1.25 * usual - 0.26)

    def _likeness_when_turned(self, degrees: float) -> float:
        """Of the first frame to itself, or 0 if the two do not match."""
        plane = clean(self._read(self.first), self._correlator.ground).plane
        turned = moved(plane, self._geometry.turn(np.radians(degrees)))
        (link,) = self._correlator.search(
            *(_prepared(self._correlator, [p]) for p in (plane, turned))
        )
        return float(link["likeness"]) if link["status"] == AlignStatus.OK else 0.0

    def links_from(self, seed: int) -> Links:
        """To the other probes that are not blank."""
        links = self._between([(seed, probe) for probe in self._probes if probe != seed])
        return np.compress(links["status"] != AlignStatus.NO_FEATURES, links)

    def near_links(self) -> Links:
        """From each probe to a frame beside it."""
        return self._between([(k, _neighbour(k, self._n_frames)) for k in self._probes])

    def look_for_layers(self) -> tuple[Scene, HostArray | None]:
        """Where most probes seem still or are in doubt, find out whether a sample moves."""
        first = self.first
        links = self.links_from(first)
        matched = links[links["score"] >= SIGNIFICANT]
        stays = is_still(self._geometry, matched["matrix"])
        in_doubt = np.count_nonzero(stays | (matched["status"] != AlignStatus.OK))
        if 2 * in_doubt < max(len(links), 1):
            return Scene.PLAIN, None
        # A sample that drifts fast is out of sight by the next probe.
        nearest = sorted(_candidates(self._n_frames), key=lambda frame: abs(frame - first))
        others = {*self._probes, *(nearest[k] for k in _NEAR_RANKS if k < len(nearest))} - {first}
        layers = find_layers(self._correlator, map(self._read, (first, *sorted(others))))
        # Keypoints are found on the frames as they are.
        if layers.pattern is not None and self._correlator.method != "features":
            return Scene.PATTERNED, layers.pattern
        is_disturbed = (links["status"] != AlignStatus.OK).any() or layers.pattern is not None
        if layers.has_moving_sample and is_disturbed:
            return Scene.TWO_MOTIONS, None
        is_at_rest = 2 * stays.sum() >= len(links) >= _FEWEST_TO_SHOW_STILLNESS
        return Scene.STILL if is_at_rest else Scene.PLAIN, None

    def choose_seed(self) -> tuple[int, bool]:
        """The probe that is most like the others, and whether a chain would serve better."""
        first, probes = self.first, self._probes
        scores = _merits(self.links_from(first))
        if not len(scores) or (scores.min() > SIGNIFICANT and np.median(scores) >= _AMPLE_SCORE):
            return first, False

        pairs = [(b, a) if b == first else (a, b) for a, b in combinations(probes, 2)]
        table = np.zeros((len(probes),) * 2)
        table[np.triu_indices(len(probes), 1)] = _merits(self._between(pairs))
        table += table.T
        totals = np.where(table > SIGNIFICANT, table, 0).sum(axis=1)
        # Bounds that were given are meant from the reference.
        is_bounded = (self._geometry.max_shift, self._geometry.max_rotation) != (None, None)
        least = 0 if is_bounded else _REFERENCE_AS_SEED * totals.max()
        seed = probes.index(first)
        if totals.any() and totals[seed] <= least:
            seed = int(totals.argmax())

        near, half = _merits(self.near_links()), ceil_div(len(probes), 2)
        far = np.diagonal(table, half)
        if not (near.any() and far.any()):  # Blank frames score 0.
            return probes[seed], bool((near > SIGNIFICANT).any())
        usual_near, usual_far = np.median(near[near > 0]), np.median(far[far > 0])
        fades = usual_far < min(usual_near / 2, _AMPLE_SCORE)
        fades |= usual_far <= SIGNIFICANT and usual_near >= 1.5 * SIGNIFICANT
        is_lost = (near >= 1.5 * SIGNIFICANT) & (table[seed] <= SIGNIFICANT)
        is_lost[seed] = False
        has_lost = is_lost.sum() >= _FEWEST_LOST
        return probes[seed], bool(usual_near > SIGNIFICANT and (fades or has_lost))

    def build(self, seed: int) -> Templates:
        """Align the samples to the seed, and then to the mean of the others."""
        geometry, probed = self._geometry, self.links_from(seed)
        likeness = _usual_likeness(probed)
        wanted = ceil(_SAMPLES_PER_NOISE * (1 - likeness) / likeness)
        samples = self._samples(wanted)
        links = self._between([(seed, k) for k in samples], self.clear_likeness(probed))
        at_seed = samples.index(seed)
        if links["status"][at_seed] != AlignStatus.NO_FEATURES:
            links["status"][at_seed] = AlignStatus.OK
        links["matrix"][at_seed] = np.eye(3)
        rigid = self._averaged([seed], links[at_seed : at_seed + 1], 0)
        # Without much noise a mean gains nothing, and it smears whatever moves by itself.
        if likeness < _LITTLE_NOISE:
            for _ in range(_PASSES):
                rigid = self._averaged(samples, links, at_seed)
                links = self._realigned(samples, links, rigid, at_seed)

        good = [k for k, status in zip(samples, links["status"], strict=True) if status == 0]
        origin = self._reference if self._reference in good or not good else good[0]
        own = np.s_[samples.index(origin) : samples.index(origin) + 1]
        to_seed = inverse(geometry, links[own]) if good else unmoved(geometry)
        links, bent, to_bent = after(geometry, links, to_seed), np.empty(0), unmoved(geometry)
        if geometry.patch:
            for _ in range(_BENDING_PASSES):
                template = self._averaged(samples, links, at_seed)
                links, bent = self._bent(samples, links, template), template.mean()
            to_bent = inverse(geometry, links[own])
            links = after(geometry, links, to_bent)
        copy_motion(unmoved(geometry), links[own])
        image = self._averaged(samples, links, at_seed).image()
        return Templates(
            seed, rigid.mean(), origin, to_seed, bent, to_bent, image, np.array(samples), links
        )

    def _samples(self, wanted: int) -> list[int]:
        candidates = _candidates(self._n_frames)
        if len(candidates) > _ALL_SAMPLED:
            candidates = _evenly(candidates, wanted) if wanted > PROBES else []
        return sorted({*candidates, *self._probes})

    def _averaged(self, samples: list[int], links: Links, at_seed: int) -> Template:
        guide = self._read(samples[at_seed]), links[at_seed : at_seed + 1]
        template = Template(self._geometry, self._correlator.ground, *guide)
        for at in np.flatnonzero(links["status"] == AlignStatus.OK):
            template.add(self._read(samples[at]), links[at : at + 1])
        return template

    def _with_the_others(
        self, samples: list[int], links: Links, template: Template
    ) -> Iterator[tuple[list[int], Batch, Batch]]:
        """Batches of the template's members: their places, the mean without each, and they."""
        members = np.flatnonzero(links["status"] == AlignStatus.OK).tolist()
        for places in self._batches(members if len(members) > 1 else []):
            means = [template.without(self._read(samples[k]), links[k : k + 1]) for k in places]
            frames = self._batch([samples[k] for k in places])
            yield places, _prepared(self._correlator, means), frames

    def _realigned(
        self, samples: list[int], links: Links, template: Template, at_seed: int
    ) -> Links:
        """Members start from where they are. The rest may match now that there is less noise."""
        better = links.copy()
        for places, means, frames in self._with_the_others(samples, links, template):
            found = self._correlator.refine(means, frames, links["matrix"][places])
            for name in ("matches", "inliers", "rms"):
                found[name] = links[name][places]
            # Keypoints may have vouched for a frame too small to score, and all did for the seed.
            is_vouched = (found["status"] == AlignStatus.NO_MATCH) & (found["inliers"] > 0)
            is_vouched &= links["score"][places] < SIGNIFICANT
            is_vouched |= np.equal(places, at_seed)
            found["status"][is_vouched], found["polished"][is_vouched] = AlignStatus.OK, True
            if self._correlator.is_scene_still:  # A smeared cell must not draw a frame away.
                found = np.where(is_still(self._geometry, found["matrix"]), found, links[places])
            better[places] = found
        rest = np.flatnonzero(links["status"] > AlignStatus.NO_FEATURES).tolist()
        if rest and np.count_nonzero(links["status"] == AlignStatus.OK) > 1:
            planes = _prepared(self._correlator, [template.mean()]).planes
            mean = Batch([self._images[samples[at_seed]]], planes)
            for places in self._batches(rest):
                frames = self._batch([samples[k] for k in places])
                better[places] = self._correlator.register(
                    mean, frames, clear_likeness=self.clear_likeness(better), bend=False
                )
        return better

    def _bent(self, samples: list[int], links: Links, template: Template) -> Links:
        better = links.copy()
        for places, means, frames in self._with_the_others(samples, links, template):
            found = links[places]
            self._correlator.bend(means, frames, found)
            # Each moves towards the others while they move towards it.
            share = 1 / np.count_nonzero(links["status"] == AlignStatus.OK)
            found["field"] += share * (links["field"][places] - found["field"])
            better[places] = found
        return better

    def _between(self, pairs: Sequence[tuple[int, int]], clear: float | None = None) -> Links:
        """The links of (reference, frame) pairs. Each is found once."""
        if clear is None:
            clear = _NEARLY_ONE if self._is_symmetric else BEYOND_DOUBT
        wanted = sorted(set(pairs) - self._links.keys())
        for reference, group in groupby(wanted, key=lambda pair: pair[0]):
            ours = self._batch([reference])
            for frames in self._batches([frame for _, frame in group]):
                theirs = self._batch(frames)
                links = self._correlator.register(ours, theirs, clear_likeness=clear, bend=False)
                self._links |= {(reference, k): links[at : at + 1] for at, k in enumerate(frames)}
        return np.concatenate([unmoved(self._geometry, 0), *(self._links[pair] for pair in pairs)])

    def _batch(self, frames: list[int]) -> Batch:
        """The probes keep their keypoints."""
        images, planes = self._correlator.prepare(np.stack([self._read(k) for k in frames]))
        kept = [self._images.get(k, image) for k, image in zip(frames, images, strict=True)]
        return Batch(kept, planes)

    def _batches(self, items: list[int]) -> list[list[int]]:
        return [items[at : at + self._batch_size] for at in range(0, len(items), self._batch_size)]


def _prepared(correlator: Correlator, means: list[HostArray]) -> Batch:
    return correlator.prepare(np.stack(means), is_template=True)


def _merits(links: Links) -> HostArray:
    """The scores, with those of flagged frames cut off at the pass mark."""
    holds = links["status"] == AlignStatus.OK
    passed = np.maximum(links["score"], SIGNIFICANT + 0.01)
    return np.asarray(np.where(holds, passed, np.minimum(links["score"], SIGNIFICANT)))


def _usual_likeness(links: Links) -> float:
    good = links["likeness"][links["status"] == AlignStatus.OK]
    return float(np.median(good)) if len(good) else 1.0


def _evenly(items: Sequence[int], count: int) -> list[int]:
    places = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(place)] for place in places]


def _candidates(n_frames: int) -> list[int]:
    return _evenly(range(n_frames), MOST_SAMPLES)


def _probes(n_frames: int, reference: int) -> list[int]:
    return sorted({*_evenly(_candidates(n_frames), PROBES), reference})


def _neighbour(frame: int, n_frames: int) -> int:
    return frame + 1 if frame + 1 < n_frames else max(frame - 1, 0)
