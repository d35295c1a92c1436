"""The stored elevation, and the stages that work on it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuflow.io.grids import Grid
from gpuflow.io.projections import Projection
from gpuflow.io.readers.labels import GRID_MAPPING
from gpuflow.io.source import Source, Stamp
from gpuflow.runtime import Context, Job, MapJob, Memory, Output, ResultStore, Setting
from gpukernels.drainage.gaps import Gaps
from gpukernels.streamlines import FlowField, LazyField, TraceSettings
from gpukernels.streamlines.flats import DISTANCES

#: The side of a chunk of every raster. A *band* is one row of chunks.
CHUNK = 512
#: For `BandJob.spread` and the writing of its band: heights, mask, values, and their copies.
SPREADING_BYTES_PER_CELL = 40

#: The rasters of the result that lines end on.
Stops: TypeAlias = tuple[str, ...]


def measured_sides(grid: Grid) -> tuple[NDArray[np.float64], str]:
    """Each row's cell sides, and their unit: the map's if it is true to the ground, else metres."""
    sides = grid.ground_sides()
    if grid.crs:
        projection = Projection(grid.crs)
        is_true = np.allclose(sides / projection.unit_size, grid.pixel_sides, rtol=1e-9, atol=0)
        if is_true and not projection.is_geographic:
            return np.tile(grid.pixel_sides, (len(sides), 1)), grid.units
    return sides, grid.ground_units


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
    store, flats
        The result, and the store of the distances across level ground.
    cells_before
        For each row, and for one past the last, the valid cells in the rows above.
    row_sides, units
        From `measured_sides`. All lengths are in these units.
    """

    source: Source
    grid: Grid
    store: ResultStore
    flats: ResultStore
    is_filled: bool
    cells_before: NDArray[np.int64]
    gaps: Gaps = field(default_factory=Gaps)
    _loaded: dict[Stops, FlowField] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.row_sides, self.units = measured_sides(self.grid)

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
            pixels = min(pixels, how.max_length / float(self.row_sides.min()))
        return max(1.0, pixels / how.step)

    def band_bytes(self, per_cell: int) -> int:
        """The size of one band."""
        return min(CHUNK, self.grid.shape[0]) * self.grid.shape[1] * per_cell

    def lazy_field(self, stops: Stops) -> LazyField:
        """The field, with the union of `stops` as its stop mask."""
        return LazyField(
            self.grid.shape,
            self.row_sides,
            partial(self._read, "elevation"),
            partial(self._read_any, stops) if stops else None,
            read_flats=lambda layer, *block: self.flats.read(DISTANCES[layer], block),
            skip_specks=self.is_filled,
        )

    def whole_field(self, stops: Stops) -> FlowField:
        """The same in memory. A worker builds it once for all its tasks of a stage."""
        if stops not in self._loaded:
            self.release()
            self._loaded[stops] = self.lazy_field(stops).load()
        return self._loaded[stops]

    def release(self) -> None:
        """Let go of the field."""
        self._loaded.clear()

    def _read_any(self, names: Stops, rows: slice, cols: slice) -> NDArray[Any]:
        return np.asarray(np.any([self._read(name, rows, cols) for name in names], axis=0))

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
