"""A histogram for every pixel of a frame stack."""

import warnings
from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.source import CHUNK_BYTES, Source
from gpuflow.runtime import (
    Arrays,
    Context,
    FrameJob,
    Memory,
    Output,
    Plan,
    ResultStore,
    RunOptions,
    Setting,
    run,
)
from gpukernels.device import Backend
from gpukernels.histogram import Axis, PixelHistogram, SaturationWarning, add_saturating
from gpukernels.histogram.counts import FRAME_DTYPES, STORAGE_DTYPES, counter_dtype, one_of
from gpukernels.histogram.histogram import default_batch_size

if TYPE_CHECKING:
    import xarray as xr

_OUTSIDE = {
    "underflow": "samples below the first bin",
    "overflow": "samples at or above the last edge",
    "invalid": "samples that are NaN",
}
_MAPS = {**_OUTSIDE, "saturated": "samples that a full bin could not take"}

_MIN_TILE_PIXELS = 4096
_MIN_BATCH_BYTES = 32 << 20
_COPIES_WHILE_WRITING = 4


def pixel_histogram(
    source: SourceLike,
    out: PathLike,
    *,
    n_bins: int,
    xmin: float,
    xmax: float,
    storage_dtype: DTypeLike = "uint32",
    **options: Unpack[RunOptions],
) -> "xr.Dataset | Plan":
    """Histogram each pixel of a frame stack over time.

    A value falls in bin i if ``bin_edges[i] <= value < bin_edges[i + 1]``, so `xmax` itself is
    overflow. The counts do not depend on the device, the chunking or the number of workers.

    Parameters
    ----------
    source
        Anything that `open_frames` reads, or what it returned: (frame, row, col) of an 8-, 16-
        or 32-bit integer, float32 or float64.
    out
        Where the result goes.
    n_bins, xmin, xmax
        Equal bins on ``[xmin, xmax)``.
    storage_dtype
        The dtype of ``counts``: uint8, uint16, uint32, uint64, float32 or float64. Integer counts
        stop at their maximum, with a warning.
    options
        See `RunOptions`.

    Returns
    -------
    xarray.Dataset
        ``counts`` (row, col, bin), and ``underflow``, ``overflow``, ``invalid`` (NaN) and
        ``saturated`` (row, col). For each pixel they add up to the number of frames. With
        ``dry_run=True``, the `Plan`.

    Examples
    --------
    >>> import tempfile
    >>> frames = np.uint16([[[0, 3]], [[1, 3]], [[1, 4]]])
    >>> with tempfile.TemporaryDirectory() as out:
    ...     pixel_histogram(frames, out, n_bins=4, xmin=0, xmax=4, quiet=True).counts.values
    array([[[1, 2, 0, 0],
            [0, 0, 0, 2]]], dtype=uint32)
    """
    frames = open_frames(source)
    if len(frames.shape) != 3:
        raise InputError(
            f"{frames.location} has shape {frames.shape}, but histograms need (frame, row, col); "
            "pick one colour channel."
        )
    try:
        axis = Axis(n_bins, xmin, xmax)
        storage = one_of("storage_dtype", storage_dtype, STORAGE_DTYPES)
        one_of(f"The dtype of {frames.location}", frames.dtype, FRAME_DTYPES)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    return run(HistogramJob(frames, axis, storage), out, **options)


