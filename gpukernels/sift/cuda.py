"""The detector on the GPU: buffers and launches. The host waits once for a batch's counts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device import GpuMemoryError, Workspace
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    Stream,
    copy_to_host,
    fill_with_zeros,
    is_device_array,
    load_cupy,
    require_gpu,
)
from gpukernels.device.launcher import LATER, BoundLaunch, Kernel, device_limits
from gpukernels.device.modules import CudaModule
from gpukernels.sift.cuda_frames import as_bytes, kind_of, upload
from gpukernels.sift.records import KEYPOINT, DeviceKeypoints, Keypoints
from gpukernels.sift.scale_space import (
    EXTREMUM,
    LEVELS,
    MAX_ANGLES,
    MAX_RADIUS,
    SCALES,
    Buffer,
    Octave,
    Settings,
)


def _module(name: str, *kernels: str, options: tuple[str, ...] = ()) -> CudaModule:
    return CudaModule(Path(__file__).with_name(name), {k: [()] for k in kernels}, options)


CONTRAST = _module("contrast.cu", "count_digits", "choose_digits", "stretch")
PYRAMID = CudaModule(
    Path(__file__).with_name("pyramid.cu"),
    {"blur_level": [(str(r),) for r in (5, 7, 8, 10, 13)], "blur_small_octaves": [("8",)]},
)
EXTREMA = _module("extrema.cu", "find_extrema", "place_buckets", "sort_extrema")
FEATURES = _module(
    "features.cu",
    "orient",
    "number_keypoints",
    "describe",
    options=("--prec-div=false", "--prec-sqrt=false"),
)

_WARP = 32
_TILE_WIDTH, _TILE_HEIGHT = 64, 32
# One block gets through this many tiles of a level in about the time that a launch takes.
_TILES_OF_A_SMALL_OCTAVE = 6
_BLOCKS_PER_MULTIPROCESSOR = 8
_PIXELS_PER_COUNTING_THREAD = 16
_SEARCH_WORDS = 3 + 256
_TALLY_WORDS = 1 + 2 * 8192


def _fixed_buffers(settings: Settings) -> dict[str, Buffer]:
    n = settings.batch_size
    return {
        "pyramid": Buffer((n, settings.pyramid_size), np.float32),
        "frames": Buffer((n, *settings.shape), settings.dtype),
        "mask": Buffer(settings.shape[:2], np.uint8),
        "tallies": Buffer((n, _TALLY_WORDS + ceil_div(settings.pyramid_size, 32)), np.uint32),
        "searches": Buffer((n, 2, _SEARCH_WORDS), np.uint64),
        "ranges": Buffer((n, 2), np.float64),
        "totals": Buffer((n, 2), np.uint32),
        "octaves": Buffer((len(settings.octaves) + 1, 5), np.int64),
        "taps": Buffer((LEVELS, MAX_RADIUS + 1), np.float32),
    }


def _keypoint_buffers(n_frames: int, capacity: int) -> dict[str, Buffer]:
    slots = n_frames * capacity
    return {
        "extrema": Buffer((slots, EXTREMUM.itemsize // 8), np.int64),
        "sorted extrema": Buffer((slots, EXTREMUM.itemsize // 8), np.int64),
        "links": Buffer((slots,), np.uint32),
        "angles": Buffer((slots, MAX_ANGLES), np.float32),
        "angle counts": Buffer((slots,), np.uint32),
        "first slots": Buffer((slots,), np.uint32),
        "keypoints": Buffer((slots, KEYPOINT.itemsize // 4), np.uint32),
    }


def memory_needed(settings: Settings, capacity: int | None = None) -> dict[str, int]:
    """Bytes of device memory by purpose."""
    growing = _keypoint_buffers(settings.batch_size, capacity or settings.first_capacity)
    return {name: buffer.nbytes for name, buffer in (_fixed_buffers(settings) | growing).items()}


def free_memory() -> int:
    """Bytes free on the current GPU, once CuPy's pool has returned what it is not using."""
    cupy = load_cupy()
    cupy.get_default_memory_pool().free_all_blocks()
    return int(cupy.cuda.Device().mem_info[0])


def _n_tiles(octave: Octave) -> int:
    return ceil_div(octave.height, _TILE_HEIGHT) * ceil_div(octave.width, _TILE_WIDTH)


