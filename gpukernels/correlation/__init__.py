"""Alignment by intensity: an FFT search, a Gauss-Newton refinement, and a check of the answer."""

from gpukernels.correlation.correlator import Correlator

__all__ = ["Correlator"]
