"""Region labelling, and painting line art from keys."""

from gpuflow.jobs.paint.labels import label_regions
from gpuflow.jobs.paint.painting import paint_frames
from gpukernels.paint.handover import Doubt

__all__ = ["Doubt", "label_regions", "paint_frames"]
