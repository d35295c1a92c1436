"""A user's own function over frames."""

from gpuflow.jobs.frames.functions import map_frames, reduce_frames

__all__ = ["map_frames", "reduce_frames"]
