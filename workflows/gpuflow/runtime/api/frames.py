"""Work units and streaming for jobs that go through a stack of frames."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import cycle
from math import prod
from typing import Any

import numpy as np

from gpuflow.io.result import Output
from gpuflow.io.source import COPIES_IN_CODECS, Region, Source, Stamp
from gpuflow.runtime.api.feed import Feed, cut, frames_per_read
from gpuflow.runtime.api.job import Context, Demand, Job, Load, Setting, Share, Units
from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array

#: A batch that gives the GPU's decoder enough chunks for a launch.
GPU_DECODING_BYTES = 256 << 20
# While some batches are read, one crosses the link and one is decoded.
_BATCHES_ON_THE_GPU = 2
_SMALL_CHUNK_BYTES, _FEWEST_GATHERED_STEPS = 1 << 20, 16


def step_length(source: Source, most: int | None = None, *, multiple_of: int = 1) -> int:
    """Frames per step: a chunk of the source, so that few chunks are decoded twice.

    A chunk of more than `most` frames is cut into equal steps. The length is then rounded up to a
    multiple of `multiple_of`, such as the length of the output's chunks.
    """
    chunk = source.chunks[0]
    n_steps = 1 if most is None else ceil_div(chunk, max(1, most))
    return ceil_div(ceil_div(chunk, n_steps), multiple_of) * multiple_of


def frames_worth_a_file(source: Source) -> int:
    """The frames of a chunk of the source, or of several if those are small and many.

    Detectors store a frame to a chunk. Output that followed them would cost more in files than in
    arithmetic.
    """
    frames = source.chunks[0]
    by_size = _SMALL_CHUNK_BYTES // max(1, frames * source.frame_nbytes)
    return frames * max(1, min(by_size, source.shape[0] // frames // _FEWEST_GATHERED_STEPS))


class FrameJob(Job):
    """A job whose steps are runs of frames and whose parts are bands of rows.

    Frames are cut into tiles, which are the groups, and tiles into bands. Subclasses say what
    to do with a batch, which is a C-contiguous array of frames cut to `pixels`.

    Parameters
    ----------
    step_frames
        Frames per step. By default, those of one chunk of the source.
    tile
        Rows and columns per tile. By default, the whole frame.
    band_rows
        Rows per band. By default, the whole tile.

    Attributes
    ----------
    takes_gpu_frames
        True if a batch may be a CuPy array. Frames that the GPU has decoded then stay there.
    """

    step_frames: int
    takes_gpu_frames = False

    def __init__(
        self,
        source: Source,
        *,
        step_frames: int | None = None,
        tile: tuple[int, int] | None = None,
        band_rows: int | None = None,
    ) -> None:
        self.source = source
        self.step_frames = step_frames or source.chunks[0]
        n_rows, n_cols = source.shape[1:3]
        tile_rows, tile_cols = tile or (n_rows, n_cols)
        self._bands: list[tuple[slice, slice]] = []
        self._groups: list[range] = []
        for rows in cut(0, n_rows, tile_rows):
            for cols in cut(0, n_cols, tile_cols):
                first = len(self._bands)
                bands = cut(rows.start, rows.stop, band_rows or tile_rows)
                self._bands += [(band, cols) for band in bands]
                self._groups.append(range(first, len(self._bands)))

    def pixels(self, parts: range) -> tuple[slice, slice]:
        """The rows and columns that consecutive parts of one group cover."""
        (top, cols), (bottom, _) = self._bands[parts[0]], self._bands[parts[-1]]
        return slice(top.start, bottom.stop), cols

    def frame_shape(self, parts: range) -> tuple[int, ...]:
        """The shape of one frame of a batch."""
        return (*(side.stop - side.start for side in self.pixels(parts)), *self.source.shape[3:])

    def region(self, parts: range, steps: range) -> Region:
        """Where these units lie in the source."""
        n_frames = self.source.shape[0]
        frames = slice(*(min(at * self.step_frames, n_frames) for at in (steps.start, steps.stop)))
        return (frames, *self.pixels(parts), *(slice(0, n) for n in self.source.shape[3:]))

    def pixel_coordinates(self) -> list[Output]:
        """The coordinates ``row`` and ``col``, for a subclass's `outputs`."""
        sizes = zip(("row", "col"), self.source.shape[1:3], strict=True)
        return [Output.coordinate(name, np.arange(size), units="pixel") for name, size in sizes]

    def batch_frames(self, setting: Setting) -> int:
        """The most frames in a batch."""
        return max(1, min(setting.batch_steps * self.step_frames, self.source.shape[0]))

    def steps_within(self, parts: range, nbytes: int) -> int:
        """How many steps of `parts` fill about `nbytes`; at least one."""
        return max(1, nbytes // (self.step_frames * self.frame_bytes(parts)))

    def frame_bytes(self, parts: range) -> int:
        """The size of one frame of a batch."""
        return prod(self.frame_shape(parts)) * self.source.dtype.itemsize

    def reading_memory(self, parts: range, setting: Setting) -> dict[str, int]:
        """The host memory that `reader` needs, for a subclass's `memory`."""
        pinned = " (pinned)" if setting.backend == "gpu" else ""
        return {
            f"two batches of frames{pinned}": 2 * self._batch_bytes(parts, setting),
            "decoding": self._decoding_bytes(parts, replace(setting, readers=1)),
        }

    def frame_demand(self, parts: range, setting: Setting) -> Demand:
        """For the runtime: enough batches at a time to keep a chunk in flight for each thread."""
        # A subclass's own reader is promised one call at a time, and gets NumPy arrays from ours.
        is_ours = type(self).reader is FrameJob.reader
        useful = ceil_div(setting.threads, self._reads_per_batch(parts, setting))
        if setting.decodes_on_gpu:
            useful += _BATCHES_ON_THE_GPU
        ahead = {}
        if setting.readers > 1:
            pinned = " (pinned)" if setting.backend == "gpu" else ""
            alone = self._decoding_bytes(parts, replace(setting, readers=1))
            ahead[f"further batches{pinned}"] = (setting.readers - 1) * self._batch_bytes(
                parts, setting
            )
            if further := self._decoding_bytes(parts, setting) - alone:
                ahead["decoding further batches"] = further
        return Demand(
            shape=(self.batch_frames(setting), *self.frame_shape(parts)),
            slots=setting.readers + 1,
            takes_gpu_frames=self.takes_gpu_frames and is_ours,
            useful_readers=useful if is_ours and self.source.parallel else 1,
            ahead=ahead,
            counts_buffers=True,
        )

    def units(self) -> Units:
        """Every band, for every run of frames."""
        return Units(self._groups, ceil_div(self.source.shape[0], self.step_frames))

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The chunks or files under one tile."""
        return self.source.stamps(self.region(group, range(step, step + 1)))

    def load(self, parts: range, steps: range) -> Load:
        """Bands count as their share of a frame. Their whole tile is decoded to read them."""
        frames = self.region(parts, steps)[0]
        n_frames = frames.stop - frames.start
        share = prod(self.frame_shape(parts)) / prod(self.source.shape[1:])
        return Load(n_frames * share, n_frames * self.frame_bytes(self.units().group_of(parts)))

    def units_behind(self, output: Output, chunk: Region) -> Share:
        """The bands over the chunk's pixels."""
        sizes = dict(zip(output.dims, output.shape, strict=True))
        cuts = dict(zip(output.dims, chunk, strict=True))
        steps = range(self.units().n_steps)
        if (sizes.get("row"), sizes.get("col")) != self.source.shape[1:3]:
            return Share(range(len(self._bands)), steps)
        parts = [
            part
            for part, (rows, cols) in enumerate(self._bands)
            if _overlap(rows, cuts["row"]) and _overlap(cols, cuts["col"])
        ]
        return Share(parts, steps)

    def steps_over(self, frames: slice) -> range:
        """The steps that hold these frames."""
        return range(frames.start // self.step_frames, ceil_div(frames.stop, self.step_frames))

    def reader(self, parts: range, context: Context) -> Callable[[range], Any]:
        """Decode chunks side by side, into buffers that are used in turn."""
        demand = self.frame_demand(parts, context)
        feed = Feed(self.source, demand, context)
        return BatchReader(feed, partial(self.region, parts), demand.slots)

    def _batch_bytes(self, parts: range, setting: Setting) -> int:
        return self.batch_frames(setting) * self.frame_bytes(parts)

    def _reads_per_batch(self, parts: range, setting: Setting) -> int:
        per_read = frames_per_read(self.source, self.frame_shape(parts))
        return ceil_div(self.batch_frames(setting), per_read)

    def _decoding_bytes(self, parts: range, setting: Setting) -> int:
        frame = self.frame_shape(parts)
        frames = min(frames_per_read(self.source, frame), self.batch_frames(setting))
        extent = zip((frames, *frame), self.source.chunks, strict=True)
        decoded = prod(ceil_div(n, chunk) * chunk for n, chunk in extent)
        reads = min(setting.threads, setting.readers * self._reads_per_batch(parts, setting))
        return reads * COPIES_IN_CODECS * decoded * self.source.dtype.itemsize


def _overlap(one: slice, other: slice) -> bool:
    return bool(one.start < other.stop and other.start < one.stop)


class BatchReader:
    """Reads batches into the slots of a feed in turn."""

    def __init__(self, feed: Feed, region: Callable[[range], Region], slots: int) -> None:
        self._feed, self._region = feed, region
        self._slots = cycle(range(slots))
        self._claimed: dict[range, int] = {}

    def claim(self, steps: range) -> None:
        """Give a batch its slot ahead of the read, in the thread that used the slot's last."""
        self._claimed[steps] = slot = next(self._slots)
        self._feed.release(slot)

    def __call__(self, steps: range) -> Array:
        """Read a batch."""
        slot = self._claimed.pop(steps) if steps in self._claimed else next(self._slots)
        return self._feed.read(slot, self._region(steps))
