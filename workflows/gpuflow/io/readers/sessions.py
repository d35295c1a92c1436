"""What lies beside a depth recording in a session's folder: its settings and its times."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import filesystem, is_local, version_of
from gpuflow.io.readers import listing
from gpuflow.io.readers.files import FileSource
from gpuflow.io.source import Region, Stamp
from gpuflow.io.text import read_text

#: In order of preference, since MoSeq may leave a depth.dat beside the video that it made of it.
RECORDINGS = ("depth.dat", "depth.avi", "depth.mkv")
KINECT_V2_SHAPE = (424, 512)
_KINECT_V2 = {"name": "Kinect v2", "fx": 365, "fy": 365, "cx": 255.5, "cy": 211.5}
_FACTS = {"subjectname": "subject", "sessionname": "session", "starttime": "start_time"}
_MAX_SETTINGS_BYTES = 1 << 20
_SECONDS = {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
# Frames a second that a file's usual unit may give, and that another unit must give instead.
_POSSIBLE_RATES, _LIKELY_RATES = (0.2, 1000), (2, 500)
# A time that is further back than this many frames is no jitter, but another clock.
_MOST_JITTER = 3


class Times(NamedTuple):
    """Rising times in seconds, the file that holds them, and what was wrong with them."""

    seconds: NDArray[np.float64]
    file: str
    warnings: tuple[str, ...] = ()


class SessionSource(FileSource):
    """Frames in one file, whose meaning also depends on some files beside it."""

    sidecars: Sequence[str] = ()

    def describe(self, times: Times | None, settings: dict[str, Any]) -> None:
        """Take in the times and the entries of metadata.json."""
        texts = {name: _printable(settings.get(key)) for key, name in _FACTS.items()}
        facts: dict[str, Any] = {name: text for name, text in texts.items() if text}
        if self.shape[1:] == KINECT_V2_SHAPE:
            facts["camera"] = dict(_KINECT_V2)
        self.description = replace(self.description, facts=facts)
        if settings:
            self.sidecars = [beside(self.file, "metadata.json")]
        if times is None:
            return
        if times.file != self.file:
            self.sidecars = [*self.sidecars, times.file]
        seconds, warnings = _for_each_frame(times, self.shape[0])
        if seconds is not None:
            facts["dropped_frames"] = dropped = _count_dropped(seconds)
            self.description = replace(self.description, per_frame={"time": seconds}, facts=facts)
            if dropped:
                steps = np.diff(seconds)
                warnings.append(
                    f"By its times, {self.location} has {dropped:,} dropped "
                    f"frame{'s' if dropped > 1 else ''}; the longest gap is {steps.max():.3g} s, "
                    f"after frame {steps.argmax():,}."
                )
        self.warnings = [*self.warnings, *times.warnings, *warnings]

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of the frames' file, and of those beside it."""
        yield from super().stamps(region)
        for file in self.sidecars:
            yield Stamp(file, version_of(*filesystem(file)))

    def local_paths(self) -> list[str]:
        """Those of the files that are local."""
        return list(filter(is_local, [self.file, *self.sidecars]))


def _printable(value: object) -> str:
    text = "" if value is None else str(value)
    return "".join(sign if sign.isprintable() else " " for sign in text).strip()


def beside(location: str, name: str) -> str:
    """The path of another file in the same folder."""
    return f"{location.rpartition('/')[0]}/{name}"


def _is_beside(location: str, name: str) -> bool:
    return listing.kind_of(beside(location, name)) == "file"


def is_the_recording(location: str) -> bool:
    """Whether a folder's sidecars are this file's: it is depth.*, or was renamed from that."""
    name = listing.name_of(location).lower()
    return name in RECORDINGS or not any(_is_beside(location, each) for each in RECORDINGS)


def has_sidecars(location: str) -> bool:
    """Whether settings or times lie beside a file."""
    return _is_beside(location, "metadata.json") or _times_file(location) is not None


