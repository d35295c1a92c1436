"""The peak model, and the constants that the two fitting kernels share.

Kernels work in bins, with x = 0 at the window's first, on parameters that need only simple
bounds to keep the model positive:

    f = LOW * (1 - t) + HIGH * t + AMPLITUDE * gauss(u) + STEP * erfc(u / sqrt 2) / 2

where ``t = x / (n - 1)`` and ``u = (x - MU) / SIGMA``. ``peaks.cu`` repeats the constants.
"""

import math
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

N_PARAMETERS = 6
MU, SIGMA, AMPLITUDE, STEP, LOW, HIGH = range(N_PARAMETERS)
# A kernel's output has the six public parameters in this order, their errors, and chi2.
N_OUTPUTS = 2 * N_PARAMETERS + 1
# A model frees the first so many parameters and holds the others at zero.
FREE_PARAMETERS = {"charge-sharing": 6, "gaussian": 3}

# Added to the model, so that a stray count far from the peak cannot make a fit impossible.
FLOOR = 1e-4
MIN_COUNTS, MAX_COUNTS = 10.0, 1e100
MIN_SIGMA_BINS = 0.4
# In standard errors: how far some run of bins must stand above its neighbours for a fit to be
# tried, and how far the fitted amplitude must stand above zero.
MIN_CONTRAST = 2.5
MIN_SIGNIFICANCE = 4.0
# Below this contrast, whatever went wrong with a fit is put down to there being no peak.
PLAIN_CONTRAST = 5.0
MAX_EVALUATIONS = 60
LEAST_DAMPING = 0.01
# A fit has converged when its next step is this many standard errors long, squared.
TOLERANCE = 1e-3


class FitStatus(IntEnum):
    """How the fit of one pixel ended."""

    OK = 0
    #: The window holds fewer than 10 counts, or one that is negative or not finite.
    TOO_FEW_COUNTS = 1
    #: No peak stands four standard errors above its background.
    NO_PEAK = 2
    #: The peak's centre is within one sigma of an end of the window.
    AT_EDGE = 3
    #: The peak's sigma is under 0.4 bins.
    UNRESOLVED = 4
    NOT_CONVERGED = 5


def peak_model(
    x: ArrayLike,
    mu: ArrayLike,
    sigma: ArrayLike,
    amplitude: ArrayLike,
    sharing: ArrayLike = 0.0,
    p0: ArrayLike = 0.0,
    p1: ArrayLike = 0.0,
) -> NDArray[np.float64]:
    """The expected counts in a bin centred on `x`. All arguments broadcast.

    With ``u = (x - mu) / sigma``, that is
    ``p0 - p1 * x + amplitude * (exp(-u**2 / 2) + sharing * erfc(u / sqrt(2)) / 2)``.
    The step stands for photons that shared their charge with a neighbour.

    Examples
    --------
    >>> peak_model([150, 160], mu=150, sigma=10, amplitude=100, sharing=0.2).round(5)
    array([110.     ,  63.82617])
    """
    from scipy.special import erfc

    u = np.subtract(x, mu, dtype=np.float64) / np.asarray(sigma)
    shape = np.exp(-u * u / 2) + np.multiply(sharing, erfc(u / math.sqrt(2)) / 2)
    return np.asarray(np.subtract(p0, np.multiply(p1, x)) + np.multiply(amplitude, shape))
