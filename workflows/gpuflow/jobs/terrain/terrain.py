"""The stored elevation, and the stages that work on it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuflow.io.grids import Grid
from gpuflow.io.readers.labels import GRID_MAPPING
from gpuflow.io.source import Source, Stamp
from gpuflow.runtime import Context, Job, MapJob, Memory, Output, ResultStore, Setting
from gpukernels.streamlines import FlowField, LazyField, TraceSettings

#: The side of a chunk of every raster. A *band* is one row of chunks.
CHUNK = 512
#: For `BandJob.spread` and the writing of its band: heights, mask, values, and their copies.
SPREADING_BYTES_PER_CELL = 40


def spans(length: int, size: int = CHUNK) -> list[slice]:
    """Cut `length` at the multiples of `size`."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def raster_output(
    name: str, grid: Grid, dtype: DTypeLike, n_directions: int | None = None, **attrs: Any
) -> Output:
    """A raster on `grid`, or one for each direction."""
    attrs |= {"grid_mapping": GRID_MAPPING}
    chunks = tuple(min(CHUNK, n) for n in grid.shape)
    if n_directions is None:
        return Output(name, ("y", "x"), grid.shape, dtype, chunks, attrs)
    dims = ("direction", "y", "x")
    return Output(name, dims, (n_directions, *grid.shape), dtype, (1, *chunks), attrs)


@dataclass
class Terrain:
    """The stored elevation, as later stages see it.

    Attributes
    ----------
    cells_before
        For each row, and for one past the last, the valid cells in the rows above.
    """

    source: Source
    grid: Grid
    store: ResultStore
    cells_before: NDArray[np.int64]
    _loaded: dict[str | None, FlowField] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        # Workers read only the store, and a DEM given as an array must not travel to them.
        return vars(self) | {"source": None, "_loaded": {}}

    @property
    def n_valid(self) -> int:
        """The cells that are not outside."""
        return int(self.cells_before[-1])

    def inside(self, rows: slice, cols: slice = slice(None)) -> NDArray[np.bool_]:
        """Which of these cells are valid."""
        inside: NDArray[np.bool_] = ~np.isnan(self._read("elevation", rows, cols))
        return inside

    def steps_per_line(self, how: TraceSettings) -> float:
        """A guess, for planning: a line crosses about two thirds of the raster."""
        pixels: float = 0.7 * prod(self.grid.shape) ** 0.5
        if how.max_length is not None:
            pixels = min(pixels, how.max_length / min(self.grid.pixel_sides))
        return max(1.0, pixels / how.step)

    def band_bytes(self, per_cell: int) -> int:
        """The size of one band."""
        return min(CHUNK, self.grid.shape[0]) * self.grid.shape[1] * per_cell

    def lazy_field(self, stops: str | None) -> LazyField:
        """The field, with the result's raster `stops` as its stop mask."""
        read_stops = None if stops is None else partial(self._read, stops)
        heights = partial(self._read, "elevation")
        return LazyField(self.grid.shape, self.grid.pixel_size, heights, read_stops)

    def whole_field(self, stops: str | None) -> FlowField:
        """The same in memory. A worker builds it once for all its tasks of a stage."""
        if stops not in self._loaded:
            self.release()
            self._loaded[stops] = self.lazy_field(stops).load()
        return self._loaded[stops]

    def release(self) -> None:
        """Let go of the field."""
        self._loaded.clear()

    def _read(self, name: str, rows: slice, cols: slice) -> NDArray[Any]:
        return self.store.read(name, (rows, cols))


class TerrainJob(Job):
    """A later stage. It reads the result, and the workflow watches the inputs."""

    def __init__(self, terrain: Terrain) -> None:
        self.source, self.terrain = terrain.source, terrain

    def parameters(self) -> dict[str, Any]:
        """The workflow's parameters decide everything."""
        return {}

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """No input is read."""
        return ()


class BandJob(TerrainJob, MapJob):
    """A later stage that makes rasters a band at a time.

    Attributes
    ----------
    bytes_per_cell
        The most that `fill_band` holds for each cell of a band.
    """

    item = "bands"
    uses_gpu = False
    bytes_per_cell: int

    def __init__(self, terrain: Terrain) -> None:
        super().__init__(terrain)
        self._bands = spans(terrain.grid.shape[0])
        self.n_steps = len(self._bands)

    def memory(self, parts: range, setting: Setting) -> Memory:
        return Memory({"a band of rows": self.terrain.band_bytes(self.bytes_per_cell)})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        return lambda steps, _: self.fill_band(self._bands[steps.start], context.result)

    @abstractmethod
    def fill_band(self, rows: slice, result: ResultStore) -> None:
        """Write these rows of the outputs."""

    def spread(self, store: ResultStore, name: str, part: int, rows: slice) -> NDArray[Any]:
        """A band of a result that has one seed in each valid cell, as float32 with NaN outside."""
        inside = self.terrain.inside(rows)
        seeds = slice(*self.terrain.cells_before[[rows.start, rows.stop]].tolist())
        band = np.full(inside.shape, np.nan, np.float32)
        band[inside] = store.read(name, (slice(part, part + 1), seeds))[0]
        return band
