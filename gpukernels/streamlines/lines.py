"""Between seeds, the kernels' rows for lines in progress, and results."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.device.arrays import Array, HostArray
from gpukernels.streamlines import layout
from gpukernels.streamlines.layout import ONE, LineStatus

#: A line's row, its seed and results, and the temporaries between them.
BYTES_PER_SEED = 8 * layout.LINE_WORDS + 112
#: Two uint64: line length, and its moment.
SUMS_BYTES_PER_CELL = 16
#: What `rasters_from_sums` needs: its two float32 rasters, and three float64 temporaries.
RASTERS_BYTES_PER_CELL = 2 * 4 + 3 * 8
RESULT_LAYOUT = ((np.float64, ()), (np.uint32, ()), (np.float64, (2,)), (np.uint8, ()))


@dataclass(frozen=True, eq=False)
class Lines:
    """One row for each seed, in seed order.

    Attributes
    ----------
    length
        float64: the planar length in map units.
    steps
        uint32.
    end
        ``(n, 2)`` float64: column and row. A bad seed ends where it was given.
    status
        uint8: a `LineStatus`.
    """

    length: Array
    steps: Array
    end: Array
    status: Array

    def __len__(self) -> int:
        return len(self.length)

    def columns(self, part: slice = slice(None)) -> tuple[Array, ...]:
        """Views of part of the four arrays."""
        return self.length[part], self.steps[part], self.end[part], self.status[part]


class Measure(NamedTuple):
    """What relates the kernels' fixed-point numbers to a raster."""

    rows: int
    cols: int
    length_unit: float  # in map units
    max_length: float


def start_lines(seeds: HostArray, indices: HostArray, measure: Measure) -> NDArray[np.int64]:
    """A row for each seed. Those off the raster have ended already."""
    lines = np.zeros((len(seeds), layout.LINE_WORDS), np.int64)
    on_raster = np.ones(len(seeds), bool)
    for column, given, n in zip(
        (layout.X, layout.Y), seeds.T, (measure.cols, measure.rows), strict=True
    ):
        from_corner = given.astype(np.float64) + 0.5
        within = (from_corner >= 0) & (from_corner <= n)
        lines[:, column] = np.minimum(np.rint(np.where(within, from_corner, 0) * ONE), n * ONE - 1)
        on_raster &= within
    lines[:, layout.STATUS] = np.where(on_raster, layout.RUNNING, LineStatus.BAD_SEED)
    lines[:, layout.INDEX] = indices
    return lines


def finish_lines(lines: HostArray, seeds: HostArray, measure: Measure, out: Lines) -> None:
    """Fill `out` from the rows of lines that have ended."""
    out.status[:], out.steps[:] = lines[:, layout.STATUS], lines[:, layout.STEPS]
    out.length[:] = lines[:, layout.LENGTH] * measure.length_unit
    out.length[out.status == LineStatus.MAX_LENGTH] = measure.max_length
    out.end[:] = lines[:, layout.X : layout.Y + 1] / ONE - 0.5
    bad = out.status == LineStatus.BAD_SEED
    out.end[bad] = seeds[bad]


def rasters_from_sums(
    sums: HostArray, inside: HostArray, sca_scales: HostArray, mean_scale: float
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Specific catchment area and mean length, from rows of `Tracer.sums` and of `raster_scales`.

    Both are NaN where `inside` is false, and mean length also where no line passed.
    """
    weights = sums[..., 0].astype(np.float64)
    sca = (weights * sca_scales[:, None]).astype(np.float32)
    weights[weights == 0] = np.nan
    mean_length = (sums[..., 1] / weights * mean_scale).astype(np.float32)
    sca[~inside] = mean_length[~inside] = np.nan
    return sca, mean_length


def raster_scales(row_sides: HostArray, area_per_seed: float) -> tuple[HostArray, float]:
    """What turns each row's sums of lengths into sca, and a ratio of sums into mean length."""
    unit = length_unit(largest_sides(row_sides))
    return unit * area_per_seed / row_sides.prod(axis=1), unit * 2**layout.MOMENT_SHIFT


def largest_sides(row_sides: HostArray) -> tuple[float, float]:
    """The pixel that lengths and the seeds' weights are measured against."""
    dx, dy = row_sides.max(axis=0).tolist()
    return dx, dy


def length_unit(pixel_size: tuple[float, float]) -> float:
    """The kernels' unit of length, in map units."""
    return max(pixel_size) / ONE
