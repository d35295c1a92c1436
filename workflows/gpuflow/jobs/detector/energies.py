"""Frames in keV or as photon counts, alone or in sums."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from math import gcd, prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.description import marks
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.readers.labels import as_attributes
from gpuflow.io.source import CHUNK_BYTES, Region
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.detector.keys import CALIBRATED, By
from gpuflow.jobs.detector.maps import PIXELS, MapLike
from gpuflow.jobs.detector.selection import InvalidValue, Selection, Span, select
from gpuflow.jobs.detector.signals import MapOptions, SignalJob, SignalTask, either
from gpuflow.jobs.detector.zero_check import ZeroCheck, checking_bytes
from gpuflow.runtime import Arrays, Context, Output, Plan, Setting, Stages, run, step_length
from gpuflow.runtime.api.feed import Feed, cut
from gpuflow.runtime.api.frames import BatchReader
from gpuflow.runtime.api.job import Demand, Share
from gpukernels._arithmetic import ceil_div
from gpukernels._checks import real_number, whole_number
from gpukernels._needs import Needs
from gpukernels.device import Backend
from gpukernels.device.arrays import Array, to_host
from gpukernels.histogram.stages import GainStages
from gpukernels.photons import (
    INVALID_COUNT,
    Calibrator,
    FrameStatus,
    calibrating_memory,
    frame_status,
    share_below,
)
from gpukernels.photons.sums import MAX_SUMMED

if TYPE_CHECKING:
    import xarray as xr

# The most input that a step holds at once. A longer sum reads its frames in pieces.
_STEP_BYTES = 32 << 20
_FEWEST_CHUNKS = 16
_ENERGIES = (1e-30, 1e30)
# A chunk at the end is padded, and any is compressed into room for its full size.
_COPIES_WHILE_WRITING = 2
_FAINT_LIGHT = " Faint, even light whose photons are below the noise looks the same."


def calibrate_frames(
    source: SourceLike,
    out: PathLike,
    *,
    pedestal: "MapLike | None" = None,
    gain: "MapLike | None" = None,
    photon_energy: float | None = None,
    sum: int = 1,
    gain_reference: "MapLike | None" = None,
    mask: "MapLike | None" = None,
    noise: "MapLike | None" = None,
    gain_stages: GainStages | None = None,
    hg0: bool | None = None,
    by: By = "auto",
    track_drift: bool = False,
    drift_sigma: float | None = None,
    n_darks: int | None = None,
    invalid_value: InvalidValue = "auto",
    frames: Span | None = None,
    roi: Sequence[Span] | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Convert each sample to ``(value - pedestal) / gain``, with the maps of its own gain stage.

    No bit depends on the device, the chunking or the number of workers.

    Parameters
    ----------
    source, out, pedestal, gain
        As for `pixel_histogram`. A pedestal is needed, and a gain or a `gain_reference`.
    photon_energy
        In keV. Store ``floor(energy / photon_energy + 0.5)`` instead. Negative counts stay.
    sum
        Add up every so many frames, in float64, or as photons after each frame is rounded. One
        invalid sample makes its sum invalid. A short last sum is kept, with a warning.
    drift_sigma
        With `track_drift`, the pedestal follows samples within so many times the noise (default 2).
    gain_reference, mask, noise, gain_stages, hg0, by, track_drift, n_darks
        As for `pixel_histogram`.
    invalid_value, frames, roi, options
        Likewise.

    Returns
    -------
    xarray.Dataset
        ``energy`` (frame, row, col) as float32 with NaN where invalid, or ``photons`` as int32
        with its attribute ``invalid_value``. ``frame`` is each sum's first frame and ``n_summed``
        its length. ``invalid`` (row, col) counts samples. ``below`` is each frame's share of
        negative signals, and ``status`` is 0, or 1 if that is too large for the pedestal to be
        right or the peak of the empty pixels lies away from zero, or 2 without a valid sample.
        With ``dry_run=True``, the `Plan`.

    Examples
    --------
    >>> import tempfile
    >>> raw = np.uint16([[[756, 920, 1076, 1080, 1400]]])
    >>> with tempfile.TemporaryDirectory() as out:
    ...     calibrate_frames(raw, out, pedestal=1000, gain=20, quiet=True).energy.values
    array([[[-12.2,  -4. ,   3.8,   4. ,  20. ]]], dtype=float32)
    """
    source, running = opened(source, options)
    selection = select(source, frames, roi, invalid_value)
    with as_input_errors():
        n_summed = whole_number("sum", sum, 1, MAX_SUMMED)
        if photon_energy is not None:
            photon_energy = real_number("photon_energy", photon_energy, *_ENERGIES)
    if gain is None and gain_reference is None:
        raise InputError(
            "There is no gain to divide by; give a result of 'gpuflow fit-peaks --energy' or a "
            "map in ADU/keV as --gain."
        )
    maps = MapOptions(
        pedestal=pedestal,
        gain=gain,
        gain_reference=gain_reference,
        mask=mask,
        noise=noise,
        gain_stages=gain_stages,
        hg0=hg0,
        by=by,
        track_drift=track_drift,
        drift_sigma=drift_sigma,
        n_darks=n_darks,
    )
    is_long = n_summed > 1 and n_summed * selection.cropped().frame_nbytes > _STEP_BYTES
    job = (LongSumJob if is_long else CalibrateJob)(selection, maps, n_summed, photon_energy)
    return run(job, out, **running)


