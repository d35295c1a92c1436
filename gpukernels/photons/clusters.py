"""Single photons, as windows about the local maxima of the signal.

Of two equal neighbours aare makes two clusters, and this makes one. aare also always tracks the
pedestal, and looks at a pixel's neighbours to do so.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpukernels._checks import positive_number, real_array, whole_number
from gpukernels._needs import Needs
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, HostArray, gpu_holding, to_host
from gpukernels.histogram.corrections import Corrections, Drift, Maps, kernel_maps
from gpukernels.histogram.frames import N_STAGES
from gpukernels.histogram.stages import GainStages
from gpukernels.photons.check import N_SIGNS
from gpukernels.photons.records import (
    HEADROOM,
    SIZES,
    Clusters,
    Search,
    cluster_bytes,
    most_clusters,
)
from gpukernels.photons.signals import (
    LEAST_NORMAL,
    SignalStream,
    as_frames,
    as_map,
    batch_frames,
    preparing_bytes,
    signal_maps,
    signal_maps_bytes,
)

_MAX_PIXELS = 1 << 30
# A threshold, and the float64 noise and two steps on the way to it.
_THRESHOLD_BYTES = 4 + 3 * 8


def find_clusters(
    frames: ArrayLike | Array,
    pedestal: ArrayLike | Array | None,
    noise: ArrayLike | Array,
    gain: ArrayLike | Array | None = None,
    size: int = 3,
    n_sigma: float = 5,
    *,
    mask: ArrayLike | Array | None = None,
    invalid_value: float | None = None,
    gain_stages: GainStages = False,
    drift: Drift | None = None,
    keys: ArrayLike | None = None,
    device: Device = "auto",
    threads: int | None = None,
) -> Clusters:
    """Every cluster in the signals that `calibrate` gives. Both back ends give the same bits.

    A pixel's threshold is ``t = float32(n_sigma * noise / abs(gain))``, from gain stage 0. A
    valid pixel with ``t > 0`` is a centre if its signal is the largest in its window, the first
    of equals in row-major order, and either it exceeds ``t`` or the window's total exceeds
    ``size * t``. The total adds each column downwards and then the columns from the left, in
    float32. Pixels that are invalid or outside the frame count as 0.

    Parameters
    ----------
    frames
        ``(n, rows, cols)`` or one frame, of integers, float32 or float64.
    pedestal, gain, mask, invalid_value, gain_stages, drift
        As for `gpukernels.histogram.Corrections`. One number stands for a whole map.
    noise
        The dark frames' standard deviation in ADU, in any of the shapes of `pedestal`.
    size
        The window's side: 3, 5, 7 or 9.
    n_sigma
        The threshold in units of the noise.
    keys, device, threads
        As for `ClusterFinder`, which prepares its maps only once.

    Examples
    --------
    >>> found = find_clusters(np.uint16([[120, 40], [30, 10]]), pedestal=0, noise=10)
    >>> found.total, found.corner, found.eta_x
    (array([200.], dtype=float32), array([3], dtype=uint8), array([0.25], dtype=float32))
    """
    stack = as_frames(frames)
    rows, cols = stack.shape[-2:]
    n_frames = len(stack) if stack.ndim == 3 else 1
    maps = (as_map(pedestal, stack), as_map(gain, stack))
    with (
        gpu_holding(stack),
        ClusterFinder(
            rows,
            cols,
            stack.dtype,
            Corrections(*maps, mask, invalid_value, gain_stages, drift),
            as_map(noise, stack),
            size=size,
            n_sigma=n_sigma,
            batch_size=max(1, min(n_frames, batch_frames(max(1, rows * cols), stack.dtype))),
            device=select_backend(device, stack),
            threads=threads,
        ) as finder,
    ):
        return finder.find(stack, keys)


def clustering_memory(
    rows: int,
    cols: int,
    dtype: np.dtype[Any],
    *,
    size: int,
    map_stages: int,
    n_frames: int,
    backend: Backend,
    threads: int,
    n_clusters: int | None = None,
) -> Needs:
    """What a `ClusterFinder` allocates, with one result.

    It is given `n_frames` at a time, C-contiguous. On a GPU they are pinned, and are its batch.
    They hold `n_clusters`, by default the most that they can. `map_stages` counts the gain stages
    of all keys.
    """
    n_pixels, n_planes = rows * cols, max(1, map_stages)
    most = n_frames * most_clusters(rows, cols, size)
    n_clusters = most if n_clusters is None else n_clusters
    result = n_clusters * cluster_bytes(size) + 8 * (N_SIGNS + 1) * n_frames
    maps = preparing_bytes(n_pixels, dtype, map_stages) + _THRESHOLD_BYTES * n_planes * n_pixels
    if backend == "cpu":
        from gpukernels.photons import cpu_clusters

        scratch = threads * cpu_clusters.scratch_bytes(rows, cols, size)
        host = {"clusters, and a copy as they grow": 2 * result, "kernel scratch": scratch}
        return Needs({"the kernel's maps": maps, **host}, {})
    from gpukernels.photons import cuda_clusters

    gpu = {
        "the kernel's maps": signal_maps_bytes(n_pixels, dtype, n_planes) + 4 * n_planes * n_pixels,
        "two batches of frames": 2 * n_frames * n_pixels * dtype.itemsize,
        "signals and centres": n_frames * cuda_clusters.frame_bytes(rows, cols),
        "clusters": min(most, int(HEADROOM * n_clusters)) * cluster_bytes(size),
    }
    return Needs({"the kernel's maps": maps, "clusters": result}, gpu)


class ClusterFinder(SignalStream):
    """`find_clusters` for a stream of frames. No bit depends on how they are batched.

    Parameters
    ----------
    rows, cols, dtype
        Of the raw frames.
    corrections
        The maps, the invalid samples and any drift. Tracking takes one thread of a CPU.
    noise, size, n_sigma
        As for `find_clusters`.
    own_rows
        ``(start, stop)``: seek centres, and count signs, only in these rows. Bands that have
        ``size // 2`` further rows on each inner side find just what the whole frame does, since
        tracking looks at no neighbour.
    origin
        ``(y, x)`` of the frames' first pixel, which is added to the centres.
    batch_size
        Frames sent to a GPU at a time. The default fills each of two 32 MiB buffers.
    device, threads
        As for `gpukernels.histogram.PixelHistogram`.

    Examples
    --------
    >>> finder = ClusterFinder(1, 3, "uint16", Corrections(), [[10, 10, 10]], origin=(20, 100))
    >>> found = finder.find(np.uint16([[[0, 0, 50]], [[0, 90, 90]]]), first_frame=7)
    >>> found.n_clusters.tolist(), found.cluster_frame.tolist(), found.x.tolist()
    ([0, 1], [8], [101])
    """

    _taker = "cluster finder"

    def __init__(
        self,
        rows: int,
        cols: int,
        dtype: DTypeLike,
        corrections: Corrections,
        noise: ArrayLike | Array,
        *,
        size: int = 3,
        n_sigma: float = 5,
        own_rows: tuple[int, int] | None = None,
        origin: tuple[int, int] = (0, 0),
        batch_size: int | None = None,
        device: Device = "auto",
        threads: int | None = None,
    ) -> None:
        super().__init__(rows, cols, dtype, corrections, batch_size, device, threads)
        rows, cols = self._frame_shape
        if rows * cols > _MAX_PIXELS:
            raise ValueError(f"A frame may have {_MAX_PIXELS:,} pixels; search it in bands.")
        if size not in SIZES:
            raise ValueError(f"size must be 3, 5, 7 or 9, not {size!r}.")
        start, stop = own_rows or (0, rows)
        start = whole_number("The start of own_rows", start, 0, rows - 1)
        stop = whole_number("The stop of own_rows", stop, start + 1, rows)
        top, left = (whole_number("origin", at, 0, _MAX_PIXELS - 1) for at in origin)
        search = Search(rows, cols, int(size), start, stop, top, left)
        self._pixels = (range(top + start, top + stop), range(left, left + cols))
        self._next_frame = 0
        maps = kernel_maps(corrections, self._frame_shape)
        thresholds = _thresholds(noise, positive_number("n_sigma", n_sigma), maps, (rows, cols))
        prepared = signal_maps(maps, self._dtype, corrections.invalid_value)
        setup = (prepared, thresholds, search, self._batch_shape, self._dtype, self._threads)
        if self._backend == "gpu":
            from gpukernels.photons.cuda_clusters import CudaFinder

            self._engine = CudaFinder(*setup)
        else:
            from gpukernels.photons.cpu_clusters import CpuFinder

            self._engine = CpuFinder(*setup)

    def find(
        self,
        frames: ArrayLike | Array,
        keys: ArrayLike | None = None,
        *,
        first_frame: int | None = None,
    ) -> Clusters:
        """Search a stack ``(n, rows, cols)`` or one frame. It may be overwritten afterwards.

        With maps by key, `keys` has a number from 0 for each frame. Frames are numbered from
        `first_frame`, or on from the last call's.
        """
        with self._lock:
            engine = self._open_engine()
            stack, numbers = self._accept(frames, keys)
            if first_frame is not None:
                self._next_frame = whole_number("first_frame", first_frame, 0)
            arrays, n_clusters, signs = engine.find(stack, numbers, self._next_frame)
            self._next_frame += len(stack)
        return Clusters(*arrays, n_clusters=n_clusters, signs=signs, pixels=self._pixels)  # type: ignore[misc]


def _thresholds(noise: Any, n_sigma: float, maps: Maps, shape: tuple[int, int]) -> HostArray:
    """(keys, pixels), and infinite for a pixel that cannot be a centre."""
    gain = maps.gain[:: maps.n_stages]
    planes = to_host(real_array("noise", noise))
    by_key = [(len(gain), n_stages, *shape) for n_stages in (1, N_STAGES)]
    if planes.shape not in (shape, (N_STAGES, *shape), *by_key):
        raise ValueError(
            f"noise must have shape {shape}, or the pedestal's gain stages and keys, "
            f"not {planes.shape}."
        )
    first_stage = planes if planes.ndim == 2 else planes[..., 0, :, :]
    with np.errstate(over="ignore"):
        in_adu = n_sigma * first_stage.astype(np.float64).reshape(-1, gain.shape[1])
        thresholds = (in_adu / np.abs(gain)).astype(np.float32)
    return np.where(thresholds > 0, np.maximum(thresholds, LEAST_NORMAL), np.float32(np.inf))
