"""Directions on the GPU: the host side of ``flats.cu`` and ``routing.cu``."""

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import DeviceArray, HostArray
from gpukernels.device.launcher import LATER
from gpukernels.device.transfers import to_device
from gpukernels.drainage.cuda_launches import (
    IS_FLAT,
    Kernels,
    Worklist,
    empty,
    multiprocessors,
    zeros,
)
from gpukernels.drainage.cuda_lists import marked, put
from gpukernels.drainage.engine import Known

FLATS = Kernels("flats.cu", "mark_flats", "start_steps", "count_steps")
ROUTING = Kernels("routing.cu", "descend", "finish_routes")

_HALO, _PATCH = 2, 32
_BLOCKS_PER_MULTIPROCESSOR = 16


def flat_cells(filled: DeviceArray) -> tuple[HostArray, HostArray]:
    """See `Engine.flat_cells`."""
    places, marks = marked(_mark_flats(filled, _descend(filled, np.ones((len(filled), 3)))))
    return places, marks ^ np.uint8(IS_FLAT)


def flat_distances(filled: DeviceArray, known: Known) -> tuple[DeviceArray, DeviceArray]:
    """See `Engine.flat_distances`."""
    return _steps_across(_mark_flats(filled, _descend(filled, np.ones((len(filled), 3)))), known)


def route(
    filled: DeviceArray, steps: HostArray, known: Known, with_shares: bool
) -> tuple[DeviceArray, DeviceArray | None]:
    """See `Engine.route`."""
    direction = _descend(filled, steps)
    distances = _steps_across(_mark_flats(filled, direction), known)
    shares = empty(filled.shape if with_shares else 0, np.int8)
    given = filled, *distances, to_device(steps), to_device(1 / steps), *filled.shape
    ROUTING.launch("finish_routes", *given, direction, with_shares, shares, threads=filled.size)
    return direction, shares if with_shares else None


def _descend(filled: DeviceArray, steps: HostArray) -> DeviceArray:
    direction, per_step = empty(filled.shape, np.uint8), to_device((1 / steps).astype(np.float32))
    ROUTING.launch("descend", filled, per_step, *filled.shape, direction, threads=filled.size)
    return direction


def _mark_flats(filled: DeviceArray, direction: DeviceArray) -> DeviceArray:
    marks = empty(filled.shape, np.uint8)
    FLATS.launch("mark_flats", filled, direction, *filled.shape, marks, threads=filled.size)
    return marks


def _steps_across(marks: DeviceArray, known: Known) -> tuple[DeviceArray, DeviceArray]:
    down, across = (ceil_div(length - 2 * _HALO, _PATCH) for length in marks.shape)
    n_items = 2 * down * across
    steps, work = empty((2, *marks.shape), np.int32), Worklist(n_items)
    arguments = marks, *marks.shape, steps, zeros(n_items, np.uint32), *work.arguments
    FLATS.launch("start_steps", *arguments, threads=marks.size)
    for raster in range(2):
        put(steps[raster], known.places, known.steps[:, raster])
    blocks = min(n_items, multiprocessors() * _BLOCKS_PER_MULTIPROCESSOR)
    work.finish(FLATS.bind("count_steps", *arguments, LATER, blocks=blocks, block=4 * _PATCH))
    return steps[0], steps[1]
