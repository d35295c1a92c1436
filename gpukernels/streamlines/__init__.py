"""Flow lines down and up a DEM, free of the eight directions of a grid.

1. The DEM is filled exactly to its spill heights, by `gpukernels.drainage`.
2. The field is minus the central-difference gradient, as unit vectors, sampled bilinearly.
3. Flats lead towards lower ground and away from higher. Their direction is averaged over 7 x 7
   cells, as is that of whole-number heights that differ by at most 2 between neighbours, so
   contours in whole metres leave no steps in the lines.
4. Steps are Heun's, of a fixed length. The last is cut at the boundary or at ``max_length``.
5. The field is too coarse for a valley's floor, and has sinks that the filled DEM has not. So each
   cell has a *way*: a straight shortcut of up to 4 cells along the steepest neighbours. A line
   takes it on a valley's floor, where it would turn by over 90 degrees in a step, and if it is no
   lower after 3 pixels. So every line ends, and on a filled DEM each downslope one gets outside.
6. Going up, a line passes a summit if higher ground is within 10 cells, and the summit has under
   100 cells above its saddle and is low: by 1 unit, or twice its height above its neighbours.

Upslope is the same on the negated DEM. Both back ends give the same bits.

Examples
--------
>>> import numpy as np
>>> row, col = np.mgrid[:120, :160]
>>> whirl = FlowField.from_vectors(np.stack([60 - row, col - 80], axis=2))
>>> circle = trace(whirl, [(110, 60)], max_length=2 * np.pi * 30, device="cpu")
>>> np.allclose(circle.end, (110, 60), atol=0.1)
True
"""

from gpukernels.streamlines.field import FlowField, LazyField
from gpukernels.streamlines.flats import level_distances
from gpukernels.streamlines.heights import Filled, fill_depressions
from gpukernels.streamlines.layout import LineStatus
from gpukernels.streamlines.lines import Lines
from gpukernels.streamlines.paths import Paths
from gpukernels.streamlines.seeds import grid_seeds
from gpukernels.streamlines.settings import Direction, TraceSettings
from gpukernels.streamlines.streamlines import Streamlines, trace
from gpukernels.streamlines.tracer import Tracer

__all__ = [
    "Direction",
    "Filled",
    "FlowField",
    "LazyField",
    "LineStatus",
    "Lines",
    "Paths",
    "Streamlines",
    "TraceSettings",
    "Tracer",
    "fill_depressions",
    "grid_seeds",
    "level_distances",
    "trace",
]
