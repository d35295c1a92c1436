"""What the picture of an alignment reads of a result: an amount that no length of stack changes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from gpuflow.io.readers.interpreting import with_nan
from gpuflow.io.result import values_of
from gpuflow.io.source import Source
from gpuflow.jobs.alignment.transforms import margin_of, node_spacing_of
from gpukernels._arithmetic import ceil_div
from gpukernels.sift import warp
from gpukernels.sift.contrast import grey

_FRAMES_AT_A_TIME = 1 << 16
_MOST_BINS = 1000


class Statuses(NamedTuple):
    """By value: how many frames have it, and some of them, spread over the stack."""

    counts: dict[int, int]
    frames: dict[int, NDArray[np.int64]]


def statuses_of(result: xr.Dataset) -> Statuses:
    """The first frame of each status in each of up to 1,000 bins. Without any, all are good."""
    n_frames = result.sizes["frame"]
    width = ceil_div(n_frames, _MOST_BINS)
    if "status" not in result:
        return Statuses({0: n_frames}, {0: np.arange(0, n_frames, width)})
    found = Statuses({}, {})
    for start, values in _runs(result["status"], width):
        for status in np.unique(values).tolist():
            frames = start + np.flatnonzero(values == status)
            firsts = frames[np.unique(frames // width, return_index=True)[1]]
            found.counts[status] = found.counts.get(status, 0) + len(frames)
            found.frames[status] = np.concatenate([found.frames.get(status, firsts[:0]), firsts])
    return found


def curve_of(array: xr.DataArray, period: float | None = None) -> tuple[NDArray[Any], NDArray[Any]]:
    """Frames and values to draw. Of a long stack, the least and the largest in each bin."""
    width = ceil_div(len(array), _MOST_BINS)
    frames: list[NDArray[Any]] = []
    values: list[NDArray[Any]] = []
    last = np.empty(0)
    for start, run in _runs(array, width):
        if period:
            run = np.unwrap(np.concatenate([last, run]), period=period)[len(last) :]
            last = run[-1:]
        firsts = np.arange(0, len(run), width)
        if width > 1:
            ends = np.column_stack([np.fmin.reduceat(run, firsts), np.fmax.reduceat(run, firsts)])
            firsts, run = np.repeat(firsts, 2), ends.ravel()
        frames.append(start + firsts)
        values.append(run)
    return np.concatenate(frames), np.concatenate(values)


def _runs(array: xr.DataArray, width: int) -> Iterator[tuple[int, NDArray[Any]]]:
    """Whole bins at a time, each run with its first frame."""
    length = ceil_div(_FRAMES_AT_A_TIME, width) * width
    for start in range(0, len(array), length):
        yield start, values_of(xr.DataArray(array.variable[start : start + length]))


class Stacks:
    """Grey frames before and after alignment, from whichever of the two stacks is at hand."""

    def __init__(self, result: xr.Dataset, source: Source | None) -> None:
        self._result, self._source = result, source and with_nan(source)
        self._margin = margin_of(result)
        self.shape = tuple(result.attrs["input"]["shape"][1:3])
        self.can_be_read = source is not None or "aligned" in result
        self.is_recovered = source is None

    def value(self, name: str, frame: int) -> NDArray[Any]:
        """One frame's part of an array."""
        return values_of(xr.DataArray(self._result[name].variable[frame]))

    def before(self, frame: int) -> NDArray[Any]:
        """If it is recovered, a bend stays undone."""
        if self._source is not None:
            return self._grey(self._source.frame(frame))
        back = np.linalg.pinv(self.value("matrix", frame))
        back[:2] += self._margin * back[2]
        return np.asarray(
            warp(self.after(frame), back, shape=self.shape, fill=np.nan, device="cpu")
        )

    def after(self, frame: int, before: NDArray[Any] | None = None) -> NDArray[Any]:
        """NaN outside the frame. `before` spares reading it again."""
        how: dict[str, Any] = {"margin": self._margin, "fill": np.nan, "device": "cpu"}
        if "field" in self._result:
            how |= {
                "field": self.value("field", frame),
                "node_spacing": node_spacing_of(self._result),
            }
        matrix = self.value("matrix", frame)
        if self._source is not None:
            return np.asarray(warp(self.before(frame) if before is None else before, matrix, **how))
        stored = self.value("aligned", frame)
        lost = self._result["aligned"].attrs.get("invalid_value", np.nan)
        outside = warp(np.zeros(self.shape), matrix, **how)
        return np.asarray(self._grey(np.where(stored == lost, np.nan, stored)) + outside)

    def _grey(self, image: NDArray[Any]) -> NDArray[Any]:
        """The channel that the motion was found on, or else the brightness of all."""
        channel = self._result.attrs["parameters"].get("channel")
        if image.ndim == 3 and channel is not None:
            image = image[..., channel]
        elif image.ndim == 3 and ("channel" in self._result.coords or image.shape[2] not in (3, 4)):
            image = image.mean(axis=2, dtype=float)
        return grey(image).astype(float)
