"""`find_shifts`: the public interface and validation, for both back ends."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import whole_number
from gpukernels.device import Device, select_backend
from gpukernels.device.arrays import Array, HostArray, gpu_holding, is_device_array, to_host
from gpukernels.device.threads import thread_count
from gpukernels.regions import cuda_shifts
from gpukernels.regions.labelling import as_mask
from gpukernels.regions.tables import INT32_MAX

# Within these, the GPU can pack a shift's merit and place into 64 bits.
MAX_REACH = 127
_MAX_PIXELS = 1 << 28
_MAX_SIDE = 1 << 20


class Shifts(NamedTuple):
    """Where the lines round each box lie in the guide.

    Attributes
    ----------
    shifts
        (n, 2) int32 (dy, dx), which `sample` takes as they are, on either device.
    scores
        (n,) float64 mean score of the line pixels, 0 to 1. Distrust a shift that scores below 0.4.
    """

    shifts: Array
    scores: Array


def find_shifts(
    lines: ArrayLike | Array,
    guide_lines: ArrayLike | Array,
    boxes: ArrayLike | Array,
    *,
    margin: int = 24,
    reach: int = 48,
    device: Device = "auto",
    threads: int | None = None,
) -> Shifts:
    """For each box, find the shift that lays the lines round it best on those of a guide.

    A line pixel scores 1 on a guide line and 0.8 on one of the 8 pixels beside it. Of all
    shifts, the one found maximises the mean score less ``0.003 * (|dy| + |dx|)``. Of equals the
    shortest shift wins, then the lowest dy and dx. Both back ends agree exactly.

    Parameters
    ----------
    lines, guide_lines
        (rows, cols) masks of one shape. If either is a CuPy array, so are the results.
    boxes
        (n, 4) half-open (x0, y0, x1, y1), as `label` gives them.
    margin
        Pixels round a box whose lines count too.
    reach
        The largest |dy| and |dx| to try, at most 127.
    device
        ``"gpu"``, ``"cpu"``, or ``"auto"`` for a GPU if one works.
    threads
        CPU threads. The default is ``NUMBA_NUM_THREADS``.

    Returns
    -------
    Shifts
        The best shift for each box, and its score.

    Examples
    --------
    >>> lines = np.zeros((20, 20), bool)
    >>> lines[5, 5:10] = lines[5:10, 5] = True
    >>> find_shifts(lines, np.roll(lines, (2, -3), (0, 1)), [(5, 5, 10, 10)]).shifts
    array([[ 2, -3]], dtype=int32)
    """
    ours, theirs, windows = check_search(lines, guide_lines, boxes, margin, reach)
    threads = thread_count(threads)
    if select_backend(device, ours, theirs) == "cpu":
        from gpukernels.regions import cpu_shifts  # Numba takes a while to import.

        return Shifts(*cpu_shifts.search_windows(ours, theirs, windows, int(reach), threads))
    resident = is_device_array(ours) or is_device_array(theirs)
    with gpu_holding(ours, theirs):
        found = cuda_shifts.search_windows(ours, theirs, windows, int(reach))
    return Shifts(*(found if resident else map(to_host, found)))


def check_search(
    lines: ArrayLike | Array,
    guide_lines: ArrayLike | Array,
    boxes: ArrayLike | Array,
    margin: int,
    reach: int,
) -> tuple[Array, Array, HostArray]:
    """Both masks as bytes, and the windows to search, cut to the frame."""
    ours, theirs = as_mask("lines", lines, (2,)), as_mask("guide_lines", guide_lines, (2,))
    if ours.shape != theirs.shape:
        raise ValueError(f"guide_lines must have the shape {ours.shape}, not {theirs.shape}.")
    if ours.size > _MAX_PIXELS or max(ours.shape) > _MAX_SIDE:
        raise ValueError(f"A frame of {ours.shape} is too large to search; work on tiles.")
    margin = whole_number("margin", margin, 0, INT32_MAX)
    whole_number("reach", reach, 0, MAX_REACH)
    table = to_host(boxes)
    if not table.size:
        table = np.zeros((0, 4), np.int32)
    if table.dtype.kind not in "iu" or table.shape[1:] != (4,):
        raise ValueError(f"boxes must be (n, 4) integers, not {table.dtype}{table.shape}.")
    farthest = np.abs(table.astype(float)).max(initial=0)
    if farthest > INT32_MAX or (table[:, :2] > table[:, 2:]).any():
        raise ValueError("Each box must be 32-bit (x0, y0, x1, y1) with x0 <= x1 and y0 <= y1.")
    widened = table.astype(np.int64) + margin * np.array([-1, -1, 1, 1])
    return ours, theirs, widened.clip(0, ours.shape[::-1] * 2).astype(np.int32, order="C")
