"""From an engine's figures to a score and a status.

The fit makes differences small. The score asks whether its answer stands out among all shifts. With
t and a the whitened reference and aligned frame, for shifts d of up to half the side:

    c(d) = sum t(p) a(p + d)        v(d) = sum t(p)^2 a(p + d)^2
    u = c / sqrt(v + 0.1 max v)     z = u / (1.4826 median |u|)

The score is the largest z within a sample of d = 0, over three binnings. Another peak of c, a
*rival*, can make the answer ambiguous. A bend is scored as its matrix is.
"""

import numpy as np
from numpy.typing import NDArray

from gpukernels.correlation.engine import LIKENESS, LOPSIDED, RIVAL, RIVAL_Z, SIGNIFICANT, Z
from gpukernels.correlation.geometry import DIRECTIONS, Floats, Geometry, drift
from gpukernels.correlation.links import Links, unmoved
from gpukernels.sift import AlignStatus

_CLOSE_RIVAL, _TWO_LAYERS = 0.7, 0.5
#: Among a few bright spots one or two always coincide, and leave the others unexplained.
NOTABLE_RIVAL, _PARTIAL_LIKENESS = 0.35, 0.75
# The highest peak that noise alone makes is seldom above this z.
_BEYOND_NOISE = 4.1
# What a fit to unrelated frames adds to z squared, for each number beyond a rigid motion's.
_GAIN_BY_CHANCE = 1.5
_STILL_PIXELS = 1.5
# z cannot pass the root of the number of independent samples, however alike two small frames are.
# Fisher's transform of their likeness can. It counts at a discount, and only so far.
_FISHER_DISCOUNT, _FISHER_MOST, _MOST_LIKENESS = 0.75, 9.0, 0.999


def judged(
    geometry: Geometry,
    matrices: Floats,
    figures: Floats,
    blank: NDArray[np.bool_],
    is_scene_still: bool,
) -> Links:
    """The links of these matrices. In a scene that is known to be still, a cell may crawl."""
    links = unmoved(geometry, len(matrices))
    likeness = figures[:, 0, LIKENESS].clip(1e-6, _MOST_LIKENESS)
    fisher = _FISHER_DISCOUNT * figures[:, 0, Z] * np.arctanh(likeness) / likeness
    links["matrix"], links["likeness"] = matrices, likeness
    z = np.maximum(figures[..., Z].max(axis=1), fisher.clip(0, _FISHER_MOST))
    further = max(len(DIRECTIONS[geometry.model]) - len(DIRECTIONS["rigid"]), 0)
    links["score"] = np.sqrt((z * z - _GAIN_BY_CHANCE * further).clip(0))

    best = figures[np.arange(len(figures)), figures[..., Z].argmax(axis=1)]
    is_beaten = (figures[..., RIVAL] > 1) & (figures[..., RIVAL_Z] > SIGNIFICANT)
    links["rival"] = np.where(best[:, RIVAL_Z] > _BEYOND_NOISE, best[:, RIVAL], 0)
    # Noise makes a smooth sample unlike itself at the finer levels.
    alike = np.where(figures[..., Z] >= SIGNIFICANT, figures[..., LIKENESS], 0).max(axis=1)
    is_whole = np.maximum(alike, best[:, LIKENESS]) >= _PARTIAL_LIKENESS
    is_partial = (links["rival"] >= NOTABLE_RIVAL) & ~is_whole
    stays = is_still(geometry, matrices)
    has_two_layers = stays & (figures[..., LOPSIDED].max(axis=1) >= _TWO_LAYERS)
    is_in_doubt = is_beaten.any(axis=1) | is_partial
    if is_scene_still:
        has_two_layers, is_in_doubt = has_two_layers & ~stays, is_in_doubt & ~stays
    causes = {
        AlignStatus.NO_FEATURES: blank,
        AlignStatus.NO_MATCH: (links["score"] < SIGNIFICANT) | ~within_bounds(geometry, matrices),
        AlignStatus.TWO_MOTIONS: has_two_layers,
        AlignStatus.AMBIGUOUS: (best[:, RIVAL] >= _CLOSE_RIVAL) | is_in_doubt,
    }
    links["status"] = np.select(list(causes.values()), list(causes), AlignStatus.OK)
    return links


def is_still(geometry: Geometry, matrices: Floats) -> NDArray[np.bool_]:
    """Whether each has hardly moved."""
    x, y, degrees = drift(matrices, geometry.shape)
    turn = np.radians(np.abs(degrees)) * min(geometry.shape) / 2
    return np.asarray(
        np.maximum(np.hypot(x, y), turn) < _STILL_PIXELS * 2 ** geometry.score_levels[0]
    )


def within_bounds(geometry: Geometry, matrices: Floats) -> NDArray[np.bool_]:
    """Whether each keeps to the bounds that were given, to within a step of the search."""
    x, y, degrees = np.abs(drift(matrices, geometry.shape))
    inside, level = np.ones(len(matrices), bool), geometry.search_level
    if geometry.max_shift is not None:
        inside &= np.maximum(x, y) <= geometry.max_shift + 2**level
    if geometry.max_rotation is not None:
        inside &= np.radians(degrees - geometry.max_rotation) <= geometry.radians_apart(level)
    return inside
