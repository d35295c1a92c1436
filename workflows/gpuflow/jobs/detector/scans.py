"""A threshold scan's frames and values, and the stage that pools the frames of each value."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.readers import open_frames
from gpuflow.io.readers.interpreting import require_one_channel
from gpuflow.io.readers.zarr_store import open_zarr
from gpuflow.io.result import ResultStore, open_result
from gpuflow.io.source import COPIES_IN_CODECS, Region, Source, Stamp
from gpuflow.jobs._digest import digest
from gpuflow.jobs.detector.maps import PIXELS, require_room_for_maps, unchanged_at
from gpuflow.runtime import Context, Load, MapJob, Memory, Output, Setting
from gpuflow.runtime.api.job import Share
from gpukernels._arithmetic import ceil_div
from gpukernels.histogram.scurve_shape import MIN_STEPS

if TYPE_CHECKING:
    import xarray as xr

_TILE_SAMPLES = 1 << 21
_MIN_TILES, _MIN_TILE_PIXELS = 16, 1024
_POOLED_SAMPLES = 1 << 23
_READ_BYTES = 16 << 20
# The sum, the number of samples and a flag; then the copies that are made to store them.
_BYTES_PER_POOLED_SAMPLE = 2 * (8 + 4 + 1)
_BYTES_PER_PIXEL_OF_A_FRAME = 16


@dataclass(frozen=True)
class Scan:
    """Frames with a value each, which is NaN where a frame is left out.

    Attributes
    ----------
    n_samples
        If the frames are sums already: how many samples are in each.
    """

    frames: Source
    values: NDArray[np.float64]
    saturation: float
    rows: NDArray[Any]
    cols: NDArray[Any]
    n_samples: Source | None = None


def means_by_step(source: object) -> "xr.Dataset | None":
    """`source` opened, if it is a result of ``pedestal``."""
    if isinstance(source, str | os.PathLike):
        is_result = (ResultStore(source).attributes() or {}).get("workflow") == "pedestal"
        return open_result(source) if is_result else None
    is_result = {"total", "n_samples"} <= set(getattr(source, "data_vars", ()))
    return source if is_result else None  # type: ignore[return-value]


def open_scan(source: Any, values: Sequence[float] | None, repeats: int) -> Scan:
    """Take a stack of frames or a result of ``pedestal``, and find each frame's value."""
    if (means := means_by_step(source)) is None:
        frames, n_samples = require_one_channel(open_frames(source)), None
        if frames.dtype.kind not in "iuf":
            raise InputError(f"{frames.location} holds {frames.dtype}; give frames of counts.")
        said = frames.description
        stored = said.per_frame.get("scan_value") if values is None else None
        full = np.iinfo(frames.dtype).max if frames.dtype.kind in "iu" else math.inf
        saturation = said.saturation or full
        origin = said.facts.get("origin", (0, 0))
        rows, cols = (at + np.arange(n) for at, n in zip(origin, frames.shape[1:], strict=True))
    else:
        if set(means["total"].dims) != {"key", *PIXELS}:
            raise InputError(
                "This result of 'gpuflow pedestal' is not one map for each step; make it with "
                "--by scan_step and no gain stages, or give the frames themselves."
            )
        frames, n_samples = _stack(means, "total"), _stack(means, "n_samples")
        stored = means["scan_value"].to_numpy() if "scan_value" in means else None
        if stored is None and means["key"].attrs.get("long_name") == "scan_value":
            stored = means["key"].to_numpy()
        saturation = means.attrs.get("description", {}).get("saturation") or math.inf
        rows, cols = (means[dim].to_numpy() for dim in PIXELS)
    require_room_for_maps(*frames.shape[1:])
    if values is not None:
        # By the step's own number, so that a missing step shifts no other.
        steps = frames.description.per_frame.get("scan_step") if means is None else None
        if means is not None and means["key"].attrs.get("long_name") == "scan_step":
            steps = means["key"].to_numpy()
        stored = _given_values(values, repeats, frames.shape[0], steps)
    elif stored is None:
        raise InputError(
            f"{frames.location} does not say what was scanned; give --values START STEP."
        )
    elif repeats != 1:
        raise InputError("--repeats describes --values; give both or neither.")
    at = np.asarray(stored, np.float64)
    at = np.where(np.isfinite(at), at, np.nan)
    if (n_values := len(np.unique(at[~np.isnan(at)]))) < MIN_STEPS:
        raise InputError(f"The scan has {n_values} different values; a fit needs {MIN_STEPS}.")
    return Scan(frames, at, float(saturation), rows, cols, n_samples)