class HistogramJob(FrameJob):
    """Tiles follow the source's chunks, and each band is one row of chunks of ``counts``."""

    name = "histogram"

    def __init__(self, source: Source, axis: Axis, storage_dtype: np.dtype[Any]) -> None:
        self.axis = axis
        self.counter_dtype = counter_dtype(storage_dtype)
        self._storage_dtype = storage_dtype
        self._bytes_per_pixel = axis.n_bins * self.counter_dtype.itemsize + 8 * len(_OUTSIDE)
        (n_rows, n_cols), tile = source.shape[1:], _tile(source)
        pixels_per_chunk = max(1, CHUNK_BYTES // self._bytes_per_pixel)
        self._chunk_cols = _even_piece(tile[1], n_cols, pixels_per_chunk)
        self._band_rows = _even_piece(tile[0], n_rows, max(1, pixels_per_chunk // tile[1]))
        self._tile_cols = tile[1]
        super().__init__(source, tile=tile, band_rows=self._band_rows)

    def parameters(self) -> dict[str, Any]:
        """The bins and the storage dtype."""
        return {**vars(self.axis), "storage_dtype": self._storage_dtype.name}

    def outputs(self) -> list[Output]:
        """The counts, the maps of samples in no bin, and their coordinates."""
        frame, n_bins = self.source.shape[1:], self.axis.n_bins
        counts = Output(
            "counts",
            ("row", "col", "bin"),
            (*frame, n_bins),
            self._storage_dtype,
            (self._band_rows, self._chunk_cols, n_bins),
            {"long_name": "samples in the bin", "units": "count"},
        )
        band = (self._band_rows, self._tile_cols)
        maps = [
            Output(
                name, ("row", "col"), frame, "uint64", band, {"long_name": text, "units": "count"}
            )
            for name, text in _MAPS.items()
        ]
        return [
            counts,
            *maps,
            *self.pixel_coordinates(),
            Output.coordinate("bin", self.axis.centers(), long_name="bin centre"),
            Output.coordinate("bin_edges", self.axis.edges(), dim="edge", long_name="bin edge"),
        ]

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """The CPU sweeps the counts once per batch, so a batch should be about as large."""
        frame_bytes = self.frame_bytes(parts)
        nbytes = default_batch_size(frame_bytes, backend) * frame_bytes
        if backend == "cpu":
            nbytes = min(nbytes, max(_MIN_BATCH_BYTES, self._counts_bytes(parts)))
        return self.steps_within(parts, nbytes)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """The counts and the batches, on the host and once more on a GPU."""
        counts, frames = self._counts_bytes(parts), self.batch_frames(setting)
        host = {
            "counts": counts,
            **self.reading_memory(parts, setting),
            "writing": _COPIES_WHILE_WRITING * self._counts_bytes(parts[:1]),
        }
        tables = 32 * self.axis.n_bins + (1 << 18)
        if setting.backend == "cpu":
            panel = 640 * min(frames, 65_535)
            return Memory(
                {**host, "kernel scratch": setting.threads * (panel + tables)}, {}, counts
            )
        batches = 2 * frames * self.frame_bytes(parts)
        gpu = {"counts": counts, "two batches of frames": batches, "bin tables": tables}
        return Memory(host, gpu, counts)

    def start(self, parts: range, context: Context) -> "_Counter":
        """Empty histograms for these bands."""
        return _Counter(self, parts, context)

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        """Counts add."""
        return {name: add_saturating(earlier[name], later[name]) for name in earlier}

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        """Store one band."""
        band, counts = self.pixels(range(part, part + 1)), arrays["counts"]
        saturated = np.zeros(counts.shape[:2], np.uint64)
        if self._may_saturate():
            kept = counts.sum(axis=2, dtype=np.uint64) + sum(arrays[name] for name in _OUTSIDE)
            saturated = np.uint64(self.source.shape[0]) - kept
        stored = counts.astype(self._storage_dtype, copy=False)
        for name, values in {**arrays, "counts": stored, "saturated": saturated}.items():
            result.write(name, band, values)

    def finish(self, result: ResultStore) -> list[str]:
        """Warn if bins filled up."""
        lost = int(np.sum(result.array("saturated")[...])) if self._may_saturate() else 0
        if not lost:
            return []
        return [
            f"{lost:,} samples are missing from bins that reached the maximum of "
            f"{self._storage_dtype} (see 'saturated'); use a wider --storage-dtype."
        ]

    def _counts_bytes(self, parts: range) -> int:
        return prod(self.frame_shape(parts)) * self._bytes_per_pixel

    def _may_saturate(self) -> bool:
        return bool(self.source.shape[0] > np.iinfo(self.counter_dtype).max)


class _Counter:
    def __init__(self, job: HistogramJob, parts: range, context: Context) -> None:
        rows, cols = job.frame_shape(parts)
        self._band_rows = [job.frame_shape(range(part, part + 1))[0] for part in parts]
        histogram = PixelHistogram(
            rows,
            cols,
            **vars(job.axis),
            dtype=job.source.dtype,
            storage_dtype=job.counter_dtype,
            # Batches come ready made; the CPU need not gather them a second time.
            batch_size=job.batch_frames(context) if context.backend == "gpu" else 1,
            device=context.backend,
            threads=context.threads,
        )
        self._histogram = context.resources.enter_context(histogram)

    def add(self, steps: range, batch: NDArray[Any]) -> None:
        self._histogram.fill_histogram(batch)

    def snapshot(self) -> list[Arrays]:
        with warnings.catch_warnings(action="ignore", category=SaturationWarning):
            whole = {"counts": self._histogram.values(copy=False)}  # `finish` warns, once
        whole |= {name: getattr(self._histogram, name)() for name in _OUTSIDE}
        return [{name: array[rows] for name, array in whole.items()} for rows in self._bands()]

    def _bands(self) -> Iterator[slice]:
        start = 0
        for rows in self._band_rows:
            yield slice(start, start + rows)
            start += rows


def _tile(source: Source) -> tuple[int, int]:
    """The source's chunk, or a block of them if one is too small to be worth a task."""
    _, n_rows, n_cols = source.shape
    _, rows, cols = source.chunks
    cols = min(n_cols, cols * -(-_MIN_TILE_PIXELS // (rows * cols)))
    return min(n_rows, rows * -(-_MIN_TILE_PIXELS // (rows * cols))), cols


def _even_piece(tile: int, whole: int, most: int) -> int:
    """A chunk length up to `most` whose multiples include every border between tiles."""
    if tile == whole:
        return min(tile, most)
    return next(size for size in range(min(tile, most), 0, -1) if tile % size == 0)
