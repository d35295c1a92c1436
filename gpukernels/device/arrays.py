"""CuPy, imported late, and moving arrays between host and device."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpukernels._stopwatch import timed

# CuPy is optional and ships no type information.
DeviceArray: TypeAlias = Any
Stream: TypeAlias = Any
HostArray: TypeAlias = NDArray[Any]
Array: TypeAlias = HostArray | DeviceArray

_BYTES_WORTH_TIMING = 1 << 20


def load_cupy() -> Any:
    """Import CuPy. Call this only once the GPU back end has been chosen."""
    import cupy

    return cupy


def is_device_array(array: object) -> bool:
    """Whether `array` is a CuPy array. Never imports CuPy."""
    array_type = getattr(sys.modules.get("cupy"), "ndarray", None)
    return array_type is not None and isinstance(array, array_type)


def require_gpu(name: str, array: DeviceArray, device_id: int) -> None:
    """Refuse an array that lies on another GPU than the work."""
    if array.device.id != device_id:
        raise ValueError(
            f"GPU {array.device.id} holds {name}, but the work is on GPU {device_id}; "
            "create both while the same GPU is current."
        )


def gpu_holding(*arrays: Any) -> AbstractContextManager[Any]:
    """Make the GPU of the first CuPy array among `arrays` current, if there is one."""
    return next((array.device for array in arrays if is_device_array(array)), nullcontext())


def to_host(array: Array) -> HostArray:
    """A NumPy array with the same content; a NumPy array is returned as it is."""
    if not is_device_array(array):
        return np.asarray(array)
    on_device: DeviceArray = array
    with on_device.device:  # so that the copy is ordered on that GPU's current stream
        return np.asarray(on_device.get())


def take_frames(array: Array, indices: Sequence[int]) -> Array:
    """A copy of ``array[indices]``. On a GPU each run is one copy, and no index is uploaded."""
    if not is_device_array(array):
        return array[list(indices)]
    cupy = load_cupy()
    taken = cupy.empty((len(indices), *array.shape[1:]), array.dtype)
    for offset, run in groupby(range(len(indices)), lambda at: indices[at] - at):
        places = list(run)
        start, stop = places[0], places[-1] + 1
        cupy.copyto(taken[start:stop], array[start + offset : stop + offset])
    return taken


def read_only(array: HostArray, dtype: DTypeLike | None = None) -> HostArray:
    """A contiguous, read-only view or copy, so that one compiled kernel serves every caller."""
    view = np.require(array, dtype, ["C", "A", "E"]).view()
    view.flags.writeable = False
    return view


def copy_to_device(target: DeviceArray, source: HostArray, stream: Stream) -> None:
    """Queue a copy on `stream`. A pinned `source` must stay unchanged until it has run."""
    _require_twins(target, source)
    target.data.copy_from_host_async(source.ctypes.data, source.nbytes, stream)


def copy_to_host(target: HostArray, source: DeviceArray, stream: Stream) -> None:
    """Copy after the work queued on `stream`, and wait for it."""
    _require_twins(target, source)
    if is_large := target.nbytes >= _BYTES_WORTH_TIMING:
        stream.synchronize()  # so that waiting for kernels is not booked as copying
    with timed("copying") if is_large else nullcontext():
        source.data.copy_to_host_async(target.ctypes.data, target.nbytes, stream)
        stream.synchronize()


def fill_with_zeros(target: DeviceArray, stream: Stream) -> None:
    """Queue the clearing of a contiguous array on `stream`."""
    target.data.memset_async(0, target.nbytes, stream)


def _require_twins(target: Array, source: Array) -> None:
    alike = target.dtype == source.dtype and target.size == source.size
    if not (alike and target.flags.c_contiguous and source.flags.c_contiguous):
        raise ValueError(
            "A raw copy needs two C-contiguous arrays of one dtype and size, "
            f"not {source.dtype}{source.shape} into {target.dtype}{target.shape}."
        )
