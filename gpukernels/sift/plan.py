"""`SiftPlan`: the detector's public interface and all its validation, for both back ends."""

import threading
from math import isfinite
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

import numpy as np
import psutil
from numpy.typing import ArrayLike, DTypeLike

from gpukernels._checks import as_array, optional_whole_number, positive_number, whole_number
from gpukernels._closing import Closing
from gpukernels.device import Backend, Device, GpuMemoryError, select_backend
from gpukernels.device.arrays import Array, is_device_array, load_cupy, to_host
from gpukernels.device.threads import thread_count
from gpukernels.sift import checks, cuda
from gpukernels.sift.records import KEYPOINT, DeviceKeypoints, Keypoints
from gpukernels.sift.scale_space import Settings

if TYPE_CHECKING:
    from gpukernels.sift.cpu import CpuDetector

_MAX_BATCH = 65_535  # CUDA's limit on grid z
_MAX_SIDE = 1 << 20  # Beyond this, float32 cannot hold a position to a tenth of a pixel.


class SiftOptions(TypedDict, total=False):
    """The keywords that decide an image's keypoints, wherever the detector runs.

    Attributes
    ----------
    upsample : default True
        Double the image first. That finds spots down to a sigma of 1 pixel rather than 2, and so
        several times the keypoints, in four times the time and memory.
    root_sift : default False
        Take the square root of the descriptors (Arandjelović and Zisserman, CVPR 2012), which
        match better.
    max_keypoints : default None
        Keep only the strongest.
    value_range : default None
        The values that become grey levels 0 and 255. By default uint8 is used as it is, and other
        dtypes span percentiles 0.1 to 99.9 of each image, so that hot pixels do no harm.
    contrast_threshold, edge_threshold : default 0.04 and 10
        As in OpenCV: the first drops faint keypoints as it rises, the second edges as it falls.
    """

    upsample: bool
    root_sift: bool
    max_keypoints: int | None
    value_range: tuple[float, float] | None
    contrast_threshold: float
    edge_threshold: float


class MemoryNeed(NamedTuple):
    """The bytes that a plan holds at its peak, on its back end."""

    total: int
    by_purpose: dict[str, int]


