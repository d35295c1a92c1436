"""The first stages of tracing: the DEM, masked and filled, and the distances across its flats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.source import Source
from gpuflow.jobs.terrain.board import StageBoard, StoreShelf, choose_tiling
from gpuflow.jobs.terrain.conditioning import Conditioning, ReadJob
from gpuflow.jobs.terrain.inputs import Raster
from gpuflow.jobs.terrain.terrain import CHUNK, BandJob, Terrain, raster_output
from gpuflow.runtime import PENDING, Job, Output, ResultStore, Stages
from gpukernels.drainage.board import Pass, Shelf
from gpukernels.drainage.engine import Engine
from gpukernels.drainage.filling import Fill, fill_report, fill_tiles
from gpukernels.drainage.ground import Ground
from gpukernels.drainage.tiling import Tiling
from gpukernels.streamlines.flats import CountAcrossFlats, measure_flats
from gpukernels.streamlines.lakes import MarkLakes, find_lakes

# A band of the mask as stored, as float32 and as booleans, and its copies in the codecs.
_BYTES_PER_CELL_READ = 40


class Preparation:
    """Gets a `Terrain` ready, in tiles.

    Parameters
    ----------
    tile_size
        The user's. It is made for tracing, so these passes take no less than a chunk.
    with_lakes
        Also put the mask ``lake`` in the result.
    """

    def __init__(
        self,
        conditioning: Conditioning,
        stop_mask: Raster | None,
        fill: bool,
        tile_size: int | None,
        with_lakes: bool = False,
    ) -> None:
        if not isinstance(fill, bool | np.bool_):
            raise InputError(f"fill must be True or False, not {fill!r}.")
        if not fill:  # Only the fill can give a void a height.
            conditioning = replace(conditioning, rules=replace(conditioning.rules, max_void=0))
        self.dem, self.fill, self._conditioning = conditioning.dem, fill, conditioning
        self._stop_mask, self._with_lakes = stop_mask, with_lakes
        self._tile_size = tile_size and max(tile_size, CHUNK)
        masks = {"mask": conditioning.mask, "stop_mask": stop_mask}
        self.masks: Mapping[str, Source] = {k: v for k, v in masks.items() if v is not None}

    def parameters(self) -> dict[str, Any]:
        """For the workflow's."""
        return {"fill": self.fill} | self._conditioning.parameters()

    def outline(self, fits: Callable[[Job], bool]) -> list[Job]:
        """The stages that need most memory."""
        return self._largest_stages(self._tiling(fits))

    def foreseen(self) -> Terrain:
        """The terrain if every cell were valid, for planning."""
        rows, cols = self.dem.grid.shape
        cells_before = np.arange(rows + 1) * cols
        return Terrain(self.dem, self.dem.grid, PENDING, PENDING, self.fill, cells_before)

    def conduct(self, stages: Stages) -> Terrain:
        """Run the stages."""
        grid, tiling, board = self.dem.grid, self._tiling(stages.fits), self._board(stages)
        marked = self._conditioning.conduct(stages, board, tiling)
        if self.fill:
            heights = fill_tiles(board, tiling, marked.shelf, marked.shelf, with_depth=False)
            report = fill_report(heights, tiling, Ground(grid.ground_sides(), grid.shape[0]))
            self._conditioning.summarise_fill(stages, report)
        else:
            heights = board.run(_KeepHeights(tiling, marked.shelf))
        valid = np.zeros(grid.shape[0] + 1, np.int64)
        for number in range(len(tiling)):
            valid[1:][tiling[number].rows] += heights.load(number, "valid")["valid"]
        stages.store(*grid.coordinates())

        flats = measure_flats(board, tiling, heights, self.fill)
        if self._with_lakes:
            find_lakes(board, tiling, heights, flats)
        assert isinstance(heights, StoreShelf)
        assert isinstance(flats, StoreShelf)
        stores = heights.store, flats.store
        terrain = Terrain(self.dem, grid, *stores, self.fill, valid.cumsum(), marked.gaps)
        if self._stop_mask is not None:
            stages.compute(StopMaskJob(terrain, self._stop_mask))
        return terrain

    def _tiling(self, fits: Callable[[Job], bool]) -> Tiling:
        def all_fit(tiling: Tiling) -> bool:
            return all(map(fits, self._largest_stages(tiling)))

        return choose_tiling(self.dem.grid.shape, self._tile_size, all_fit)

    def _largest_stages(self, tiling: Tiling) -> list[Job]:
        pending = StoreShelf(PENDING)
        passes: list[Pass] = [
            Fill(tiling, pending, pending, None, False)
            if self.fill
            else _KeepHeights(tiling, pending),
            CountAcrossFlats(tiling, pending, self.fill, {}),
        ]
        if self._with_lakes:
            passes.append(MarkLakes(tiling, pending, pending, None))
        return [ReadJob(self._conditioning, tiling), *map(self._board(None).job, passes)]

    def _board(self, stages: Stages | None) -> StageBoard:
        kept = {
            "elevation": {
                "long_name": "elevation with depressions filled" if self.fill else "elevation"
            },
            "lake": {"long_name": "level ground that higher ground nearly encloses"},
        }
        return StageBoard(stages, self.dem, self.dem.grid, kept)


@dataclass
class _KeepHeights(Pass):
    source: Shelf

    name = "elevation"
    host_bytes_per_cell = 16

    def rasters(self) -> Mapping[str, str]:
        return {"elevation": "float32"}

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tile = self.tiling[step]
        heights = self.source.read("heights", tile.rows, tile.cols)
        out.write("elevation", tile, heights)
        out.save(step, {"valid": np.count_nonzero(~np.isnan(heights), axis=1)})


class StopMaskJob(BandJob):
    """Stores the user's stop mask."""

    name = "stop mask"
    bytes_per_cell = _BYTES_PER_CELL_READ

    def __init__(self, terrain: Terrain, stop_mask: Raster) -> None:
        super().__init__(terrain)
        self.stop_mask = stop_mask

    def outputs(self) -> Sequence[Output]:
        return [raster_output("stop_mask", self.terrain.grid, bool, long_name="lines end here")]

    def fill_band(self, rows: slice, result: ResultStore) -> None:
        band = self.stop_mask.block(rows, slice(0, self.terrain.grid.shape[1]))
        result.write("stop_mask", (rows,), np.abs(band) > 0)
