"""A histogram for every pixel of a frame stack."""

from gpukernels.histogram.axis import Axis
from gpukernels.histogram.counts import SaturationWarning, add_saturating
from gpukernels.histogram.histogram import PixelHistogram

__all__ = ["Axis", "PixelHistogram", "SaturationWarning", "add_saturating"]
