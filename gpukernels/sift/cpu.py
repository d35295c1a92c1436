"""The detector on the CPU: buffers, stages and threads around the Numba kernels."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import TypeVar

import numpy as np

from gpukernels._simd import aligned_zeros
from gpukernels.device.arrays import HostArray
from gpukernels.sift import contrast
from gpukernels.sift.numba_kernels import extrema, features, pyramid
from gpukernels.sift.records import KEYPOINT
from gpukernels.sift.scale_space import (
    BORDER,
    EXTREMUM,
    LEVELS,
    MAX_ANGLES,
    MAX_RADIUS,
    SCALES,
    Buffer,
    Settings,
)

_Result = TypeVar("_Result")

_PIXELS_WORTH_A_THREAD = 1 << 17
_KEYPOINTS_WORTH_A_THREAD = 128
# An extremum as found and as sorted, its angles and indices, and the keypoint that is returned.
_BYTES_PER_KEYPOINT = 2 * EXTREMUM.itemsize + 4 * MAX_ANGLES + 32 + KEYPOINT.itemsize


def _buffers(settings: Settings, threads: int) -> dict[str, Buffer]:
    pitch = settings.octaves[0].pitch if settings.octaves else 0
    band = pyramid.BAND_ROWS * (pitch + 2 * pyramid.MARGIN)
    return {
        "pyramid": Buffer((settings.pyramid_size,), np.float32),
        "rows": Buffer((threads, max(band, extrema.RING_ROWS * pitch)), np.float32),
        "row starts": Buffer((threads, pyramid.BAND_ROWS + 2 * MAX_RADIUS), np.int64),
        "samples": Buffer((threads, features.SAMPLES_SIZE), np.float32),
        "histograms": Buffer((threads, features.SUMS_SIZE), np.float32),
        "extrema": Buffer((threads, settings.first_capacity + 1), EXTREMUM),
    }


def memory_needed(settings: Settings, threads: int) -> dict[str, int]:
    """Bytes of host memory by purpose."""
    needed = {name: buffer.nbytes for name, buffer in _buffers(settings, threads).items()}
    keypoints = settings.first_capacity * _BYTES_PER_KEYPOINT
    return needed | {"passing arrays": max(keypoints, contrast.scratch_bytes(settings.shape))}


class CpuDetector:
    """Works on one frame at a time, sharing each stage among the threads."""

    def __init__(self, settings: Settings, threads: int) -> None:
        self._settings = settings
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="gpukernels")
        self._arrays = {name: aligned_zeros(*b) for name, b in _buffers(settings, threads).items()}
        self._found = list(self._arrays.pop("extrema"))
        self._pyramid = self._arrays["pyramid"]
        self._table = np.array(settings.octaves, np.int64)
        self._levels = [
            self._pyramid[o.offset :][: LEVELS * o.plane].reshape(LEVELS, o.height, o.pitch)
            for o in settings.octaves
        ]
        self._taps = settings.taps()
        self.seconds: dict[str, float] = {}

    def detect(self, frames: HostArray, mask: HostArray | None) -> list[HostArray]:
        """The keypoints of each frame."""
        return [self._detect(frame, mask) for frame in frames]

    def close(self) -> None:
        """Stop the threads."""
        self._pool.shutdown()

    def _detect(self, frame: HostArray, mask: HostArray | None) -> HostArray:
        with self._stage("contrast"):
            self._take_in(frame)
        with self._stage("pyramid"):
            self._build_pyramid()
        with self._stage("extrema"):
            found = self._usable(self._find_extrema(), frame, mask)
        with self._stage("sorting"):
            # The kernels go in memory order, which suits the cache, and write in order of strength.
            found = found[np.unique(found["cell"], return_index=True)[1]]
            order = np.argsort(-found["response"], kind="stable")[: self._settings.max_keypoints]
            if len(order) < len(found):
                found, order = found[np.sort(order)], np.argsort(np.argsort(order))
        with self._stage("orientation"):
            angles, n_angles = self._orient(found)
        with self._stage("descriptors"):
            return self._describe(found, order, angles, n_angles)

    def _take_in(self, frame: HostArray) -> None:
        """Leave the unblurred image in the last level, which is not needed until later."""
        height, width = frame.shape[:2]
        levels, value_range = self._levels[0], self._settings.value_range
        if self._settings.upsample:
            small = levels[0].reshape(-1)[: height * width].reshape(height, width)
            contrast.stretch(frame, value_range, small)
            pyramid.double(small, levels[-1])
        else:
            contrast.stretch(frame, value_range, levels[-1, :, :width])

    def _build_pyramid(self) -> None:
        for number, (_, height, width, _) in enumerate(self._settings.octaves):
            levels = self._levels[number]
            if number:
                finer = self._levels[number - 1][SCALES]
                levels[0, :, :width] = finer[: 2 * height : 2, : 2 * width : 2]
            for level in range(1 if number else 0, LEVELS):
                blur = partial(self._blur, levels[level - 1], levels[level], width, level)
                self._share(blur, height, _PIXELS_WORTH_A_THREAD // width)

    def _blur(
        self, source: HostArray, target: HostArray, width: int, level: int, thread: int, rows: slice
    ) -> None:
        scratch = self._arrays["rows"][thread], self._arrays["row starts"][thread]
        pyramid.blur(source, target, width, self._taps[level], rows.start, rows.stop, *scratch)

    def _find_extrema(self) -> HostArray:
        pieces = []
        for number, (_, height, width, _) in enumerate(self._settings.octaves):
            scan = partial(self._scan, number)
            pieces += self._share(scan, height - 2 * BORDER, _PIXELS_WORTH_A_THREAD // width)
        # Faster than concatenating records.
        return np.frombuffer(bytearray().join(pieces), EXTREMUM)

    def _scan(self, number: int, thread: int, rows: slice) -> bytes:
        settings = self._settings
        where = (settings.octaves[number], number, BORDER + rows.start, BORDER + rows.stop)
        limits = (settings.min_peak, settings.max_curvature)
        while True:
            found, ring = self._found[thread], self._arrays["rows"][thread]
            count = extrema.find_extrema(self._pyramid, *where, *limits, ring, found)
            if count < len(found):  # The last slot takes the overflow.
                return bytes(found[:count].view(np.uint8))
            self._found[thread] = np.empty(count + count // 4 + 1, EXTREMUM)

    def _usable(self, found: HostArray, frame: HostArray, mask: HostArray | None) -> HostArray:
        if mask is None and frame.dtype.kind != "f":
            return found
        spacing = (1 << found["octave"]) / self._settings.zoom
        pixels = tuple(np.rint(found[axis] * spacing).astype(np.intp) for axis in "yx")
        usable = np.isfinite(contrast.grey(frame[pixels][None])[0])
        return found[usable if mask is None else usable & (mask[pixels] != 0)]  # type: ignore[no-any-return]

    def _orient(self, found: HostArray) -> tuple[HostArray, HostArray]:
        angles = np.empty((len(found), MAX_ANGLES), np.float32)
        n_angles = np.empty(len(found), np.int64)

        def orient(thread: int, part: slice) -> None:
            results = angles[part], n_angles[part]
            features.orient(
                self._pyramid, self._table, found[part], *self._scratch(thread), *results
            )

        self._share(orient, len(found), _KEYPOINTS_WORTH_A_THREAD)
        return angles, n_angles

    def _describe(
        self, found: HostArray, order: HostArray, angles: HostArray, n_angles: HostArray
    ) -> HostArray:
        settings = self._settings
        first_slots = np.empty_like(n_angles)
        first_slots[order] = np.cumsum(n_angles[order]) - n_angles[order]
        total = int(n_angles.sum())
        keypoints = np.empty(min(total, settings.max_keypoints or total), KEYPOINT)

        def describe(thread: int, part: slice) -> None:
            points = (column[part] for column in (found, angles, n_angles, first_slots))
            options = (settings.zoom, settings.root_sift, *self._scratch(thread))
            features.describe(self._pyramid, self._table, *points, *options, keypoints)

        self._share(describe, len(found), _KEYPOINTS_WORTH_A_THREAD)
        return keypoints

    def _scratch(self, thread: int) -> tuple[HostArray, HostArray]:
        return self._arrays["samples"][thread], self._arrays["histograms"][thread]

    def _share(
        self, work: Callable[[int, slice], _Result], length: int, grain: int
    ) -> list[_Result]:
        """Call ``work(thread, span)`` on equal spans of at least `grain`, one for each thread."""
        n = max(1, min(self._threads, length // max(grain, 1)))
        spans = [slice(length * k // n, length * (k + 1) // n) for k in range(n)]
        return list(self._pool.map(work, range(n), spans)) if n > 1 else [work(0, spans[0])]

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + perf_counter() - start
