"""Drainage of a DEM that is in memory."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from gpukernels._checks import real_array, whole_number
from gpukernels.device import Device, select_backend
from gpukernels.device.arrays import Array, gpu_holding, is_device_array, to_host
from gpukernels.drainage.board import MemoryBoard, MemoryShelf, Piece
from gpukernels.drainage.engine import Engine, engine_for
from gpukernels.drainage.filling import FillReport, fill_tiles
from gpukernels.drainage.flats import FlatDistances, settle_rims
from gpukernels.drainage.gaps import DEFAULT_MAX_VOID, GapRules, Gaps
from gpukernels.drainage.ground import Ground
from gpukernels.drainage.method import Request, marked_heights, run_drainage
from gpukernels.drainage.tiling import LARGEST_TILE, Tiling


@dataclass(frozen=True)
class Drainage:
    """What `drain` returns. Rasters lie where the DEM did, and tables on the host.

    They are those of ``gpuflow drainage``, which docs/terrain.md describes, in the units of the
    DEM and of `cell_size`.

    Attributes
    ----------
    links
        The columns ``link_to``, ``link_order``, ``link_length``, ``link_drop``, ``link_area`` and
        ``link_basin``; and ``link_cell``, where it begins in the flattened raster.
    outlets
        If any were given: each one's ``cell`` or -1, the distance ``moved`` and its ``area``.
    """

    area: Array
    channel: Array
    order: Array
    basin: Array
    link_id: Array
    receiver: Array
    elevation: Array
    fill_depth: Array
    links: Piece
    outlets: Piece | None
    fill: FillReport
    gaps: Gaps
    sca: Array | None = None
    distance_to_outlet: Array | None = None
    height_above_channel: Array | None = None


def drain(
    dem: Any,
    cell_size: Any = 1.0,
    *,
    channel_area: float | None = None,
    outlets: Any = None,
    snap: int = 5,
    breach: float = 0.0,
    max_void: int = DEFAULT_MAX_VOID,
    sea_level: float | None = 0.0,
    sca: bool = True,
    distances: bool = True,
    tile_size: int | None = None,
    device: Device = "auto",
) -> Drainage:
    """Find catchment areas, channels and basins, in time linear in the cells.

    Parameters
    ----------
    dem
        ``(rows, cols)``, NumPy's or CuPy's, taken as float32. NaN and infinities are no data.
        Row 0 is taken to be the northernmost.
    cell_size
        One number, ``(dx, dy)``, or ``(rows, 2)`` with those for each row.
    channel_area
        A cell is channel if its area is at least this. By default, that of 1,000 cells.
    outlets
        ``(n, 2)`` columns and rows. Each moves to the nearest channel within `snap` cells.
    breach
        Cut through dams up to this long.
    max_void
        Water crosses inner patches without data of up to this many cells.
    sea_level
        A level of 1,000 cells or more at this height that touches the border is outside.
    sca, distances
        False leaves out ``sca``, or ``distance_to_outlet`` and ``height_above_channel``.
    tile_size
        The side of the parts that are worked on. It changes no bit, and nor does `device`.

    Examples
    --------
    >>> valley = [[9, 9, 9, 9], [5, 2, 3, 1], [9, 9, 9, 9]]
    >>> found = drain(valley, cell_size=10, channel_area=500, device="cpu")
    >>> found.elevation[1], found.area[1], found.order[1]
    (array([5., 3., 3., 1.], dtype=float32), array([ 100.,  600.,  900., 1200.]), \
array([0, 1, 1, 1], dtype=uint8))
    """
    dem = _as_raster("dem", dem)
    tiling, ground = _tiling(dem, tile_size), Ground(cell_size, len(dem))
    points = None if outlets is None else to_host(real_array("outlets", outlets)).astype(float)
    request = Request.checked(ground, channel_area, points, snap, breach)
    request = replace(request, with_sca=sca, with_distances=distances)
    rules = GapRules.checked(max_void, sea_level)
    with gpu_holding(dem):
        board = MemoryBoard(engine_for(select_backend(device, dem)))
        source, counts = _cleaned(dem, "heights", board.engine, rules.sea_level)
        marked = marked_heights(board, tiling, source, rules, *counts)
        found = run_drainage(board, tiling, ground, marked, request)
        rasters = {
            name: _beside(dem, raster, board.engine)
            for shelf in found.shelves
            for name, raster in cast(MemoryShelf, shelf).rasters.items()
        }
    links = found.network.load("links")
    return Drainage(
        **rasters, links=links, outlets=found.outlets, fill=found.fill, gaps=marked.gaps
    )


def fill(dem: Any, *, tile_size: int | None = None, device: Device = "auto") -> Array:
    """Raise each depression to exactly the height at which it spills.

    Water leaves at the border, and at every cell that is NaN or infinite. The result is float32,
    with NaN there, and lies where `dem` did.

    Examples
    --------
    >>> fill([[5, 5, 5], [5, 1, 3], [5, 5, 5]], device="cpu")[1]
    array([5., 3., 3.], dtype=float32)
    """
    dem = _as_raster("dem", dem)
    tiling = _tiling(dem, tile_size)
    with gpu_holding(dem):
        board = MemoryBoard(engine_for(select_backend(device, dem)))
        source, _ = _cleaned(dem, "heights", board.engine)
        filled = fill_tiles(board, tiling, source, source, with_depth=False)
        return _beside(dem, cast(MemoryShelf, filled).rasters["elevation"], board.engine)


def flat_distances(
    filled: Any, *, tile_size: int | None = None, device: Device = "auto"
) -> tuple[Array, Array]:
    """For each flat cell, the steps between neighbours to an outlet, and from higher ground.

    A flat cell has no lower neighbour and is not beside the outside. Both int32 rasters are 0
    elsewhere, and on a flat that has no outlet or no rim. Twice the first less the second falls
    towards the outlet, and most steeply in the middle of a valley.

    Examples
    --------
    >>> to_outlet, from_rim = flat_distances([[5] * 5, [5, 3, 3, 3, 3], [5] * 5], device="cpu")
    >>> to_outlet[1]
    array([0, 3, 2, 1, 0], dtype=int32)
    """
    filled = _as_raster("filled", filled)
    tiling = _tiling(filled, tile_size)
    with gpu_holding(filled):
        board = MemoryBoard(engine_for(select_backend(device, filled)))
        source, _ = _cleaned(filled, "elevation", board.engine)
        found = board.run(FlatDistances(tiling, source, settle_rims(board, tiling, source)))
        to_outlet, from_rim = (_beside(filled, r, board.engine) for r in found.rasters.values())
    return to_outlet, from_rim


def _as_raster(name: str, values: Any) -> Array:
    raster = real_array(name, values)
    if raster.ndim != 2 or not raster.size:
        raise ValueError(f"{name} must have rows and columns, not shape {raster.shape}.")
    with np.errstate(over="ignore"), gpu_holding(raster):
        return raster if raster.dtype == np.float32 else raster.astype(np.float32)


def _tiling(raster: Array, tile_size: int | None) -> Tiling:
    size = (
        LARGEST_TILE if tile_size is None else whole_number("tile_size", tile_size, 2, LARGEST_TILE)
    )
    return Tiling(raster.shape, size)


def _cleaned(
    raster: Array, name: str, engine: Engine, sea_level: float | None = None
) -> tuple[MemoryShelf, list[int]]:
    heights, *counts = engine.clean(
        engine.plain(raster), np.nan if sea_level is None else sea_level
    )
    return MemoryShelf(engine, {name: heights}), counts


def _beside(given: Array, raster: Array, engine: Engine) -> Array:
    raster = engine.plain(raster)
    return raster if is_device_array(given) else to_host(raster)
