"""The pedestal and the noise of every pixel, from a dark run."""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.detector.clipping import (
    CLIPPED,
    CLIPPED_ATTRIBUTES,
    ClippedCounter,
    clipping_memory,
)
from gpuflow.jobs.detector.keys import (
    CELL,
    KEY,
    By,
    FrameKeys,
    frame_keys,
    high_gain,
    mixes_cells,
    mixes_gains,
    storage_cells,
)
from gpuflow.jobs.detector.maps import PIXELS
from gpuflow.jobs.detector.selection import InvalidValue, Selection, Span, TiledJob, select
from gpuflow.jobs.detector.stages import (
    Staging,
    has_switched_frames,
    noticed_staging,
    stated_staging,
)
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
from gpukernels.histogram.frames import N_STAGES
from gpukernels.histogram.pedestal import summing_memory
from gpukernels.histogram.stages import GainStages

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
    gain_stages: GainStages | None = None,
    by: By = "auto",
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
        Count each sample towards its own stage: True, False, ``"jungfrau"`` or ``"gotthard2"``.
        By default the file's detector decides, or else the data. A run with no frame in stage 1
        or 2 then gives maps of stage 0 alone.
    by
        Give maps for each key: ``"storage_cell"``, ``"scan_step"``, anything else that the source
        has for each frame, or a number n for every n-th frame. By default storage cells are
        kept apart if there are several. None pools all frames.

    Returns
    -------
    xarray.Dataset
        ``pedestal``, ``noise`` (the population standard deviation), ``total`` and ``n_samples``,
        each (row, col), or (stage, row, col) with gain stages, and with keys after a leading
        ``key``. The first two are NaN where no sample was valid. ``at_saturation``, if the source
        knows its limit. With ``dry_run=True``, the `Plan`.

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
    staging = stated_staging(selection, gain_stages) or noticed_staging(selection)
    keys, warnings = _keys(selection, by)
    return run(PedestalJob(selection, staging, keys, warnings), out, **running)


def _keys(selection: Selection, by: By) -> tuple[FrameKeys | None, list[str]]:
    if by is None:
        return None, []
    cells, location = storage_cells(selection), selection.source.location
    if mixes_gains(selection) and by != "high_gain":
        raise InputError(
            f"Only some frames of {location} are in high gain (HG0), which has its own pedestal; "
            "choose one kind with --frames, or give --by high_gain."
        )
    if by == "auto":
        return cells if mixes_cells(None, cells) else None, []
    keys = frame_keys(selection, by)
    if not len(keys.values):
        raise InputError(f"No chosen frame of {location} has a {keys.name}; give another --by.")
    if cells and mixes_cells(keys, cells):
        return keys, [
            f"Storage cells {cells.listed} have their own pedestals, but are averaged within each "
            f"{keys.name}; --by {CELL} keeps them apart."
        ]
    return keys, []


