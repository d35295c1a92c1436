"""What is kept of each cluster, and how much of it there can be."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.photons.check import frame_status, share_below

SIZES = (3, 5, 7, 9)
#: Arrays get room for this many times the clusters expected, so that they seldom have to grow.
HEADROOM = 1.25

#: The arrays with an entry for each cluster, in the order in which kernels take them.
CLUSTER_DTYPES: dict[str, Any] = {
    "cluster_frame": np.int64,
    "y": np.int32,
    "x": np.int32,
    "patch": np.float32,
    "total": np.float32,
    "corner": np.uint8,
    "eta_x": np.float32,
    "eta_y": np.float32,
    "incomplete": np.bool_,
}


class Search(NamedTuple):
    """Centres are sought in rows `first_row` to below `stop_row`, and `top` and `left` added."""

    rows: int
    cols: int
    size: int
    first_row: int
    stop_row: int
    top: int
    left: int


class Found(NamedTuple):
    """A back end's answer for some frames. `arrays` are those of `CLUSTER_DTYPES`."""

    arrays: tuple[Array, ...]
    n_clusters: HostArray
    signs: HostArray


@dataclass(frozen=True, eq=False)
class Clusters:
    """Clusters in the order of frame, y and x. Their arrays are CuPy's if the frames were.

    Attributes
    ----------
    cluster_frame, y, x
        The centre's frame (int64), row and column (int32).
    patch, total
        The window's signals ``(clusters, size, size)`` and their sum, as float32.
    corner
        Which 2 x 2 block with the centre has the largest sum: 0 up-left, 1 up-right, 2 down-left
        or 3 down-right. Of equals it is the first. Up is the lower row number.
    eta_x, eta_y
        In that block, ``right / (left + right)`` on the centre's row and ``down / (up + down)``
        on its column. A zero sum gives 0.
    incomplete
        Whether the window has a pixel that is invalid or outside the frame. Those count as 0.
    n_clusters, signs
        For each frame, on the host. `share_below` and `frame_status` read `signs`.
    pixels
        The rows and columns that were searched, numbered like `y` and `x`.
    """

    cluster_frame: Array
    y: Array
    x: Array
    patch: Array
    total: Array
    corner: Array
    eta_x: Array
    eta_y: Array
    incomplete: Array
    n_clusters: NDArray[np.int64]
    signs: NDArray[np.int64]
    pixels: tuple[range, range]

    def __len__(self) -> int:
        return len(self.x)

    def arrays(self) -> dict[str, HostArray]:
        """The arrays with an entry for each cluster, by name, on the host."""
        return {name: to_host(getattr(self, name)) for name in CLUSTER_DTYPES}

    @property
    def hits(self) -> NDArray[np.uint64]:
        """How often each of `pixels` was a centre."""
        hits = np.zeros((len(self.pixels[0]), len(self.pixels[1])), np.uint64)
        self.add_hits(hits)
        return hits

    def add_hits(self, hits: NDArray[np.uint64]) -> None:
        """Count them on top of earlier ones."""
        from gpukernels.photons.numba_kernels.clusters import add_hits

        rows, cols = self.pixels
        if hits.shape != (len(rows), len(cols)):
            raise ValueError(f"hits must have shape {len(rows), len(cols)}, not {hits.shape}.")
        add_hits(to_host(self.y), to_host(self.x), rows.start, cols.start, hits)

    @property
    def below(self) -> NDArray[np.float64]:
        """Each frame's share of negative signals."""
        return share_below(self.signs)

    @property
    def status(self) -> NDArray[np.uint8]:
        """Each frame's `FrameStatus`."""
        return frame_status(self.signs, sparse=True)


def new_arrays(n_clusters: int, size: int, empty: Any = np.empty) -> tuple[Array, ...]:
    """Room for the arrays of `CLUSTER_DTYPES`."""
    return tuple(
        empty((n_clusters, size, size) if name == "patch" else (n_clusters,), dtype)
        for name, dtype in CLUSTER_DTYPES.items()
    )


def joined(pieces: list[tuple[Array, ...]], size: int, empty: Any = np.empty) -> tuple[Array, ...]:
    """The clusters of all `pieces`, in turn."""
    if len(pieces) == 1:
        return pieces[0]
    arrays, start = new_arrays(sum(len(piece[0]) for piece in pieces), size, empty), 0
    for piece in pieces:
        for whole, array in zip(arrays, piece, strict=True):
            whole[start : start + len(array)] = array
        start += len(piece[0])
    return arrays


def cluster_bytes(size: int) -> int:
    """What one cluster takes in `Clusters`."""
    return sum(array.nbytes for array in new_arrays(1, size))


def most_clusters(rows: int, cols: int, size: int) -> int:
    """The most that a frame can hold, since no centre lies in another's window."""
    spacing = size // 2 + 1
    return ceil_div(rows, spacing) * ceil_div(cols, spacing)