def read_settings(location: str) -> dict[str, Any]:
    """The entries of the metadata.json beside a recording, by their names in lower case."""
    if not _is_beside(location, "metadata.json"):
        return {}
    path = beside(location, "metadata.json")
    text = read_text(path, limit=_MAX_SETTINGS_BYTES)
    try:
        return {name.strip().casefold(): value for name, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        cause = str(error) if isinstance(error, ValueError) else "it holds no object"
        raise InputError(
            f"{path} is not the JSON of a session ({cause}); restore or correct it."
        ) from None


def _times_file(location: str) -> str | None:
    names = [f"{listing.name_of(location).rpartition('.')[0]}_ts.txt"]
    if is_the_recording(location):
        names += ["depth_ts.txt", "timestamps.csv"]
    return next((beside(location, name) for name in names if _is_beside(location, name)), None)


def read_times(location: str) -> Times | None:
    """Those in the depth_ts.txt (ms) or timestamps.csv (s) beside a recording."""
    from gpuflow.io.tables import read_time_column  # It imports pandas.

    if (path := _times_file(location)) is None:
        return None
    values = read_time_column(path)
    # A recorder that is stopped may leave only the first digits of its last time.
    if len(values) > 2 and values[-1] < values[-2] / 2:
        values = values[:-1]
    usual = "seconds" if path.endswith(".csv") else "milliseconds"
    if len(values) < 2:
        return Times(values[np.isfinite(values)] * _SECONDS[usual], path)
    if not (np.diff(values) > 0).any():
        raise InputError(f"The times in {path} do not rise; correct it, or move it away.")
    unit = _unit(path, usual, usual_step(values))
    times = rising(values * _SECONDS[unit], path)
    if unit == usual:
        return times
    doubt = f"The times in {path} cannot be in {usual}, and are read as {unit}."
    return times._replace(warnings=(doubt, *times.warnings))


def usual_step(times: NDArray[np.float64]) -> float:
    """From one frame to the next, gaps aside. The median of rounded times would be 1% off."""
    steps = np.diff(times)
    middle = np.quantile(steps[steps > 0], 0.5, method="lower")
    return float(steps[np.abs(steps - middle) < middle / 2].mean())


def _unit(path: str, usual: str, step: float) -> str:
    for unit in (usual, *_SECONDS):
        low, high = _POSSIBLE_RATES if unit == usual else _LIKELY_RATES
        if low <= 1 / (step * _SECONDS[unit]) <= high:
            return unit
    raise InputError(
        f"The times in {path} are {step:.3g} apart, which is no camera's rate; give them in "
        f"{usual}, in its first column."
    )


def rising(seconds: NDArray[np.float64], file: str) -> Times:
    """With times that repeat or are missing put between their neighbours, so that speeds exist."""
    if not (np.diff(seconds) > 0).any():
        return Times(seconds[:1], file)
    step = usual_step(seconds)
    seconds = np.where(np.isfinite(seconds), seconds, np.nan)
    gain = seconds - np.fmax.accumulate(np.r_[-np.inf, seconds[:-1]])
    if (reset := gain < -_MOST_JITTER * step).any():
        raise InputError(
            f"The times in {file} go back by {-gain[reset][0]:.3g} s at frame {reset.argmax():,}; "
            "correct them, or split the recording there."
        )
    good = gain > 0
    if good.all():
        return Times(seconds, file)
    warning = (
        f"{(~good).sum():,} of the times in {file} do not rise, first at frame {good.argmin():,}, "
        "and are estimated from their neighbours."
    )
    return Times(_filled(np.flatnonzero(good), seconds[good], len(seconds), step), file, (warning,))


def _filled(
    known: NDArray[Any], seconds: NDArray[np.float64], count: int, step: float
) -> NDArray[np.float64]:
    frames = np.arange(count)
    beyond = frames - np.clip(frames, known[0], known[-1])
    return np.asarray(np.interp(frames, known, seconds) + step * beyond)


def _for_each_frame(times: Times, count: int) -> tuple[NDArray[np.float64] | None, list[str]]:
    """Frames and times are written in step, so a recording that is cut short differs at its end."""
    n_times = len(times.seconds)
    if n_times == count:
        return times.seconds, []
    mismatch = f"{times.file} has {n_times:,} times for {count:,} frames"
    if n_times > count:
        return times.seconds[:count], [f"{mismatch}; the last are left out."]
    if n_times < 2:
        return None, [f"{mismatch}, so the frames have no times."]
    seconds = _filled(np.arange(n_times), times.seconds, count, usual_step(times.seconds))
    return seconds, [f"{mismatch}; the last frames are taken to go on at the same rate."]


def _count_dropped(seconds: NDArray[np.float64]) -> int:
    """A frame that only came late makes a long step and a short one, which cancel."""
    if len(seconds) < 3:
        return 0
    excess = np.diff(seconds) / usual_step(seconds) - 1
    return max(0, int(np.rint(excess).sum()))