class CudaDetector:
    """Works on a batch of frames at a time, which lie along grid z."""

    def __init__(
        self, settings: Settings, max_block_size: int, memory_limit: int | None, profile: bool
    ) -> None:
        self._settings = settings
        self._memory_limit = memory_limit
        self._profile = profile
        self._workspace = self._growing = workspace = Workspace()
        self._limits = device_limits(workspace.device.id)
        self._kernels = {
            name: module.kernel(name)
            for module in (CONTRAST, EXTREMA, FEATURES)
            for name in module.expressions
        }
        radii = [str(len(taps) - 1) for taps in settings.taps()]
        self._kernels["small octaves"] = PYRAMID.kernel("blur_small_octaves", radii[SCALES])
        for level, radius in enumerate(radii):
            self._kernels[f"level {level}"] = PYRAMID.kernel("blur_level", radius)
        self._max_block = max_block_size
        self._bound: dict[tuple[str, int], list[BoundLaunch]] = {}
        self._arrays = {n: workspace.empty(*b, n) for n, b in _fixed_buffers(settings).items()}
        self._allocate_keypoints(settings.first_capacity)
        self._first_tiles = [0, *accumulate(map(_n_tiles, settings.octaves))]
        self._upload_constants()
        self._pyramid = (self._arrays["pyramid"], settings.pyramid_size, self._arrays["octaves"])
        self._tallies = (self._arrays["tallies"], self._arrays["tallies"].shape[1])
        self._channels = settings.shape[2] if len(settings.shape) == 3 else 1
        self._kind = kind_of(settings.dtype)
        # The frames may be the caller's, which no launch may keep.
        self._pixels = (LATER, self._kind, self._channels)
        #: Threads per block for each octave: a thread for each run of eight pixels of a tile.
        self.block_sizes = tuple(
            self._block(f"level {LEVELS - 1}", 4 * min(octave.width + 2 * MAX_RADIUS, _TILE_WIDTH))
            for octave in settings.octaves
        )
        self.seconds: dict[str, float] = {}
        self._events: list[tuple[str, Any, Any]] = []

    def detect(self, frames: Array, mask: Array | None) -> list[Keypoints]:
        """The keypoints of each frame, on the side that the frames are."""
        workspace = self._workspace
        borrowed = [array for array in (frames, mask) if is_device_array(array)]
        for array in borrowed:
            require_gpu("an input", array, workspace.device.id)
        order = workspace.callers_stream() if borrowed else nullcontext(workspace.stream)
        with workspace.device, order as stream:
            self._stream: Stream = stream
            found: list[Keypoints] = []
            masking = self._take_mask(mask)
            for start in range(0, len(frames), self._settings.batch_size):
                found += self._detect(frames[start : start + self._settings.batch_size], masking)
            self._read_clocks()
        return found

    def close(self) -> None:
        """Wait for the GPU and release everything held on it."""
        self._workspace.close()
        self._growing.close()
        self._bound.clear()
        self._arrays.clear()
        del self._pyramid, self._tallies

    def _upload_constants(self) -> None:
        settings, stream = self._settings, self._workspace.stream
        rows = zip((*settings.octaves, (0, 0, 0, 0)), self._first_tiles, strict=True)
        taps = [np.pad(row, (0, MAX_RADIUS + 1 - len(row))) for row in settings.taps()]
        low, high = settings.value_range or (0, 255)
        constants = {
            "octaves": [(*octave, first_tile) for octave, first_tile in rows],
            "taps": taps,
            "ranges": [(low, 255 / (high - low))] * settings.batch_size,
        }
        for name, values in constants.items():
            upload(self._arrays[name], np.array(values), stream)
        stream.synchronize()

    def _allocate_keypoints(self, capacity: int) -> None:
        needed = sum(memory_needed(self._settings, capacity).values())
        if self._memory_limit is not None and needed > self._memory_limit:
            raise GpuMemoryError(
                f"Room for {capacity:,} keypoints a frame needs {needed:,} bytes and memory_limit "
                f"is {self._memory_limit:,}; raise it or lower batch_size."
            )
        buffers = _keypoint_buffers(self._settings.batch_size, capacity)
        self._capacity = 0  # If the allocation fails, the next call tries again.
        self._bound.clear()  # They hold the old buffers.
        for name in buffers:
            self._arrays.pop(name, None)
        self._growing = Workspace()
        self._arrays |= {name: self._growing.empty(*b, name) for name, b in buffers.items()}
        self._capacity = capacity

    def _take_mask(self, mask: Array | None) -> dict[str, Any]:
        if mask is not None and is_device_array(mask):
            return {"mask": as_bytes(mask), "mask_kind": kind_of(mask.dtype), "has_mask": True}
        if mask is not None:
            upload(self._arrays["mask"], mask != 0, self._stream)
        return {"mask": self._arrays["mask"], "mask_kind": 0, "has_mask": mask is not None}

    def _detect(self, frames: Array, masking: dict[str, Any]) -> list[Keypoints]:
        self._n_frames = n_frames = len(frames)
        if not self._capacity:
            self._allocate_keypoints(self._settings.first_capacity)
        with self._stage("upload"):
            inputs = {"frames": self._take_frames(frames), **masking}
        searches = self._arrays["searches"] if self._settings.value_range is None else None
        self._run("contrast", self._bind_contrast, inputs, cleared=searches)
        self._run("pyramid", self._bind_pyramid, inputs)
        totals = np.empty((n_frames, 2), np.uint32)
        while True:
            tallies = self._arrays["tallies"][:n_frames]
            self._run("extrema", self._bind_extrema, inputs, cleared=tallies)
            self._run("sorting", self._bind_sorting, inputs)
            self._run("orientation", self._bind_orientation, inputs)
            self._run("descriptors", self._bind_descriptors, inputs)
            copy_to_host(totals, self._arrays["totals"][:n_frames], self._stream)
            n_extrema, n_keypoints = totals.T.tolist()
            needed = max(*n_extrema, ceil_div(sum(n_keypoints), self._settings.batch_size))
            if needed <= self._capacity:
                break
            self._allocate_keypoints(needed + needed // 2)
        with self._stage("download"):
            points = self._fetch(sum(n_keypoints), is_device_array(frames))
        return [points[start:stop] for start, stop in pairwise([0, *accumulate(n_keypoints)])]

    def _take_frames(self, frames: Array) -> DeviceArray:
        own = self._arrays["frames"][: len(frames)]
        if not is_device_array(frames):
            upload(own, frames, self._stream)
        elif frames.flags.c_contiguous:
            own = frames
        else:
            load_cupy().copyto(own, frames)
        return as_bytes(own)

    def _run(
        self,
        stage: str,
        bind: Callable[[], Iterator[BoundLaunch]],
        inputs: dict[str, Any],
        cleared: DeviceArray | None = None,
    ) -> None:
        """Queue the launches of a stage, which are bound once for each number of frames."""
        key = (stage, self._n_frames)
        if key not in self._bound:
            self._bound[key] = list(bind())
        with self._stage(stage):
            if cleared is not None:
                fill_with_zeros(cleared, self._stream)
            for launch in self._bound[key]:
                launch(self._stream, **{name: inputs[name] for name in launch.open_names})

    def _bind_contrast(self) -> Iterator[BoundLaunch]:
        settings, ranges, pixels = self._settings, self._arrays["ranges"], self._pixels
        height, width = settings.shape[:2]
        if settings.value_range is None:
            # Colours are mixed in float64, and float16 is widened.
            narrowest = 8 if self._channels > 1 else 4 if settings.dtype.kind == "f" else 1
            key_bytes, searches = max(narrowest, settings.dtype.itemsize), self._arrays["searches"]
            block = self._block("count_digits", 256)
            blocks = (self._resident(height * width, block * _PIXELS_PER_COUNTING_THREAD), 2)
            for done in range(key_bytes):
                search = (key_bytes, done, searches)
                yield self._bind("count_digits", blocks, block, *pixels, height * width, *search)
                yield self._bind("choose_digits", (1, 1), _WARP, self._kind, *search, ranges)
        block = self._block("stretch", min(width, 256))
        blocks = (height * ceil_div(width, block), 1)
        how = (height, width, ranges, settings.upsample)
        yield self._bind("stretch", blocks, block, *pixels, *how, *self._pyramid)

    def _bind_pyramid(self) -> Iterator[BoundLaunch]:
        octaves, common = self._settings.octaves, (*self._pyramid, self._arrays["taps"])

        def blur(first: int, stop: int, level: int) -> BoundLaunch:
            tiles = self._first_tiles[stop] - self._first_tiles[first]
            name, which = f"level {level}", (self._first_tiles[first], level)
            block = self._block(name, self.block_sizes[first])
            return self._bind(name, (tiles, 1), block, *common, *which)

        yield blur(0, 1, 0)
        for number, octave in enumerate(octaves):
            if _n_tiles(octave) <= _TILES_OF_A_SMALL_OCTAVE:
                block = self._block("small octaves", self.block_sizes[number])
                yield self._bind("small octaves", (1, 1), block, *common, number, len(octaves))
                break
            for level in range(1, SCALES + 1):
                yield blur(number, number + 1, level)
        for level in range(SCALES + 1, LEVELS):
            yield blur(0, len(octaves), level)

    def _bind_extrema(self) -> Iterator[BoundLaunch]:
        settings = self._settings
        limits = (settings.min_peak, settings.max_curvature)
        masking = (LATER, LATER, LATER)
        frame = (*self._pixels, *settings.shape[:2], settings.zoom, *masking)
        launch = ((self._first_tiles[-1], 2), self._block("find_extrema", 256))
        yield self._bind("find_extrema", *launch, *self._pyramid, *limits, *frame, *self._found())

    def _bind_sorting(self) -> Iterator[BoundLaunch]:
        block = self._block("place_buckets", 512)
        yield self._bind("place_buckets", (1, 1), block, *self._tallies)
        block, ordered = self._block("sort_extrema", 128), self._arrays["sorted extrema"]
        blocks = (ceil_div(self._capacity, block), 1)
        yield self._bind("sort_extrema", blocks, block, *self._found(), ordered)

    def _bind_orientation(self) -> Iterator[BoundLaunch]:
        yield self._bind_per_extremum("orient", self._arrays["angle counts"])
        most = self._most()
        block = self._block("number_keypoints", min(*most, 1024))
        yield self._bind(
            "number_keypoints", (1, 1), block, *self._tallies, *most, *self._numbering()
        )

    def _bind_descriptors(self) -> Iterator[BoundLaunch]:
        settings, keypoints = self._settings, self._arrays["keypoints"]
        output = (settings.zoom, settings.root_sift, keypoints, len(keypoints))
        yield self._bind_per_extremum("describe", *self._numbering(), *output)

    def _bind_per_extremum(self, name: str, *outputs: Any) -> BoundLaunch:
        """A kernel that gives each sorted extremum a warp."""
        arrays, most = self._arrays, self._most()
        extrema = (*self._tallies, arrays["sorted extrema"], *most, arrays["angles"])
        block = min(self._block(each, 128) for each in ("orient", "describe"))
        blocks = (self._resident(min(most), block // _WARP), 1)
        return self._bind(name, blocks, block, *self._pyramid, *extrema, *outputs)

    def _found(self) -> tuple[Any, ...]:
        return *self._tallies, self._arrays["extrema"], self._arrays["links"], self._capacity

    def _most(self) -> tuple[int, int]:
        """The extrema that a frame has room for, and the keypoints that it may keep."""
        return self._capacity, min(self._settings.max_keypoints or 1 << 31, 1 << 31)

    def _numbering(self) -> tuple[DeviceArray, ...]:
        return tuple(self._arrays[name] for name in ("angle counts", "first slots", "totals"))

    def _fetch(self, count: int, stay_on_device: bool) -> Keypoints:
        words = self._arrays["keypoints"][:count]
        if stay_on_device:
            copy = load_cupy().empty(words.shape, words.dtype)
            load_cupy().copyto(copy, words)
            return DeviceKeypoints(copy)
        points = np.empty(count, KEYPOINT)
        if count:
            copy_to_host(points.view(np.uint32), words, self._stream)
        return points

    def _block(self, name: str, wanted: int) -> int:
        """Whole warps for `wanted` threads, within the limits of user, device and kernel."""
        most = min(self._max_block, self._kernels[name].max_block)
        return min(ceil_div(wanted, _WARP), most // _WARP) * _WARP

    def _resident(self, items: int, per_block: int) -> int:
        """Blocks per frame for a kernel that strides: enough for the items, or to fill the GPU."""
        filling = 2 * _BLOCKS_PER_MULTIPROCESSOR * self._limits.multiprocessors
        return min(ceil_div(items, per_block), ceil_div(filling, self._n_frames))

    def _bind(self, name: str, blocks: tuple[int, int], block: int, *arguments: Any) -> BoundLaunch:
        kernel: Kernel = self._kernels[name]
        return kernel.bind(
            *arguments, blocks=(*blocks, self._n_frames), block=block, stream=self._workspace.stream
        )

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        if not self._profile:
            yield
            return
        start = self._stream.record(load_cupy().cuda.Event())
        yield
        self._events.append((name, start, self._stream.record(load_cupy().cuda.Event())))

    def _read_clocks(self) -> None:
        events, self._events = self._events, []
        for name, start, end in events:
            end.synchronize()
            elapsed = load_cupy().cuda.get_elapsed_time(start, end) / 1000
            self.seconds[name] = self.seconds.get(name, 0.0) + elapsed
