"""Flow lines down and up a DEM, free of the eight directions of a grid."""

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
