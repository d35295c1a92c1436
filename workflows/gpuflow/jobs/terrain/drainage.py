"""The ``drainage`` workflow: catchment area, channels and basins."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from gpuflow.errors import as_input_errors
from gpuflow.io.grids import Grid
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.readers import SourceLike
from gpuflow.io.source import Source, Stamp
from gpuflow.jobs._digest import digest
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.terrain.board import StageBoard, StoreShelf, choose_tiling
from gpuflow.jobs.terrain.conditioning import Conditioning, ReadJob
from gpuflow.jobs.terrain.inputs import Raster, open_dem, open_mask
from gpuflow.jobs.terrain.outlets import open_outlets
from gpuflow.runtime import (
    PENDING,
    Context,
    Job,
    MapJob,
    Memory,
    Output,
    Plan,
    Setting,
    Stages,
    Workflow,
    run,
)
from gpuflow.runtime.planning.resources import counted
from gpukernels._checks import whole_number
from gpukernels.drainage.board import Piece, Shelf
from gpukernels.drainage.codes import compass_codes
from gpukernels.drainage.gaps import DEFAULT_MAX_VOID, GapRules
from gpukernels.drainage.ground import Ground
from gpukernels.drainage.method import Request, largest_passes, run_drainage
from gpukernels.drainage.tiling import LARGEST_TILE, Tiling

if TYPE_CHECKING:
    import xarray as xr

_SMALLEST_TILE = 8
_CPU_SECONDS_PER_CELL = 4e-7
_LINKS_PER_CHUNK = 1 << 18
_BYTES_PER_LINK = 160
_OUTLETS_NAMED = 10


def measure_drainage(
    source: SourceLike,
    out: PathLike,
    *,
    channel_area: float | None = None,
    outlets: Any = None,
    snap: int = 5,
    breach: float = 0.0,
    max_void: int = DEFAULT_MAX_VOID,
    sea_level: float | Literal["none"] | None = 0.0,
    mask: SourceLike | None = None,
    transform: Sequence[float] | None = None,
    pixel_size: float | Sequence[float] | None = None,
    crs: Any = None,
    nodata: float | None = None,
    tile_size: int | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Find the catchment area of every cell of a DEM, its channel network and its basins.

    Areas are square metres and lengths metres on the ground, whatever the DEM's CRS. With no
    CRS they are in its map units.

    Parameters
    ----------
    source
        The DEM: a raster that GDAL reads, a folder or list of tiles, Zarr, or an array.
    out
        Where the result goes.
    channel_area
        A cell is channel if its area is at least this. By default, that of 1,000 cells.
    outlets
        A CSV file with columns x and y, GeoJSON points, or ``(n, 2)`` map x and y. Each moves to
        the nearest channel cell within `snap` cells, and has a basin.
    breach
        Cut through dams up to this many metres long, such as roads.
    max_void
        Water crosses inner nodata of up to this many cells. Larger voids drain.
    sea_level
        A level of 1,000 cells or more at this height that touches the border is outside.
        None or ``"none"`` turns that off.
    mask
        A raster on the DEM's grid. Cells where it is zero are outside.
    transform, pixel_size, crs, nodata
        In place of what the DEM says about itself, as for `trace_streamlines`.
    tile_size
        The side of the part that a worker holds. It is chosen for you, and changes no bit.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``area``, ``sca``, ``channel``, ``order``, ``basin``, ``receiver``, ``elevation``,
        ``fill_depth``, ``link_id``, ``distance_to_outlet`` and ``height_above_channel`` (y, x);
        a table along ``link``; and one along ``outlet``. With ``dry_run=True``, the `Plan`.

    Examples
    --------
    >>> import tempfile
    >>> row, col = np.mgrid[:9, :20]
    >>> dem = abs(row - 4) + 0.1 * col
    >>> with tempfile.TemporaryDirectory() as out:
    ...     valley = measure_drainage(dem, out, pixel_size=10, channel_area=2000, quiet=True)
    ...     float(valley.area.max()), int(valley.order.max())
    (18000.0, 1)
    """
    source, running = opened(source, options)
    dem = open_dem(source, transform=transform, pixel_size=pixel_size, crs=crs, nodata=nodata)
    basin = None if mask is None else open_mask(mask, dem, "mask")
    points = None if outlets is None else open_outlets(outlets, dem.grid)
    sides = dem.grid.ground_sides()
    with as_input_errors():
        rules = GapRules.checked(max_void, sea_level)
        ground = Ground(sides, len(sides))
        request = Request.checked(ground, channel_area, points, snap, breach)
        if tile_size is not None:
            tile_size = whole_number("tile_size", tile_size, _SMALLEST_TILE, LARGEST_TILE)
    workflow = DrainageWorkflow(Conditioning(dem, basin, rules), ground, request, tile_size)
    if isinstance(outlets, str | os.PathLike):
        workflow.other_files = [absolute(outlets)]
    return run(workflow, out, **running)


