"""The inner loops of matching. Tables are (target regions, candidates), and points are x + iy."""

import numpy as np

from gpukernels._jit import kernel
from gpukernels.device.arrays import HostArray

# A landmark is not looked for at a candidate less probable than this.
_UNLIKELY = 0.02


@kernel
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


@kernel
def _length(vector: complex) -> float:
    """Several times as fast as ``abs``, which guards against overflow."""
    return float(np.sqrt(vector.real * vector.real + vector.imag * vector.imag))