class PedestalJob(TiledJob):
    """Integer sums, which merge exactly."""

    name = "pedestal"

    def __init__(
        self,
        selection: Selection,
        staging: Staging,
        keys: FrameKeys | None = None,
        warnings: Sequence[str] = (),
    ) -> None:
        self.staging, self.keys, self._warnings = staging, keys, warnings
        self.keeps_stages = bool(staging.layout) and (
            not staging.is_implied or has_switched_frames(selection, staging.bits)
        )
        self._n_stages = N_STAGES if self.keeps_stages else 1
        self._n_keys = len(keys.values) if keys else 1
        self._leading = {KEY: self._n_keys} if keys else {}
        self._leading |= {"stage": N_STAGES} if self.keeps_stages else {}
        self._conditions = _conditions(selection)
        pixel_bytes = self._n_keys * sums_bytes(1, selection.source.dtype, self._n_stages)
        super().__init__(selection, pixel_bytes)

    def parameters(self) -> dict[str, Any]:
        return {
            **super().parameters(),
            "gain_stages": self.keeps_stages and self.staging.parameter,
            **(self.keys.parameters() if self.keys else {}),
            **({"stage_bits": False} if self._overrules_the_file() else {}),
        }

    def conduct(self, stages: Stages) -> None:
        for warning in filter(None, (self.staging.warning, *self._warnings)):
            stages.warn(warning)
        result = stages.compute(self)
        maps = [self._overview(result, name) for name in ("pedestal", "noise", "n_samples")]
        rows = []
        for stage, (pedestal, noise, _) in enumerate(zip(*maps, strict=True)):
            is_measured = ~np.isnan(pedestal)
            row: dict[str, Any] = {"stage": stage} if self.keeps_stages else {}
            row["pixels_measured"] = int(is_measured.sum())
            for name, values in (("median_pedestal", pedestal), ("median_noise", noise)):
                row[name] = float(np.median(values[is_measured])) if is_measured.any() else None
            rows.append(row)
            if self.keeps_stages and not is_measured.any() and not self.staging.is_implied:
                stages.warn(
                    f"No sample is in gain stage {stage}, so its pedestal is NaN; add darks with "
                    "that stage forced if your data uses it."
                )
        if not any(row["pixels_measured"] for row in rows):
            stages.warn("No sample is valid, so the pedestal is NaN; check the invalid value.")
        elif self._has_missed_stages(maps[2][0] * self._n_keys):
            stages.warn(
                "A few frames are in gain stage 1 or 2, and were left out; give --gain-stages "
                "for those stages' pedestals."
            )
        if self.keys:
            stages.summarise(by=self.keys.name, keys=self._n_keys)
        stages.summarise(**({"stages": rows} if self.keeps_stages else rows[0]))

    def outputs(self) -> list[Output]:
        dims, leading = (*self._leading, *PIXELS), tuple(self._leading.values())
        frame = self.source.shape[1:]
        maps = []
        for name, (_, dtype, text, units) in _MAPS.items():
            attrs = {"long_name": text, "units": units}
            attrs |= self._conditions if name == "pedestal" else {}
            maps.append(
                Output(name, dims, (*leading, *frame), dtype, (*leading, *self.chunk), attrs)
            )
        if self.saturation is not None:
            maps.append(Output(CLIPPED, PIXELS, frame, "uint64", self.band, CLIPPED_ATTRIBUTES))
        if self.keeps_stages:
            maps.append(Output.coordinate("stage", np.arange(N_STAGES), long_name="gain stage"))
        return [*maps, *(self.keys.coordinates() if self.keys else ()), *self.pixel_coordinates()]

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """The sums are touched once per batch, so a batch should be several times as large."""
        touched = self._sums_bytes(parts)
        if self.keys and not self.keys.take_turns:
            touched //= self._n_keys
        return self.steps_per_batch(parts, backend, max(_BATCH_BYTES, 4 * touched))

    def memory(self, parts: range, setting: Setting) -> Memory:
        kernel = summing_memory(
            prod(self.frame_shape(parts)),
            self.source.dtype,
            self._n_stages,
            n_frames=self.batch_frames(setting),
            backend=setting.backend,
            threads=setting.threads,
            n_keys=self._n_keys,
        )
        band = parts[:1]
        statistics = statistics_bytes(self._n_keys * prod(self.frame_shape(band)), self._n_stages)
        clipping = clipping_memory(self, parts, setting)
        host = {
            **kernel.host,
            **self.reading_memory(parts, setting),
            "writing": _COPIES_WHILE_WRITING * self._sums_bytes(band) + statistics,
            **clipping.host,
        }
        return Memory(host, {**kernel.gpu, **clipping.gpu}, self._sums_bytes(parts))

    def start(self, parts: range, context: Context) -> "_Summer":
        return _Summer(self, parts, context)

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        merged = dict(vars(_sums(earlier) + _sums(later)))
        if self.saturation is not None:
            merged[CLIPPED] = earlier[CLIPPED] + later[CLIPPED]
        return merged

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        statistics, pixels = _sums(arrays).statistics(), self.pixels(range(part, part + 1))
        region = (*(slice(0, n) for n in self._leading.values()), *pixels)
        for name, (field, *_) in _MAPS.items():
            planes = np.moveaxis(getattr(statistics, field), 0, -3)
            result.write(name, region, planes if self.keeps_stages else planes.squeeze(-3))
        if self.saturation is not None:
            result.write(CLIPPED, pixels, arrays[CLIPPED])

    def _sums_bytes(self, parts: range) -> int:
        n_pixels = self._n_keys * prod(self.frame_shape(parts))
        return sums_bytes(n_pixels, self.source.dtype, self._n_stages)

    def _overview(self, result: ResultStore, name: str) -> NDArray[Any]:
        """(stages, pixels). Keys may not all fit in memory, so they are averaged band by band."""
        if not self.keys:
            return result.read(name).reshape(self._n_stages, -1)
        bands, whole = [], [slice(0, n) for n in self._leading.values()]
        for part in range(self.units().groups[-1].stop):
            values = result.read(name, (*whole, *self.pixels(range(part, part + 1))))
            values = values.reshape(self._n_keys, self._n_stages, -1).astype(np.float64)
            with np.errstate(invalid="ignore"):
                bands.append(np.nansum(values, axis=0) / np.sum(~np.isnan(values), axis=0))
        return np.concatenate(bands, axis=1)

    def _overrules_the_file(self) -> bool:
        return not self.staging.layout and stated_staging(self.selection(), None) not in (
            None,
            Staging(),
        )

    def _has_missed_stages(self, n_samples: NDArray[Any]) -> bool:
        """The first look was at some frames only. Most pixels then lack the samples it missed."""
        if self.keeps_stages or not self.staging.layout:
            return False
        is_short = np.median(n_samples[n_samples > 0]) < len(self.frames) - 0.5
        return is_short and has_switched_frames(
            self.selection(), self.staging.bits, look_at_all=True
        )


