"""Between rasters on the GPU and lists on the host: the host side of ``lists.cu``."""

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import DeviceArray, HostArray, to_host
from gpukernels.device.transfers import to_device
from gpukernels.drainage.cuda_launches import Kernels, empty

LISTS = Kernels("lists.cu", "take", "put", "list_places", "recode")

WARP = 32
#: The places that one warp goes through.
RUN = 4096


def take(values: DeviceArray, places: HostArray) -> HostArray:
    """See `Engine.take`."""
    if not places.size:
        return np.empty(places.shape, values.dtype)
    return _gathered(values, to_device(np.asarray(places, np.int64)))


def put(values: DeviceArray, places: HostArray, new: HostArray) -> None:
    """See `Engine.put`."""
    if places.size:
        given = to_device(np.asarray(new, values.dtype))
        _move("put", values, to_device(np.asarray(places, np.int64)), given)


def find(values: DeviceArray, low: int, high: int) -> HostArray:
    """The places whose byte is from `low` to `high`, in order."""
    return to_host(_listed(values, low, high))


def marked(marks: DeviceArray) -> tuple[HostArray, HostArray]:
    """The places whose byte is not 0, in order, and those bytes."""
    places = _listed(marks, 1, 255)
    return to_host(places), _gathered(marks, places)


def recode(direction: DeviceArray, codes: HostArray) -> DeviceArray:
    """See `Engine.recode`."""
    out = empty(direction.shape, np.uint8)
    LISTS.launch("recode", direction, out.size, to_device(codes), out, threads=out.size)
    return out


def _listed(values: DeviceArray, low: int, high: int) -> DeviceArray:
    n_runs = ceil_div(values.size, RUN)
    search = values.view(np.uint8), values.size, low, high, RUN
    counts, places = empty(n_runs, np.int32), empty(0, np.int64)
    LISTS.launch("list_places", *search, counts, False, places, threads=n_runs * WARP)
    starts = np.append(0, to_host(counts).cumsum()).astype(np.int32)
    if starts[-1]:
        places = empty(int(starts[-1]), np.int64)
        LISTS.launch("list_places", *search, to_device(starts), True, places, threads=n_runs * WARP)
    return places


def _gathered(values: DeviceArray, places: DeviceArray) -> HostArray:
    found = empty(places.shape, values.dtype)
    if found.size:
        _move("take", values, places, found)
    return to_host(found)


def _move(name: str, values: DeviceArray, places: DeviceArray, items: DeviceArray) -> None:
    raster, sizes = values.view(np.uint8), (items.nbytes, items.dtype.itemsize)
    LISTS.launch(name, raster, places, *sizes, items.view(np.uint8), threads=items.nbytes)
