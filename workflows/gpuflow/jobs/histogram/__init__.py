"""From a detector's frames to its pedestal, histograms, gain, noise and bad pixels."""

from gpuflow.jobs.histogram.bad_pixels import BadPixel
from gpuflow.jobs.histogram.counting import pixel_histogram
from gpuflow.jobs.histogram.peaks import fit_peaks
from gpuflow.jobs.histogram.pedestal import measure_pedestal

__all__ = ["BadPixel", "fit_peaks", "measure_pedestal", "pixel_histogram"]
