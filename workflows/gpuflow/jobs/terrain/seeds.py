"""The seeds, as a chunked array of map coordinates: regular, a subset of those, or the user's."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.grids import Grid
from gpuflow.io.readers import open_frames
from gpuflow.io.readers.memory import ArraySource
from gpuflow.io.source import Source
from gpuflow.io.tables import column_names, read_table
from gpuflow.io.text import is_table
from gpuflow.jobs.terrain.terrain import CHUNK, Terrain, TerrainJob, spans
from gpuflow.runtime import Context, Load, MapJob, Memory, Output, ResultStore, Setting
from gpukernels._arithmetic import ceil_div
from gpukernels.streamlines import TraceSettings
from gpukernels.streamlines.seeds import bytes_to_choose, choose, offsets_in_cell

MOST_SEEDS_PER_CHUNK = 1 << 22
#: Enough steps to share among a few workers.
STEPS_WANTED = 16

_SHORTEST_CHUNK, _LONGEST_CHUNK = 1 << 8, 1 << 18
_MOST_CHUNKS = 1 << 16
_LINE_STEPS_PER_CHUNK = 2e8
_SEEDS_PER_STEP = 1 << 19
# Its number, cell and place, in pixels and on the map, and its copies in the codecs.
_BYTES_PER_SEED_MADE = 128
# The heights and their mask, and the numbers of the valid cells.
_BYTES_PER_CELL_SEARCHED = 20


def open_seeds(seeds: Any, grid: Grid) -> Source:
    """A user's seeds as one frame of ``(n, 2)`` map coordinates."""
    files = []
    if is_table(seeds):
        files, names = [os.fspath(seeds)], set(column_names(seeds) or ())
        if names >= {"col", "row"} and not names >= {"x", "y"}:
            seeds = grid.to_map(read_table(seeds, ["col", "row"]).to_numpy())
        else:
            seeds = read_table(seeds, ["x", "y"]).to_numpy()
    elif isinstance(seeds, list | tuple):
        try:
            seeds = np.array(seeds, np.float64)
        except (TypeError, ValueError):
            raise InputError("seeds must be pairs of numbers, x and y.") from None
    if isinstance(seeds, np.ndarray) and (seeds.ndim != 2 or not len(seeds)):
        raise InputError(f"The seeds have shape {seeds.shape}; give (n, 2) map x and y, n > 0.")
    source = ArraySource(seeds, files=files) if files else open_frames(seeds)
    if source.shape[::2] != (1, 2) or len(source.shape) != 3:
        raise InputError(f"The seeds have shape {source.shape[1:]}; give (n, 2) map x and y.")
    return source


@dataclass(frozen=True)
class Seeds:
    """The stored seeds, as later stages see them. A step of tracing is `chunks_per_step` chunks."""

    store: ResultStore
    count: int
    chunk: int
    chunks_per_step: int = 1

    @property
    def per_step(self) -> int:
        """The seeds of a whole step."""
        return self.chunk * self.chunks_per_step

    def span(self, steps: range) -> slice:
        """The seeds of these steps."""
        return slice(*(min(at * self.per_step, self.count) for at in (steps.start, steps.stop)))

    def output(self, name: str, dtype: str, n_directions: int, *xy: int, **attrs: Any) -> Output:
        """A value, or with `xy` a point, for each direction and seed."""
        dims = ("direction", "seed", "xy")[: 2 + len(xy)]
        shape, chunks = (n_directions, self.count, *xy), (1, self.chunk, *xy)
        return Output(name, dims, shape, dtype, chunks, attrs)


@dataclass(frozen=True)
class Cells:
    """A stage's mask ``cells``, and for each row the number of true cells in those above."""

    store: ResultStore
    cells_before: NDArray[np.int64]

    def inside(self, rows: slice) -> NDArray[np.bool_]:
        """Some rows of the mask."""
        return self.store.read("cells", (rows,))


