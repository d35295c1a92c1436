"""A batch of planes on the GPU, and what is derived from them. Nothing here waits for the GPU."""

from collections.abc import Callable, Sequence
from math import isqrt, prod
from pathlib import Path
from typing import Any, Self

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import DeviceArray, load_cupy, take_frames
from gpukernels.device.launcher import BoundLaunch, Kernel
from gpukernels.device.modules import CudaModule
from gpukernels.sift.cuda_frames import as_bytes, kind_of

_CLEANING = ("measure_frames", "clean_frames", "halve", "blur")
_WHITENING = ("sum_cells", "mean_cells", "take_detail", "find_gains", "level_rows", "level_columns")
PLANES = CudaModule(
    Path(__file__).with_name("planes.cu"), {name: [()] for name in (*_CLEANING, *_WHITENING)}
)

# As in tiles.cuh.
_TILE, _TILE_THREADS, _WARP = 32, 128, 32
_LARGEST_BLOCK, _ITEMS_PER_THREAD = 512, 4
_SAMPLES_FOR_SCALE = 1 << 12
_FINE_CELL, _WIDE_CELL = 4, 8
# The middle, near and far taps of a blur, and the weight that a pixel's neighbours must exceed.
_BINOMIAL_BLUR, _SPLINE_BLUR = (6 / 16, 4 / 16, 1 / 16, 0.7), (4 / 6, 1 / 6, 0.0, 0.99)


def over_items(kernel: Kernel, count: int | tuple[int, int], *arguments: Any) -> BoundLaunch:
    """A launch with a thread for each item, on the current stream."""
    return kernel.bind(*arguments, stream=load_cupy().cuda.get_current_stream(), threads=count)


def over_tiles(kernel: Kernel, shape: tuple[int, ...], *arguments: Any) -> BoundLaunch:
    """A launch with a block for each tile of (n, rows, cols) planes."""
    blocks = shape[0] * prod(cells_of(shape[1:], _TILE))
    stream = load_cupy().cuda.get_current_stream()
    return kernel.bind(*arguments, stream=stream, blocks=blocks, block=_TILE_THREADS)


def over_frames(kernel: Kernel, n_frames: int, n_items: int, *arguments: Any) -> BoundLaunch:
    """A launch with a block for each frame. Its size orders the sums, so it is never tuned."""
    block = min(ceil_div(n_items, _ITEMS_PER_THREAD * _WARP) * _WARP, _LARGEST_BLOCK)
    stream = load_cupy().cuda.get_current_stream()
    return kernel.bind(*arguments, stream=stream, blocks=n_frames, block=block)


def cells_of(shape: tuple[int, ...], cell: int) -> tuple[int, int]:
    """How many cover a plane, down and across."""
    return ceil_div(shape[0], cell), ceil_div(shape[1], cell)


def floats(*shape: int) -> DeviceArray:
    """Uninitialised float32."""
    return load_cupy().empty(shape, np.float32)


