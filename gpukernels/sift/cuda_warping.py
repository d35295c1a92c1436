"""Warping on the GPU: the host side of ``warping.cu``."""

from math import prod
from pathlib import Path

import numpy as np

from gpukernels.device.arrays import Array, DeviceArray, HostArray, load_cupy
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.sift.cuda_frames import as_bytes, kind_of

MODULE = CudaModule(Path(__file__).with_name("warping.cu"), {"warp_frames": [()]})

_MAX_FRAMES_PER_LAUNCH = 65_535


def warp_frames(
    frames: Array, matrices: HostArray, fill: HostArray, ceiling: float, shape: tuple[int, ...]
) -> DeviceArray:
    """Frames of `shape`, in the dtype of `fill`. Integers stop at `ceiling`; for floats it is 0."""
    cupy = load_cupy()
    pixels, out = to_device(frames), cupy.empty(shape, fill.dtype)
    layout = (kind_of(fill.dtype), fill.itemsize, prod(shape[3:]), *frames.shape[1:3])
    motions, filler = to_device(matrices), to_device(fill.view(np.uint8))
    for start in range(0, len(out), _MAX_FRAMES_PER_LAUNCH):
        part = slice(start, start + _MAX_FRAMES_PER_LAUNCH)
        MODULE.kernel("warp_frames").launch(
            *(as_bytes(pixels[part]), *layout, motions[part], filler, ceiling),
            *(as_bytes(out[part]), *shape[1:3]),
            threads=(shape[2], shape[1], len(out[part])),
            block=(32, 8),
            stream=cupy.cuda.get_current_stream(),
        )
    return out
