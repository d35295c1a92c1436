"""What the CUDA host code of this family shares: pixel kinds, and arrays on their way in."""

from typing import Any

import numpy as np

from gpukernels.device.arrays import (
    DeviceArray,
    HostArray,
    Stream,
    copy_to_device,
    load_cupy,
)
from gpukernels.device.pinning import is_partly_pinned

#: In the order of ``Kind`` in ``samples.cuh``.
KINDS = tuple(map(np.dtype, ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")))


def kind_of(dtype: np.dtype[Any]) -> int:
    """The code of a dtype. Booleans are bytes."""
    return 0 if dtype.kind == "b" else KINDS.index(dtype)


def as_bytes(array: DeviceArray) -> DeviceArray:
    """The contiguous bytes of a device array, copied on the current stream if it is strided."""
    return load_cupy().ascontiguousarray(array).reshape(-1).view(np.uint8)


def upload(target: DeviceArray, source: HostArray, stream: Stream) -> None:
    """Queue a copy from a host array of any layout, which must stay as it is until that has run."""
    plain = np.ascontiguousarray(source, target.dtype)
    copy_to_device(target, plain.copy() if is_partly_pinned(plain) else plain, stream)
