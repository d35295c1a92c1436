"""The first stage: the DEM, masked and filled, goes into the result for all others to read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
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
    FILL_BYTES_PER_CELL,
    MOST_CELLS_TO_FILL,
    fill_within_rim,
    rimmed_raster,
)

# A block of the input as stored, as float32, its masks, and its copies in the codecs.
_BYTES_PER_CELL_READ = 40
_COLUMNS_PER_READ = 8 * CHUNK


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