class DrainageWorkflow(Workflow):
    """Each pass of `run_drainage` is a stage, and each tile a step."""

    name = "drainage"
    source: Raster

    def __init__(
        self, conditioning: Conditioning, ground: Ground, request: Request, tile_size: int | None
    ) -> None:
        self.source, self._conditioning = conditioning.dem, conditioning
        self._grid, self._ground, self._tile_size = self.source.grid, ground, tile_size
        dx, dy = self._grid.pixel_size
        # With no place on a map, the first row is at the top.
        south = 1 if dy < 0 or self._grid.units == "pixel" else -1
        self._request = replace(request, compass=compass_codes(1 if dx > 0 else -1, south))

    def parameters(self) -> dict[str, Any]:
        """Not the tiles, which change nothing."""
        request = self._request
        ours: dict[str, Any] = {"channel_area": request.channel_area, "breach": request.breach}
        if request.outlets is not None:
            ours |= {"outlets_sha256": digest(request.outlets), "snap": request.snap}
        if self.source.metres_per_height != 1:
            ours["metres_per_height"] = self.source.metres_per_height
        return ours | self._conditioning.parameters()

    def other_sources(self) -> Mapping[str, Source]:
        mask = self._conditioning.mask
        return {} if mask is None else {"mask": mask}

    def cpu_seconds(self) -> float:
        return self._grid.shape[0] * self._grid.shape[1] * _CPU_SECONDS_PER_CELL

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """The stages that need most memory. The others depend on what those find."""
        return self._largest_stages(self._tiling(fits))

    def conduct(self, stages: Stages) -> None:
        tiling, board = self._tiling(stages.fits), self._board(stages)
        marked = self._conditioning.conduct(stages, board, tiling)
        found = run_drainage(board, tiling, self._ground, marked, self._request)
        totals = {key: value.item() for key, value in found.network.load("totals").items()}
        stages.compute(LinksJob(self.source, found.network, totals["links"]))
        stages.store(*self._grid.coordinates())

        unit, least = self._ground.area_unit, self._request.channel_area
        self._conditioning.summarise_fill(stages, found.fill)
        del totals["stranded"]
        stages.summarise(
            channel_area=least,
            valid_area=found.valid_area * unit,
            area_leaving=found.balance.leaving * unit,
            largest_area=found.balance.largest * unit,
            **totals,
        )
        area_units = _area_units(self._grid)
        if totals["links"]:
            stages.say(
                f"Channels begin at {least:,.8g} {area_units}: {counted(totals['links'], 'link')}, "
                f"up to order {totals['highest_order']}. The largest catchment has "
                f"{found.balance.largest * unit:,.10g} {area_units}."
            )
        else:
            stages.warn(
                f"No cell drains {least:,.8g} {area_units}, so there are no channels; the most "
                f"is {found.balance.largest * unit:,.10g}, so lower --channel-area."
            )
        if marked.gaps.hollows:
            gaps, lost = marked.gaps, found.balance.lost
            stages.summarise(area_lost_to_voids=lost * unit)
            stages.warn(
                f"{lost * unit:,.0f} {area_units} ({lost / found.valid_area:.1%} of the DEM) drain "
                f"into large voids inside it ({gaps.hollows:,}, of {gaps.hollow_cells:,} cells in "
                "all); raise --max-void to let water cross them."
            )
        if found.outlets is not None:
            self._store_outlets(stages, found.outlets)

    def _tiling(self, fits: Callable[[Job], bool]) -> Tiling:
        def all_fit(tiling: Tiling) -> bool:
            return all(map(fits, self._largest_stages(tiling)))

        return choose_tiling(self._grid.shape, self._tile_size, all_fit)

    def _largest_stages(self, tiling: Tiling) -> list[Job]:
        passes = largest_passes(tiling, self._ground, self._request, StoreShelf(PENDING))
        return [ReadJob(self._conditioning, tiling), *map(self._board(None).job, passes)]

    def _board(self, stages: Stages | None) -> StageBoard:
        return StageBoard(stages, self.source, self._grid, _raster_attributes(self.source))

    def _store_outlets(self, stages: Stages, outlets: Piece) -> None:
        grid, cells = self._grid, outlets["cell"]
        x, y = np.where(cells < 0, np.nan, _places(grid, cells).T)
        columns = {
            "outlet_x": (x, "x of the outlet on its channel", grid.units),
            "outlet_y": (y, "y of the outlet on its channel", grid.units),
            "outlet_moved": (outlets["moved"], "distance from the given point", grid.ground_units),
            "outlet_area": (outlets["area"], "whole area upstream", _area_units(grid)),
        }
        stages.store(
            Output.coordinate("outlet", np.arange(1, len(cells) + 1), long_name="its basin"),
            *(
                Output.of(name, ("outlet",), values, long_name=text, units=units)
                for name, (values, text, units) in columns.items()
            ),
        )
        if (is_lost := cells < 0).any():
            stages.warn(
                f"No channel lies within {self._request.snap} cells of {_outlets(is_lost)}, so no "
                "basin does; give x and y in the DEM's CRS, raise --snap or lower --channel-area."
            )
        is_repeated = ~is_lost
        is_repeated[np.unique(cells, return_index=True)[1]] = False
        if is_repeated.any():
            stages.warn(
                f"An earlier outlet has the cell, and so the basin, of {_outlets(is_repeated)}."
            )