class SeedsJob(TerrainJob, MapJob):
    """Writes ``seeds``.

    Parameters
    ----------
    chunk
        Seeds per chunk, or None to let their number and `how` they are traced decide.
    given
        The user's seeds, in place of ``density x density`` in each valid cell.
    n_seeds
        Keep only this many, chosen at random.
    cells
        The only cells to seed.
    """

    name = "seeds"
    item = "seeds"
    uses_gpu = False

    def __init__(
        self,
        terrain: Terrain,
        how: TraceSettings,
        chunk: int | None,
        density: int = 1,
        given: Source | None = None,
        n_seeds: int | None = None,
        cells: Cells | None = None,
    ) -> None:
        super().__init__(terrain)
        self.given, self._density, self._rng_seed = given, density, how.rng_seed
        self._cells = cells or terrain
        n_cells = int(self._cells.cells_before[-1])
        self._offered = n_cells * density**2 if given is None else given.shape[1]
        self.count = min(self._offered, n_seeds or self._offered)
        chunk = chunk or _default_chunk(self.count, terrain.steps_per_line(how))
        self._chunk = min(chunk, self.count)
        self._step = self._chunk * max(1, _SEEDS_PER_STEP // self._chunk)
        self.n_steps = ceil_div(self.count, self._step)

    @property
    def one_per_cell(self) -> bool:
        """Whether the seeds are the centres of all valid cells."""
        return self.given is None and self._density == 1 and self.count == self._offered

    def stored_in(self, store: ResultStore) -> Seeds:
        """The seeds, given where this job put them."""
        return Seeds(store, self.count, self._chunk)

    def outputs(self) -> Sequence[Output]:
        attrs = {"long_name": "where each line starts", "units": self.terrain.grid.units}
        seeds = Output("seeds", ("seed", "xy"), (self.count, 2), "float64", (self._chunk, 2), attrs)
        return [seeds, Output.coordinate("xy", np.array(["x", "y"]))]

    def load(self, parts: range, steps: range) -> Load:
        return Load(len(range(self.count)[self._span(steps)]), 0)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A step of seeds, and the band that they lie in."""
        needs = {
            "seeds": min(max(self._step, _SEEDS_PER_STEP), self._offered) * _BYTES_PER_SEED_MADE,
            "a band of rows": self.terrain.band_bytes(_BYTES_PER_CELL_SEARCHED),
        }
        if self.count < self._offered:
            needs["choosing seeds"] = bytes_to_choose(self._offered, self.count)
        return Memory(needs)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """Each step makes whole chunks."""
        valid_cells = lru_cache(1)(self._valid_cells)  # On a wide DEM many steps share a band.

        def make(steps: range, batch: None) -> None:
            span = self._span(steps)
            is_subset = self.count < self._offered
            numbers = self._chosen[span] if is_subset else np.arange(span.start, span.stop)
            if self.given is None:
                points = self._regular(numbers, valid_cells)
            else:
                points = _rows(self.given, numbers)
            context.result.write("seeds", (span,), points)

        return make

    def _span(self, steps: range) -> slice:
        return slice(steps.start * self._step, min(steps.stop * self._step, self.count))

    @cached_property
    def _chosen(self) -> NDArray[np.int64]:
        return choose(self._offered, self.count, self._rng_seed)

    def _valid_cells(self, top: int) -> NDArray[np.intp]:
        """The numbers, in the whole raster, of the valid cells in the band from this row."""
        inside = self._cells.inside(slice(top, top + CHUNK))
        cells = np.flatnonzero(inside)
        cells += top * inside.shape[1]
        return cells

    def _regular(
        self, numbers: NDArray[np.int64], valid_cells: Callable[[int], NDArray[np.intp]]
    ) -> NDArray[np.float64]:
        """The seeds of these ascending numbers, as `grid_seeds` orders them."""
        cells, places = np.divmod(numbers, self._density**2)
        points = offsets_in_cell(places, self._density)
        before, (n_rows, n_cols) = self._cells.cells_before, self.terrain.grid.shape
        for band in spans(n_rows):
            start, stop = np.searchsorted(cells, before[[band.start, band.stop]])
            if start < stop:
                flat = valid_cells(band.start)[cells[start:stop] - before[band.start]]
                points[start:stop] += np.column_stack(np.divmod(flat, n_cols)[::-1])
        return self.terrain.grid.to_map(points)


def _default_chunk(count: int, steps_per_line: float) -> int:
    """A power of two: a few seconds on one core, unless that makes too few chunks or too many."""
    wanted = min(count / STEPS_WANTED, _LINE_STEPS_PER_CHUNK / steps_per_line)
    size = max(wanted, count / _MOST_CHUNKS)
    return min(max(1 << int(size).bit_length(), _SHORTEST_CHUNK), _LONGEST_CHUNK)


def take(
    read: Callable[[slice], NDArray[Any]], numbers: NDArray[np.int64], size: int
) -> NDArray[Any]:
    """The rows of these ascending numbers, reading within one span of `size` at a time."""
    groups = np.split(numbers, np.flatnonzero(np.diff(numbers // size)) + 1)
    return np.concatenate([read(slice(int(g[0]), int(g[-1]) + 1))[g - g[0]] for g in groups])


def _rows(given: Source, numbers: NDArray[np.int64]) -> NDArray[np.float64]:
    rows = take(lambda span: given.fetch((slice(0, 1), span))[0], numbers, _SEEDS_PER_STEP)
    return rows.astype(np.float64)
