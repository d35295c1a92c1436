"""A user's own function over frames."""

from gpuflow.jobs.custom.functions import map_frames, reduce_frames

__all__ = ["map_frames", "reduce_frames"]
