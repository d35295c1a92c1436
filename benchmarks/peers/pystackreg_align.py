"""TIFF OUT MATRICES: align a stack with its first frame, on two processes."""

import sys
from multiprocessing import get_context

import numpy as np
import tifffile
from pystackreg import StackReg

stack, out, matrices = sys.argv[1:]
frames = tifffile.imread(stack)


def align(index: int) -> tuple[np.ndarray, np.ndarray]:
    """One frame, aligned, and its matrix."""
    fit = StackReg(StackReg.RIGID_BODY)
    aligned = fit.register_transform(frames[0], frames[index])
    return np.clip(aligned, 0, np.iinfo(frames.dtype).max).astype(frames.dtype), fit.get_matrix()


with get_context("fork").Pool(2) as pool:
    aligned, found = zip(*pool.map(align, range(len(frames))), strict=True)
tifffile.imwrite(out, np.array(aligned))
np.save(matrices, found)
