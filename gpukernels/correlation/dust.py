"""Find a fixed pattern of any scale, such as dust, by fitting two layers to a few binned frames.

Two layers also fit a sample that zooms, blurs or changes its shape. So they count only if plain
shifts confirm them in some rings of frequencies, or if they fit far better than one layer that
changes. This is done on the host.
"""

import numpy as np

from gpukernels.correlation.binned import binned
from gpukernels.correlation.cpu_planes import moved
from gpukernels.correlation.engine import SIGNIFICANT
from gpukernels.correlation.geometry import Floats, drift, on_level, translation
from gpukernels.correlation.layer_spectra import Spectra, TwoLayers, fit_two_layers, power
from gpukernels.correlation.pattern import FEWEST_IN_A_PATTERN, Layers
from gpukernels.correlation.pull import separated
from gpukernels.correlation.sampling import PROBES, Sampler
from gpukernels.correlation.verdict import is_still
from gpukernels.device.arrays import HostArray
from gpukernels.sift import AlignStatus

_SMALLEST_SIDE = 48
# As root mean squares. Binned planes cannot show less than the second.
_HARMLESS_PIXELS, _HARMLESS_BINNED_PIXELS = 0.25, 0.06
# Of the moving layer's squared gradient.
_LEAST_STILL_SHARE = 0.02
_PARTS_OF_THE_WAY = (0.25, 0.5, 1.0)
# Of a ring's change. In 210 simulations, cells that crawl their own ways reached 0.82.
_LEAST_SHARE, _CLEAR_SHARE, _NEARLY_ALL = 0.2, 0.4, 0.85
_NEARLY_AS_GOOD, _CLEAR_LEAD = -0.1, 0.2
_LEAST_CHI_SQUARED, _LEAST_LOG_LIKELIHOOD = 50, 150
# A place changes if it has this share of the most. It is in view if the taper leaves this much.
_LEAST_CHANGE, _LEAST_WEIGHT = 0.1, 0.25
# A round cell of two fifths of the frame's width has a spread of 0.6.
_LEAST_SPREAD, _LEAST_AREA = 0.7, 0.5


def find_dust(sampler: Sampler) -> Layers:
    """It doubts only the links that would pass. Frames are flagged for twice what is harmless."""
    geometry, level = sampler.geometry, sampler.geometry.search_level
    nothing = Layers(has_moving_sample=False)
    if min(geometry.level_shape(level)) < _SMALLEST_SIDE:
        return nothing
    frames, fitted = _passing(sampler)
    if len(frames) < FEWEST_IN_A_PATTERN:
        return nothing
    planes = [binned(sampler.plane(k), level) for k in frames]
    shifts = np.column_stack(drift(fitted, geometry.shape)[:2]) / 2**level
    two = fit_two_layers(Spectra(planes), shifts)
    missed = two.shifts - shifts
    harmless = max(_HARMLESS_PIXELS / 2**level, _HARMLESS_BINNED_PIXELS)
    harm = np.sqrt(np.mean((missed**2).sum(axis=1))) / harmless
    if harm < 1 or not _has_a_still_layer(two):
        return nothing

    aligned = _aligned(planes, on_level(fitted, level), shifts)
    shares, lead = _shares_confirmed(aligned, two, missed), _lead_over_one_layer(aligned, two)
    is_confirmed = shares.max() >= _CLEAR_SHARE and lead > _NEARLY_AS_GOOD
    if not (is_confirmed or (lead > _CLEAR_LEAD and len(frames) >= PROBES)):
        return nothing
    is_mostly_missed = np.sum(missed * two.shifts) > np.sum(two.shifts**2) / 2
    if is_mostly_missed and not (is_confirmed and _moves_as_one(two, shares)):
        return Layers(has_moving_sample=False, has_crawler=True)
    if sampler.correlator.method != "features":  # Keypoints are found on the frames as they are.
        whole = np.array([translation(shift) for shift in 2**level * missed]) @ fitted
        planes = list(map(sampler.plane, frames))
        if (pattern := separated(sampler, planes, whole, whole)) is not None:
            return Layers(True, pattern)
    return Layers(has_moving_sample=bool(is_confirmed and harm > 2))


