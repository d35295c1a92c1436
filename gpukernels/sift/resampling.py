"""What both back ends of `warp` are told, and the constants that ``warping.cu`` repeats."""

from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gpukernels.device.arrays import Array, HostArray

Interpolation: TypeAlias = Literal["nearest", "linear", "cubic"]

#: A place this near to a pixel centre is on it, so that a quarter turn is exact.
SNAP = 1e-9
#: A place this far outside the frame is on its edge. No fit is surer of itself.
HAIR = 2e-3
#: The exact spline filter has no end. Cut here, it is right to 1e-9 and a pixel has a short reach.
SPLINE_RADIUS = 16
#: On the GPU, the splines of this many bytes are made at a time.
SPLINE_BATCH_BYTES = 64 << 20


class Resampling(NamedTuple):
    """The checked options of one call.

    Attributes
    ----------
    matrices
        From the output's own pixels, so with the margin taken off.
    field
        (n, node_rows, node_cols, 2) in float32, or None.
    fill
        One sample of the output's dtype.
    shape
        Of the whole output.
    """

    matrices: HostArray
    field: Array | None
    node_spacing: float
    margin: int
    interpolation: Interpolation
    fill: HostArray
    shape: tuple[int, ...]


def spline_taps() -> HostArray:
    """From the centre outwards, the filter that gives the coefficients of a cubic B-spline.

    See Unser, Aldroubi and Eden, IEEE Trans. PAMI 13 (1991). The last tap takes up the rest, so
    that a flat image stays flat.
    """
    pole = np.sqrt(3) - 2
    taps: HostArray = np.sqrt(3) * pole ** np.arange(SPLINE_RADIUS + 1)
    taps[-1] /= 1 - pole
    return taps


@cache
def value_limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The least and the largest finite float64 that `dtype` holds."""
    if dtype.kind == "b":
        return 0.0, 1.0
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return float(least), float(most if float(most) == most else np.nextafter(float(most), 0))


def may_graze_the_edge(matrices: HostArray) -> bool:
    """Whether `HAIR` can matter. It cannot for shifts that are whole, or clearly not."""
    shifts = matrices[:, :2, 2]
    off_grid = abs(shifts - np.rint(shifts))
    others = matrices.copy()
    others[:, :2, 2] = 0
    return bool((others != np.eye(3)).any() or ((off_grid > 0) & (off_grid <= HAIR)).any())
