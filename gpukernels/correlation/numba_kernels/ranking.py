"""A median without sorting."""

import numpy as np
from numpy import float32, int32, uint64

from gpukernels._jit import kernel
from gpukernels.device.arrays import HostArray


@kernel
def middle_of(values: HostArray, count: int) -> float:
    """The upper median of the `count` smallest of a float32 vector, in which none is negative.

    Such floats are ordered as their bits are, so each pass over them settles one bit.
    """
    words, found = values.view(np.int32), np.zeros(1, np.int32)
    for bit in range(30, -1, -1):
        trial, below = int32(found[0] | 1 << bit), int32(0)
        for at in range(uint64(len(words))):
            below = int32(below + (words[at] < trial))
        if below <= count // 2:
            found[0] = trial
    return found.view(float32)[0]  # type: ignore[no-any-return]
