"""Region labelling, and painting line art from keys."""

from gpuflow.jobs.paint.labels import label_regions
from gpuflow.jobs.paint.workflow import paint_frames

__all__ = ["label_regions", "paint_frames"]
