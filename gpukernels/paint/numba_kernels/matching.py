"""The inner loops of matching. Tables are (target regions, candidates), and points are x + iy."""

import numpy as np

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels.device.arrays import HostArray
from gpukernels.paint.ink import PAPER

# Candidates less probable than these lend no support, as a landmark or as a neighbour.
_UNLIKELY, _NEGLIGIBLE = 0.02, 1e-4


@lean_kernel
def compare_contacts(
    target: HostArray,
    guide: HostArray,
    longest: HostArray,
    regions: HostArray,
    chances: HostArray,
    same_neighbours: HostArray,
    neighbours_kept: HostArray,
    same_contacts: HostArray,
) -> None:
    """Add the support of each neighbour whose own candidate touches this one in the guide."""
    for contact in range(len(target)):
        ours = target[contact]
        for option in range(regions.shape[1]):
            support = chances[ours.other, option]
            if support < _NEGLIGIBLE:
                continue
            for candidate in range(regions.shape[1]):
                found = longest[regions[ours.owner, candidate], regions[ours.other, option]]
                if found < 0:
                    continue
                theirs, at = guide[found], (ours.owner, candidate)
                if ours.kind != theirs.kind and min(ours.kind, theirs.kind) != PAPER:
                    continue
                facing = support * np.exp(-2 * _length(ours.normal - theirs.normal) ** 2)
                alike = min(ours.root, theirs.root) / max(ours.root, theirs.root)
                same_neighbours[at] += support * min(ours.share, theirs.share)
                neighbours_kept[at] += facing * ours.share
                same_contacts[at] += facing * alike * np.sqrt(ours.share * theirs.share)


@lean_kernel
def follow_larger(gaps: HostArray, apart: HostArray, belief: HostArray) -> None:
    """For each (smaller, larger) region in turn, mix in the larger's belief if that is surer."""
    for gap in range(len(gaps)):
        ours, theirs = belief[gaps[gap, 0]], belief[gaps[gap, 1]]
        odds, our_best, their_best = 0.0, 0.0, 0.0
        for colour in range(len(apart)):
            odds += ours[colour] * theirs[colour] / apart[colour]
            our_best, their_best = max(our_best, ours[colour]), max(their_best, theirs[colour])
        if their_best > our_best:
            for colour in range(len(apart)):
                ours[colour] = (ours[colour] + odds * theirs[colour]) / (1 + odds)


@lean_kernel
def compare_layouts(
    centres: HostArray,
    radii: HostArray,
    landmarks: HostArray,
    places: HostArray,
    chances: HostArray,
    spacing: HostArray,
    layout: HostArray,
) -> None:
    """Add how alike the distances, and the offsets, to each region's landmarks are.

    `places` has the centre of each candidate in the guide.
    """
    for region in range(len(centres)):
        total = 0.5
        for landmark in landmarks[region]:
            ours = centres[landmark] - centres[region]
            distance = _length(ours)
            per_slack = 1 / (distance + radii[region])
            for option in range(places.shape[1]):
                belief = chances[landmark, option]
                if belief < _UNLIKELY:
                    continue
                total += belief
                for candidate in range(places.shape[1]):
                    theirs = places[landmark, option] - places[region, candidate]
                    stretched = abs(distance - _length(theirs)) * per_slack
                    moved = _length(ours - theirs) * per_slack
                    spacing[region, candidate] += belief * np.exp(-stretched / 0.15)
                    layout[region, candidate] += belief * np.exp(-moved / 0.6)
        for candidate in range(places.shape[1]):
            spacing[region, candidate] /= total
            layout[region, candidate] /= total


@lean_inline
def _length(vector: complex) -> float:
    """Several times as fast as ``abs``, which guards against overflow."""
    return float(np.sqrt(vector.real * vector.real + vector.imag * vector.imag))
