"""The first stage: the DEM, masked and filled, goes into the result for all others to read."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import numpy as np
import psutil
from dask.utils import format_bytes
from numpy.typing import DTypeLike, NDArray

from gpuflow.errors import InputError, PlanError
from gpuflow.io.grids import GRID_MAPPING, Grid
from gpuflow.io.rasters import Raster
from gpuflow.io.source import Source, Stamp
from gpuflow.runtime import (
    PENDING,
    Context,
    Job,
    Load,
    MapJob,
    Memory,
    Output,
    ResultStore,
    Setting,
    Stages,
)
from gpukernels.streamlines import FlowField, LazyField, TraceOptions
from gpukernels.streamlines.heights import (
    FILL_BYTES_PER_CELL,
    MOST_CELLS_TO_FILL,
    fill_within_rim,
    rimmed_raster,
)

#: The side of a chunk of every raster. A *band* is one row of chunks.
CHUNK = 512
# A block of the input as stored, as float32, its masks, and its copies in the codecs.
_BYTES_PER_CELL_READ = 40
_COLUMNS_PER_READ = 8 * CHUNK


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

    def steps_per_line(self, how: TraceOptions) -> float:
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
    """A later stage that makes rasters a band at a time."""

    item = "bands"
    uses_gpu = False
    bytes_per_cell: int

    def __init__(self, terrain: Terrain) -> None:
        super().__init__(terrain)
        self._bands = spans(terrain.grid.shape[0])
        self.n_steps = len(self._bands)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """One band."""
        return Memory({"a band of rows": self.terrain.band_bytes(self.bytes_per_cell)})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """Each step is a band."""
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


class ElevationJob(MapJob):
    """Stores the heights and the stop mask. Filling is global, so it makes this a single step."""

    item = "rows"
    uses_gpu = False

    def __init__(
        self, dem: Raster, mask: Raster | None, stop_mask: Raster | None, fill: bool
    ) -> None:
        self.source, self.mask, self.stop_mask = dem, mask, stop_mask
        self.name = "fill" if fill else "elevation"
        self._grid, self._fill = dem.grid, fill
        self._rows = spans(dem.grid.shape[0], dem.grid.shape[0] if fill else CHUNK)
        self.n_steps = len(self._rows)

    def parameters(self) -> dict[str, Any]:
        """The name says whether it fills."""
        return {}

    def outputs(self) -> Sequence[Output]:
        """``elevation``, any ``stop_mask``, and their coordinates."""
        described = "elevation" + (" with depressions filled" if self._fill else "")
        outputs = [raster_output("elevation", self._grid, "float32", long_name=described)]
        if self.stop_mask is not None:
            outputs.append(raster_output("stop_mask", self._grid, bool, long_name="lines end here"))
        return [*outputs, *self._grid.coordinates()]

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The DEM's chunks or file."""
        return self.source.stamps((slice(0, 1), self._rows[step], self.source.whole[2]))

    def load(self, parts: range, steps: range) -> Load:
        """Rows of the DEM."""
        rows = sum(self._rows[step].stop - self._rows[step].start for step in steps)
        return Load(rows, rows * self._grid.shape[1] * 4)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """One block, and to fill, the whole DEM."""
        rows, cols = self._grid.shape
        block = min(rows, CHUNK) * min(cols, _COLUMNS_PER_READ)
        needs = {"reading the DEM": block * _BYTES_PER_CELL_READ}
        return Memory(needs | ({"filling": self.bytes_to_fill} if self._fill else {}))

    @property
    def bytes_to_fill(self) -> int:
        """What the flood holds."""
        return prod(n + 2 for n in self._grid.shape) * FILL_BYTES_PER_CELL

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """Each step leaves its counts as a piece."""

        def run(steps: range, batch: None) -> None:
            counts = self.store_rows(self._rows[steps.start], context.result)
            context.result.pieces.save(str(steps.start), counts)

        return run

    def store_rows(self, rows: slice, result: ResultStore) -> dict[str, NDArray[Any]]:
        """Write whole bands. Returns their valid cells by row, and what filling changed."""
        assert isinstance(self.source, Raster)
        bands = [band for band in spans(rows.stop) if band.start >= rows.start]
        blocks = [
            (b, cols) for b in bands for cols in spans(self._grid.shape[1], _COLUMNS_PER_READ)
        ]
        rimmed = rimmed_raster(self._grid.shape) if self._fill else None
        valid = np.zeros(self._grid.shape[0], np.int64)
        for block in blocks:
            heights = self.source.block(*block)
            if self.mask is not None:
                heights[~_is_set(self.mask.block(*block))] = np.nan
            if self.stop_mask is not None:
                result.write("stop_mask", block, _is_set(self.stop_mask.block(*block)))
            valid[block[0]] += np.count_nonzero(~np.isnan(heights), axis=1)
            if rimmed is None:
                result.write("elevation", block, heights)
            else:
                rimmed[1:-1, 1:-1][block] = heights
        if rimmed is None:
            return {"valid": valid[rows]}
        filled = fill_within_rim(rimmed)
        for block in blocks:
            result.write("elevation", block, filled.heights[block])
        return {"valid": valid, "changes": np.array([filled.cells_raised, filled.largest_rise])}


