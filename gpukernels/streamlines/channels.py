"""Where a mask of channels breaks off."""

import numpy as np
from numpy.typing import NDArray


def channel_ends(is_channel: NDArray[np.bool_], heights: NDArray[np.float32]) -> NDArray[np.bool_]:
    """The channel cells with no lower channel cell beside them. Every piece of the mask has one."""
    from scipy import ndimage

    beds = np.where(is_channel, heights, np.float32(np.inf))
    ends: NDArray[np.bool_] = is_channel & (ndimage.minimum_filter(beds, 3) == beds)
    return ends
