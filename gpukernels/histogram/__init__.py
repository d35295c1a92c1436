"""A histogram for every pixel of a frame stack, the pedestal before it and the peak fit after."""

from gpukernels.histogram.axis import Axis
from gpukernels.histogram.corrections import Corrections, Drift
from gpukernels.histogram.counts import SaturationWarning, add_saturating
from gpukernels.histogram.dark_sums import DarkStatistics, DarkSums
from gpukernels.histogram.histogram import PixelHistogram
from gpukernels.histogram.model import FitStatus, peak_model
from gpukernels.histogram.peaks import PeakFit, fit_peaks
from gpukernels.histogram.pedestal import Pedestal
from gpukernels.histogram.scurve_shape import ScurveStatus, scurve_model
from gpukernels.histogram.scurves import ScurveFit, fit_scurves

__all__ = [
    "Axis",
    "Corrections",
    "DarkStatistics",
    "DarkSums",
    "Drift",
    "FitStatus",
    "PeakFit",
    "Pedestal",
    "PixelHistogram",
    "SaturationWarning",
    "ScurveFit",
    "ScurveStatus",
    "add_saturating",
    "fit_peaks",
    "fit_scurves",
    "peak_model",
    "scurve_model",
]
