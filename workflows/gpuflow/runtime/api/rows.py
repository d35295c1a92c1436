"""Output whose length is not known beforehand: rows, saved in pieces and then joined."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.paths import is_local
from gpuflow.io.pieces import Layout, LostPieceError, Pieces
from gpuflow.io.result import Output, ResultStore
from gpuflow.io.source import CHUNK_BYTES, Source, Stamp
from gpuflow.runtime.api import early_chunks
from gpuflow.runtime.api.foresight import PENDING
from gpuflow.runtime.api.job import Arrays, Context, Job, Memory, Setting, Stages
from gpuflow.runtime.api.mapping import FrameMap, MapJob
from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import to_host

_MOST_ROWS_PER_CHUNK = 1 << 18
# Rows that make the largest chunk. They stand in for those that are yet to be found.
_WIDEST = {"rows": Layout((0, CHUNK_BYTES // _MOST_ROWS_PER_CHUNK), np.dtype(np.uint8))}


class RowMap(FrameMap):
    """A map over runs of frames whose steps return rows, any number of them.

    The runtime saves each step's rows and joins them, in order, into arrays of the result.
    """

    def __init__(self, source: Source, *, step_frames: int | None = None) -> None:
        # Whole frames only: the parts of a step would save their rows under the same name.
        super().__init__(source, step_frames=step_frames)

    def rows(self, parts: range, context: Context) -> Callable[[range, Any], Arrays]:
        """A function that takes one step and its frames, and returns columns of one length.

        A job that saves its pieces itself overrides `mapper` and `pieces` instead.
        """
        raise NotImplementedError(f"{type(self).__name__} must define rows.")

    def columns(self, n_rows: int, found: Mapping[str, Layout]) -> Sequence[Output]:
        """The joined arrays, given those of one piece. By default they lie along ``item``."""
        row_bytes = _row_bytes(found.values())
        chunk = max(1, min(n_rows, _MOST_ROWS_PER_CHUNK, CHUNK_BYTES // max(1, row_bytes)))
        outputs = []
        for name, (shape, dtype) in found.items():
            dims = ("item", *(f"{name}_axis{axis}" for axis in range(1, len(shape))))
            outputs.append(Output(name, dims, (n_rows, *shape[1:]), dtype, (chunk, *shape[1:])))
        return outputs

    def pieces(self) -> Iterable[int]:
        """The numbers that pieces are saved under, in order. By default, those of the steps."""
        return range(self.units().n_steps)

    def steps_behind(self, piece: str) -> range:
        """Each step saves equally many of the `pieces`."""
        names, steps = list(map(str, self.pieces())), range(self.units().n_steps)
        if piece not in names:
            return super().steps_behind(piece)
        return steps[names.index(piece) // ceil_div(len(names), len(steps)) :][:1]

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """Save each step's rows."""
        find = self.rows(parts, context)

        def save(steps: range, frames: Any) -> None:
            first = self.region(parts, steps)[0].start
            for step in steps:
                place = self.region(parts, range(step, step + 1))[0]
                rows = find(range(step, step + 1), frames[place.start - first : place.stop - first])
                self.save_rows(context, step, rows)

        return save

    def save_rows(self, context: Context, piece: int, rows: Arrays) -> None:
        """Save one piece."""
        if not isinstance(rows, Mapping):
            raise InputError(f"{self.name} gave {type(rows).__name__}; return a dict of columns.")
        arrays = {name: to_host(column) for name, column in rows.items()}
        lengths = {array.shape[:1] for array in arrays.values()}
        if len(lengths) != 1 or () in lengths:
            shapes = {name: array.shape for name, array in arrays.items()}
            raise InputError(f"{self.name} gave columns {shapes}; give each the same length.")
        context.result.pieces.save(str(piece), arrays)

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """How many rows there will be is not known, so the join is foreseen for one chunk."""
        n_rows = self.columns(_MOST_ROWS_PER_CHUNK, _WIDEST)[0].chunks[0]
        columns = self.columns(n_rows, _WIDEST)
        return [self, Concatenation(self.source, PENDING.pieces, {"0": n_rows}, columns)]

    def conduct(self, stages: Stages) -> None:
        """Find the rows, then join them."""
        self.join(stages, stages.compute(self))

    def join(self, stages: Stages, store: ResultStore) -> int:
        """Join the pieces that this job has left in `store`, and return the number of rows."""
        names = list(map(str, self.pieces()))
        # Threads hide a store's latency. On a local disk they would only contend for the GIL.
        readers = 1 if is_local(store.location) else None
        with ThreadPoolExecutor(readers, thread_name_prefix="gpuflow-pieces") as pool:
            layouts = dict(zip(names, pool.map(store.pieces.layout, names), strict=True))
        lengths = {name: next(iter(layout.values())).shape[0] for name, layout in layouts.items()}
        stubs = {name for name in names if early_chunks.is_stub(layouts[name])}
        # An empty list has no dtype of its own, so only pieces with rows must agree.
        filled = [layouts[name] for name in names if lengths[name] and name not in stubs] or list(
            layouts.values()
        )[:1]
        if len(kinds := sorted(set(map(_described, filled)))) > 1:
            raise InputError(
                f"{self.name} gave {kinds[0]} and {kinds[1]}; keep the columns' names, dtypes "
                "and widths the same for every step."
            )
        n_rows = sum(lengths.values())
        if columns := self.columns(n_rows, filled[0] if filled else {}):
            stages.compute(Concatenation(self.source, store.pieces, lengths, columns, stubs))
        return n_rows


