"""What stands for large values among a job's parameters."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike


def digest(*arrays: ArrayLike | None) -> str | None:
    """A hash of the arrays' dtypes, shapes and values, or None if they are all None."""
    if all(array is None for array in arrays):
        return None
    hashed = hashlib.sha256()
    for array in arrays:
        values = np.ascontiguousarray(() if array is None else array)
        hashed.update(f"{array is None}{values.dtype}{values.shape}".encode())
        hashed.update(values.reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()[:32]
