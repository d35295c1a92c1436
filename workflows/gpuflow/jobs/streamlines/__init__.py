"""Flow lines on a DEM, and the channels and hillslopes that they reveal."""

from gpuflow.io.streamline_results import streamline_paths, streamline_summary
from gpuflow.jobs.streamlines.hillslopes import HillslopeStatus, measure_hillslopes
from gpuflow.jobs.streamlines.streamlines import trace_streamlines

__all__ = [
    "HillslopeStatus",
    "measure_hillslopes",
    "streamline_paths",
    "streamline_summary",
    "trace_streamlines",
]
