"""Work units and streaming for jobs that go through a stack of frames."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.result import Output
from gpuflow.io.source import COPIES_IN_CODECS, Region, Source, Stamp
from gpuflow.runtime.job import Context, Job, Load, Setting, Units
from gpukernels.device import Workspace

# Smaller reads spend more time in Python than in the codec.
_MIN_READ_BYTES = 4 << 20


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
    """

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
        for rows in _cut(0, n_rows, tile_rows):
            for cols in _cut(0, n_cols, tile_cols):
                first = len(self._bands)
                bands = _cut(rows.start, rows.stop, band_rows or tile_rows)
                self._bands += [(band, cols) for band in bands]
                self._groups.append(range(first, len(self._bands)))

    def pixels(self, parts: range) -> tuple[slice, slice]:
        """The rows and columns that consecutive parts of one group cover."""
        (top, cols), (bottom, _) = self._bands[parts[0]], self._bands[parts[-1]]
        return slice(top.start, bottom.stop), cols

    def frame_shape(self, parts: range) -> tuple[int, ...]:
        """The shape of one frame of a batch."""
        return (*(cut.stop - cut.start for cut in self.pixels(parts)), *self.source.shape[3:])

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
        frames = min(self._frames_per_read(parts), self.batch_frames(setting))
        reads = min(setting.threads, -(-self.batch_frames(setting) // frames))
        extent = zip((frames, *self.frame_shape(parts)), self.source.chunks, strict=True)
        decoded = prod(-(-n // chunk) * chunk for n, chunk in extent) * self.source.dtype.itemsize
        return {
            "two batches of frames": 2 * self.batch_frames(setting) * self.frame_bytes(parts),
            "decoding": reads * COPIES_IN_CODECS * decoded,
        }

    def units(self) -> Units:
        """Every band, for every run of frames."""
        return Units(self._groups, -(-self.source.shape[0] // self.step_frames))

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The chunks or files under one tile."""
        return self.source.stamps(self.region(group, range(step, step + 1)))

    def load(self, parts: range, steps: range) -> Load:
        """Bands count as their share of a frame. Their whole tile is decoded to read them."""
        frames = self.region(parts, steps)[0]
        n_frames = frames.stop - frames.start
        share = prod(self.frame_shape(parts)) / prod(self.source.shape[1:])
        return Load(n_frames * share, n_frames * self.frame_bytes(self.units().group_of(parts)))

    def reader(self, parts: range, context: Context) -> Callable[[range], NDArray[Any]]:
        """Decode chunks side by side into two buffers in turn, pinned if a GPU will take them."""
        allocate: Callable[..., NDArray[Any]] = np.empty
        if context.backend == "gpu":
            allocate = context.resources.enter_context(Workspace()).pinned_empty
        shape = (self.batch_frames(context), *self.frame_shape(parts))
        buffers = cycle(allocate(shape, self.source.dtype) for _ in range(2))  # made when needed
        pool = ThreadPoolExecutor(context.threads, thread_name_prefix="gpuflow-decode")
        context.resources.enter_context(pool)
        per_read = self._frames_per_read(parts)

        def read(steps: range) -> NDArray[Any]:
            frames, *pixels = self.region(parts, steps)
            batch = next(buffers)[: frames.stop - frames.start]

            def read_piece(piece: slice) -> None:
                place = batch[piece.start - frames.start : piece.stop - frames.start]
                self.source.read((piece, *pixels), place)

            if self.source.parallel:
                list(pool.map(read_piece, _cut(frames.start, frames.stop, per_read)))
            else:
                read_piece(frames)
            return batch

        return read

    def _frames_per_read(self, parts: range) -> int:
        chunk = self.source.chunks[0]
        return chunk * max(1, _MIN_READ_BYTES // (chunk * self.frame_bytes(parts)))


def _cut(start: int, stop: int, size: int) -> list[slice]:
    """Cut `start` to `stop` at the multiples of `size`."""
    borders = [start, *range(start - start % size + size, stop, size), stop]
    return [slice(*pair) for pair in pairwise(borders)]
