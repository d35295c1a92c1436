"""Look at a sample of a stack, to choose what its frames are compared with."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from itertools import combinations
from math import prod

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.correlation.binned import binned
from gpukernels.correlation.building import Templates, build_templates
from gpukernels.correlation.correlator import Correlator
from gpukernels.correlation.cpu_planes import moved, whitened
from gpukernels.correlation.dust import find_dust
from gpukernels.correlation.engine import SIGNIFICANT
from gpukernels.correlation.geometry import Geometry
from gpukernels.correlation.grain import find_grain
from gpukernels.correlation.links import Links, unmoved
from gpukernels.correlation.pattern import find_layers
from gpukernels.correlation.pull import find_pull
from gpukernels.correlation.sampling import (
    MOST_NEAR_AND_FAR,
    MOST_SAMPLES,
    PROBES,
    Sampler,
    usual_likeness,
)
from gpukernels.correlation.verdict import is_still
from gpukernels.device.arrays import HostArray
from gpukernels.sift import AlignStatus

_AMPLE_SCORE = 12.0
_REFERENCE_AS_SEED = 0.8
_FEWEST_LOST, _FEWEST_TO_SHOW_STILLNESS = 2, 4
_ODD_DEGREES = 37
_SMOOTH_LIKENESS = 0.45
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
    #: A still scene in which something is seen to move, so that either might be the sample.
    CRAWLING = 5


_WITHOUT_A_PATTERN = (Scene.PLAIN, Scene.STILL, Scene.CRAWLING)


@dataclass
class Survey:
    """What was learnt of a stack.

    Attributes
    ----------
    is_chain
        Frames are like their neighbours only.
    scene, pattern
        The kind of scene, and the pattern that is to be taken off the frames if there is one.
    is_smooth
        See `Geometry`.
    clear_likeness
        For `Correlator.register`.
    """

    is_chain: bool
    scene: Scene
    is_smooth: bool
    clear_likeness: float
    pattern: HostArray | None = None
    templates: Templates | None = None


def survey_bytes(geometry: Geometry, n_frames: int, batch_size: int) -> int:
    """The most that `survey` needs on the host, besides frames, keypoints and its correlator."""
    layers = min(MOST_NEAR_AND_FAR, n_frames) + _PLANES_BESIDE_LAYERS
    templates = 2 * batch_size + _TEMPLATE_PLANES  # A batch of means is held twice.
    planes = min(PROBES + 1, n_frames) + max(layers, templates)  # A probe keeps one for its spots.
    links = _COPIES_OF_THE_LINKS * min(MOST_SAMPLES, n_frames) + PROBES**2
    return planes * np.float32().nbytes * prod(geometry.shape) + links * unmoved(geometry).nbytes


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
    sampler = Sampler(correlator, read, n_frames, reference, batch_size)
    # Keypoints are found on the frames as they are.
    if (grain := None if correlator.method == "features" else find_grain(sampler)) is not None:
        grain *= sampler.unit
        correlator.take_off(grain)
        sampler = Sampler(correlator, read, n_frames, reference, batch_size)
    scene, pattern = _look_for_layers(sampler)
    if scene in _WITHOUT_A_PATTERN and _has_no_angle(sampler):
        scene = Scene.ROUND
    is_smooth = _is_smooth(sampler)
    if is_smooth or scene not in (Scene.PLAIN, Scene.TWO_MOTIONS):
        allow_for(correlator, scene, pattern, is_smooth)
        sampler = Sampler(correlator, read, n_frames, reference, batch_size)
    if grain is not None:
        pattern = grain if pattern is None else grain + pattern
        scene = Scene.PATTERNED if scene in _WITHOUT_A_PATTERN else scene
    seed, is_chain = _choose_seed(sampler) if choose else (sampler.first, False)
    links = sampler.links_from(seed)
    if is_chain or not choose:
        links = np.concatenate([links, sampler.near_links()])
    found = Survey(is_chain, scene, is_smooth, sampler.clear_likeness(links), pattern)
    if choose and not is_chain:
        found.templates = build_templates(sampler, seed)
        found.clear_likeness = sampler.clear_likeness(found.templates.links)
    return found


def allow_for(
    correlator: Correlator, scene: Scene, pattern: HostArray | None, is_smooth: bool
) -> None:
    """Tell a correlator what a survey has found. `survey` does so with its own."""
    correlator.is_scene_still = scene in (Scene.STILL, Scene.CRAWLING)
    if scene == Scene.ROUND:
        correlator.stop_turning()
    if is_smooth:
        correlator.start_coarser()
    if pattern is not None:
        correlator.take_off(pattern)


def _is_smooth(sampler: Sampler) -> bool:
    """Whether frames are far more alike one level above the search than at it."""
    level, others = sampler.geometry.search_level, sampler.others
    links = sampler.between([(sampler.first, probe) for probe in others])
    if not others or level == sampler.geometry.coarsest_level:
        return False
    best = int(links["score"].argmax())
    if links["likeness"][best] > _SMOOTH_LIKENESS or links["score"][best] < SIGNIFICANT:
        return False
    pair = sampler.plane(sampler.first), moved(sampler.plane(others[best]), links["matrix"][best])
    fine, coarse = (
        np.multiply(*(whitened(binned(plane, k)) for plane in pair)).mean()
        for k in (level, level + 1)
    )
    return bool(fine < _SMOOTH_LIKENESS * coarse)


def _has_no_angle(sampler: Sampler) -> bool:
    """Whether a rigid fit's reference is as like itself turned as it is like other frames."""
    if not (sampler.is_symmetric and sampler.geometry.model == "rigid"):
        return False
    usual = usual_likeness(sampler.links_from(sampler.first))
    return sampler.likeness_when_turned(_ODD_DEGREES) >= max(0.85 * usual, 1.25 * usual - 0.26)


