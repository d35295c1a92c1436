"""TIFF OUT MATRICES: align a stack with its first frame by ECC, on two threads.

ECC starts from the peak of a plain correlation, without which it loses noisy frames.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import tifffile

stack, out, matrices = sys.argv[1:]
frames = tifffile.imread(stack)
reference = np.float32(frames[0] - frames[0].mean())
spectrum, size = cv2.dft(reference), np.array(reference.shape[::-1])
stop = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-6)
cv2.setNumThreads(1)


def align(frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One frame, aligned, and its matrix."""
    image, matrix = np.float32(frame - frame.mean()), np.eye(3, dtype=np.float32)
    peak = cv2.minMaxLoc(cv2.idft(cv2.mulSpectrums(cv2.dft(image), spectrum, 0, conjB=True)))[3]
    matrix[:2, 2] = (peak + size // 2) % size - size // 2
    how = cv2.MOTION_EUCLIDEAN, stop, None, 5
    matrix[:2] = cv2.findTransformECC(reference, image, matrix[:2].copy(), *how)[1]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(frame, matrix[:2], size.tolist(), flags=flags), matrix


with ThreadPoolExecutor(2) as pool:
    aligned, found = zip(*pool.map(align, frames), strict=True)
tifffile.imwrite(out, np.array(aligned))
np.save(matrices, found)
