"""How much each cue counts towards the log odds that a candidate is a region's match.

The weights were fitted by logistic regression to generated cuts in three styles: jointed figures,
free shapes redrawn each time, and repeated tiles. Each was held to its natural sign.
`other_slant`, `same_across_line` and the weights for opening into the backdrop were then set on
hand-drawn cuts, with `any` raised to offset them.
After changing a cue, run ``benchmarks/regions_weights.py``.

Some cues are left out because they gain no more than the noise, about one point of segments, on a
hand-drawn cut: neighbours' colours, the balance of each colour's area, consistency forwards and
backwards, and patches of the lines. A descriptor of the mask, or features of DINOv2-small, gain
no more than the slant of the long axis does.
"""

from collections.abc import Mapping

import numpy as np

from gpukernels.paint.sheet import Floats

# By cue: its weight at first sight, and once the neighbours have been matched.
OF_THE_LINES = {
    "any": (4.19, 0.81),
    # Shape
    "same_area": (1.55, 0.81),
    "length_ratio": (-1.59, -0.75),
    "width_ratio": (-2.38, -1.82),
    "other_slant": (-1.0, -1.0),
    "other_pens": (-6.86, -3.11),
    "trace_sides": (-0.85, 0.0),
    # Motion
    "covers_well_fitted": (1.36, 0.6),
    "is_covered": (2.57, 0.4),
    "distance_in_drawing": (-0.45, -0.2),
    "distance_in_sizes": (-0.57, -0.02),
    "shifted_cover": (1.45, 0.0),
    "rigid": (0.33, 0.3),
    # The paper round the figures, whose shape says nothing
    "both_backdrops": (2.12, 0.98),
    "opens_into_backdrop": (-4.01, -1.3),
    "lands_in_backdrop": (1.08, 2.5),
    "backdrop_closes": (-2.08, -0.95),
}
OF_THE_COMPANY = {
    "same_neighbours": 1.27,
    "neighbours_kept": 1.35,
    "same_contacts": 0.2,
    "like_layout": 0.93,
    "like_spacing": 2.67,
    "unwanted": 0.82,
    "taken": -1.93,
    "overfull": -0.53,
    "same_across_gap": 2.38,
    "same_across_line": -0.8,
    "same_across_trace": -1.2,
    "clear_beside_clear": -3.52,
    "strange_across_line": -0.45,
    "strange_across_trace": -1.65,
    "same_surroundings": 2.33,
}
AT_FIRST_SIGHT, IN_COMPANY = ({n: w[k] for n, w in OF_THE_LINES.items()} for k in (0, 1))


def weigh(cues: Mapping[str, Floats], weights: Mapping[str, float]) -> Floats:
    """The weighted sum of the cues."""
    return np.asarray(sum(weight * cues[name] for name, weight in weights.items()))