def _given_values(
    values: Sequence[float], repeats: int, n_frames: int, steps: NDArray[Any] | None
) -> NDArray[np.float64]:
    if steps is None:
        if n_frames % repeats:
            raise InputError(
                f"{n_frames:,} frames are no whole number of steps of {repeats}; check --repeats."
            )
        steps = np.arange(n_frames) // repeats
    is_known = steps >= 0
    n_steps = int(steps.max(initial=0, where=is_known)) + 1
    try:
        given = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        given = np.empty(0)
    if given.shape not in ((2,), (n_steps,)) or not np.isfinite(given).all():
        raise InputError(
            f"Give values as START STEP, or as one number for each of the {n_steps:,} steps."
        )
    index = np.where(is_known, steps, 0).astype(np.intp)
    return np.where(
        is_known, given[0] + given[1] * index if len(given) == 2 else given[index], np.nan
    )


def _stack(means: "xr.Dataset", name: str) -> Source:
    """The stored array, unless the user has cut or changed it since it was opened."""
    if location := unchanged_at(means, name):
        return open_zarr(location, name)
    by_frame = means[name].transpose("key", *PIXELS).rename(key="frame")
    return open_frames(by_frame.drop_vars(by_frame.coords))


class PoolJob(MapJob):
    """Each step reads a band of the frames of some values, and stores their means in tiles.

    The fit needs all values of a pixel at once. Taking tiles straight from a file of whole frames
    would decode each frame once for every tile.

    Attributes
    ----------
    values
        Those that differ, rising.
    tile_rows
        The rows of a chunk of the output.
    """

    name = "pool"
    uses_gpu = False

    def __init__(self, scan: Scan) -> None:
        self.source, self._n_samples, self.saturation = scan.frames, scan.n_samples, scan.saturation
        self._of_frames = scan.values
        self.values = np.unique(scan.values[~np.isnan(scan.values)])
        self._places = np.searchsorted(self.values, scan.values)  # NaN goes beyond the last
        n_frames, n_rows, n_cols = self.source.shape
        most = min(_TILE_SAMPLES // len(self.values), n_rows * n_cols // _MIN_TILES)
        self.tile_rows = min(n_rows, max(1, max(most, _MIN_TILE_PIXELS) // n_cols))
        self._band = min(n_rows, ceil_div(self.source.chunks[1], self.tile_rows) * self.tile_rows)
        self._n_bands = ceil_div(n_rows, self._band)
        in_a_chunk = ceil_div(self.source.chunks[0] * len(self.values), n_frames)
        wanted = max(in_a_chunk, len(self.values) // _MIN_TILES)
        self._group = max(
            1, min(wanted, len(self.values), _POOLED_SAMPLES // (self._band * n_cols))
        )
        self._read_frames = max(
            1, _READ_BYTES // (self._band * n_cols * self.source.dtype.itemsize)
        )
        self.n_steps = ceil_div(len(self.values), self._group) * self._n_bands

    def parameters(self) -> dict[str, Any]:
        saturation = None if math.isinf(self.saturation) else self.saturation
        return {"values": digest(self._of_frames), "saturation": saturation}

    def outputs(self) -> list[Output]:
        dims, shape = ("scan_value", *PIXELS), (len(self.values), *self.source.shape[1:])
        chunks = (self._group, self.tile_rows, shape[2])
        described = {
            "mean": ("float64", "counts per frame"),
            "n_samples": ("uint32", "valid samples"),
        }
        return [
            Output(name, dims, shape, dtype, chunks, {"long_name": text, "units": "count"})
            for name, (dtype, text) in described.items()
        ]

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        for region in self._reads(step):
            for source in filter(None, (self.source, self._n_samples)):
                yield from source.stamps(region)

    def load(self, parts: range, steps: range) -> Load:
        share = len(steps) / self.n_steps
        return Load(share * self.source.shape[0], int(share * self.source.nbytes))

    def units_behind(self, output: Output, chunk: Region) -> Share:
        step = chunk[0].start // self._group * self._n_bands + chunk[1].start // self._band
        return Share([0], range(step, step + 1))

    def memory(self, parts: range, setting: Setting) -> Memory:
        pixels = self._band * self.source.shape[2]
        frames = min(self._read_frames, self.source.shape[0])
        sources = filter(None, (self.source, self._n_samples))
        sample_bytes = sum(source.dtype.itemsize for source in sources)
        decoded = max(frames, self.source.chunks[0]) * pixels * sample_bytes
        sums = self._group * _BYTES_PER_POOLED_SAMPLE + _BYTES_PER_PIXEL_OF_A_FRAME
        return Memory(
            {
                "two batches of frames": 2 * frames * pixels * sample_bytes,
                "decoding": COPIES_IN_CODECS * decoded,
                "sums": sums * pixels,
            }
        )

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        def pool(steps: range, _: None) -> None:
            for step in steps:
                for name, values in zip(("mean", "n_samples"), self._pooled(step), strict=True):
                    context.result.write(name, self._region(step), values, copy=False)

        return pool

    def _region(self, step: int) -> Region:
        """What a step writes."""
        group, band = divmod(step, self._n_bands)
        return (
            slice(group * self._group, min((group + 1) * self._group, len(self.values))),
            slice(band * self._band, min((band + 1) * self._band, self.source.shape[1])),
            slice(0, self.source.shape[2]),
        )

    def _reads(self, step: int) -> Iterator[Region]:
        """The runs of frames that have the step's values."""
        places, *pixels = self._region(step)
        is_wanted = (places.start <= self._places) & (self._places < places.stop)
        ends = np.flatnonzero(np.diff(is_wanted, prepend=False, append=False)).tolist()
        for start, stop in zip(ends[::2], ends[1::2], strict=True):
            for first in range(start, stop, self._read_frames):
                yield (slice(first, min(first + self._read_frames, stop)), *pixels)

    def _pooled(self, step: int) -> tuple[NDArray[np.float64], NDArray[np.uint32]]:
        """Frames are added one by one, in order, so that no bit depends on the chunks."""
        region = self._region(step)
        shape = [cut.stop - cut.start for cut in region]
        total, count = np.zeros(shape), np.zeros(shape, np.uint32)
        is_full = np.zeros(shape, bool)
        for read in self._reads(step):
            frames = self.source.fetch(read)
            weights = [1] * len(frames) if self._n_samples is None else self._n_samples.fetch(read)
            places = self._places[read[0]] - region[0].start
            for frame, weight, place in zip(frames, weights, places, strict=True):
                is_valid = (frame >= 0) & (weight > 0)
                if self.source.invalid_value is not None:
                    is_valid &= frame != self.source.invalid_value
                is_full[place] |= is_valid & (frame / np.maximum(weight, 1) >= self.saturation)
                np.add(total[place], frame, out=total[place], where=is_valid)
                np.add(count[place], weight, out=count[place], where=is_valid, casting="unsafe")
        with np.errstate(invalid="ignore"):
            total /= count
        # One saturated sample spoils the mean.
        total[is_full] = self.saturation
        return total, count
