"""How much each cue counts towards the log odds that a candidate is a region's match.

The weights were fitted by logistic regression to generated cuts in three styles: jointed figures,
free shapes redrawn each time, and repeated tiles. Each was held to its natural sign.
"""

from collections.abc import Mapping

import numpy as np

from gpuflow.jobs.paint.sheet import Floats

# By cue: its weight at first sight, and once the neighbours have been matched.
OF_THE_LINES = {
    "any": (2.46, 0.26),
    # Shape
    "same_area": (1.67, 1.05),
    "length_ratio": (-1.76, -0.79),
    "width_ratio": (-1.8, -1.42),
    "other_pens": (-5.56, -3.98),
    "trace_sides": (-0.88, -0.02),
    # Motion
    "covers": (0.37, 0.0),
    "covers_well_fitted": (1.14, 0.6),
    "is_covered": (2.91, 0.4),
    "distance_in_drawing": (-0.7, -0.2),
    "distance_in_sizes": (-0.08, -0.02),
    "shifted_cover": (1.47, 0.0),
    "rigid": (0.3, 0.3),
    # The paper round the figures, whose shape says nothing
    "both_backdrops": (1.32, 1.01),
    "opens_into_backdrop": (-2.61, 0.1),
    "lands_in_backdrop": (0.54, 1.21),
    "backdrop_closes": (-1.25, -0.8),
}
OF_THE_COMPANY = {
    "same_neighbours": 1.58,
    "neighbours_kept": 0.73,
    "same_contacts": 0.28,
    "like_layout": 2.61,
    "taken": -2.37,
    "overfull": -0.47,
    "same_across_gap": 2.07,
    "same_across_trace": -1.78,
    "clear_beside_clear": -2.55,
    "strange_across_line": -0.75,
    "strange_across_trace": -0.96,
    "same_surroundings": 2.6,
}
AT_FIRST_SIGHT, IN_COMPANY = ({n: w[k] for n, w in OF_THE_LINES.items()} for k in (0, 1))


def weigh(cues: Mapping[str, Floats], weights: Mapping[str, float]) -> Floats:
    """The weighted sum of the cues."""
    return np.asarray(sum(weight * cues[name] for name, weight in weights.items()))