class _LaidOut(ElevationJob):
    """Only lays the arrays out, for a client that then fills them itself."""

    def parameters(self) -> dict[str, Any]:
        return {"by_client": True}

    def memory(self, parts: range, setting: Setting) -> Memory:
        return Memory()

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        return lambda steps, batch: None


class Preparation:
    """Gets a `Terrain` ready. A DEM that no worker can fill is filled by the client."""

    def __init__(
        self, dem: Raster, mask: Raster | None, stop_mask: Raster | None, fill: bool
    ) -> None:
        if not isinstance(fill, bool | np.bool_):
            raise InputError(f"fill must be True or False, not {fill!r}.")
        self.dem, self.fill, self._inputs = dem, fill, (dem, mask, stop_mask, fill)
        masks = {"mask": mask, "stop_mask": stop_mask}
        self.masks: Mapping[str, Source] = {k: v for k, v in masks.items() if v is not None}

    def outline(self, fits: Callable[[Job], bool]) -> tuple[ElevationJob, Terrain]:
        """The stage, and the terrain that it would give if every cell were valid."""
        job, (rows, cols) = ElevationJob(*self._inputs), self.dem.grid.shape
        too_many = self.fill and (rows + 2) * (cols + 2) > MOST_CELLS_TO_FILL
        if too_many or (self.fill and not fits(job)):
            if too_many or job.bytes_to_fill > psutil.virtual_memory().available:
                raise PlanError(
                    f"Filling {rows:,} x {cols:,} cells needs {format_bytes(job.bytes_to_fill)} in "
                    f"one process and at most {MOST_CELLS_TO_FILL:,} cells, which neither a worker "
                    "nor this machine offers; fill the DEM with another program and use --no-fill, "
                    "or crop it to one basin at a time."
                )
            job = _LaidOut(*self._inputs)
        return job, Terrain(self.dem, self.dem.grid, PENDING, np.arange(rows + 1) * cols)

    def conduct(self, stages: Stages) -> Terrain:
        """Run the stage."""
        job, _ = self.outline(stages.fits)
        store = stages.compute(job)
        if isinstance(job, _LaidOut):
            counts = [job.store_rows(slice(0, self.dem.grid.shape[0]), store)]
        else:
            counts = [store.pieces.load(str(step)) for step in range(job.n_steps)]
        cells_before = np.cumsum(np.concatenate([[0], *(piece["valid"] for piece in counts)]))
        if not cells_before[-1]:
            raise InputError(
                f"{self.dem.location} has no valid cell; check its nodata value and the mask."
            )
        stages.summarise(valid_cells=cells_before[-1])
        if self.fill:
            cells_raised, largest_rise = counts[0]["changes"]
            stages.summarise(cells_raised=int(cells_raised), largest_rise=largest_rise)
        return Terrain(self.dem, self.dem.grid, store, cells_before)


def _is_set(mask: NDArray[np.float32]) -> NDArray[np.bool_]:
    is_set: NDArray[np.bool_] = np.abs(mask) > 0
    return is_set
