"""From a detector's frames to its pedestal, histograms, gain, noise and bad pixels."""

from gpuflow.jobs.detector.counting import pixel_histogram
from gpuflow.jobs.detector.peaks import fit_peaks
from gpuflow.jobs.detector.pedestal import measure_pedestal
from gpukernels.histogram.bad_pixels import BadPixel

__all__ = ["BadPixel", "fit_peaks", "measure_pedestal", "pixel_histogram"]
