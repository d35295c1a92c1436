"""A histogram for every pixel of a frame stack."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from gpuflow.errors import as_input_errors
from gpuflow.io.lazy_files import files_behind
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.source import Source
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.detector.calibration import Calibration
from gpuflow.jobs.detector.clipping import (
    CLIPPED,
    CLIPPED_ATTRIBUTES,
    ClippedCounter,
    clipping_memory,
)
from gpuflow.jobs.detector.keys import By
from gpuflow.jobs.detector.maps import PIXELS, MapLike
from gpuflow.jobs.detector.matching import read_calibration
from gpuflow.jobs.detector.selection import InvalidValue, Selection, Span, TiledJob, select
from gpuflow.jobs.detector.stages import noticed_staging
from gpuflow.runtime import (
    Arrays,
    Context,
    Memory,
    Output,
    Plan,
    ResultStore,
    Setting,
    Stages,
    run,
)
from gpukernels.device import Backend
from gpukernels.device.arrays import Array, to_host
from gpukernels.histogram import (
    Axis,
    PixelHistogram,
    SaturationWarning,
    add_saturating,
)
from gpukernels.histogram.counts import STORAGE_DTYPES, counter_dtype, counts_bytes, one_of
from gpukernels.histogram.histogram import counting_memory, default_batch_size
from gpukernels.histogram.stages import GainStages

if TYPE_CHECKING:
    import xarray as xr

_OUTSIDE = {
    "underflow": "samples below the first bin",
    "overflow": "samples at or above the last edge",
    "invalid": "samples that are NaN, lost, masked or have no calibration",
}
_MAPS = {**_OUTSIDE, "saturated": "samples that a full bin could not take"}
_COUNTERS = ("counts", *_OUTSIDE)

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
    pedestal: "MapLike | None" = None,
    gain: "MapLike | None" = None,
    gain_reference: "MapLike | None" = None,
    mask: "MapLike | None" = None,
    noise: "MapLike | None" = None,
    gain_stages: GainStages | None = None,
    hg0: bool | None = None,
    by: By = "auto",
    track_drift: bool = False,
    n_sigma: float | None = None,
    n_darks: int | None = None,
    invalid_value: InvalidValue = "auto",
    frames: Span | None = None,
    roi: Sequence[Span] | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Histogram ``(value - pedestal) / gain`` for each pixel of a frame stack.

    A value falls in bin i if ``bin_edges[i] <= value < bin_edges[i + 1]``, so `xmax` itself is
    overflow. The counts do not depend on the device, the chunking or the number of workers.

    Parameters
    ----------
    source
        Anything that `open_frames` reads, or what it returned: (frame, row, col) of integers,
        float32 or float64.
    out
        Where the result goes.
    n_bins, xmin, xmax
        Equal bins on ``[xmin, xmax)``.
    storage_dtype
        The dtype of ``counts``: uint8, uint16, uint32, uint64, float32 or float64. Integer counts
        stop at their maximum, with a warning.
    pedestal, gain
        A result of `measure_pedestal` or `fit_peaks`, or its path; or a number, an array or a
        file, of shape ``(rows, cols)`` or with a plane for each of three gain stages. Where a
        gain is zero or an entry is not finite, samples are invalid. A file of jungfrau_utils
        needs no dataset name, and a list has a file for each module. Maps by key, such as a
        pedestal for each storage cell, are applied frame by frame.
    gain_reference
        Instead of `gain`: a microscope's flat field, which multiplies and has no unit.
    mask
        Likewise: pixels where it is not zero are invalid. A fit gives its ``bad_pixels``.
    noise
        The dark frames' standard deviation, if `pedestal` is not a result that holds it.
    gain_stages
        Read stage bits: True, False, ``"jungfrau"`` or ``"gotthard2"``. By default the file's
        detector decides, or else the data. Maps with three planes imply it; maps with one then
        leave the samples of stages 1 and 2 invalid.
    hg0
        Take stage 0 from the maps' fourth planes. By default, if the file says it is in HG0.
    by
        The key of maps that do not name theirs, as for `measure_pedestal`. None lets storage
        cells share one pedestal.
    track_drift, n_sigma, n_darks
        Let the pedestal follow samples within `n_sigma` (default 1) times `noise` of it, with a
        memory of `n_darks` frames (default: those of the dark run). See
        `gpukernels.histogram.Drift`.
    invalid_value
        A raw value that is not data, besides what the source itself marks. ``"max"`` is the
        dtype's maximum, and None counts even the source's marks as data.
    frames, roi
        ``(start, stop)``, and ``((start, stop), (start, stop))`` of rows and columns, or slices.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``counts`` (row, col, bin), and ``underflow``, ``overflow``, ``invalid`` and
        ``saturated`` (row, col). For each pixel they add up to the number of frames. With
        tracking, the final ``pedestal``; and ``at_saturation``, if the source knows its limit. With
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
    source, running = opened(source, options)
    selection = select(source, frames, roi, invalid_value)
    with as_input_errors():
        axis = Axis(n_bins, xmin, xmax)
        storage = one_of("storage_dtype", storage_dtype, STORAGE_DTYPES)
    calibration = read_calibration(
        selection,
        axis,
        pedestal=pedestal,
        gain=gain,
        gain_reference=gain_reference,
        mask=mask,
        noise=noise,
        gain_stages=gain_stages,
        hg0=hg0,
        by=by,
        track_drift=track_drift,
        n_sigma=n_sigma,
        n_darks=n_darks,
    )
    job = HistogramJob(selection, axis, storage, calibration)
    job.other_files = files_behind(pedestal, gain, gain_reference, mask, noise)
    return run(job, out, **running)


class HistogramJob(TiledJob):
    """Counts that add over steps, or with a tracked pedestal, that take the steps in order."""

    name = "histogram"

    def __init__(
        self,
        selection: Selection,
        axis: Axis,
        storage_dtype: np.dtype[Any],
        calibration: Calibration | None = None,
    ) -> None:
        self.axis = axis
        self.calibration = calibration or Calibration()
        self.sequential = self.calibration.drift is not None
        self.counter_dtype = counter_dtype(storage_dtype)
        self._storage_dtype = storage_dtype
        super().__init__(selection, counts_bytes(1, axis.n_bins, storage_dtype))
        self._counters = (*_COUNTERS, *(() if self.saturation is None else (CLIPPED,)))

    def parameters(self) -> dict[str, Any]:
        return {
            **vars(self.axis),
            "storage_dtype": self._storage_dtype.name,
            **super().parameters(),
            **self.calibration.parameters(),
        }

    def other_sources(self) -> Mapping[str, Source]:
        return self.calibration.sources

    def conduct(self, stages: Stages) -> None:
        stages.compute(self)
        if self.calibration.outputs():
            # Adding results in xarray adds their maps too, and this tells what to divide them by.
            runs = np.ones(self.source.shape[1:], np.uint32)
            stages.store(Output.of("n_runs", PIXELS, runs, long_name="runs that were added up"))

    def outputs(self) -> list[Output]:
        frame, n_bins, calibration = self.source.shape[1:], self.axis.n_bins, self.calibration
        attrs: dict[str, Any] = {"long_name": "samples in the bin", "units": "count"}
        if self.source.dtype.kind != "f" and calibration.keeps_whole_steps:
            attrs["sample_step"] = 1
        shape, chunks = (*frame, n_bins), (*self.chunk, n_bins)
        counts = Output("counts", (*PIXELS, "bin"), shape, self._storage_dtype, chunks, attrs)
        described = [(name, "uint64", text, "count") for name, text in _MAPS.items()]
        if self.sequential:
            described.append(
                ("pedestal", "float64", "tracked pedestal after the last frame", "ADU")
            )
        maps = [
            Output(name, PIXELS, frame, dtype, self.band, {"long_name": text, "units": units})
            for name, dtype, text, units in described
        ]
        if self.saturation is not None:
            maps.append(Output(CLIPPED, PIXELS, frame, "uint64", self.band, CLIPPED_ATTRIBUTES))
        unit: dict[str, Any] = {}
        if calibration.gain is not None and not calibration.is_flat_field:
            unit = {"units": calibration.unit} if calibration.unit else {}
        elif calibration.pedestal is not None:
            unit["units"] = "ADU"
        return [
            counts,
            *maps,
            *calibration.outputs(),
            *self.pixel_coordinates(),
            Output.coordinate("bin", self.axis.centers(), long_name="bin centre", **unit),
            Output.coordinate("bin_edges", self.axis.edges(), dim="edge", long_name="bin edge"),
        ]

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """The CPU sweeps the counts once per batch, so a batch should be about as large."""
        frame_bytes = self.frame_bytes(parts)
        nbytes = default_batch_size(frame_bytes, backend) * frame_bytes
        if backend == "cpu":
            nbytes = min(nbytes, max(_MIN_BATCH_BYTES, self._counts_bytes(parts)))
        return self.steps_per_batch(parts, backend, nbytes)

    def memory(self, parts: range, setting: Setting) -> Memory:
        n_pixels, counts = prod(self.frame_shape(parts)), self._counts_bytes(parts)
        kernel = counting_memory(
            n_pixels,
            self.axis.n_bins,
            self.source.dtype,
            self.counter_dtype,
            map_stages=self.calibration.map_stages,
            n_frames=self.batch_frames(setting),
            backend=setting.backend,
            threads=setting.threads,
        )
        # On the CPU a snapshot shows the bins where they lie, and copies only its 8-byte maps.
        snapshot = 8 * n_pixels * (len(_OUTSIDE) + 1)
        if setting.backend == "gpu":
            snapshot += counts
        host = {
            **kernel.host,
            **self.reading_memory(parts, setting),
            "a snapshot": snapshot,
            "writing": _COPIES_WHILE_WRITING * self._counts_bytes(parts[:1]),
        }
        if maps := self.calibration.nbytes:
            host["correction maps"] = maps
        clipping = clipping_memory(self, parts, setting)
        return Memory({**host, **clipping.host}, {**kernel.gpu, **clipping.gpu}, counts)

    def start(self, parts: range, context: Context) -> "_Counter":
        """Empty histograms for these bands, or those that tracking had reached."""
        return _Counter(self, parts, context)

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        """Counts add. A tracked pedestal is the later one."""
        return {
            **later,
            **{name: add_saturating(earlier[name], later[name]) for name in self._counters},
        }

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        band, counts = self.pixels(range(part, part + 1)), arrays["counts"]
        maps = {name: arrays[name] for name in _OUTSIDE}
        saturated = np.zeros(counts.shape[:2], np.uint64)
        if self._may_saturate():
            kept = counts.sum(axis=2, dtype=np.uint64) + sum(maps.values())
            saturated = np.uint64(len(self.frames)) - kept
        if self.saturation is not None:
            mask = self.calibration.mask
            maps[CLIPPED] = (
                arrays[CLIPPED] if mask is None else arrays[CLIPPED] * (mask[0, *band] == 0)
            )
        if drift := self.calibration.drift:
            maps["pedestal"] = arrays["total"] * (1 / drift.n_darks)
        stored = counts.astype(self._storage_dtype, copy=False)
        for name, values in {**maps, "counts": stored, "saturated": saturated}.items():
            result.write(name, band, values)

    def finish(self, result: ResultStore) -> list[str]:
        return [*self.calibration.warnings, *self._unread_stages(result), *self._losses(result)]

    def _unread_stages(self, result: ResultStore) -> list[str]:
        if not self.calibration.is_unexamined:
            return []
        is_outside = any(result.read(name).any() for name in ("overflow", "underflow"))
        if not (is_outside and noticed_staging(self.selection()).layout):
            return []
        return [
            f"The top two bits of the samples of {self.source.location} behave like JUNGFRAU's "
            "gain stage, so those of stages 1 and 2 fell outside the bins; give --gain-stages "
            "with maps for each stage, or --no-gain-stages."
        ]

    def _losses(self, result: ResultStore) -> list[str]:
        if self.frames and (result.read("invalid") == len(self.frames)).all():
            return ["Every sample is invalid; check the maps, the mask and the invalid value."]
        lost = int(np.sum(result.read("saturated"))) if self._may_saturate() else 0
        if not lost:
            return []
        return [
            f"{lost:,} samples are missing from bins that reached the maximum of "
            f"{self._storage_dtype} (see 'saturated'); use a wider --storage-dtype."
        ]

    def _counts_bytes(self, parts: range) -> int:
        return counts_bytes(prod(self.frame_shape(parts)), self.axis.n_bins, self.counter_dtype)

    def _may_saturate(self) -> bool:
        return bool(len(self.frames) > np.iinfo(self.counter_dtype).max)


class _Counter:
    def __init__(self, job: HistogramJob, parts: range, context: Context) -> None:
        self._parts = parts
        self._job, self._bands, self._saved = job, job.band_slices(parts), context.saved
        corrections = job.calibration.corrections(job.pixels(parts), job.invalid_value)
        if corrections.drift and context.saved:
            total = np.concatenate([band["total"] for band in context.saved])
            corrections = replace(corrections, drift=replace(corrections.drift, total=total))
        rows, cols = job.frame_shape(parts)
        histogram = PixelHistogram(
            rows,
            cols,
            **vars(job.axis),
            dtype=job.source.dtype,
            corrections=corrections,
            storage_dtype=job.counter_dtype,
            # Batches come ready made; the CPU need not gather them a second time.
            batch_size=job.batch_frames(context) if context.backend == "gpu" else 1,
            device=context.backend,
            threads=context.threads,
        )
        self._histogram = context.resources.enter_context(histogram)
        self._clipped = ClippedCounter(job, parts, context)

    def add(self, steps: range, batch: Array) -> None:
        keys, frames = self._job.calibration.keys, self._job.region(self._parts, steps)[0]
        # A frame without a storage cell was lost whole, so any maps will do for it.
        self._histogram.fill_histogram(batch, keys.of(frames).clip(0) if keys else None)
        self._clipped.add(batch)

    def snapshot(self) -> list[Arrays]:
        histogram = self._histogram
        out = None
        if histogram.device == "gpu":  # or after frames on the GPU, the counts are copied there
            out = np.empty(histogram.shape, histogram.storage_dtype)
        with warnings.catch_warnings(action="ignore", category=SaturationWarning):
            whole = {"counts": histogram.values(out, copy=False)}  # `finish` warns, once
        whole |= {name: to_host(getattr(histogram, name)()) for name in _OUTSIDE}
        whole |= self._clipped.arrays()
        if self._job.sequential:
            whole["total"] = histogram.drift().total
        bands: list[Arrays] = [
            {k: array[rows] for k, array in whole.items()} for rows in self._bands
        ]
        return list(map(self._job.merge, self._saved, bands)) if self._saved else bands
