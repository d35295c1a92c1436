"""The pedestal and the noise of every pixel, from a dark run."""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.detector.maps import PIXELS
from gpuflow.jobs.detector.selection import InvalidValue, Selection, SelectionJob, Span, select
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
from gpukernels.device.arrays import Array
from gpukernels.histogram import DarkSums, Pedestal
from gpukernels.histogram.dark_sums import MAX_FRAMES, statistics_bytes, sums_bytes
from gpukernels.histogram.frames import N_STAGES, require_stage_bits
from gpukernels.histogram.pedestal import summing_memory

if TYPE_CHECKING:
    import xarray as xr

_BATCH_BYTES = 32 << 20
_COPIES_WHILE_WRITING = 6
# Each output, with the field of `DarkStatistics` that fills it.
_MAPS = {
    "pedestal": ("mean", "float64", "mean of the valid samples", "ADU"),
    "noise": ("noise", "float64", "population standard deviation of the valid samples", "ADU"),
    "total": ("total", "float64", "sum of the valid samples", "ADU"),
    "n_samples": ("count", "uint64", "valid samples", "count"),
}


def measure_pedestal(
    source: SourceLike,
    out: PathLike,
    *,
    gain_stages: bool = False,
    invalid_value: InvalidValue = "auto",
    frames: Span | None = None,
    roi: Sequence[Span] | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Measure each pixel's mean and noise over a dark run.

    Sums are exact for integer frames. No bit of the result depends on the device, the chunking
    or the number of workers, for float frames either.

    Parameters
    ----------
    source, out, invalid_value, frames, roi, options
        As for `pixel_histogram`. NaN and infinities are left out too.
    gain_stages
        Read JUNGFRAU's stage bits, and count each sample towards its own stage.

    Returns
    -------
    xarray.Dataset
        ``pedestal``, ``noise`` (the population standard deviation), ``total`` and ``n_samples``,
        each (row, col), or (stage, row, col) with `gain_stages`. The first two are NaN where no
        sample was valid. With ``dry_run=True``, the `Plan`.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as out:
    ...     dark = measure_pedestal(np.uint16([[[99, 7]], [[101, 7]]]), out, quiet=True).compute()
    >>> dark.pedestal.values, dark.noise.values
    (array([[100.,   7.]]), array([[1., 0.]]))
    """
    source, running = opened(source, options)
    selection = select(source, frames, roi, invalid_value)
    if not 1 <= len(selection.frames) <= MAX_FRAMES:
        raise InputError(
            f"{selection.source.location} has {len(selection.frames):,} frames; "
            f"give a dark run of 1 to {MAX_FRAMES:,}."
        )
    if gain_stages:
        with as_input_errors():
            require_stage_bits(selection.source.dtype)
    return run(PedestalJob(selection, bool(gain_stages)), out, **running)


class PedestalJob(SelectionJob):
    """Integer sums, which merge exactly."""

    name = "pedestal"

    def __init__(self, selection: Selection, gain_stages: bool) -> None:
        self.gain_stages = gain_stages
        self._n_stages = N_STAGES if gain_stages else 1
        self._stage_axis = (N_STAGES,) if gain_stages else ()
        super().__init__(selection, sums_bytes(1, selection.source.dtype, self._n_stages))

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "gain_stages": self.gain_stages}

    def conduct(self, stages: Stages) -> None:
        result = stages.compute(self)
        maps = [result.read(name).reshape(self._n_stages, -1) for name in ("pedestal", "noise")]
        rows = []
        for stage, (pedestal, noise) in enumerate(zip(*maps, strict=True)):
            is_measured = ~np.isnan(pedestal)
            row: dict[str, Any] = {"stage": stage} if self.gain_stages else {}
            row["pixels_measured"] = int(is_measured.sum())
            for name, values in (("median_pedestal", pedestal), ("median_noise", noise)):
                row[name] = float(np.median(values[is_measured])) if is_measured.any() else None
            rows.append(row)
            if not is_measured.any():
                stages.warn(
                    f"No sample is in gain stage {stage}, so its pedestal is NaN; add darks with "
                    "that stage forced if your data uses it."
                    if self.gain_stages
                    else "No sample is valid, so the pedestal is NaN; check the invalid value."
                )
        stages.summarise(**({"stages": rows} if self.gain_stages else rows[0]))

    def outputs(self) -> list[Output]:
        dims = ("stage", *PIXELS) if self.gain_stages else PIXELS
        shape = (*self._stage_axis, *self.source.shape[1:])
        chunks = (*self._stage_axis, *self.chunk)
        maps = [
            Output(name, dims, shape, dtype, chunks, {"long_name": text, "units": units})
            for name, (_, dtype, text, units) in _MAPS.items()
        ]
        stage = [
            Output.coordinate("stage", np.arange(n), long_name="gain stage")
            for n in self._stage_axis
        ]
        return [*maps, *stage, *self.pixel_coordinates()]

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """The sums are touched once per batch, so a batch should be several times as large."""
        return self.steps_per_batch(parts, backend, max(_BATCH_BYTES, 4 * self._sums_bytes(parts)))

    def memory(self, parts: range, setting: Setting) -> Memory:
        kernel = summing_memory(
            prod(self.frame_shape(parts)),
            self.source.dtype,
            self._n_stages,
            n_frames=self.batch_frames(setting),
            backend=setting.backend,
            threads=setting.threads,
        )
        band = parts[:1]
        statistics = statistics_bytes(prod(self.frame_shape(band)), self._n_stages)
        host = {
            **kernel.host,
            **self.reading_memory(parts, setting),
            "writing": _COPIES_WHILE_WRITING * self._sums_bytes(band) + statistics,
        }
        return Memory(host, kernel.gpu, self._sums_bytes(parts))

    def start(self, parts: range, context: Context) -> "_Summer":
        return _Summer(self, parts, context)

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        return vars(DarkSums(**earlier) + DarkSums(**later))

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        statistics = DarkSums(**arrays).statistics()
        region = (*(slice(0, n) for n in self._stage_axis), *self.pixels(range(part, part + 1)))
        for name, (field, *_) in _MAPS.items():
            planes = getattr(statistics, field)
            result.write(name, region, planes if self.gain_stages else planes[0])

    def _sums_bytes(self, parts: range) -> int:
        return sums_bytes(prod(self.frame_shape(parts)), self.source.dtype, self._n_stages)


class _Summer:
    def __init__(self, job: PedestalJob, parts: range, context: Context) -> None:
        self._bands = job.band_slices(parts)
        rows, cols = job.frame_shape(parts)
        pedestal = Pedestal(
            rows,
            cols,
            job.source.dtype,
            gain_stages=job.gain_stages,
            invalid_value=job.invalid_value,
            batch_size=job.batch_frames(context),
            device=context.backend,
            threads=context.threads,
        )
        self._pedestal = context.resources.enter_context(pedestal)

    def add(self, steps: range, batch: Array) -> None:
        self._pedestal.add(batch)

    def snapshot(self) -> list[Arrays]:
        sums = vars(self._pedestal.sums())
        return [{name: array[..., rows, :] for name, array in sums.items()} for rows in self._bands]
