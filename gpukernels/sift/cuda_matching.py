"""Matching on the GPU: the host side of ``matching.cu``."""

from pathlib import Path

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array, DeviceArray, load_cupy, to_host
from gpukernels.device.launcher import device_limits
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device

MODULE = CudaModule(
    Path(__file__).with_name("matching.cu"), {"two_nearest": [()], "accept_matches": [()]}
)

_TILE, _BLOCK = 64, 256
_BLOCKS_PER_MULTIPROCESSOR = 4
_MAX_SHARES = 16


def match_descriptors(
    ours: Array, theirs: Array, ratio: float, mutual: bool
) -> tuple[DeviceArray, DeviceArray]:
    """The accepted pairs, and their distances."""
    cupy = load_cupy()
    ours, theirs = _words(ours), _words(theirs)
    forward = _two_nearest(ours, theirs)
    reverse = _two_nearest(theirs, ours) if mutual else forward[:0]
    pairs, distances = cupy.empty((len(ours), 2), np.int64), cupy.empty((len(ours),), np.float32)
    count = cupy.empty((1,), np.uint32)
    MODULE.kernel("accept_matches").launch(
        *(forward, len(forward), len(ours), reverse, len(reverse), len(theirs), ratio),
        *(pairs, distances, count),
        blocks=1,
        block=min(ceil_div(len(ours), 32) * 32, 1024),
        stream=cupy.cuda.get_current_stream(),
    )
    n_matches = int(to_host(count)[0])
    return pairs[:n_matches], distances[:n_matches]


def _words(descriptors: Array) -> DeviceArray:
    """Contiguous and aligned for 16-byte loads, which a view of a single record is not."""
    plain = to_device(descriptors)
    if plain.data.ptr % 16:
        plain, view = load_cupy().empty(plain.shape, plain.dtype), plain
        load_cupy().copyto(plain, view)
    return plain.view(np.uint32)


def _two_nearest(queries: DeviceArray, candidates: DeviceArray) -> DeviceArray:
    """With too few queries to fill the GPU, several blocks share the candidates of each."""
    cupy = load_cupy()
    tiles = ceil_div(len(queries), _TILE)
    filling = _BLOCKS_PER_MULTIPROCESSOR * device_limits(queries.device.id).multiprocessors
    shares = min(ceil_div(filling, tiles), ceil_div(len(candidates), _TILE), _MAX_SHARES)
    nearest = cupy.empty((shares, len(queries), 3), np.uint32)
    MODULE.kernel("two_nearest").launch(
        *(queries, len(queries), candidates, len(candidates), nearest),
        blocks=(tiles, shares),
        block=_BLOCK,
        stream=cupy.cuda.get_current_stream(),
    )
    return nearest
