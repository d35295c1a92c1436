"""The summary table of a streamlines result, and the lines that it keeps in full."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.grids import Grid
from gpuflow.io.paths import PathLike
from gpuflow.io.result import as_dataset
from gpuflow.jobs.terrain.hillslopes import HillslopeStatus
from gpukernels.streamlines import Paths

if TYPE_CHECKING:
    import xarray as xr

_LINES_PER_READ = 4096
_EITHER_END = (HillslopeStatus.NO_CHANNEL, HillslopeStatus.NO_DIVIDE)
# For each length, the statuses with which it may be cut. One status can hide the later ones.
_CUT_WITH = {
    "hillslope_length": _EITHER_END,
    "distance_to_channel": (HillslopeStatus.NO_CHANNEL,),
    "distance_to_divide": (*_EITHER_END, HillslopeStatus.CHANNEL, HillslopeStatus.LAKE),
}


def whole_lengths(result: "xr.Dataset", name: str) -> "xr.DataArray":
    """A raster for a map: a hillslope's length is NaN wherever it may be only a lower bound."""
    if name not in _CUT_WITH:
        return result[name]
    return result[name].where(~result["status"].isin(_CUT_WITH[name]))


def streamline_summary(result: "xr.Dataset | PathLike") -> pd.DataFrame:
    """The summary of a `trace_streamlines` result, with a row for each direction.

    The columns are ``lines``, a count for each status, and the minimum, mean and maximum of
    length, steps and length per step, as in ``length_mean``. Those skip lines with no steps.
    """
    summary = as_dataset(result).attrs.get("summary", {})
    if "measures" not in summary or "endings" not in summary:
        raise InputError("This is not a result of streamlines; give what trace_streamlines made.")
    table = pd.DataFrame(summary["endings"]).set_index("direction")
    for row in summary["measures"]:
        for name in ("min", "mean", "max"):
            value = np.nan if row[name] is None else float(row[name])
            table.loc[row["direction"], f"{row['quantity']}_{name}"] = value
    return table


def streamline_paths(
    result: "xr.Dataset | PathLike", direction: str = "down"
) -> Iterator[NDArray[np.float64]]:
    """The kept lines of one direction, each as ``(points, 2)`` map x and y from its seed on.

    They come in the order of ``result.path_seed``, and are decoded as they are asked for.
    """
    dataset = as_dataset(result)
    if "path_deltas" not in dataset:
        raise InputError("This result keeps no lines; run streamlines with --n-paths above 0.")
    if direction not in (traced := dataset["direction"].to_numpy().tolist()):
        raise InputError(f"This result has no direction {direction!r}; choose from {traced}.")
    return _decode(dataset.sel(direction=direction))


def _decode(result: "xr.Dataset") -> Iterator[NDArray[np.float64]]:
    grid, offsets = Grid.of_result(result), result["path_offsets"].to_numpy()
    seeds, starts = result["path_seed"].to_numpy(), grid.to_pixels(result["path_start"].to_numpy())
    for first in range(0, len(seeds), _LINES_PER_READ):
        some = slice(first, first + _LINES_PER_READ)
        bounds = offsets[first : some.stop + 1]
        deltas = result["path_deltas"][bounds[0] : bounds[-1]].to_numpy()
        yield from map(grid.to_map, Paths(seeds[some], starts[some], bounds - bounds[0], deltas))
