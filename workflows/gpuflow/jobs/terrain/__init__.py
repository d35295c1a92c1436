"""Flow lines on a DEM, and the channels and hillslopes that they reveal."""

from gpuflow.jobs.terrain.hillslopes import HillslopeStatus, measure_hillslopes
from gpuflow.jobs.terrain.results import streamline_paths, streamline_summary
from gpuflow.jobs.terrain.streamlines import trace_streamlines

__all__ = [
    "HillslopeStatus",
    "measure_hillslopes",
    "streamline_paths",
    "streamline_summary",
    "trace_streamlines",
]
