"""Optical flow by dense inverse search (DIS), with the same bits on both back ends.

From coarse to fine, on halved copies of the pictures:

1. Each patch takes the best of its own shift and its neighbours', then improves it by gradient
   descent. One pass runs down and right, and another back.
2. Each pixel takes the mean shift of the patches over it, weighted by how well they fit there.
3. The flow is refined to keep brightness and gradients constant, and to be smooth.

The method is that of Kroeger, Timofte, Dai and Van Gool, "Fast Optical Flow using Dense Inverse
Search" (2016), with the settings of OpenCV's medium preset.
"""

from math import log2

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.backends import routed
from gpukernels.paint.tables import PATCH
from gpukernels.regions import Session

_LEAST_SIDE, _MOST_SIDE = 48, 1536  # The GPU gives a band of patches one block of 256 threads.


def find_flows(
    pictures: NDArray[np.uint8], session: Session | None = None
) -> NDArray[np.complex64]:
    """The flow of each pair of pictures, there and back.

    Parameters
    ----------
    pictures
        (pairs, 2, side, side) bytes. The side must stay even as it is halved down to about 32:
        48, 64, 96, 128, 192, 256, 384 and so on.
    session
        Chooses the back end. Without one it is the CPU.

    Returns
    -------
    numpy.ndarray
        Of the same shape: for each pixel, the way dx + i dy to its place in the other picture.
    """
    if pictures.dtype != np.uint8 or pictures.shape[1:] != (2, *pictures.shape[-1:] * 2):
        raise ValueError(
            f"pictures must be (pairs, 2, side, side) bytes, not {pictures.dtype}{pictures.shape}."
        )
    side = pictures.shape[-1]
    levels = round(log2(max(side, 1) / (4 * PATCH)))
    if not _LEAST_SIDE <= side <= _MOST_SIDE or side % (2 << levels):
        raise ValueError(
            f"A side of {side} will not do; scale the pictures to 2 or 3 times a power of two, "
            f"from {_LEAST_SIDE} to {_MOST_SIDE:,}."
        )
    stack = np.ascontiguousarray(pictures).reshape(-1, side, side)
    flows: NDArray[np.float32] = routed(
        session, "flow", stack.shape[:2], lambda backend: backend.find_flows(stack, levels)
    )
    return flows.view(np.complex64).reshape(pictures.shape)
