"""Build the template from a sample of the frames, and register the others to it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np

from gpukernels.correlation.correlator import Batch, Correlator, Image
from gpukernels.correlation.engine import SIGNIFICANT
from gpukernels.correlation.links import Links, after, copy_motion, inverse, unmoved
from gpukernels.correlation.sampling import Sampler, prepared, usual_likeness
from gpukernels.correlation.template import Template
from gpukernels.correlation.verdict import is_still
from gpukernels.device.arrays import HostArray
from gpukernels.sift import AlignStatus

# With this many samples for each unit of noise over signal, the template's noise hardly counts.
_SAMPLES_PER_NOISE = 24
_LITTLE_NOISE = 0.75
_PASSES, _BENDING_PASSES = 2, 3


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


def build_templates(sampler: Sampler, seed: int) -> Templates:
    """Align the samples to the seed, and then to the mean of the others."""
    geometry, probed = sampler.geometry, sampler.links_from(seed)
    likeness = usual_likeness(probed)
    wanted = ceil(_SAMPLES_PER_NOISE * (1 - likeness) / likeness)
    samples = sampler.samples(wanted)
    links = sampler.between([(seed, k) for k in samples], sampler.clear_likeness(probed))
    at_seed = samples.index(seed)
    if links["status"][at_seed] != AlignStatus.NO_FEATURES:
        links["status"][at_seed] = AlignStatus.OK
    links["matrix"][at_seed] = np.eye(3)
    rigid = _averaged(sampler, [seed], links[at_seed : at_seed + 1], 0)
    # Without much noise a mean gains nothing, and it smears whatever moves by itself.
    if likeness < _LITTLE_NOISE:
        for _ in range(_PASSES):
            rigid = _averaged(sampler, samples, links, at_seed)
            links = _realigned(sampler, samples, links, rigid, at_seed)

    good = [k for k, status in zip(samples, links["status"], strict=True) if status == 0]
    origin = sampler.reference if sampler.reference in good or not good else good[0]
    own = np.s_[samples.index(origin) : samples.index(origin) + 1]
    to_seed = inverse(geometry, links[own]) if good else unmoved(geometry)
    links, bent, to_bent = after(geometry, links, to_seed), np.empty(0), unmoved(geometry)
    if geometry.patch:
        for _ in range(_BENDING_PASSES):
            template = _averaged(sampler, samples, links, at_seed)
            links, bent = _bent(sampler, samples, links, template), template.mean()
        to_bent = inverse(geometry, links[own])
        links = after(geometry, links, to_bent)
    copy_motion(unmoved(geometry), links[own])
    image = _averaged(sampler, samples, links, at_seed).image()
    return Templates(
        seed, rigid.mean(), origin, to_seed, bent, to_bent, image, np.array(samples), links
    )


def template_registrar(
    correlator: Correlator, templates: Templates, seed: HostArray, clear_likeness: float
) -> Callable[[Batch], Links]:
    """A function that gives the links from the origin to frames that are no samples.

    Keypoints are matched with the pixels of the `seed`.
    """
    geometry = correlator.geometry
    rigid = Batch([Image(seed[None])], prepared(correlator, [templates.rigid]).planes)
    bent = prepared(correlator, [templates.bent]) if geometry.patch else None

    def register(frames: Batch) -> Links:
        links = correlator.register(rigid, frames, clear_likeness=clear_likeness, bend=False)
        links = after(geometry, links, templates.to_seed)
        if bent is not None:
            correlator.bend(bent, frames, links)
            links = after(geometry, links, templates.to_bent)
        return links

    return register


def _averaged(sampler: Sampler, samples: list[int], links: Links, at_seed: int) -> Template:
    guide = sampler.read(samples[at_seed]), links[at_seed : at_seed + 1]
    template = Template(sampler.geometry, sampler.correlator.ground, *guide)
    for at in np.flatnonzero(links["status"] == AlignStatus.OK):
        template.add(sampler.read(samples[at]), links[at : at + 1])
    return template


def _with_the_others(
    sampler: Sampler, samples: list[int], links: Links, template: Template
) -> Iterator[tuple[list[int], Batch, Batch]]:
    """Batches of the template's members: their places, the mean without each, and they."""
    members = np.flatnonzero(links["status"] == AlignStatus.OK).tolist()
    for places in sampler.batches(members if len(members) > 1 else []):
        means = [template.without(sampler.read(samples[k]), links[k : k + 1]) for k in places]
        frames = sampler.batch([samples[k] for k in places])
        yield places, prepared(sampler.correlator, means), frames


def _realigned(
    sampler: Sampler, samples: list[int], links: Links, template: Template, at_seed: int
) -> Links:
    """Members start from where they are. The rest may match now that there is less noise."""
    better = links.copy()
    for places, means, frames in _with_the_others(sampler, samples, links, template):
        found = sampler.correlator.refine(means, frames, links["matrix"][places])
        for name in ("matches", "inliers", "rms"):
            found[name] = links[name][places]
        # Keypoints may have vouched for a frame too small to score, and all did for the seed.
        is_vouched = (found["status"] == AlignStatus.NO_MATCH) & (found["inliers"] > 0)
        is_vouched &= links["score"][places] < SIGNIFICANT
        is_vouched |= np.equal(places, at_seed)
        found["status"][is_vouched], found["polished"][is_vouched] = AlignStatus.OK, True
        if sampler.correlator.is_scene_still:  # A smeared cell must not draw a frame away.
            found = np.where(is_still(sampler.geometry, found["matrix"]), found, links[places])
        better[places] = found
    rest = np.flatnonzero(links["status"] > AlignStatus.NO_FEATURES).tolist()
    if rest and np.count_nonzero(links["status"] == AlignStatus.OK) > 1:
        planes = prepared(sampler.correlator, [template.mean()]).planes
        mean = Batch([sampler.images[samples[at_seed]]], planes)
        for places in sampler.batches(rest):
            frames = sampler.batch([samples[k] for k in places])
            better[places] = sampler.correlator.register(
                mean, frames, clear_likeness=sampler.clear_likeness(better), bend=False
            )
    return better


def _bent(sampler: Sampler, samples: list[int], links: Links, template: Template) -> Links:
    better = links.copy()
    for places, means, frames in _with_the_others(sampler, samples, links, template):
        found = links[places]
        sampler.correlator.bend(means, frames, found)
        # Each moves towards the others while they move towards it.
        share = 1 / np.count_nonzero(links["status"] == AlignStatus.OK)
        found["field"] += share * (links["field"][places] - found["field"])
        better[places] = found
    return better
