"""Clusters on the GPU: the host side of ``clusters.cu``."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    HostArray,
    Stream,
    copy_to_host,
    fill_with_zeros,
    is_device_array,
    load_cupy,
)
from gpukernels.device.launcher import LATER, BoundLaunch
from gpukernels.device.modules import CudaModule
from gpukernels.histogram.keys import Keys
from gpukernels.photons.check import N_SIGNS
from gpukernels.photons.cuda_signals import Collect, CudaStream
from gpukernels.photons.records import (
    CLUSTER_DTYPES,
    HEADROOM,
    SIZES,
    Found,
    Search,
    joined,
    most_clusters,
    new_arrays,
)
from gpukernels.photons.signals import SignalMaps

MODULE = CudaModule(
    Path(__file__).with_name("clusters.cu"),
    {"mark_centres": [(str(size),) for size in SIZES], "scan_lines": [()], "write_clusters": [()]},
)

_TILE = _WARP = 32
_SCAN_BLOCK = 1024
_WRITTEN_AS_BITS = ("total", "eta_x", "eta_y")


def frame_bytes(rows: int, cols: int) -> int:
    """The scratch for one frame: signals, marks, and starts by row; its signs, start and key."""
    return 4 * (rows * (cols + ceil_div(cols, _TILE) + 1) + N_SIGNS + 2)


class _Scratch(NamedTuple):
    planes: DeviceArray
    marks: DeviceArray
    starts: DeviceArray
    frame_starts: DeviceArray
    signs: DeviceArray


class _Launches(NamedTuple):
    mark: BoundLaunch
    scan: BoundLaunch
    write: BoundLaunch


class CudaFinder(CudaStream):
    """Counts a batch's clusters, waits for their number, and then has them written."""

    def __init__(
        self,
        maps: SignalMaps,
        thresholds: HostArray,
        search: Search,
        batch_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        threads: int,
    ) -> None:
        super().__init__(maps, batch_shape, dtype, threads)
        self._search, self._n_rows = search, search.stop_row - search.first_row
        self._thresholds = self._workspace.upload(thresholds, "the thresholds")
        own = (search.first_row * search.cols, search.stop_row * search.cols)
        self._fill = self._bind("fill_planes", *own, LATER)
        self._scratch: _Scratch | None = None
        self._launches: dict[int, _Launches] = {}
        self._for_the_host: tuple[DeviceArray, ...] = ()

    def find(self, frames: Array, keys: Keys, first_frame: int) -> Found:
        """The clusters of `frames`, which are numbered from `first_frame`."""
        n_clusters = np.empty(len(frames), np.int64)
        signs = np.empty((len(frames), N_SIGNS), np.uint32)
        pieces: list[tuple[Array, ...]] = []
        stays = is_device_array(frames)
        scratch = self._scratch_for(max(1, min(len(frames), self._batch_size)))

        def launch(batch: DeviceArray, keys: DeviceArray, part: slice, stream: Stream) -> Collect:
            n_frames, launches = len(batch), self._launches_for(len(batch), scratch)
            fill_with_zeros(scratch.signs, stream)
            fill_with_zeros(scratch.starts, stream)
            given = {"frames": batch, "n_frames": n_frames, "keys": keys}
            self._fill(stream, **given, signs=scratch.signs, planes=scratch.planes)
            launches.mark(stream, keys=keys)
            launches.scan(stream)

            def collect(stream: Stream) -> None:
                starts = np.empty(n_frames + 1, np.uint32)
                copy_to_host(starts, scratch.frame_starts[: n_frames + 1], stream)
                copy_to_host(signs[part], scratch.signs[:n_frames], stream)
                n_clusters[part] = np.diff(starts)
                if starts[-1]:
                    write = partial(launches.write, stream, first_frame=first_frame + part.start)
                    pieces.append(self._written(write, int(starts[-1]), stays, stream))

            return collect

        self._in_batches(frames, keys, launch)
        with self._workspace.device:
            arrays = joined(pieces, self._search.size, load_cupy().empty if stays else np.empty)
        return Found(arrays, n_clusters, signs.astype(np.int64))

    def _written(self, write: Any, n_found: int, stays: bool, stream: Stream) -> tuple[Array, ...]:
        size = self._search.size
        arrays = new_arrays(n_found, size, load_cupy().empty) if stays else self._room(n_found)
        named = dict(zip(CLUSTER_DTYPES, arrays, strict=True))
        write(**named | {name: named[name].view(np.uint32) for name in _WRITTEN_AS_BITS})
        if stays:
            return arrays
        copies = new_arrays(n_found, size)
        for copy, array in zip(copies, arrays, strict=True):
            copy_to_host(copy, array, stream)
        return copies

    def _room(self, n_found: int) -> tuple[DeviceArray, ...]:
        """Device arrays for clusters on their way to the host."""
        if not self._for_the_host or len(self._for_the_host[0]) < n_found:
            search, self._for_the_host = self._search, ()
            most = self._batch_size * most_clusters(self._n_rows, search.cols, search.size)
            empty = partial(self._workspace.empty, purpose="the clusters (see batch_size)")
            self._for_the_host = new_arrays(min(most, int(HEADROOM * n_found)), search.size, empty)
        return tuple(array[:n_found] for array in self._for_the_host)

    def _scratch_for(self, n_frames: int) -> _Scratch:
        if self._scratch is None or len(self._scratch.planes) < n_frames:
            self._workspace.wait()
            self._scratch, self._launches = None, {}
            n_lines, n_words = n_frames * self._n_rows, ceil_div(self._search.cols, _TILE)
            empty = partial(
                self._workspace.empty, dtype=np.uint32, purpose="the search (see batch_size)"
            )
            self._scratch = _Scratch(
                planes=empty((n_frames, self._n_pixels)),
                marks=empty((n_lines, n_words)),
                starts=empty((n_lines + 1,)),
                frame_starts=empty((n_frames + 1,)),
                signs=empty((n_frames, N_SIGNS)),
            )
        return self._scratch

    def _launches_for(self, n_frames: int, scratch: _Scratch) -> _Launches:
        if n_frames in self._launches:
            return self._launches[n_frames]
        search, stream, n_lines = self._search, self._workspace.stream, n_frames * self._n_rows
        mark = MODULE.kernel("mark_centres", str(search.size)).bind(
            *(scratch.planes, search.rows, search.cols, search.first_row, search.stop_row),
            *(self._thresholds, LATER, self._has_keys, scratch.marks, scratch.starts),
            blocks=n_frames * ceil_div(self._n_rows, _TILE) * ceil_div(search.cols, _TILE),
            block=256,
            stream=stream,
        )
        scan = MODULE.kernel("scan_lines").bind(
            *(scratch.starts, n_lines, self._n_rows, scratch.frame_starts),
            blocks=1,
            block=min(_SCAN_BLOCK, _WARP * ceil_div(n_lines + 1, _WARP)),
            stream=stream,
        )
        write = MODULE.kernel("write_clusters").bind(
            *(scratch.planes, *search, scratch.marks, scratch.starts, n_lines, LATER),
            *[LATER] * len(CLUSTER_DTYPES),
            threads=n_lines * _WARP,
            block=128,
            stream=stream,
        )
        # A stream has full batches, and a last one of any length.
        full = {n: bound for n, bound in self._launches.items() if n == len(scratch.planes)}
        self._launches = {**full, n_frames: _Launches(mark, scan, write)}
        return self._launches[n_frames]
