"""Generated input for each workflow, with the truth to compare a result with."""

from gpukernels.histogram.scan_simulation import CountingDetector
from gpukernels.histogram.simulation import CU_K_ALPHA, Detector
from gpukernels.paint.simulation import cartoon
from gpukernels.photons.simulation import SmallPixelDetector
from gpukernels.pose import make_rodent, simulate_video
from gpukernels.sift.simulation import drifting_frames

__all__ = [
    "CU_K_ALPHA",
    "CountingDetector",
    "Detector",
    "SmallPixelDetector",
    "cartoon",
    "drifting_frames",
    "make_rodent",
    "simulate_video",
]