def sampling_step(shape: tuple[int, ...]) -> int:
    """The pixels between those that give a frame's centre and spread."""
    return isqrt(prod(shape) // _SAMPLES_FOR_SCALE) | 1


class CudaPlanes:
    """`Planes` on the GPU. A blank one is all NaN."""

    def __init__(self, cleaned: DeviceArray, blank: DeviceArray) -> None:
        self._cleaned, self.blank = cleaned, blank
        self._kept: dict[Any, DeviceArray] = {}

    @classmethod
    def of(cls, frames: DeviceArray, ground: DeviceArray | None) -> Self:
        """Grey, less `ground`, scaled and without hot pixels."""
        cupy, (n, rows, cols) = load_cupy(), frames.shape[:3]
        step = sampling_step((rows, cols))
        n_samples = prod(cells_of((rows, cols), step))
        samples, scales = cupy.empty((n, n_samples), float), cupy.empty((n, 2), float)
        cleaned, blank = floats(n, rows, cols), cupy.empty(n, bool)
        pixels = as_bytes(frames), kind_of(frames.dtype), prod(frames.shape[3:])
        source = *pixels, floats(1) if ground is None else ground, ground is not None, rows, cols
        measure = PLANES.kernel("measure_frames")
        over_frames(measure, n, n_samples, *source, step, samples, scales, blank)()
        over_tiles(PLANES.kernel("clean_frames"), cleaned.shape, *source, scales, cleaned)()
        return cls(cleaned, blank)

    def __len__(self) -> int:
        return len(self._cleaned)

    def take(self, indices: Sequence[int]) -> Self:
        """A copy unless it is all of them, so that a few do not keep a whole batch alive."""
        if list(indices) == list(range(len(self))):
            return self
        return type(self)(take_frames(self._cleaned, indices), take_frames(self.blank, indices))

    def joined(self, later: Self) -> Self:
        """A copy."""
        return type(self)(_joined(self._cleaned, later._cleaned), _joined(self.blank, later.blank))

    def kept(self, key: Any, make: Callable[[], DeviceArray]) -> DeviceArray:
        """What `make` gave when this key was first asked for."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def level(self, level: int) -> DeviceArray:
        """The means over blocks of 2**level pixels."""
        if not level:
            return self._cleaned
        return self.kept(("level", level), lambda: _halved(self.level(level - 1)))

    def white(self, level: int) -> DeviceArray:
        """What the search and the score correlate."""
        return self.kept(("white", level), lambda: _whitened(self.level(level)))

    def moving(self, level: int) -> DeviceArray:
        """What the refinement resamples. It costs less to make again than to keep."""
        return _blurred(self.level(level), _BINOMIAL_BLUR)

    def fixed(self, level: int) -> DeviceArray:
        """The same with the blur that resampling adds."""
        return self.kept(("fixed", level), lambda: _blurred(self.moving(level), _SPLINE_BLUR))


def _joined(first: DeviceArray, later: DeviceArray) -> DeviceArray:
    cupy = load_cupy()
    both = cupy.empty((len(first) + len(later), *first.shape[1:]), first.dtype)
    cupy.copyto(both[: len(first)], first)
    cupy.copyto(both[len(first) :], later)
    return both


def _halved(planes: DeviceArray) -> DeviceArray:
    n, rows, cols = planes.shape
    out = floats(n, rows // 2, cols // 2)
    over_tiles(PLANES.kernel("halve"), out.shape, planes, rows, cols, out)()
    return out


def _blurred(planes: DeviceArray, blur: tuple[float, ...]) -> DeviceArray:
    out = floats(*planes.shape)
    over_tiles(PLANES.kernel("blur"), out.shape, planes, *out.shape[1:], *blur, out)()
    return out


def _local_means(planes: DeviceArray, cell: int, *, squared: bool) -> DeviceArray:
    n, *shape = planes.shape
    grid = cells_of(planes.shape[1:], cell)
    sums, means, count = floats(n, *grid, 2), floats(n, *grid), n * prod(grid)
    over_items(PLANES.kernel("sum_cells"), count, planes, count, *shape, cell, squared, sums)()
    over_items(PLANES.kernel("mean_cells"), count, sums, count, *grid, means)()
    return means


def _whitened(planes: DeviceArray) -> DeviceArray:
    n, rows, cols = planes.shape
    out, means = floats(n, rows, cols), _local_means(planes, _FINE_CELL, squared=False)
    detail = PLANES.kernel("take_detail")
    over_tiles(detail, out.shape, planes, rows, cols, means, _FINE_CELL, out)()
    gains = _local_means(out, _WIDE_CELL, squared=True)
    n_cells, n_lines = prod(gains.shape[1:]), n * rows
    over_frames(PLANES.kernel("find_gains"), n, n_cells, gains, n_cells)()
    levelling = PLANES.kernel("level_rows")
    over_items(levelling, n_lines * _WARP, out, n_lines, rows, cols, gains, _WIDE_CELL)()
    over_tiles(PLANES.kernel("level_columns"), (n, 1, cols), out, rows, cols)()
    return out
