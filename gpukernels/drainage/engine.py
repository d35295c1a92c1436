"""What a back end does with one window. Graphs, which are small, are solved on the host.

`Array` is in the engine's memory and C-contiguous, and `HostArray` is NumPy's. Places are int64.
Heights are float32 with NaN outside, directions are uint8 (see `codes`), and tables have an entry
for each row of the window. Both back ends give the same bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import DTypeLike

from gpukernels.device import Backend
from gpukernels.device.arrays import Array, HostArray


class Passes(NamedTuple):
    """Pairs of nodes, and a height at which water can cross between them."""

    first: HostArray
    second: HostArray
    height: HostArray


class Rises(NamedTuple):
    """For each row of a tile, int64 but for the float32 `deepest`.

    Attributes
    ----------
    valid, raised
        Counts of cells.
    total
        The sum of the depths, each cut to `MOST_DEPTH` and rounded to `DEPTH_BITS`.
    deepest, deepest_col
        The greatest depth, and the first column that has it; both 0 if none is raised.
    """

    valid: HostArray
    raised: HostArray
    total: HostArray
    deepest: HostArray
    deepest_col: HostArray


class Known(NamedTuple):
    """Flat cells just beyond a tile, and their ``(n, 2)`` int32 distances, 0 where unknown."""

    places: HostArray
    steps: HostArray


class Engine(Protocol):
    """The kernels of one back end."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """A new array."""

    def plain(self, values: Any) -> Array:
        """Any host array or view of the engine's, as an `Array`. It may be no copy."""

    def padded(self, values: Any, pads: Sequence[tuple[int, int]], beyond: Any) -> Array:
        """A copy of the same, with `beyond` before and after each axis."""

    def take(self, values: Array, places: HostArray) -> HostArray:
        """The values at these places."""

    def put(self, values: Array, places: HostArray, new: HostArray) -> None:
        """Change the values at these distinct places."""

    def find(self, direction: Array, code: int) -> HostArray:
        """The places that have `code`, in order."""

    def recode(self, direction: Array, codes: HostArray) -> Array:
        """``codes[direction]``, for 16 uint8 codes."""

    def clean(self, heights: Array, sea_level: float) -> tuple[Array, int, int]:
        """A copy with NaN for infinities and 0 for what is negligible; its NaN and sea cells."""

    def breach(self, heights: Array, steps: HostArray, reach: float, margin: int) -> Array:
        """A copy with a cut from each pit that is more than `margin` from the window's border.

        No cut goes further from its pit than `reach` and a cell, nor than `margin` cells.
        """

    def spills(self, heights: Array) -> Passes:
        """Passes that join the border's cells at the heights at which the whole window does.

        Node 0 is the outside, and node k is place k - 1 of `tiling.border`. Pairs may repeat.
        """

    def fill(self, heights: Array) -> Array:
        """Raise each cell until it drains to the border or the outside. The input is used up."""

    def rises(self, filled: Array, heights: Array) -> tuple[Array, Rises]:
        """How far `filled` is above `heights`: 0 or more, or NaN where that is not finite."""

    def flat_cells(self, filled: Array) -> tuple[HostArray, HostArray]:
        """With a halo of 2: the tile's flat places, in order, and what they border, as uint8."""

    def flat_distances(self, filled: Array, known: Known) -> tuple[Array, Array]:
        """With a halo of 2: the int32 steps to an outlet and from a rim, or 0."""

    def route(
        self, filled: Array, steps: HostArray, known: Known, with_shares: bool
    ) -> tuple[Array, Array | None]:
        """With a halo of 2, which is left undefined: the directions, and their int8 shares."""

    def accumulate(
        self, direction: Array, areas: HostArray, places: HostArray, inflow: HostArray
    ) -> Array:
        """With a halo of 1 that is `BEYOND`: int64 sums, given `inflow` at distinct `places`.

        The halo gets what flows into it, and the outside 0.
        """

    def exits(self, direction: Array, places: HostArray) -> HostArray:
        """In such a window, where the way down from each place ends."""

    def areas(self, totals: Array, unit: float, least: float) -> tuple[Array, Array]:
        """With the halo of 1 cut off: float64 areas, NaN for 0, and whether they reach `least`."""

    def spread(self, direction: Array, shares: Array, areas: HostArray) -> tuple[Array, Array]:
        """With a halo of 1: the int64 flow so far, and the int8 donors that each cell awaits.

        Donors in the halo never deliver. The halo gets what flows into it, and minus the number
        of donors that have delivered.
        """

    def waiting(self, donors: Array) -> HostArray:
        """The places where the int8 `donors` is not 0, in order."""

    def per_width(self, flow: Array, direction: Array, shares: Array, scales: HostArray) -> Array:
        """With the halo of 1 cut off: float32 flow times the scale for its kind of step."""

    def link_ends(self, direction: Array, channel: Array) -> tuple[HostArray, HostArray]:
        """With a halo of 2: the tile's places that are a `HEAD` or `TAIL`, and those uint8 bits."""

    def walk(
        self, direction: Array, channel: Array, lengths: HostArray, places: HostArray
    ) -> tuple[HostArray, HostArray, HostArray]:
        """With no halo: from each place to the next `STOP`, which must be in the tile.

        Returns that stop, the length, and the first channel cell before the stop, or -1.
        """

    def inherit(
        self, direction: Array, channel: Array, nodes: HostArray, values: HostArray
    ) -> tuple[Array, Array, Array]:
        """With no halo: the int32 basin, uint8 order and int32 link of the first node downstream.

        `values` has those three as int32 columns. Off channels order is 0 and link -1, and
        outside basin is 0.
        """

    def measure(
        self,
        rasters: tuple[Array, Array, Array],
        lengths: HostArray,
        unit: float,
        nodes: tuple[HostArray, HostArray, HostArray],
    ) -> tuple[Array, Array]:
        """With no halo: the float32 distance downstream, and height above the first channel cell.

        `rasters` are the direction, channel and filled heights. `nodes` are places, with their
        int64 distance and the height of their first channel cell.
        """


def engine_for(backend: Backend) -> Engine:
    """Numba and CuPy take a while to import, so only the one that is used is."""
    if backend == "gpu":
        from gpukernels.drainage.cuda import CudaEngine

        return CudaEngine()
    from gpukernels.drainage.cpu import CpuEngine

    return CpuEngine()
