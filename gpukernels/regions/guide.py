"""`Guide`: a painted frame, stored as runs."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import as_array
from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.regions.tables import FLAGS, INT32_MAX, LABEL, STOP, VALUE, GuideTables

# A table has a counter per label, so labels stay below the pixel count, or this in a small guide.
_LABELS_ALWAYS_ALLOWED = 1 << 16


class Guide:
    """An immutable painted frame for `sample` to read.

    It is stored as row runs, cut wherever the value, the label or the flags change.

    Parameters
    ----------
    values
        (rows, cols) integers from 0 to 2**32 - 1, such as packed RGBA with 0 for transparent.
    labels
        (rows, cols) integers from 0, below the number of pixels. By default the 4-connected
        patches of equal value, in the order of their first pixels.
    flags
        (rows, cols) integers from 0 to 255: `LINE`, `ORIGINAL_LINE`, `UNDECIDED`, `CONFIRMED`
        and any of your own. Zero by default.

    Attributes
    ----------
    shape
        (rows, cols).
    palette
        The distinct values, sorted.

    Examples
    --------
    >>> Guide([[7, 7, 1, 7]]).areas
    array([2, 1, 1])
    """

    def __init__(
        self,
        values: ArrayLike | Array,
        labels: ArrayLike | Array | None = None,
        flags: ArrayLike | Array | None = None,
    ) -> None:
        image = _plane("values", values, None, 2**32 - 1)
        self.shape: tuple[int, int] = image.shape
        planes = {"values": image}
        if labels is not None:
            highest = max(image.size, _LABELS_ALWAYS_ALLOWED) - 1
            planes["labels"] = _plane("labels", labels, self.shape, highest)
        if flags is not None:
            planes["flags"] = _plane("flags", flags, self.shape, 255)

        is_start = np.zeros(self.shape, bool)
        is_start[:, :1] = True
        for plane in planes.values():
            is_start[:, 1:] |= plane[:, 1:] != plane[:, :-1]
        starts = np.flatnonzero(is_start)
        ys, xs = np.divmod(starts, max(1, self.shape[1]))
        lengths = np.diff(starts, append=image.size)
        columns = {name: plane[ys, xs] for name, plane in planes.items()}

        palette, ranks = np.unique(columns["values"], return_inverse=True)
        row_starts = np.searchsorted(ys, np.arange(self.shape[0] + 1))
        if labels is None:
            from gpukernels.regions.numba_kernels.sampling import label_patches

            columns["labels"] = label_patches(row_starts, xs + lengths, ranks) - 1
        runs = np.zeros((len(starts), 4), np.int32)
        runs.T[:3] = xs + lengths, ranks, columns["labels"]
        runs[:, 3] = columns.get("flags", 0)
        self._keep(palette, row_starts, runs, lengths)

    @classmethod
    def _of_labelled_runs(
        cls, shape: tuple[int, int], runs: HostArray, labels: HostArray, flags: HostArray
    ) -> "Guide":
        """From runs (y, x0, x1) that tile the rows. Values are labels, and nothing is checked."""
        guide = cls.__new__(cls)
        guide.shape = shape
        table = np.empty((len(runs), 4), np.int32)
        table[:, STOP], table[:, FLAGS] = runs[:, 2], flags
        table[:, VALUE] = table[:, LABEL] = labels
        row_starts = np.r_[np.flatnonzero(runs[:, 1] == 0), len(runs)]
        guide._keep(np.arange(labels.max() + 1), row_starts, table, runs[:, 2] - runs[:, 1])
        return guide

    def _keep(
        self, palette: HostArray, row_starts: HostArray, runs: HostArray, lengths: HostArray
    ) -> None:
        areas = np.bincount(runs[:, LABEL], lengths).astype(np.int64)
        self.palette: HostArray = palette.astype(np.uint32)
        self.tables = GuideTables(row_starts.astype(np.int32), runs, areas)
        for array in (self.palette, *self.tables):
            array.flags.writeable = False

    @property
    def areas(self) -> HostArray:
        """The number of pixels of each label."""
        return np.asarray(self.tables.areas)

    @property
    def nbytes(self) -> int:
        """The bytes that it takes on a GPU."""
        return sum(array.nbytes for array in self.tables)

    def __repr__(self) -> str:
        rows, cols = self.shape
        return f"<Guide {rows} x {cols}, {len(self.tables.runs)} runs, {len(self.areas)} labels>"


def _plane(name: str, given: Any, shape: tuple[int, int] | None, highest: int) -> HostArray:
    plane = to_host(as_array(name, given, missing="0"))
    if plane.dtype.kind not in "biu":
        raise TypeError(f"A guide's {name} must be integers, not {plane.dtype}.")
    if plane.ndim != 2 or plane.shape != (shape or plane.shape):
        raise ValueError(
            f"A guide's {name} must have shape {shape or '(rows, cols)'}, not {plane.shape}."
        )
    if max(plane.size, *plane.shape) > INT32_MAX:
        raise ValueError(f"A guide may have up to {INT32_MAX:,} pixels, not {plane.shape}.")
    if plane.size and not 0 <= int(plane.min()) <= int(plane.max()) <= highest:
        raise ValueError(
            f"A guide's {name} must lie from 0 to {highest:,}, not {plane.min()} to {plane.max()}."
        )
    return plane
