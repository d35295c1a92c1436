"""Warping on the GPU: the host side of ``warping.cu``."""

from math import prod
from pathlib import Path

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array, DeviceArray, load_cupy
from gpukernels.device.launcher import LATER
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.sift.cuda_frames import as_bytes, kind_of
from gpukernels.sift.resampling import SPLINE_BATCH_BYTES, Resampling, value_limits

MODULE = CudaModule(
    Path(__file__).with_name("warping.cu"),
    {"warp_frames": [("NEAREST",), ("LINEAR",), ("CUBIC",)], "fit_splines": [()]},
)

_MAX_FRAMES_PER_LAUNCH = 65_535
_BLOCK, _SPLINE_TILE = (32, 8), 32


def warp_frames(frames: Array, how: Resampling) -> DeviceArray:
    """Queue the work on the current stream."""
    cupy, dtype = load_cupy(), how.fill.dtype
    stream, is_cubic = cupy.cuda.get_current_stream(), how.interpolation == "cubic"
    pixels, out = to_device(frames), cupy.empty(how.shape, dtype)
    count, height, width = frames.shape[:3]
    kind, channels, samples = kind_of(dtype), prod(how.shape[3:]), prod(frames.shape[1:])
    length = _MAX_FRAMES_PER_LAUNCH
    if is_cubic:
        length = max(1, min(length, count, SPLINE_BATCH_BYTES // (8 * samples)))
    splines = cupy.empty(length * samples if is_cubic else 1, np.float64)
    matrices, fill = to_device(how.matrices), to_device(how.fill.view(np.uint8))
    field = cupy.empty(count, np.float32) if how.field is None else to_device(how.field)
    nodes = (0, 0) if how.field is None else how.field.shape[1:3]
    tiles = (ceil_div(width, _SPLINE_TILE), ceil_div(height, _SPLINE_TILE))
    launched = 0
    for start in range(0, count, length):
        part, n_frames = slice(start, start + length), min(length, count - start)
        if n_frames != launched:
            launched = n_frames
            if is_cubic:
                fit = MODULE.kernel("fit_splines").bind(
                    *(LATER, kind, channels, height, width, splines),
                    blocks=(*tiles, n_frames),
                    block=_BLOCK,
                    stream=stream,
                )
            resample = MODULE.kernel("warp_frames", how.interpolation.upper()).bind(
                *(LATER, kind, dtype.itemsize, channels, height, width, splines, LATER),
                *(LATER, *nodes, 1 / how.node_spacing, how.margin),
                *(fill, *value_limits(dtype), LATER, *how.shape[1:3]),
                threads=(how.shape[2], how.shape[1], n_frames),
                block=_BLOCK,
                stream=stream,
            )
        source = as_bytes(pixels[part])
        if is_cubic:
            fit(frames=source)
        resample(frames=source, matrices=matrices[part], field=field[part], out=as_bytes(out[part]))
    return out
