"""What a picture of a drainage result needs, read a block at a time and shrunk to a fixed size."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from gpuflow.io.exporters.geotiff import blocks
from gpuflow.io.grids import Grid
from gpuflow.io.result import values_of
from gpukernels._arithmetic import ceil_div
from gpukernels.drainage.codes import COL_STEPS, LEAVES, ROW_STEPS, compass_codes

_MOST_CELLS_A_SIDE = 1200
_MOST_BLOCKS_SAMPLED = 12
_MOST_CELLS_SAMPLED = 200_000


@dataclass
class Overview:
    """Every `stride`-th cell of each `stride`-th row, and the channels that pass between them.

    Attributes
    ----------
    reaches
        ``(n, 4)``: a Strahler order, and a row and column of these rasters with the direction
        in which such a channel leaves it.
    """

    stride: int
    elevation: NDArray[np.float32]
    basin: NDArray[np.int32]
    reaches: NDArray[np.int64]


def stride_for(grid: Grid) -> int:
    """The cells to a side of one in the overview."""
    return ceil_div(max(grid.shape), _MOST_CELLS_A_SIDE)


def runs_south(grid: Grid) -> bool:
    """Whether the first row is at the top, as it is with no place on a map."""
    return grid.pixel_size[1] < 0 or grid.units == "pixel"


def read_overview(result: xr.Dataset, least_order: int) -> Overview:
    """With the channels of `least_order` and above."""
    grid = Grid.of_result(result)
    stride, steps = stride_for(grid), _steps_by_code(grid)
    elevation, basin = (values_of(result[n][::stride, ::stride]) for n in ("elevation", "basin"))
    directions = np.zeros((3, 3), np.int64)
    directions[ROW_STEPS, COL_STEPS] = range(LEAVES)
    orders = np.zeros((*basin.shape, LEAVES), np.uint8)
    for rows, cols in blocks(grid.shape):
        order = values_of(result["order"][rows, cols])
        at = np.divmod(np.flatnonzero(order >= least_order), order.shape[1])
        if at[0].size:
            cells = np.column_stack(at) + np.array([rows.start, cols.start])
            receivers = cells + steps[values_of(result["receiver"][rows, cols])[at]]
            moves = receivers // stride - cells // stride
            leaves = moves.any(axis=1)
            places = *(cells[leaves] // stride).T, directions[tuple(moves[leaves].T)]
            np.maximum.at(orders, places, order[at][leaves])
    reaches = np.column_stack([orders[orders > 0], np.argwhere(orders)])
    return Overview(stride, elevation, basin, reaches)


def sample_hillslopes(result: xr.Dataset) -> tuple[NDArray[Any], NDArray[Any]]:
    """The area and the slope to its receiver, of a random sample of the cells off channels."""
    grid, random = Grid.of_result(result), np.random.default_rng(0)
    steps, sides = _steps_by_code(grid), grid.ground_sides()
    # Stored as "m", or such as "0.3048 m". With no CRS, heights are taken to be in map units.
    metres = float(result["elevation"].attrs.get("units", "").removesuffix("m") or 1)
    every, areas, slopes, n_sampled = list(blocks(grid.shape)), [np.zeros(0)], [np.zeros(0)], 0
    share = _MOST_CELLS_SAMPLED / np.prod(grid.shape) * max(1, len(every) / _MOST_BLOCKS_SAMPLED)
    for rows, cols in (every[number] for number in random.permutation(len(every))):
        codes = values_of(result["receiver"][rows, cols])
        chosen = random.choice(codes.size, round(codes.size * min(1, share)), replace=False)
        cells = np.column_stack(np.divmod(chosen, codes.shape[1]))
        step = steps[codes.ravel()[chosen]]
        is_usable = step.any(axis=1) & ((cells + step >= 0) & (cells + step < codes.shape)).all(1)
        if not is_usable.any():
            continue
        cells, step = cells[is_usable], step[is_usable]
        heights = values_of(result["elevation"][rows, cols])
        drop = heights[tuple(cells.T)] - heights[tuple((cells + step).T)]
        run = np.hypot(*(step[:, ::-1] * sides[cells[:, 0] + rows.start]).T)
        is_slope = ~values_of(result["channel"][rows, cols])[tuple(cells.T)]
        areas.append(values_of(result["area"][rows, cols])[tuple(cells[is_slope].T)])
        slopes.append((drop * metres / run)[is_slope])
        if (n_sampled := n_sampled + 1) == _MOST_BLOCKS_SAMPLED:
            break
    return np.concatenate(areas), np.concatenate(slopes)


def _steps_by_code(grid: Grid) -> NDArray[np.int64]:
    """For each value of ``receiver``, the rows and columns to that cell."""
    codes = compass_codes(1 if grid.pixel_size[0] > 0 else -1, 1 if runs_south(grid) else -1)
    steps = np.zeros((256, 2), np.int64)
    steps[codes[:LEAVES]] = np.column_stack([ROW_STEPS, COL_STEPS])
    return steps