class CalibrateJob(SignalJob):
    """A step is whole sums, and whole chunks of the output."""

    name = "calibrate"

    def __init__(
        self, selection: Selection, maps: MapOptions, n_summed: int, photon_energy: float | None
    ) -> None:
        self.n_summed, self.photon_energy = n_summed, photon_energy
        self.array = "energy" if photon_energy is None else "photons"
        self._chunk_sums = _sums_per_chunk(selection, n_summed)
        source, self.chunk_frames = selection.cropped(), self._chunk_sums * n_summed
        most = _STEP_BYTES // source.frame_nbytes
        super().__init__(selection, maps, step_length(source, most, multiple_of=self.chunk_frames))
        self.start_of_steps = self.frames.start
        ours, theirs = self.stages_of("pedestal"), self.stages_of("gain")
        if ours and theirs and not ours & theirs:
            raise InputError(
                f"{self.subject('pedestal')} has a map only for gain stage {either(ours)}, and the "
                f"gain only for {either(theirs)}; give maps of the same stage."
            )
        #: `photon_energy` in the unit of the signals.
        self.photon_signal = photon_energy and self._in_signal_units(photon_energy)

    @property
    def listed_frames(self) -> range:
        """The first frame of each sum."""
        return self.frames[:: self.n_summed]

    def parameters(self) -> dict[str, Any]:
        own = {"photon_energy": self.photon_energy, "sum": self.n_summed, "zero_peak": True}
        return {**own, **super().parameters()}

    def tallies(self) -> list[Output]:
        text = "samples that are NaN, lost, masked or have no calibration"
        return [*super().tallies(), self.by_pixel("invalid", "u8", long_name=text, units="count")]

    def outputs(self) -> list[Output]:
        axes = dict(zip(PIXELS, self.source.shape[1:], strict=True))
        dtype, attrs = "f4", {"long_name": "energy", **self.signal_units}
        if self.photon_energy is not None:
            dtype, attrs = "i4", {"long_name": "photons", "units": "count"}
        attrs |= self._described()
        shape = (len(self.listed_frames), self._chunk_sums, axes)
        frames = Output.per_frame(self.array, dtype, *shape, **attrs)
        return [replace(frames, shuffled=self.photon_energy is not None), *super().outputs()]

    def kernel_memory(self, setting: Setting) -> Needs:
        n_pixels = prod(self.source.shape[1:])
        needs = calibrating_memory(
            n_pixels,
            self.source.dtype,
            map_stages=self.calibration.map_stages,
            n_frames=self.frames_at_a_time,
            n_summed=self.n_summed,
            backend=setting.backend,
            threads=setting.threads,
        )
        chunk_bytes = 4 * n_pixels * self._chunk_sums
        own = {
            "writing": _COPIES_WHILE_WRITING * chunk_bytes,
            "finding the zero peak": checking_bytes(self, self.frames_at_a_time),
        }
        return Needs({**needs.host, **own}, needs.gpu)

    @property
    def frames_at_a_time(self) -> int:
        """The most that the kernel is given."""
        return min(self.step_frames, len(self.frames))

    def start(self, parts: range, context: Context) -> "_Converter":
        """A stream that starts from the maps, or from where tracking had got."""
        return _Converter(self, parts, context)

    def units_behind(self, output: Output, chunk: Region) -> Share:
        """A chunk of frames needs only its own step."""
        if output.name != self.array:
            return super().units_behind(output, chunk)
        sums = chunk[0]
        frames = slice(sums.start * self.n_summed, sums.stop * self.n_summed)
        return Share(range(1), self.steps_over(frames))

    def conduct(self, stages: Stages) -> None:
        result = stages.compute(self)
        lengths = np.full(len(self.listed_frames), self.n_summed, np.int32)
        lengths[-1] = self.frames.stop - self.listed_frames[-1]
        stages.store(Output.of("n_summed", ("frame",), lengths, long_name="frames in the sum"))
        self.store_frame_coordinates(stages, ["n_summed"])
        if lengths[-1] < self.n_summed:
            stages.warn(
                f"The last sum has only {lengths[-1]:,} of {self.n_summed:,} frames (see "
                "'n_summed'); choose a multiple with --frames to leave it out."
            )
        n_invalid = int(result.read("invalid").sum())
        stages.summarise(invalid_samples=n_invalid)
        cause = self.lacking_stages() if n_invalid else ""
        self.judge(stages, result, f"Invalid samples: {n_invalid:,}.{cause}", _FAINT_LIGHT)

    def _in_signal_units(self, kev: float) -> float:
        if per_unit := self.calibration.kev_per_unit:
            return kev / per_unit
        if self.calibration.is_flat_field or kev == 1:
            return kev
        raise InputError(
            f"{self.subject('gain')} is in {self.calibration.gain_unit}, but the photon energy is "
            "in keV; give a gain in ADU/keV, or --photon-energy 1 to round to the gain's own unit."
        )

    def _described(self) -> dict[str, Any]:
        """What still holds of the source's description. The runtime adds that of a scan."""
        said, exposure = self.source.description, None
        if said.exposure is not None and len(self.frames) % self.n_summed == 0:
            exposure = said.exposure * self.n_summed
        facts = {**said.facts, CALIBRATED: True}
        if self.source.shape[1:] != self.readout.detector_shape:
            origin = [pixels.start for pixels in self.detector_pixels]
            facts |= {"origin": origin, "detector_shape": list(self.readout.detector_shape)}
        invalid = () if self.photon_energy is None else marks(INVALID_COUNT)
        return as_attributes(
            replace(
                said,
                scan={},
                invalid=invalid,
                mask_is_applied=False,
                saturation=None,
                exposure=exposure,
                facts=facts,
            )
        )


