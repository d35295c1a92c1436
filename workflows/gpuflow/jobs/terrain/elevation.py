"""The first stage: the DEM, masked and filled, goes into the result for all others to read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import psutil
from dask.utils import format_bytes
from numpy.typing import NDArray

from gpuflow.errors import InputError, PlanError
from gpuflow.io.source import Source, Stamp
from gpuflow.jobs.terrain.inputs import Raster
from gpuflow.jobs.terrain.terrain import CHUNK, Terrain, raster_output, spans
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
from gpukernels.streamlines.heights import (
    MOST_CELLS_TO_FILL,
    bytes_to_fill,
    can_be_filled,
    fill_within_rim,
    rimmed_raster,
)

# A block of the input as stored, as float32, its masks, and its copies in the codecs.
_BYTES_PER_CELL_READ = 40
_COLUMNS_PER_READ = 8 * CHUNK


class ElevationJob(MapJob):
    """Stores the heights and the stop mask. Each step leaves a piece: its valid cells by row."""

    source: Raster
    name = "elevation"
    item = "rows"
    uses_gpu = False
    long_name = "elevation"

    def __init__(self, dem: Raster, mask: Raster | None, stop_mask: Raster | None) -> None:
        self.source, self.mask, self.stop_mask = dem, mask, stop_mask
        self._grid = dem.grid
        self._rows = self._rows_of_steps()
        self.n_steps = len(self._rows)

    def parameters(self) -> dict[str, Any]:
        return {}

    def outputs(self) -> Sequence[Output]:
        outputs = [raster_output("elevation", self._grid, "float32", long_name=self.long_name)]
        if self.stop_mask is not None:
            outputs.append(raster_output("stop_mask", self._grid, bool, long_name="lines end here"))
        return [*outputs, *self._grid.coordinates()]

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return self.source.stamps((slice(0, 1), self._rows[step], self.source.whole[2]))

    def load(self, parts: range, steps: range) -> Load:
        rows = sum(self._rows[step].stop - self._rows[step].start for step in steps)
        return Load(rows, rows * self._grid.shape[1] * self.source.dtype.itemsize)

    def memory(self, parts: range, setting: Setting) -> Memory:
        rows, cols = self._grid.shape
        block = min(rows, CHUNK) * min(cols, _COLUMNS_PER_READ)
        return Memory({"reading the DEM": block * _BYTES_PER_CELL_READ})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        return lambda steps, _: self._store(steps.start, context.result)

    def _rows_of_steps(self) -> list[slice]:
        return spans(self._grid.shape[0])

    def _store(self, step: int, result: ResultStore) -> None:
        rows = self._rows[step]
        valid = np.zeros(rows.stop - rows.start, np.int64)
        for block in self._blocks([rows]):
            heights = self._read(block, result)
            valid += _valid_by_row(heights)
            result.write("elevation", block, heights)
        result.pieces.save(str(step), {"valid": valid})

    def _blocks(self, bands: Iterable[slice]) -> Iterator[tuple[slice, slice]]:
        return product(bands, spans(self._grid.shape[1], _COLUMNS_PER_READ))

    def _read(self, block: tuple[slice, slice], result: ResultStore) -> NDArray[np.float32]:
        """A block's heights, NaN outside. Its stop mask is stored on the way."""
        heights = self.source.block(*block)
        if self.mask is not None:
            heights[~_is_set(self.mask.block(*block))] = np.nan
        if self.stop_mask is not None:
            result.write("stop_mask", block, _is_set(self.stop_mask.block(*block)))
        return heights


class FillJob(ElevationJob):
    """Filling is global, so this is one step. Its piece also says what filling changed."""

    name = "fill"
    long_name = "elevation with depressions filled"

    def memory(self, parts: range, setting: Setting) -> Memory:
        reading = super().memory(parts, setting).host
        return Memory({**reading, "filling": bytes_to_fill(self._grid.shape)})

    def _rows_of_steps(self) -> list[slice]:
        return [slice(0, self._grid.shape[0])]

    def _store(self, step: int, result: ResultStore) -> None:
        blocks = list(self._blocks(spans(self._grid.shape[0])))
        rimmed = rimmed_raster(self._grid.shape)
        valid = np.zeros(self._grid.shape[0], np.int64)
        for block in blocks:
            heights = rimmed[1:-1, 1:-1][block] = self._read(block, result)
            valid[block[0]] += _valid_by_row(heights)
        filled = fill_within_rim(rimmed)
        for block in blocks:
            result.write("elevation", block, filled.heights[block])
        changes = np.array([filled.cells_raised, filled.largest_rise])
        result.pieces.save(str(step), {"valid": valid, "changes": changes})


class ClientFillJob(FillJob):
    """Fills a DEM that is too large for any worker in `finish`, which runs in the client.

    The runtime records only the workers' part of a stage, so a run that resumes fills again.
    """

    def parameters(self) -> dict[str, Any]:
        return {"by_client": True}

    def memory(self, parts: range, setting: Setting) -> Memory:
        return Memory()

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        return lambda steps, _: None

    def finish(self, result: ResultStore) -> Sequence[str]:
        self._store(0, result)
        return ()


class Preparation:
    """Gets a `Terrain` ready, by the job that suits the DEM and the workers."""

    def __init__(
        self, dem: Raster, mask: Raster | None, stop_mask: Raster | None, fill: bool
    ) -> None:
        if not isinstance(fill, bool | np.bool_):
            raise InputError(f"fill must be True or False, not {fill!r}.")
        self.dem, self.fill = dem, fill
        self._rasters = dem, mask, stop_mask
        masks = {"mask": mask, "stop_mask": stop_mask}
        self.masks: Mapping[str, Source] = {k: v for k, v in masks.items() if v is not None}

    def job(self, fits: Callable[[Job], bool]) -> ElevationJob:
        """The stage."""
        if not self.fill:
            return ElevationJob(*self._rasters)
        rows, cols = shape = self.dem.grid.shape
        if can_be_filled(shape):
            if fits(on_a_worker := FillJob(*self._rasters)):
                return on_a_worker
            if bytes_to_fill(shape) <= psutil.virtual_memory().available:
                return ClientFillJob(*self._rasters)
        raise PlanError(
            f"Filling {rows:,} x {cols:,} cells needs {format_bytes(bytes_to_fill(shape))} in "
            f"one process and at most {MOST_CELLS_TO_FILL:,} cells, which neither a worker "
            "nor this machine offers; fill the DEM with another program and use --no-fill, "
            "or crop it to one basin at a time."
        )

    def foreseen(self) -> Terrain:
        """The terrain if every cell were valid, for planning."""
        rows, cols = self.dem.grid.shape
        return Terrain(self.dem, self.dem.grid, PENDING, np.arange(rows + 1) * cols)

    def conduct(self, stages: Stages) -> Terrain:
        """Run the stage."""
        job = self.job(stages.fits)
        store = stages.compute(job)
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


def _valid_by_row(heights: NDArray[np.float32]) -> NDArray[np.intp]:
    valid: NDArray[np.intp] = np.count_nonzero(~np.isnan(heights), axis=1)
    return valid


def _is_set(mask: NDArray[np.float32]) -> NDArray[np.bool_]:
    is_set: NDArray[np.bool_] = np.abs(mask) > 0
    return is_set