def _passing(sampler: Sampler) -> tuple[list[int], Floats]:
    """Frames and their matrices, from the first. In a still scene, any that stay put would pass."""
    frames = sampler.near_and_far()
    links = sampler.between([(sampler.first, k) for k in frames])
    stays = (links["score"] >= SIGNIFICANT) & is_still(sampler.geometry, links["matrix"])
    passes = stays | (links["status"] == AlignStatus.OK)
    good = np.flatnonzero(passes & passes[0])
    return [frames[k] for k in good], links["matrix"][good]


def _aligned(planes: list[HostArray], matrices: Floats, shifts: Floats) -> Spectra:
    """Parts of a pixel are shifted in the spectra, since a cubic would leave fine detail behind."""
    fractions = shifts - np.rint(shifts)
    matrices = np.array([translation(-fraction) for fraction in fractions]) @ matrices
    spectra = Spectra(list(map(moved, planes, matrices)))
    spectra.values *= spectra.waves(-fractions)
    return spectra


def _has_a_still_layer(two: TwoLayers) -> bool:
    squares, layers = np.square(two.spectra.frequencies).sum(axis=0), two.layers
    return bool(power(layers.still) @ squares > _LEAST_STILL_SHARE * power(layers.moving) @ squares)


def _shares_confirmed(aligned: Spectra, two: TwoLayers, missed: Floats) -> Floats:
    """How much of each ring's change goes when the planes are shifted on, if beyond chance."""
    left, noise = aligned.noise_of_one_layer(), two.layers.noise
    least = np.min([aligned.noise_of_one_layer(part * missed) for part in _PARTS_OF_THE_WAY], 0)
    # A change counts as one observation at each frequency, however many planes show it.
    change = (left - noise).clip(0) + noise / (len(missed) - 1)
    shares = ((left - least) / change).clip(0, 0.99)
    shares[shares < _LEAST_SHARE] = 0
    return np.asarray(shares * (-2 * aligned.counts @ np.log1p(-shares) >= _LEAST_CHI_SQUARED))


def _lead_over_one_layer(aligned: Spectra, two: TwoLayers) -> float:
    """Over one that changes, as a share of all that two explain. It is 0 within chance.

    Only this can show a pattern of the sample's own scale, and not under a short, steady drift.
    """
    steady, noise = aligned.noise_of_one_layer(), two.layers.noise
    changing = aligned.noise_of_one_layer(may_change=True)
    gain = (len(two.shifts) - 2) * aligned.counts @ np.log(changing / noise)
    lead, in_all = (aligned.counts @ ((left - noise) / steady) for left in (changing, steady))
    return float(lead / abs(in_all)) if abs(gain) > _LEAST_LOG_LIKELIHOOD else 0.0


def _moves_as_one(two: TwoLayers, shares: Floats) -> bool:
    """Whether most of the frame moves, or things across it do, all by the same shifts."""
    spectra, waves = two.spectra, two.waves
    slopes = two.layers.moving * shares[spectra.rings] * np.hypot(*spectra.frequencies)
    changes = sum(spectra.plane_of(wave * slopes) ** 2 for wave in waves - waves.mean(axis=0))
    places = np.argwhere(changes >= _LEAST_CHANGE * np.max(changes))
    in_view = np.argwhere(spectra.window > _LEAST_WEIGHT)
    is_spread = places.var(axis=0).sum() >= _LEAST_SPREAD**2 * in_view.var(axis=0).sum()
    is_rigid = shares.max() >= _NEARLY_ALL
    return bool((is_spread and is_rigid) or len(places) >= _LEAST_AREA * len(in_view))