class LinksJob(MapJob):
    """Stores the table of links."""

    name = "table of links"
    item = "tables"
    uses_gpu = False
    n_steps = 1

    def __init__(self, dem: Raster, network: Shelf, n_links: int) -> None:
        self.source, self._network, self._n_links = dem, network, n_links
        self._grid, self._metres_per_height = dem.grid, dem.metres_per_height

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source": None}

    def parameters(self) -> dict[str, Any]:
        return {}

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return ()

    def outputs(self) -> Sequence[Output]:
        grid, length = self._grid, self._grid.ground_units
        columns = {
            "link_to": ("int32", "the link that it flows into, or -1", None),
            "link_order": ("uint8", "Strahler order", None),
            "link_length": ("float64", "length, as far as the next link's first cell", length),
            "link_drop": ("float64", "fall over that length", "m" if grid.crs else None),
            "link_area": ("float64", "catchment area of its last cell", _area_units(grid)),
            "link_basin": ("int32", "basin of its last cell", None),
            "link_x": ("float64", "x of its first cell", grid.units),
            "link_y": ("float64", "y of its first cell", grid.units),
        }
        shape, chunks = (self._n_links,), (min(self._n_links, _LINKS_PER_CHUNK),)
        return [
            Output(name, ("link",), shape, dtype, chunks, _attributes(text, units))
            for name, (dtype, text, units) in columns.items()
        ]

    def memory(self, parts: range, setting: Setting) -> Memory:
        return Memory({"links": self._n_links * _BYTES_PER_LINK})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        def store(steps: range, batch: None) -> None:
            table = dict(self._network.load("links"))
            table["link_x"], table["link_y"] = _places(self._grid, table.pop("link_cell")).T
            table["link_drop"] *= self._metres_per_height
            for name, column in table.items():
                context.result.write(name, (slice(None),), column)

        return store


def _places(grid: Grid, cells: np.ndarray) -> np.ndarray:
    rows, cols = np.divmod(cells, grid.shape[1])
    return grid.to_map(np.column_stack([cols, rows]))


def _outlets(is_meant: np.ndarray) -> str:
    """Such as ``outlets 2, 5``, counted from 1."""
    numbers = np.flatnonzero(is_meant) + 1
    more = f" and {len(numbers) - _OUTLETS_NAMED:,} more" if len(numbers) > _OUTLETS_NAMED else ""
    named = ", ".join(map(str, numbers[:_OUTLETS_NAMED]))
    return f"outlets {named}{more}" if len(numbers) > 1 else f"outlet {named}"


def _area_units(grid: Grid) -> str:
    return f"{grid.ground_units}2"


def _attributes(text: str, units: str | None) -> dict[str, str]:
    return {"long_name": text} | ({"units": units} if units else {})


def _raster_attributes(dem: Raster) -> dict[str, dict[str, str]]:
    grid, length = dem.grid, dem.grid.ground_units
    height = None
    if grid.crs:
        height = "m" if dem.metres_per_height == 1 else f"{dem.metres_per_height:.9g} m"
    rasters = {
        "area": ("catchment area, the cell's own included", _area_units(grid)),
        "sca": ("specific catchment area", length),
        "channel": ("the area reaches channel_area", None),
        "order": ("Strahler order, or 0 off channels", None),
        "basin": ("basin, counted from 1, or 0 for none", None),
        "receiver": ("1 east, 2 south-east, ... 128 north-east; 0 leaves, 255 outside", None),
        "elevation": ("elevation with depressions filled", height),
        "fill_depth": ("how far the cell was raised", height),
        "link_id": ("index along link, or -1 off channels", None),
        "distance_to_outlet": ("length of the way down to the basin's outlet", length),
        "height_above_channel": ("height above the first channel cell on the way down", height),
    }
    return {name: _attributes(*said) for name, said in rasters.items()}
