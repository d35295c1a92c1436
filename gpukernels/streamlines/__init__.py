"""Flow lines down and up a DEM, free of the eight directions of a grid."""

from gpukernels.streamlines.field import FlowField, LazyField
from gpukernels.streamlines.heights import Filled, fill_depressions
from gpukernels.streamlines.layout import Status
from gpukernels.streamlines.lines import Lines
from gpukernels.streamlines.options import TraceOptions
from gpukernels.streamlines.paths import Paths
from gpukernels.streamlines.seeds import grid_seeds
from gpukernels.streamlines.streamlines import Streamlines, trace
from gpukernels.streamlines.tracer import Tracer

__all__ = [
    "Filled",
    "FlowField",
    "LazyField",
    "Lines",
    "Paths",
    "Status",
    "Streamlines",
    "TraceOptions",
    "Tracer",
    "fill_depressions",
    "grid_seeds",
    "trace",
]
