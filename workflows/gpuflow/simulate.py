"""Generated input for each workflow, with the truth to compare a result with."""

from gpuflow.jobs.alignment.simulation import drifting_frames
from gpuflow.jobs.detector.simulation import CU_K_ALPHA, Detector
from gpuflow.jobs.paint.simulation import cartoon
from gpukernels.pose import make_rodent, simulate_video

__all__ = ["CU_K_ALPHA", "Detector", "cartoon", "drifting_frames", "make_rodent", "simulate_video"]
