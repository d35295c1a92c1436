"""The fields that lines are traced on: in memory, or built a window at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpukernels.device.arrays import HostArray
from gpukernels.streamlines.checks import (
    as_mask,
    maskable_array,
    pixel_sides,
    raster_shape,
    sides_by_row,
)
from gpukernels.streamlines.flats import level_distances
from gpukernels.streamlines.heights import as_heights, fill_depressions
from gpukernels.streamlines.layout import (
    BESIDE_BLOCKED,
    BESIDE_SHIFT,
    BEYOND_EDGE,
    BLOCKED,
    DOWN_SHIFT,
    HALO,
    N_DISTANCES,
    NEGLIGIBLE,
    NO_DATA,
    NO_WAY,
    REACH,
    STOP,
    UP_SHIFT,
    Window,
)
from gpukernels.streamlines.lines import largest_sides

#: Gives the cells of a raster within these rows and columns.
BlockReader: TypeAlias = Callable[[slice, slice], HostArray]

#: What a window holds, and the most that it takes while it is built.
FIELD_BYTES_PER_CELL, BUILDING_BYTES_PER_CELL = 16, 40

_INNER = (slice(HALO, -HALO),) * 2


@dataclass(frozen=True, eq=False)
class FlowField:
    """A unit vector for each cell of a raster. Make one with `from_dem` or `from_vectors`.

    Pixel centres lie at whole (col, row), and the domain ends half a pixel beyond them. One field
    serves both directions. It is built and kept in host memory, at 16 bytes a cell.

    Attributes
    ----------
    row_sides
        ``(rows, 2)``: dx and dy of each row's cells, in the unit of all lengths.
    pixel_size
        The largest dx and dy.
    has_heights
        Whether it came from a DEM, so that every line on it ends.
    cells_raised, largest_rise
        What filling changed.
    """

    _whole: Window = field(repr=False)
    row_sides: NDArray[np.float64] = field(repr=False)
    pixel_size: tuple[float, float]
    has_heights: bool
    cells_raised: int = 0
    largest_rise: float = 0.0

    @classmethod
    def from_dem(
        cls,
        dem: Any,
        pixel_size: Any = (1.0, 1.0),
        fill: bool = True,
        *,
        nodata: float | None = None,
        mask: Any = None,
    ) -> Self:
        """The direction of steepest descent, by central differences.

        Level ground leads from the higher ground beside it to the lower.

        Parameters
        ----------
        dem
            ``(rows, cols)`` of any real dtype, taken as float32. NaN, infinite and masked cells
            are outside.
        pixel_size
            ``(dx, dy)`` in map units, or ``(rows, 2)`` where they change from row to row, as
            in degrees. Their signs do not matter.
        fill
            Apply `fill_depressions` first, so that every downslope line reaches the outside,
            and let upslope lines pass over small summits.
        nodata
            A further value that is outside.
        mask
            ``(rows, cols)``, true inside the basin.
        """
        shape = raster_shape(np.shape(dem))
        sides = sides_by_row(pixel_size, shape[0])
        changes: tuple[Any, ...] = ()
        if fill:
            heights, *report = fill_depressions(dem, nodata=nodata, mask=mask)
            changes = tuple(report)
        else:
            heights = as_heights(dem, nodata, mask)
        _require_inside(~np.isnan(heights))
        flats = level_distances(heights, fill)
        lazy = LazyField(
            shape,
            sides,
            lambda rows, cols: heights[rows, cols],
            read_flats=lambda layer, rows, cols: flats[layer][rows, cols],
            skip_specks=fill,
        )
        return cls(lazy.window(*_all_of(shape)), sides, lazy.pixel_size, True, *changes)

    @classmethod
    def from_vectors(
        cls, uv: Any, pixel_size: float | tuple[float, float] = (1.0, 1.0), *, mask: Any = None
    ) -> Self:
        """A field of your own, such as ice flow or wind. Only its directions matter.

        Lines on it may circle for ever, so tracing needs a `max_length`. One that stalls ends as
        a pit, or as a peak going up, which is against the vectors.

        Parameters
        ----------
        uv
            ``(rows, cols, 2)``: the components along x and y. NaN, infinite and masked cells
            are outside.
        pixel_size
            The change in x from column to column, and in y from row to row. So on a north-up
            raster with v northward, dy is negative.
        mask
            ``(rows, cols)``, true inside.
        """
        given, (dx, dy) = maskable_array("uv", uv), pixel_sides(pixel_size)
        if given.ndim != 3 or given.shape[2] != 2:
            raise ValueError(f"uv must have shape (rows, cols, 2), not {given.shape}.")
        shape = raster_shape(given.shape[:2])
        moves = np.ma.filled(given.astype(np.float64), np.nan)
        inside = np.isfinite(moves[..., 0]) & np.isfinite(moves[..., 1])
        if mask is not None:
            inside &= as_mask("mask", mask, shape)
        _require_inside(inside)
        moves[~inside] = 0
        moves /= (dx / min(abs(dx), abs(dy)), dy / min(abs(dx), abs(dy)))
        moves /= 2  # so that the norm cannot overflow
        norm = np.hypot(moves[..., :1], moves[..., 1:])
        vectors = np.zeros(moves.shape, np.float32)
        np.divide(moves, norm, out=vectors, where=np.abs(moves) > NEGLIGIBLE * norm)
        vectors = np.pad(vectors, ((HALO, HALO), (HALO, HALO), (0, 0)), mode="edge")
        cells = np.zeros(vectors.shape, np.int32)
        cells[..., 1] = NO_WAY << DOWN_SHIFT | NO_WAY << UP_SHIFT
        kinds = np.pad(np.uint8(NO_DATA) * ~inside, HALO, constant_values=BEYOND_EDGE)
        _flag(cells, kinds)
        sides = sides_by_row((dx, dy), shape[0])
        window = Window(0, 0, vectors, cells, _scales(sides, slice(0, shape[0])))
        return cls(window, sides, largest_sides(sides), False)

    @property
    def shape(self) -> tuple[int, int]:
        """``(rows, cols)``."""
        rows, cols, _ = self.vectors.shape
        return rows, cols

    @property
    def vectors(self) -> NDArray[np.float32]:
        """``(rows, cols, 2)``, read-only: unit vectors in pixels, or zero if flat or outside."""
        view = self._whole.vectors[_INNER]
        view.flags.writeable = False
        return view

    @property
    def inside(self) -> NDArray[np.bool_]:
        """``(rows, cols)``: the cells that have data and lie in the basin."""
        inside: NDArray[np.bool_] = self._whole.cells[(*_INNER, 1)] & NO_DATA == 0
        return inside

    def with_stop_mask(self, stop_mask: Any) -> Self:
        """The same field, on which lines end as they enter a true cell of `stop_mask`."""
        cells = self._whole.cells.copy()
        kinds = (cells[..., 1] & (BEYOND_EDGE | NO_DATA)).astype(np.uint8)
        kinds[_INNER][as_mask("stop_mask", stop_mask, self.shape) & self.inside] = STOP
        _flag(cells, kinds)
        return replace(self, _whole=self._whole._replace(cells=cells))

    def window(self, rows: slice, cols: slice) -> Window:
        """The part that the kernels need to trace within these rows and columns."""
        around = slice(rows.start, rows.stop + 2 * HALO), slice(cols.start, cols.stop + 2 * HALO)
        vectors = np.ascontiguousarray(self._whole.vectors[around])
        cells = np.ascontiguousarray(self._whole.cells[around])
        return Window(rows.start, cols.start, vectors, cells, self._whole.scales[around[0]])


class LazyField:
    """The field of a DEM that need not fit in memory, for a `Tracer` with a `tile_size`.

    Parameters
    ----------
    shape, pixel_size
        ``(rows, cols)`` and ``(dx, dy)``, or such a pair for each row.
    read_heights
        Given slices of rows and columns, returns their heights: filled already, NaN outside.
    read_stops
        Likewise for a stop mask.
    read_flats
        Likewise for one of the `level_distances`, given its number first. Without them, lines end
        on level ground.
    skip_specks
        Let upslope lines pass over small summits.
    """

    has_heights = True

    def __init__(
        self,
        shape: tuple[int, int],
        pixel_size: Any,
        read_heights: BlockReader,
        read_stops: BlockReader | None = None,
        *,
        read_flats: Callable[[int, slice, slice], HostArray] | None = None,
        skip_specks: bool = False,
    ) -> None:
        self.shape = raster_shape(shape)
        self.row_sides = sides_by_row(pixel_size, self.shape[0])
        self.pixel_size = largest_sides(self.row_sides)
        self._read_heights, self._read_stops = read_heights, read_stops
        self._read_flats, self._skips_specks = read_flats, bool(skip_specks)

    def load(self) -> FlowField:
        """The whole field, in memory."""
        return FlowField(self.window(*_all_of(self.shape)), self.row_sides, self.pixel_size, True)

    def window(self, rows: slice, cols: slice) -> Window:
        """The part that the kernels need to trace within these rows and columns."""
        from gpukernels.streamlines.numba_kernels.terrain import find_vectors, find_ways

        reach = HALO + REACH
        known, place = zip(
            *(_clip(cut, reach, n) for cut, n in zip((rows, cols), self.shape, strict=True)),
            strict=True,
        )
        size = (rows.stop - rows.start + 2 * reach, cols.stop - cols.start + 2 * reach)
        heights = np.full(size, np.nan, np.float32)
        heights[place] = self._read_heights(*known)
        heights[np.isinf(heights)] = np.nan
        kinds = np.full(size, BEYOND_EDGE, np.uint8)
        kinds[place] = 0
        if self._read_stops is not None:
            kinds[place][as_mask("stop_mask", self._read_stops(*known), kinds[place].shape)] = STOP
        kinds[place][np.isnan(heights[place])] = NO_DATA
        flats = np.zeros((N_DISTANCES, *size), np.int32)
        if self._read_flats is not None:
            for layer in range(N_DISTANCES):
                flats[layer][place] = self._read_flats(layer, *known)

        sides = _around(self.row_sides, rows, reach)
        vectors, cells = np.zeros((*size, 2), np.float32), np.zeros((*size, 2), np.int32)
        find_vectors(heights, flats, sides, vectors, cells)
        find_ways(heights, flats, sides, vectors, 1, False, cells)
        find_ways(heights, flats, sides, vectors, -1, self._skips_specks, cells)
        del heights, flats
        _flag(cells, kinds)
        for lines, within in zip((vectors, vectors.swapaxes(0, 1)), place, strict=True):
            lines[: within.start], lines[within.stop :] = (
                lines[within.start],
                lines[within.stop - 1],
            )
        kept = (slice(REACH, -REACH),) * 2
        vectors = vectors[kept].copy()
        scales = _scales(self.row_sides, rows)
        return Window(rows.start, cols.start, vectors, cells[kept].copy(), scales)


def _around(row_sides: HostArray, rows: slice, reach: int) -> HostArray:
    return row_sides.take(np.arange(rows.start - reach, rows.stop + reach), axis=0, mode="clip")


def _scales(row_sides: HostArray, rows: slice) -> HostArray:
    scales: HostArray = (_around(row_sides, rows, HALO) / row_sides.max()).astype(np.float32)
    return scales


def _all_of(shape: tuple[int, int]) -> tuple[slice, slice]:
    return slice(0, shape[0]), slice(0, shape[1])


def _clip(cut: slice, reach: int, length: int) -> tuple[slice, slice]:
    """The part of `cut`, widened by `reach`, that is on the raster; and where in it that lies."""
    first = cut.start - reach
    start, stop = max(0, first), min(length, cut.stop + reach)
    return slice(start, stop), slice(start - first, stop - first)


def _flag(cells: HostArray, kinds: NDArray[np.uint8]) -> None:
    """Set the bits that say what blocks each cell, and what blocks its neighbours."""
    across = kinds.copy()
    across[:, 1:] |= kinds[:, :-1]
    across[:, :-1] |= kinds[:, 1:]
    beside = across.copy()
    beside[1:] |= across[:-1]
    beside[:-1] |= across[1:]
    beside <<= BESIDE_SHIFT
    beside |= kinds
    flags = cells[..., 1]
    flags &= ~(BLOCKED | BESIDE_BLOCKED)
    flags |= beside


def _require_inside(inside: NDArray[np.bool_]) -> None:
    if not inside.any():
        raise ValueError("The raster has no valid cell; check its nodata value and the mask.")