def _conditions(selection: Selection) -> dict[str, Any]:
    """What a run must share with these darks, as far as it is known."""
    cells = storage_cells(selection)
    is_high = high_gain(selection)
    found = {
        "detector": selection.detector,
        "halves_are_unturned": selection.source.description.facts.get("halves_are_unturned"),
        "high_gain": None if is_high is None else int(is_high),
        CELL: int(cells.values[0]) if cells and len(cells.values) == 1 else None,
    }
    return {name: value for name, value in found.items() if value is not None}


def _sums(arrays: Arrays) -> DarkSums:
    return DarkSums(arrays["terms"], arrays["level"])


class _Summer:
    def __init__(self, job: PedestalJob, parts: range, context: Context) -> None:
        self._job, self._parts, self._bands = job, parts, job.band_slices(parts)
        rows, cols = job.frame_shape(parts)
        pedestal = Pedestal(
            rows,
            cols,
            job.source.dtype,
            gain_stages=job.staging.layout,
            first_stage_only=not job.keeps_stages,
            n_keys=len(job.keys.values) if job.keys else None,
            invalid_value=job.invalid_value,
            batch_size=job.batch_frames(context),
            device=context.backend,
            threads=context.threads,
        )
        self._pedestal = context.resources.enter_context(pedestal)
        self._clipped = ClippedCounter(job, parts, context)

    def add(self, steps: range, batch: Array) -> None:
        keys, frames = self._job.keys, self._job.region(self._parts, steps)[0]
        self._pedestal.add(batch, keys.of(frames) if keys else None)
        self._clipped.add(batch)

    def snapshot(self) -> list[Arrays]:
        sums = vars(self._pedestal.sums()) | self._clipped.arrays()
        return [{name: array[..., rows, :] for name, array in sums.items()} for rows in self._bands]