class SiftPlan(Closing):
    """Finds SIFT keypoints (Lowe, IJCV 2004) in images of one shape and dtype.

    The plan allocates its buffers once, on first use, so `memory` can be read beforehand. Results
    are in order of falling response, and repeat exactly on one back end. A plan may be shared
    between threads, which take turns.

    Parameters
    ----------
    shape
        ``(rows, cols)``, or ``(rows, cols, 3)`` for RGB. A fourth channel is ignored.
    dtype
        Any real dtype. Pixels that are not finite are filled in, and get no keypoint.
    batch_size
        Frames that the GPU works on at once in `keypoints_batch`.
    capacity
        Keypoints per frame to make room for. The room grows whenever a frame needs more.
    device
        ``"gpu"`` for CuPy's current GPU, ``"cpu"``, or ``"auto"`` for a GPU if one works.
    threads
        CPU threads. The default is ``NUMBA_NUM_THREADS``.
    max_block_size
        The most threads in a CUDA block, 32 or more. It changes no result.
    memory_limit
        The most bytes to plan for. The default is what is free.
    profile
        Record `stage_seconds` on the GPU too.
    **options
        `SiftOptions`: ``upsample``, ``root_sift``, ``max_keypoints``, ``value_range``,
        ``contrast_threshold`` and ``edge_threshold``.

    Raises
    ------
    MemoryError
        If the plan does not fit.

    Examples
    --------
    >>> y, x = np.mgrid[:48, :64]
    >>> image = 4000 * np.exp(-((x - 40.3) ** 2 + (y - 20.0) ** 2) / 18)
    >>> point = SiftPlan(image.shape, image.dtype).keypoints(image)[0]
    >>> print(f"{point['x']:.1f} {point['y']:.1f}", point["desc"].shape)
    40.3 20.0 (128,)
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        *,
        batch_size: int = 1,
        capacity: int | None = None,
        device: Device = "auto",
        threads: int | None = None,
        max_block_size: int | None = None,
        memory_limit: int | None = None,
        profile: bool = False,
        **options: Unpack[SiftOptions],
    ) -> None:
        self._shape = checks.image_shape(shape)
        self._settings = checked_settings(
            shape, dtype, batch_size=batch_size, capacity=capacity, **options
        )
        self._threads = thread_count(threads)
        self._max_block_size = optional_whole_number("max_block_size", max_block_size, 32) or 1024
        self._memory_limit = optional_whole_number("memory_limit", memory_limit)
        self._profile = profile
        self._backend = select_backend(device)
        self._gpu = load_cupy().cuda.Device() if self._backend == "gpu" else None
        self._detector: CpuDetector | cuda.CudaDetector | None = None
        self._lock = threading.Lock()
        self._require_room()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an image."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of an image."""
        return self._settings.dtype

    @property
    def device(self) -> Backend:
        """The back end that was chosen: ``"gpu"`` or ``"cpu"``."""
        return self._backend

    @property
    def memory(self) -> MemoryNeed:
        """What the plan needs, unless a frame has more keypoints than `capacity`."""
        return memory_needed(self._settings, self._backend, self._threads)

    @property
    def octave_shapes(self) -> tuple[tuple[int, int], ...]:
        """The rows and columns of each octave. A tiny image has none, and no keypoints."""
        return tuple((octave.height, octave.width) for octave in self._settings.octaves)

    @property
    def block_sizes(self) -> tuple[int, ...]:
        """The threads per CUDA block in each octave. Empty on the CPU."""
        if self._backend == "cpu" or not self._settings.octaves:
            return ()
        with self._lock:
            return tuple(getattr(self._open(), "block_sizes", ()))

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The time that each stage took in the latest call. On the GPU this needs `profile`."""
        return dict(self._detector.seconds) if self._detector else {}

    def keypoints(self, image: ArrayLike | Array, mask: ArrayLike | Array | None = None) -> Any:
        """The keypoints of one image, as records of `KEYPOINT`.

        A CuPy image gives `DeviceKeypoints`. `mask` is non-zero where keypoints may lie.
        """
        image = as_array("image", image)
        if image.shape != self._shape:
            raise ValueError(
                f"This plan is for images of shape {self._shape}, not {image.shape}; make a plan "
                "for that shape, or give a stack to keypoints_batch."
            )
        return self.keypoints_batch(image[None], mask)[0]

    def keypoints_batch(
        self, frames: ArrayLike | Array, mask: ArrayLike | Array | None = None
    ) -> list[Any]:
        """The `keypoints` of each of any number of frames, with one `mask` for all."""
        stack, usable = as_array("frames", frames), checks.checked_mask(mask, self._shape)
        if stack.shape[1:] != self._shape:
            raise ValueError(
                f"This plan is for stacks of frames of shape {self._shape}, not for an array of "
                f"shape {stack.shape}; make a plan for those frames."
            )
        if stack.dtype.newbyteorder("=") != self.dtype:
            raise ValueError(
                f"This plan is for {self.dtype}, not {stack.dtype}; make one for that."
            )
        if self._backend == "cpu":
            select_backend("cpu", stack)  # Refuses a CuPy array.
            usable = None if usable is None else to_host(usable)
        if not self._settings.octaves or not len(stack):
            return [_no_keypoints(stack) for _ in range(len(stack))]
        with self._lock:
            detector = self._open()
            detector.seconds.clear()
            return detector.detect(stack[..., 0] if self._shape[2:] == (1,) else stack, usable)

    def close(self) -> None:
        """Release the buffers. A later call allocates them again."""
        with self._lock:
            if self._detector is not None:
                self._detector.close()
            self._detector = None

    def _open(self) -> "CpuDetector | cuda.CudaDetector":
        if self._detector is None and self._gpu is not None:
            with self._gpu:
                limits = (self._max_block_size, self._memory_limit)
                self._detector = cuda.CudaDetector(self._settings, *limits, self._profile)
        elif self._detector is None:
            from gpukernels.sift.cpu import CpuDetector  # Numba takes a while to import.

            self._detector = CpuDetector(self._settings, self._threads)
        return self._detector

    def _require_room(self) -> None:
        on_gpu, needed = self._backend == "gpu", self.memory.total
        free = cuda.free_memory() if on_gpu else psutil.virtual_memory().available
        free = min(free, self._memory_limit or free)
        if needed <= free:
            return
        remedies = []
        if self._settings.upsample:
            remedies.append("upsample=False")
        if on_gpu and self._settings.batch_size > 1:
            remedies.append("a smaller batch_size")
        raise (GpuMemoryError if on_gpu else MemoryError)(
            f"SIFT on images of shape {self._shape} needs {needed:,} bytes of "
            f"{'GPU' if on_gpu else 'host'} memory and {free:,} are free; "
            f"use {' or '.join([*remedies, 'a binned or cropped image'])}."
        )


def checked_settings(
    shape: tuple[int, ...],
    dtype: DTypeLike,
    *,
    upsample: bool = True,
    root_sift: bool = False,
    max_keypoints: int | None = None,
    value_range: tuple[float, float] | None = None,
    contrast_threshold: float = 0.04,
    edge_threshold: float = 10.0,
    batch_size: int = 1,
    capacity: int | None = None,
) -> Settings:
    """Validate the arguments of `SiftPlan` that do not depend on the machine."""
    shape, dtype = checks.image_shape(shape), checks.real_dtype(dtype)
    if max(shape) > _MAX_SIDE:
        raise ValueError(
            f"An image may have {_MAX_SIDE:,} pixels a side, not {max(shape):,}; crop it."
        )
    if value_range is None and dtype == np.uint8:
        value_range = (0, 255)
    return Settings(
        shape[:2] if shape[2:] == (1,) else shape,
        dtype,
        bool(upsample),
        bool(root_sift),
        optional_whole_number("max_keypoints", max_keypoints),
        None if value_range is None else _checked_range(value_range),
        positive_number("contrast_threshold", contrast_threshold),
        positive_number("edge_threshold", edge_threshold),
        whole_number("batch_size", batch_size, most=_MAX_BATCH),
        optional_whole_number("capacity", capacity),
    )


def memory_needed(settings: Settings, backend: Backend, threads: int) -> MemoryNeed:
    """What a plan would need, without touching a GPU."""
    if backend == "gpu":
        by_purpose = cuda.memory_needed(settings)
    else:
        from gpukernels.sift import cpu

        by_purpose = cpu.memory_needed(settings, threads)
    return MemoryNeed(sum(by_purpose.values()), by_purpose)


def keypoint_bytes(settings: Settings) -> int:
    """What the keypoints of a richly textured frame take. Fine noise can have more."""
    most = settings.first_capacity
    return KEYPOINT.itemsize * min(most, settings.max_keypoints or most)


def _checked_range(value_range: Any) -> tuple[float, float]:
    low, high = map(float, value_range) if np.shape(value_range) == (2,) else (0.0, 0.0)
    if not (low < high and isfinite(high - low) and isfinite(255 / (high - low))):
        raise ValueError(
            f"value_range must be two finite numbers, low then high, not {value_range}."
        )
    return low, high


def _no_keypoints(like: Array) -> Keypoints:
    if is_device_array(like):
        return DeviceKeypoints(load_cupy().empty((0, KEYPOINT.itemsize // 4), np.uint32))
    return np.empty(0, KEYPOINT)
