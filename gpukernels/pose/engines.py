"""Choose the back end, and cut work into passes that fit its memory."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from gpukernels._checks import real_array
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, is_device_array, load_cupy, require_gpu, to_host
from gpukernels.device.threads import thread_count
from gpukernels.pose.cameras import Camera, View
from gpukernels.pose.cuda import CudaEngine, spill_bytes
from gpukernels.pose.rig import Model, Rig, model_of

if TYPE_CHECKING:
    from gpukernels.pose.cpu import CpuEngine

Engine: TypeAlias = "CpuEngine | CudaEngine"

#: The working memory of one pass, unless the caller chooses.
PASS_BYTES = 128 << 20
# The CPU rounds a row up to whole vectors.
_MOST_PADDING = 8


def open_engine(
    device: Device, model: Model | None, view: View | None, threads: int | None, *inputs: object
) -> Engine:
    """The engine for `device` and the arrays that it will get."""
    threads = thread_count(threads)
    if select_backend(device, *inputs) == "gpu":
        return CudaEngine(model, view)
    from gpukernels.pose.cpu import CpuEngine  # Numba takes a while to import.

    return CpuEngine(model, view, threads)


def numbers(name: str, values: Any, missing: str = "NaN") -> Array:
    """`values` as an array of real numbers, on the host or the current GPU."""
    array = real_array(name, values, missing)
    if is_device_array(array):
        require_gpu(name, array, load_cupy().cuda.runtime.getDevice())
    return array


def spans(length: int, item_bytes: int, budget: int) -> Iterator[slice]:
    """Cut `length` items into runs that fit `budget`, and hold at least one."""
    step = max(1, budget // max(1, item_bytes))
    return (slice(at, min(at + step, length)) for at in range(0, length, step))


def new_result(shape: tuple[int, ...], dtype: DTypeLike, *inputs: object) -> Array:
    """An uninitialised array, on the GPU if any of `inputs` is."""
    return (load_cupy() if any(map(is_device_array, inputs)) else np).empty(shape, dtype)


def deliver(target: Array, values: Array) -> None:
    """Copy one pass's `values` into part of a `new_result`."""
    if is_device_array(target):
        load_cupy().copyto(target, values)
    else:
        target[...] = to_host(values)


def scratch_bytes(rig: Rig, camera: Camera, backend: Backend, threads: int) -> int:
    """The most that an engine holds for drawing, however many poses there are."""
    image, model = _image_bytes(camera), sum(x.nbytes for x in model_of(rig))
    if backend == "gpu":
        return model + image + spill_bytes(len(rig.vertices), rig.n_joints)
    return model + 2 * image + threads * (10 * image + 192 * len(rig.vertices) + (1 << 20))


def observed_bytes(n_frames: int, camera: Camera) -> int:
    """The most that an engine holds while it observes frames: a padded copy, and masks."""
    return 2 * n_frames * _image_bytes(camera)


def pose_bytes(pose_length: int) -> int:
    """The working memory for one pose: two copies of it, and two matrices a joint."""
    return 40 * pose_length


def _image_bytes(camera: Camera) -> int:
    rows, cols = camera.shape
    return 4 * rows * (cols + _MOST_PADDING)
