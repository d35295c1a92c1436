"""What the benchmarks of alignment by intensity share: the peers, and the measure of an error."""

import cv2
import numpy as np
from pystackreg import StackReg
from skimage.registration import phase_cross_correlation

from gpukernels.device.arrays import HostArray

PACKAGES = ("pystackreg", "opencv-python-headless", "scikit-image", "scipy")
_ECC_STOP = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-6)


def by_stackreg(reference: HostArray, frame: HostArray) -> HostArray:
    """The matrix of pystackreg's rigid fit."""
    return np.asarray(StackReg(StackReg.RIGID_BODY).register(reference, frame))


def by_ecc(reference: HostArray, frame: HostArray) -> HostArray:
    """The matrix of OpenCV's Euclidean ECC, started from a plain correlation."""
    ours, theirs = (np.asarray(image - image.mean(), np.float32) for image in (reference, frame))
    matrix = np.eye(3, dtype=np.float32)
    matrix[1::-1, 2] = phase_cross_correlation(theirs, ours, normalization=None)[0]
    how = cv2.MOTION_EUCLIDEAN, _ECC_STOP, None, 5
    matrix[:2] = cv2.findTransformECC(ours, theirs, matrix[:2].copy(), *how)[1]
    return matrix.astype(float)


PEERS = {"pystackreg": by_stackreg, "correlation, then OpenCV's ECC": by_ecc}


def distance(ours: HostArray, theirs: HostArray, shape: tuple[int, ...]) -> float:
    """The mean distance in pixels between where two sets of matrices send a 9 x 9 grid."""
    y, x = np.meshgrid(*(np.linspace(0, side - 1, 9) for side in shape))
    gaps = (ours - theirs) @ [x.ravel(), y.ravel(), np.ones(x.size)]
    return float(np.linalg.norm(gaps, axis=-2).mean())
