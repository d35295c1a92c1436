"""The S-curve, and the constants that the two kernels share. ``scurves.cu`` repeats them.

Kernels turn each scan so that counts rise with x, and fit

    f = BACKGROUND + PLATEAU * step(u) + CLOUD * cloud(u) + RAMP * ramp(u)

where ``u = (x - MU) / SIGMA``. Each shape is smoothed by the noise. A ramp is what an even
spectrum of shared charge would give. A Gaussian cloud loses a little charge far more often than
much, so that counts grow more like a square root: ``cloud = sqrt(step * ramp)``, scaled.

The cloud's term is used alone unless the data reject that by three standard errors. The fit reaches
about six sigmas to each side, and stops two short of the noise edge, or at saturation.
"""

import math
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

N_PARAMETERS = 6
MU, SIGMA, PLATEAU, BACKGROUND, CLOUD, RAMP = range(N_PARAMETERS)
# The fields of `ScurveFit` before its status.
N_OUTPUTS = 13
# A bit for each parameter that is fitted. The cloud model frees the ramp too if the data ask.
FREE_PARAMETERS = {"cloud": 0b011111, "linear": 0b101111, "step": 0b001111}
STEP_MODEL, CLOUD_MODEL = FREE_PARAMETERS["step"], FREE_PARAMETERS["cloud"]
MIN_STEPS = 8

# Gives the cloud the ramp's mean slope between 2 and 6 sigma.
CLOUD_SCALE = 3.8138
# In counts. It is added to each variance, so that a stray count cannot rule the fit.
VARIANCE_FLOOR = 0.25
MIN_COUNTS, MAX_COUNTS = 8.0, 1e100
# On a plateau, the scan has come this many times as far since half of the counts as it took
# from an eighth to half. A ramp gives 1.33, the top of a bell 1.37, and an explosion less.
PLATEAU_RATIO = 1.7
# In sigmas from the threshold: the steps that are fitted, and those that must be there.
REACH, NEEDED_PLATEAU, NEEDED_BASELINE = 6.0, 2.5, 2.0
# In sigmas: how far before the noise edge a fit stops, and how much each new try gives up.
NOISE_MARGIN, TRIM = 2.0, 0.75
MAX_TRIMS = 4
MAX_ITERATIONS = 40
# A fit has converged when its next step is this many standard errors long, squared.
TOLERANCE = 1e-3
# Significant residuals beyond this share of the counts are a misfit. Smaller ones widen errors.
MAX_RESIDUAL = 0.04
# With a share s of shared counts at 3 sigma, the model's own error in the threshold is about
# MODEL_ERROR * s / (1.1 - s) sigmas. This was measured on simulated clouds of up to 0.15 pixels.
MODEL_ERROR = 0.15


class ScurveStatus(IntEnum):
    """How the fit of one pixel ended."""

    OK = 0
    #: No step has 8 counts.
    TOO_FEW_COUNTS = 1
    #: The counts never rise to a plateau, or its height is not told from shared charge.
    NO_EDGE = 2
    #: The scan ends, saturates or meets the noise edge too near the threshold.
    AT_EDGE = 3
    #: No valid step lies within two sigma on one side of the edge, or its width is not measured.
    UNRESOLVED = 4
    NOT_CONVERGED = 5
    #: The counts are no S-curve.
    MISFIT = 6
    #: Fewer than 8 steps are valid.
    TOO_FEW_STEPS = 7
    #: The edge is that of the noise. `noise_edges` finds this, after the kernels.
    NOISE_ONLY = 8


def scurve_model(
    x: ArrayLike,
    threshold: ArrayLike,
    noise: ArrayLike,
    plateau: ArrayLike,
    slope: ArrayLike = 0.0,
    bend: ArrayLike = 1.0,
    background: ArrayLike = 0.0,
    direction: ArrayLike = -1,
) -> NDArray[np.float64]:
    """The expected counts in a frame at the scan's value `x`. All arguments broadcast.

    `ScurveFit` describes them.

    Examples
    --------
    >>> scurve_model([40, 50, 52, 60], threshold=50, noise=2, plateau=100).round(2)
    array([100.  ,  50.  ,  15.87,   0.  ])
    """
    from scipy.special import ndtr

    u = np.multiply(direction, np.subtract(x, threshold, dtype=np.float64)) / np.asarray(noise)
    step = ndtr(u)
    ramp = np.maximum(u * step + np.exp(-u * u / 2) / math.sqrt(2 * math.pi), 0)
    shared = ramp + np.multiply(bend, CLOUD_SCALE * np.sqrt(step * ramp) - ramp)
    return np.asarray(np.add(background, step * plateau) + np.multiply(slope, noise) * shared)