def _row_bytes(columns: Iterable[Layout | Output]) -> int:
    return sum(prod(column.shape[1:]) * np.dtype(column.dtype).itemsize for column in columns)


def _described(layout: Mapping[str, Layout]) -> str:
    columns = sorted(layout.items())
    return ", ".join(f"{name} {dtype}{list(shape[1:])}" for name, (shape, dtype) in columns)


class Concatenation(MapJob):
    """Joins the ragged pieces of an earlier stage into flat columns.

    Parameters
    ----------
    lengths
        The name and the number of rows of each piece, in order. Empty ones need not exist.
    columns
        Each is filled from the pieces' arrays of its name. They share their first dimension,
        which is as long as all the pieces, and its chunk length.
    stubs
        The pieces whose rows are in `early_chunks`.
    """

    name = "concatenate"
    item = "chunks"
    uses_gpu = False

    def __init__(
        self,
        source: Source,
        pieces: Pieces,
        lengths: Mapping[str, int],
        columns: Sequence[Output],
        stubs: Collection[str] = (),
    ) -> None:
        self._stubs = stubs
        self.source, self._pieces, self._columns = source, pieces, columns
        self._names = [name for name, length in lengths.items() if length]
        self._starts = [0, *accumulate(int(lengths[name]) for name in self._names)]
        self._chunk = max(1, columns[0].chunks[0])
        layouts = {(column.shape[0], max(1, column.chunks[0])) for column in columns}
        if layouts != {(self._starts[-1], self._chunk)}:
            raise ValueError(f"Columns need {self._starts[-1]} rows and one chunk length.")
        self.n_steps = ceil_div(self._starts[-1], self._chunk)

    def parameters(self) -> dict[str, Any]:
        """The earlier stage decides everything."""
        return {}

    def cpu_seconds(self) -> float:
        """Copying is cheap."""
        return 0.0

    def outputs(self) -> Sequence[Output]:
        """The columns."""
        return self._columns

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """No input is read."""
        return ()

    def memory(self, parts: range, setting: Setting) -> Memory:
        """Two pieces, a chunk being filled, and one with its copies while it is encoded."""
        row = _row_bytes(self._columns)
        longest = int(np.diff(self._starts).max(initial=0))
        return Memory({"pieces": 2 * longest * row, "writing": 4 * self._chunk * row})

    def reader(self, parts: range, context: Context) -> Callable[[range], Any]:
        """Fill one chunk of every column from the pieces that overlap it."""
        names = {column.name for column in self._columns}
        # A chunk's last piece is the next one's first.
        view = lru_cache(1)(partial(self._pieces.view, wanted=names.__contains__))

        def fill(steps: range) -> Arrays:
            start = steps.start * self._chunk
            stop = min(steps.stop * self._chunk, self._starts[-1])
            over = range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop))
            if stubs := [self._names[i] for i in over if self._names[i] in self._stubs]:
                if not early_chunks.move(self._pieces, self._columns, steps.start, context.result):
                    raise LostPieceError(self._pieces.folder, stubs[0])
                return {}
            chunk = {c.name: np.empty((stop - start, *c.shape[1:]), c.dtype) for c in self._columns}
            for i in over:
                first, piece = self._starts[i], view(self._names[i])
                low, high = max(start, first), min(stop, self._starts[i + 1])
                for name, values in chunk.items():
                    values[low - start : high - start] = piece[name][low - first : high - first]
            return chunk

        return fill

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """Hand the chunks to the writers."""

        def store(steps: range, chunk: Arrays) -> None:
            for name, values in chunk.items():
                start = steps.start * self._chunk
                context.result.write(name, (slice(start, start + len(values)),), values, copy=False)

        return store
