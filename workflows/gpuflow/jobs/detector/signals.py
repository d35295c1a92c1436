"""What ``calibrate`` and ``clusters`` share: their maps, their tallies and each frame's check."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.lazy_files import files_behind
from gpuflow.io.passing_on import coordinates
from gpuflow.io.source import Region, Source
from gpuflow.jobs.detector.calibration import Calibration
from gpuflow.jobs.detector.clipping import (
    CLIPPED,
    CLIPPED_ATTRIBUTES,
    ClippedCounter,
    clipping_memory,
)
from gpuflow.jobs.detector.keys import CALIBRATED, By
from gpuflow.jobs.detector.maps import PIXELS, MapLike
from gpuflow.jobs.detector.matching import read_calibration
from gpuflow.jobs.detector.selection import Selection, SelectionJob
from gpuflow.runtime import (
    Arrays,
    Context,
    Memory,
    Output,
    ResultStore,
    Setting,
    Stages,
    flag_attributes,
)
from gpuflow.runtime.api.job import Share
from gpukernels._checks import real_number
from gpukernels._needs import Needs
from gpukernels.device import Backend
from gpukernels.device.arrays import Array
from gpukernels.histogram import Corrections
from gpukernels.histogram.frames import N_STAGES
from gpukernels.histogram.stages import GainStages
from gpukernels.photons import FrameStatus

_DRIFT_SIGMA = 2.0
_BATCH_BYTES = 16 << 20
_ROWS_PER_CHUNK = 1 << 20
# A tally as it grows, in a snapshot, merged with a checkpoint, and twice while it is encoded.
_COPIES_OF_TALLIES = 5


@dataclass(frozen=True)
class MapOptions:
    """The options for maps, as `pixel_histogram` describes them."""

    pedestal: "MapLike | None"
    gain: "MapLike | None"
    gain_reference: "MapLike | None"
    mask: "MapLike | None"
    noise: "MapLike | None"
    gain_stages: GainStages | None
    hg0: bool | None
    by: By
    track_drift: bool
    drift_sigma: float | None
    n_darks: int | None

    def read(self, selection: Selection) -> Calibration:
        """The maps for these samples."""
        if self.pedestal is None:
            raise InputError(
                "There is no pedestal to subtract; give a result of 'gpuflow pedestal' as "
                "--pedestal, or 0 if the frames have none."
            )
        if not selection.frames:
            raise InputError(f"{selection.source.location} has no frames; give a run that has.")
        options = dict(vars(self))
        gate = options.pop("drift_sigma")
        if self.track_drift:
            with as_input_errors():
                gate = real_number("drift_sigma", _DRIFT_SIGMA if gate is None else gate, 0)
        elif gate is not None or self.n_darks is not None:
            raise InputError(
                "drift_sigma and n_darks set drift tracking; add --track-drift or drop them."
            )
        found = read_calibration(selection, None, n_sigma=gate, **options)
        planes = np.asarray(found.pedestal)
        if found.keys and planes.ndim == 3:  # Only the noise may have keys, and kernels go by this.
            by_key = np.broadcast_to(planes, (len(found.keys.values), *planes.shape))
            return replace(found, pedestal=by_key)
        return found

    def files(self) -> Sequence[str]:
        """Those that arrays given as maps are read from."""
        return files_behind(self.pedestal, self.gain, self.gain_reference, self.mask, self.noise)


class SignalJob(SelectionJob):
    """Each step stores its own output, and adds to tallies by pixel and by frame.

    With a tracked pedestal, the steps are taken in order.
    """

    def __init__(self, selection: Selection, maps: MapOptions, step_frames: int) -> None:
        self.calibration = maps.read(selection)
        self.other_files = maps.files()
        self.sequential = self.calibration.drift is not None
        super().__init__(selection, step_frames=step_frames)

    @property
    def listed_frames(self) -> range:
        """The result's coordinate ``frame``."""
        return self.frames

    @property
    def signal_units(self) -> dict[str, Any]:
        """As attributes. A flat field has none, and frames that are calibrated keep theirs."""
        if self.calibration.gain is not None and not self.calibration.is_flat_field:
            return {"units": self.calibration.unit} if self.calibration.unit else {}
        if CALIBRATED in self.source.description.facts:
            return {"units": self.source.attrs["units"]} if "units" in self.source.attrs else {}
        return {} if self.calibration.is_flat_field else {"units": "ADU"}

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), **self.calibration.parameters()}

    def other_sources(self) -> Mapping[str, Source]:
        return self.calibration.sources

    def cpu_seconds(self) -> float:
        """Steps in order gain nothing from a cluster, and this process has all the threads."""
        return 0.0 if self.sequential else super().cpu_seconds()

    def tallies(self) -> list[Output]:
        """The arrays that are stored after the last step."""
        found = [
            self.by_frame("below", "f8", long_name="negative share of the non-zero signals"),
            self.by_frame("status", "u1", long_name="frame check", **flag_attributes(FrameStatus)),
        ]
        if self.saturation is not None:
            found.append(self.by_pixel(CLIPPED, "u8", **CLIPPED_ATTRIBUTES))
        if self.sequential:
            text = "tracked pedestal after the last frame"
            found.append(self.by_pixel("pedestal", "f8", long_name=text, units="ADU"))
        return found

    def by_frame(self, name: str, dtype: str, **attrs: Any) -> Output:
        """A tally whose steps follow one another."""
        length = len(self.listed_frames)
        return Output.per_frame(name, dtype, length, min(length, _ROWS_PER_CHUNK), **attrs)

    def by_pixel(self, name: str, dtype: str, **attrs: Any) -> Output:
        """A tally whose steps add up."""
        rows, cols = self.source.shape[1:]
        chunks = (min(rows, max(1, _ROWS_PER_CHUNK // cols)), cols)
        return Output(name, PIXELS, (rows, cols), dtype, chunks, attrs)

    def outputs(self) -> list[Output]:
        return [*self.tallies(), *self.pixel_coordinates()]

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """Those of a whole chunk of the source, so that it is not decoded for each."""
        chunk_bytes = self.source.chunks[0] * self.frame_bytes(parts)
        return self.steps_per_batch(parts, backend, max(_BATCH_BYTES, chunk_bytes))

    @abstractmethod
    def kernel_memory(self, setting: Setting) -> Needs:
        """That of one step."""

    def memory(self, parts: range, setting: Setting) -> Memory:
        kernel, clipping = self.kernel_memory(setting), clipping_memory(self, parts, setting)
        tallies = sum(prod(each.shape) * np.dtype(each.dtype).itemsize for each in self.tallies())
        host = {
            **kernel.host,
            **self.reading_memory(parts, setting),
            **clipping.host,
            "correction maps": self.calibration.nbytes,
            "tallies": _COPIES_OF_TALLIES * tallies,
        }
        return Memory(host, {**kernel.gpu, **clipping.gpu}, tallies)

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        """A tracked pedestal is the later one."""
        merged = dict(later)
        for name, dims in ((each.name, each.dims) for each in self.tallies()):
            if dims != PIXELS:
                merged[name] = np.concatenate([earlier[name], later[name]])
            elif name != "pedestal":
                merged[name] = earlier[name] + later[name]
        return merged

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        stored = dict(arrays)
        if drift := self.calibration.drift:
            stored["pedestal"] = arrays["pedestal"] * (1 / drift.n_darks)
        if self.saturation is not None and (mask := self.calibration.mask) is not None:
            stored[CLIPPED] = arrays[CLIPPED] * (mask[0] == 0)
        for name, values in stored.items():
            result.write(name, (), values)

    def units_behind(self, output: Output, chunk: Region) -> Share:
        """A tally needs every step."""
        return Share(range(1), range(self.units().n_steps))

    def finish(self, result: ResultStore) -> Sequence[str]:
        return self.calibration.warnings

    def store_frame_coordinates(self, stages: Stages, taken: Sequence[str]) -> None:
        """``frame``, and what the source says of each, unless its name is `taken`."""
        listed = self.listed_frames
        numbers = np.arange(listed.start, listed.stop, listed.step)
        names = {"frame", *taken, *(output.name for output in self.outputs())}
        passed_on = (
            Output.coordinate(
                each.name, np.asarray(each.values)[numbers], dim="frame", **each.attrs
            )
            for each in coordinates(self.source, {"frame": self.source.shape[0]})
            if each.name not in names
        )
        stages.store(Output.coordinate("frame", numbers), *passed_on)

    def judge(self, stages: Stages, result: ResultStore, outcome: str, advice: str = "") -> None:
        """Count the flagged frames in a closing line, after the `outcome`."""
        status = result.read("status")
        n_sound, n_off, n_empty = (int(np.count_nonzero(status == each)) for each in FrameStatus)
        stages.summarise(sound_frames=n_sound, pedestal_off_frames=n_off, no_data_frames=n_empty)
        items = "frames" if self.listed_frames.step == 1 else "sums"
        counts = f"{n_sound:,} sound, {n_off:,} pedestal_off, {n_empty:,} no_data"
        stages.say(f"{outcome} {items.capitalize()}: {counts}.")
        opening = "" if n_sound else "No frame is sound. "
        if n_off:
            stages.warn(
                f"{opening}The pedestal does not fit {n_off:,} of {len(status):,} {items} (see "
                f"'status' and 'below'); measure it again, or use --track-drift.{advice}"
            )
        elif not n_sound:
            stages.warn(
                f"{opening}All {items} lack data; check the maps, the mask and the invalid "
                f"value.{self.lacking_stages()}"
            )

    def stages_of(self, option: str) -> set[int]:
        """The gain stages in which the pedestal or the gain has a value for some pixel."""
        planes = getattr(self.calibration, option)
        if planes is None:
            return set(range(N_STAGES))
        usable = np.isfinite(planes) & ((planes != 0) | (option != "gain"))
        return {stage for stage in range(planes.shape[-3]) if usable[..., stage, :, :].any()}

    def subject(self, option: str) -> str:
        """What to call a map at the start of a sentence."""
        source = self.calibration.sources.get(option)
        return f"The {option}" + (f" {source.location}" if source else "")

    def lacking_stages(self) -> str:
        """A sentence, after a space, if a map leaves the samples of some gain stage invalid."""
        for option in ("pedestal", "gain") if self.calibration.gain_stages else ():
            if lacking := set(range(N_STAGES)) - self.stages_of(option):
                return f" {self.subject(option)} has no map for gain stage {either(lacking)}."
        return ""


def either(stages: set[int]) -> str:
    """For a message."""
    return " or ".join(map(str, sorted(stages)))


class SignalTask(ABC):
    """Hands a subclass one step at a time, and keeps the tallies."""

    def __init__(self, job: SignalJob, parts: range, context: Context) -> None:
        self._tallied, self._parts, self._context = job, parts, context
        self._clipped = ClippedCounter(job, parts, context)
        self._by_frame: dict[str, list[NDArray[Any]]] = {
            each.name: [np.empty(0, each.dtype)] for each in job.tallies() if each.dims != PIXELS
        }

    def add(self, steps: range, batch: Any) -> None:
        """Take the steps in turn."""
        first = self._tallied.region(self._parts, steps)[0].start
        for step in steps:
            frames = self._tallied.region(self._parts, range(step, step + 1))[0]
            self.take(step, frames, batch[frames.start - first : frames.stop - first])

    @abstractmethod
    def take(self, step: int, frames: slice, batch: Array) -> None:
        """Store the output of a step, whose `frames` are in `batch`."""

    @abstractmethod
    def by_pixel(self) -> Arrays:
        """The subclass's tallies so far, with the drift's total as ``pedestal``."""

    def snapshot(self) -> list[Arrays]:
        """The tallies so far."""
        for pieces in self._by_frame.values():
            pieces[:] = [np.concatenate(pieces)]
        arrays = {name: pieces[0] for name, pieces in self._by_frame.items()}
        arrays |= {**self.by_pixel(), **self._clipped.arrays()}
        saved = self._context.saved
        return [self._tallied.merge(saved[0], arrays) if saved else arrays]

    def _corrections(self, rows: slice = slice(None), cols: slice = slice(None)) -> Corrections:
        """For some pixels, with the pedestal that tracking had reached."""
        job, saved = self._tallied, self._context.saved
        corrections = job.calibration.corrections((rows, cols), job.invalid_value)
        if corrections.drift and saved:
            drift = replace(corrections.drift, total=saved[0]["pedestal"][rows, cols])
            return replace(corrections, drift=drift)
        return corrections

    def _keys(self, frames: slice) -> NDArray[Any] | None:
        keys = self._tallied.calibration.keys
        # A frame without a storage cell was lost whole, so any maps will do for it.
        return keys.of(frames).clip(0) if keys else None

    def _append(self, **by_frame: NDArray[Any]) -> None:
        for name, values in by_frame.items():
            self._by_frame[name].append(values)