class LongSumJob(CalibrateJob):
    """A step is one sum, whose frames are too many to hold. They are read as they are added."""

    @property
    def frames_at_a_time(self) -> int:
        """Whole chunks of the source, if they fit."""
        most = max(1, _STEP_BYTES // self.source.frame_nbytes)
        return most - most % self.source.chunks[0] or most

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """One."""
        return 1

    def batch_frames(self, setting: Setting) -> int:
        """A piece of a step."""
        return self.frames_at_a_time

    def frame_demand(self, parts: range, setting: Setting) -> Demand:
        """Its reader passes on what the GPU has decoded."""
        return replace(super().frame_demand(parts, setting), takes_gpu_frames=True)

    def reader(self, parts: range, context: Context) -> Callable[[range], Any]:
        """Gives an iterator, which reads one piece ahead of its user."""
        demand, pixels = self.frame_demand(parts, context), self.pixels(parts)
        feed = Feed(self.source, demand, context)
        read = BatchReader(feed, lambda at: (slice(at.start, at.stop), *pixels), demand.slots)
        thread = ThreadPoolExecutor(1, thread_name_prefix="gpuflow-read")
        context.resources.enter_context(thread)

        def begin(piece: slice) -> Future[Array]:
            read.claim(frames := range(piece.start, piece.stop))
            return thread.submit(read, frames)

        def in_pieces(steps: range) -> Iterator[tuple[slice, Array]]:
            frames = self.region(parts, steps)[0]
            pieces = cut(frames.start, frames.stop, self.frames_at_a_time)
            coming = begin(pieces[0])
            for index, piece in enumerate(pieces):
                batch = coming.result()
                if index + 1 < len(pieces):
                    coming = begin(pieces[index + 1])
                yield piece, batch

        return in_pieces


class _Converter(SignalTask):
    def __init__(self, job: CalibrateJob, parts: range, context: Context) -> None:
        super().__init__(job, parts, context)
        self._job = job
        rows, cols = job.source.shape[1:]
        calibrator = Calibrator(
            rows,
            cols,
            job.source.dtype,
            self._corrections(),
            photon_energy=job.photon_signal,
            n_summed=job.n_summed,
            batch_size=job.frames_at_a_time,
            device=context.backend,
            threads=context.threads,
        )
        self._calibrator = context.resources.enter_context(calibrator)
        self._invalid = np.zeros((rows, cols), np.uint64)
        self._zero_check = ZeroCheck(job, self._corrections, context)
        self._signs: list[NDArray[np.int64]] = []
        self._is_off: list[NDArray[np.bool_]] = []

    def add(self, steps: range, batch: Any) -> None:
        if not isinstance(self._job, LongSumJob):
            super().add(steps, batch)
            return
        for frames, piece in batch:
            self.take(steps.start, frames, piece)

    def take(self, step: int, frames: slice, batch: Array) -> None:
        """Of a long sum, only the last piece has anything to store."""
        job = self._job
        self._clipped.add(batch)
        self._is_off.append(self._zero_check.is_off(batch, self._keys(frames)))
        # A lone chunk goes to a writer without a copy, and its memory is soon used again.
        length = job.chunk_frames if self._context.backend == "cpu" else len(batch)
        for start in range(0, len(batch), length):
            self._convert(frames.start + start, batch[start : start + length])
        if self._calibrator.n_pending:
            return

        by_frame = np.concatenate(self._signs)
        own_status = frame_status(by_frame, sparse=False)
        own_status[np.concatenate(self._is_off)] = FrameStatus.PEDESTAL_OFF
        self._signs.clear()
        self._is_off.clear()
        starts = np.arange(0, len(by_frame), job.n_summed)
        pooled = np.add.reduceat(by_frame, starts)
        # One bad frame spoils its sum, however well the others hide it.
        worst = np.maximum.reduceat(own_status, starts)
        status = np.maximum(worst, frame_status(pooled, sparse=False))
        self._append(below=share_below(pooled), status=status)

    def _convert(self, start: int, batch: Array) -> None:
        job, stop = self._job, start + len(batch)
        converted = self._calibrator.convert(batch, self._keys(slice(start, stop)))
        self._signs.append(converted.signs)
        values: Any = converted.values
        if self._calibrator.n_pending and stop == job.frames.stop:
            values = np.concatenate([to_host(values), to_host(self._calibrator.finish())])
        if len(values):
            end = ceil_div(stop - job.frames.start, job.n_summed)
            place = (slice(end - len(values), end),)
            self._context.result.write(job.array, place, values, copy=False)

    def by_pixel(self) -> Arrays:
        self._invalid = self._invalid + self._calibrator.take_invalid()
        if not self._job.sequential:
            return {"invalid": self._invalid}
        return {"invalid": self._invalid, "pedestal": np.asarray(self._calibrator.drift().total)}


def _sums_per_chunk(selection: Selection, n_summed: int) -> int:
    """Where it can, a chunk of the output ends with one of the source, or with a share of one."""
    source = selection.cropped()
    most = min(
        CHUNK_BYTES // (4 * prod(selection.frame_shape)),
        _STEP_BYTES // (n_summed * source.frame_nbytes),
        ceil_div(len(selection.frames), n_summed * _FEWEST_CHUNKS),
    )
    period = source.chunks[0] // gcd(source.chunks[0], n_summed)
    if period <= most:
        return most - most % period
    return next(
        size for size in range(max(1, most), 0, -1) if period % size == 0 or 4 * size <= most
    )
