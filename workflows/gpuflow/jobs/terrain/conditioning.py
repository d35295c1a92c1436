"""The first stages of every terrain workflow: read the DEM, and tell its gaps apart."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.source import Stamp
from gpuflow.jobs.terrain.board import StageBoard, StoreShelf, TileJob
from gpuflow.jobs.terrain.inputs import Raster
from gpuflow.runtime import Context, Load, Memory, Output, Setting, Stages
from gpukernels.drainage.board import every
from gpukernels.drainage.engine import engine_for
from gpukernels.drainage.filling import FillReport
from gpukernels.drainage.gaps import GapRules
from gpukernels.drainage.method import Marked, marked_heights
from gpukernels.drainage.suspects import impossible_values, survey
from gpukernels.drainage.tiling import Tiling

# A tile of the input as stored, as float32, its mask, and its copies in the codecs.
_BYTES_PER_CELL_READ = 40


class ReadJob(TileJob):
    """Stores ``heights`` as `gpukernels.drainage.gaps` takes them, and notes what they hold."""

    source: Raster
    name = "reading"
    uses_gpu = False

    def __init__(self, conditioning: "Conditioning", tiling: Tiling) -> None:
        super().__init__(conditioning.dem, tiling, range(len(tiling)))
        self.mask, self._sea_level = conditioning.mask, conditioning.rules.sea_level

    def outputs(self) -> Sequence[Output]:
        return [self._raster("heights", self.source.grid, "float32")]

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        tile = self._tiling[step]
        return self.source.stamps((slice(0, 1), tile.rows, tile.cols))

    def load(self, parts: range, steps: range) -> Load:
        return Load(len(steps), len(steps) * self._tiling.most_places(0) * 4)

    def memory(self, parts: range, setting: Setting) -> Memory:
        cells = self._tiling.most_places(0) * self._at_once(setting)
        return Memory({"reading the DEM": cells * _BYTES_PER_CELL_READ})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        return self._for_each(self._read, context)

    def _read(self, number: int, out: StoreShelf) -> None:
        tile, engine = self._tiling[number], engine_for("cpu")
        heights, n_void, _ = engine.clean(
            engine.plain(self.source.block(tile.rows, tile.cols)), np.nan
        )
        is_excluded = np.zeros(heights.shape, bool)
        if self.mask is not None:
            is_excluded = ~(np.abs(self.mask.block(tile.rows, tile.cols)) > 0)
            heights[is_excluded] = np.nan
        n_level = 0 if self._sea_level is None else (heights == np.float32(self._sea_level)).sum()
        counts = np.array([n_void + np.count_nonzero(is_excluded), n_level])
        out.save(number, {"counts": counts, **survey(heights)})
        heights[is_excluded] = np.inf
        out.write("heights", tile, heights)


@dataclass(frozen=True)
class Conditioning:
    """A DEM, and what is outside it."""

    dem: Raster
    mask: Raster | None
    rules: GapRules

    def parameters(self) -> dict[str, Any]:
        """For the workflow's."""
        return {"max_void": self.rules.max_void, "sea_level": self.rules.sea_level}

    def conduct(self, stages: Stages, board: StageBoard, tiling: Tiling) -> Marked:
        """Run the stages, and say what they have found. Hollows are the caller's to warn of."""
        read = StoreShelf(stages.scratch(ReadJob(self, tiling)))
        surveys = every(read, tiling)
        n_void, n_level = np.sum([tile["counts"] for tile in surveys], axis=0)
        nodata = impossible_values(surveys)
        rules = replace(self.rules, nodata=nodata)
        marked = marked_heights(board, tiling, read, rules, n_void, n_level)

        gaps, n_cells = marked.gaps, tiling.shape[0] * tiling.shape[1]
        if gaps.outside_cells == n_cells:
            why = "check its nodata value" + (" and the mask" if self.mask else "")
            if gaps.sea_cells:
                why = "it is all at sea level, unless you give --sea-level none"
            raise InputError(f"{self.dem.location} has no valid cell; {why}.")
        stages.summarise(valid_cells=n_cells - gaps.outside_cells)
        if nodata:
            values = " and ".join(f"{value:.8g}" for value in nodata)
            stages.summarise(undeclared_nodata=nodata)
            stages.warn(
                f"{self.dem.location} holds {values}, which cannot be terrain and is taken as "
                "nodata; declare it in the file or with --nodata."
            )
        if gaps.void_cells:
            stages.summarise(void_cells_crossed=gaps.void_cells)
        if gaps.sea_cells:
            stages.summarise(sea_cells=gaps.sea_cells)
            stages.warn(
                f"{gaps.sea_cells:,} level cells at height {self.rules.sea_level:g} reach the "
                "border and are taken as sea, where water ends; --sea-level none keeps them."
            )
        return marked

    def summarise_fill(self, stages: Stages, report: FillReport) -> None:
        """Heights are in the DEM's unit, and the volume in the cube of the ground's."""
        volume = report.volume * self.dem.metres_per_height
        stages.summarise(
            cells_raised=report.cells_raised, largest_rise=report.largest_rise, filled_volume=volume
        )
        if report.deepest_cell is not None:
            x, y = self.dem.grid.to_map(np.array(report.deepest_cell[::-1]))
            stages.summarise(deepest_fill={"x": x, "y": y})
            amount = f"{volume:,.0f}" if volume >= 100 else f"{volume:.3g}"
            ground = self.dem.grid.ground_units
            units = "m3" if ground == "m" else f"{ground}2 x height"
            stages.say(
                f"Filling raised {report.cells_raised:,} cells by a volume of {amount} {units}; "
                f"the most was {report.largest_rise:.4g}, at {x:.10g}, {y:.10g}."
            )
