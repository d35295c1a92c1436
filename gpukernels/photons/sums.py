"""How signals become the frames that are handed out."""

from typing import Any, NamedTuple

import numpy as np

#: The photon count of an invalid sample, or of a sum with one.
INVALID_COUNT = -(2**31)
MAX_COUNT = 2**31 - 1
#: Up to here, float64 adds any counts exactly.
MAX_SUMMED = 1 << 22


class Summing(NamedTuple):
    """A `photon_energy` of 0 keeps the energy."""

    n_summed: int
    photon_energy: float

    def result_dtype(self) -> np.dtype[Any]:
        """int32 for photons and float32 for energy."""
        return np.dtype(np.int32 if self.photon_energy else np.float32)
