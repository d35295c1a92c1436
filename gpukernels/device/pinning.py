"""Page-lock host arrays so that the GPU copies them at the link's full rate.

Memory is allocated by the host and then registered, never handed out by CUDA. An array thus
stays valid after it is unpinned, whoever still holds it.
"""

import mmap
import threading
from collections import Counter
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from gpukernels._errors import DeviceError
from gpukernels.device.arrays import HostArray, load_cupy

_PORTABLE = 0x01  # cudaHostRegisterPortable: pinned for every GPU of the process
_READ_ONLY = 0x08  # cudaHostRegisterReadOnly
_ALREADY_PINNED = 712  # cudaErrorHostMemoryAlreadyRegistered

# CUDA refuses to register a range twice, so the users of each range are counted.
_users: Counter[range] = Counter()
_lock = threading.RLock()


class PinningRefusedError(DeviceError):
    """The system will not pin this memory, as is common under WSL. Copies work without."""


def page_aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
    """An array that shares no page with another, so that pinning it disturbs none."""
    n_bytes = prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(n_bytes + 2 * mmap.PAGESIZE, np.uint8)
    start = -raw.ctypes.data % mmap.PAGESIZE
    return raw[start : start + n_bytes].view(dtype).reshape(shape)


def pin(array: HostArray) -> range:
    """Pin a C-contiguous array. Keep it alive until the returned range is given to `unpin`."""
    runtime = load_cupy().cuda.runtime
    with _lock:
        addresses = _pinned_range_holding(array)
        if addresses is None:
            addresses = _addresses(array)
            try:
                _register(addresses, array.flags.writeable)
            except runtime.CUDARuntimeError as error:
                problem = f"CUDA could not pin {array.nbytes:,} bytes ({error})"
                if error.status == _ALREADY_PINNED:
                    raise DeviceError(f"{problem}; they overlap a pinned array.") from error
                raise PinningRefusedError(
                    f"{problem}, so copies to and from the GPU are slower."
                ) from error
        _users[addresses] += 1
        return addresses


def unpin(addresses: range) -> None:
    """Undo one `pin`."""
    with _lock:
        _users[addresses] -= 1
        if not _users[addresses]:
            del _users[addresses]
            load_cupy().cuda.runtime.hostUnregister(addresses.start)


def is_pinned(array: HostArray) -> bool:
    """Whether `array` is C-contiguous and lies in memory pinned by `pin`."""
    with _lock:
        return array.flags.c_contiguous and _pinned_range_holding(array) is not None


def is_partly_pinned(array: HostArray) -> bool:
    """Whether a C-contiguous array crosses the border of pinned memory. CUDA cannot copy it."""
    wanted = _addresses(array)
    with _lock:
        touches = any(r.start < wanted.stop and wanted.start < r.stop for r in list(_users))
        return touches and _pinned_range_holding(array) is None


def _register(addresses: range, writeable: bool) -> None:
    runtime = load_cupy().cuda.runtime
    try:
        runtime.hostRegister(addresses.start, len(addresses), _PORTABLE)
    except runtime.CUDARuntimeError:
        if writeable:
            raise
        # Only for pages that are truly read-only: not every GPU supports this flag, and it
        # would bar copies into a writeable array behind a read-only view.
        runtime.hostRegister(addresses.start, len(addresses), _PORTABLE | _READ_ONLY)


def _addresses(array: HostArray) -> range:
    return range(array.ctypes.data, array.ctypes.data + array.nbytes)


def _pinned_range_holding(array: HostArray) -> range | None:
    wanted = _addresses(array)
    holding = (r for r in list(_users) if r.start <= wanted.start and wanted.stop <= r.stop)
    return next(holding, None)