def _look_for_layers(sampler: Sampler) -> tuple[Scene, HostArray | None]:
    """Of the three searches, that for dust gives the most exact pattern, and misses most."""
    links, dust = sampler.links_from(sampler.first), find_dust(sampler)
    matched = links[links["score"] >= SIGNIFICANT]
    stays = is_still(sampler.geometry, matched["matrix"])
    in_doubt = np.count_nonzero(stays | (matched["status"] != AlignStatus.OK))
    seems_still, layers = 2 * int(stays.sum()) >= len(links), dust
    # A still layer may hide the sample's motion, so that most probes seem still or in doubt.
    if layers.pattern is None and 2 * in_doubt >= max(len(links), 1):
        layers = find_layers(sampler.correlator, map(sampler.plane, sampler.near_and_far()))
        is_disturbed = layers.has_moving_sample and (links["status"] != AlignStatus.OK).any()
        if layers.pattern is None and is_disturbed:
            return Scene.TWO_MOTIONS, None
        # Keypoints are found on the frames as they are.
        if layers.pattern is not None and sampler.correlator.method == "features":
            return Scene.TWO_MOTIONS, None
    # Or it may only hold that motion back.
    if layers.pattern is None:
        layers = find_pull(sampler, seems_still)
    if layers.pattern is not None:
        return Scene.PATTERNED, layers.pattern * sampler.unit
    # A fit that is drawn off the still layer follows neither.
    if layers.has_moving_sample or dust.has_moving_sample or (dust.has_crawler and not seems_still):
        return Scene.TWO_MOTIONS, None
    if dust.has_crawler:
        return Scene.CRAWLING, None
    is_at_rest = seems_still and len(links) >= _FEWEST_TO_SHOW_STILLNESS
    return Scene.STILL if is_at_rest else Scene.PLAIN, None


def _choose_seed(sampler: Sampler) -> tuple[int, bool]:
    """The probe that is most like the others, and whether a chain would serve better."""
    first, probes = sampler.first, sampler.probes
    scores = _merits(sampler.links_from(first))
    if not len(scores) or (scores.min() > SIGNIFICANT and np.median(scores) >= _AMPLE_SCORE):
        return first, False

    pairs = [(b, a) if b == first else (a, b) for a, b in combinations(probes, 2)]
    table = np.zeros((len(probes),) * 2)
    table[np.triu_indices(len(probes), 1)] = _merits(sampler.between(pairs))
    table += table.T
    totals = np.where(table > SIGNIFICANT, table, 0).sum(axis=1)
    # Bounds that were given are meant from the reference.
    is_bounded = (sampler.geometry.max_shift, sampler.geometry.max_rotation) != (None, None)
    least = 0 if is_bounded else _REFERENCE_AS_SEED * totals.max()
    seed = probes.index(first)
    if totals.any() and totals[seed] <= least:
        seed = int(totals.argmax())

    near, half = _merits(sampler.near_links()), ceil_div(len(probes), 2)
    far = np.diagonal(table, half)
    if not (near.any() and far.any()):  # Blank frames score 0.
        return probes[seed], bool((near > SIGNIFICANT).any())
    usual_near, usual_far = np.median(near[near > 0]), np.median(far[far > 0])
    fades = usual_far < min(usual_near / 2, _AMPLE_SCORE)
    fades |= usual_far <= SIGNIFICANT and usual_near >= 1.5 * SIGNIFICANT
    is_lost = (near >= 1.5 * SIGNIFICANT) & (table[seed] <= SIGNIFICANT)
    is_lost[seed] = False
    has_lost = is_lost.sum() >= _FEWEST_LOST or is_lost[probes.index(first)]
    return probes[seed], bool(usual_near > SIGNIFICANT and (fades or has_lost))


def _merits(links: Links) -> HostArray:
    """The scores, with those of flagged frames cut off at the pass mark."""
    holds = links["status"] == AlignStatus.OK
    passed = np.maximum(links["score"], SIGNIFICANT + 0.01)
    return np.asarray(np.where(holds, passed, np.minimum(links["score"], SIGNIFICANT)))
