"""Where the samples of each UDP port lie in the frames of a raw set."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.readers.files import damaged
from gpuflow.io.readers.sls_master import Box, Master
from gpuflow.io.readers.sls_settings import unreadable
from gpuflow.io.source import Region

_MAX_FRAME_SAMPLES = 1 << 28


@dataclass(frozen=True)
class Tile:
    """What one port's records hold.

    Attributes
    ----------
    port
        Its number among the ports that send pixels.
    place
        Its row and column among them, as the receiver counts.
    kept
        The part of the port's image that the receiver wrote.
    placed
        The row and column on the detector of each of those samples.
    """

    port: int
    place: tuple[int, int]
    kept: Box
    placed: Box

    @property
    def shape(self) -> tuple[int, int]:
        """Of the samples in a record."""
        return len(self.kept[0]), len(self.kept[1])

    def under(self, box: Box) -> tuple[Region, Region] | None:
        """The samples that lie in `box` of the detector: in a record, and in the box."""
        in_record, in_box = [], []
        for placed, wanted in zip(self.placed, box, strict=True):
            rising = placed if placed.step > 0 else placed[::-1]
            low, high = bisect_left(rising, wanted.start), bisect_left(rising, wanted.stop)
            if high <= low:
                return None
            if placed.step < 0:
                low, high = len(placed) - high, len(placed) - low
            first, last = placed[low] - wanted.start, placed[high - 1] - wanted.start
            end = last + 1 if placed.step > 0 else (last - 1 if last else None)
            in_record.append(slice(low, high))
            in_box.append(slice(first, end, placed.step))
        return tuple(in_record), tuple(in_box)


def tiles_of(location: str, master: Master) -> Iterator[Tile]:
    """One for each port that was enabled and has a share in the receiver's ROI."""
    regions = _regions(location, master)
    n_rows, n_cols = master.port_shape
    for port in range(master.n_ports):
        if port in (master.disabled_ports or ()):
            continue
        place = row, column = _place(master, port)
        if master.is_quad:
            row = 1 - row
        rows = range(row * n_rows, (row + 1) * n_rows)
        cols = range(column * n_cols, (column + 1) * n_cols)
        if master.is_interleaved:
            rows, cols = range(n_rows), range(port, 2 * n_cols, 2)
        shares = [(_share(rows, each[0]), _share(cols, each[1])) for each in regions]
        if not (shares := list(filter(all, shares))):
            continue
        if len(shares) > 1:
            raise damaged(location, f"several of its receiver ROIs lie in port {port}")
        kept = shares[0]
        if master.settings.bits % 8 and (kept[1].start % 2 or kept[1].stop % 2):
            raise damaged(location, "its receiver ROI cuts through the bytes of packed samples")
        # The receiver crops first, and leaves it to readers to turn these half modules over.
        if master.settings.detector == "eiger" and row % 2 == 0:
            rows = rows[::-1]
        placed = rows[kept[0].start : kept[0].stop], cols[kept[1].start : kept[1].stop]
        yield Tile(port, place, kept, placed)


def _place(master: Master, port: int) -> tuple[int, int]:
    """Modules run down the columns, as in aare and its calibrations."""
    side_by_side = 2 if master.settings.detector == "eiger" and not master.is_quad else 1
    module, side = divmod(port, side_by_side)
    column, row = divmod(module, master.ports[0])
    return row, column * side_by_side + side


def _share(places: range, region: range) -> range:
    """The numbers of the `places` that lie in `region`."""
    return range(bisect_left(places, region.start), bisect_left(places, region.stop))


def _regions(location: str, master: Master) -> Sequence[Box]:
    n_rows, n_cols = master.shape
    whole = (range(n_rows), range(n_cols))
    # From version 8 on, no crop is written as the whole detector, which has more than one outline.
    rows, cols = master.port_shape
    outlines = [whole, (range(master.ports[0] * rows), range(master.ports[1] * cols))]
    if master.is_quad:
        outlines.append((range(rows), range(2 * cols)))
    if not master.regions or any(master.regions == (outline,) for outline in outlines):
        return [whole]
    if master.is_quad:
        raise unreadable(location, "is of an EIGER Quad with a receiver ROI")
    for region in master.regions:
        if not all(
            0 <= cut.start < cut.stop <= n for cut, n in zip(region, master.shape, strict=True)
        ):
            raise damaged(
                location, f"its receiver ROI is not within its {n_cols} x {n_rows} pixels"
            )
    return master.regions


def bounds_of(location: str, master: Master, tiles: Sequence[Tile]) -> Box:
    """The least box of whole pixels or strips that holds the tiles."""
    rows, cols = ([tile.placed[axis][at] for tile in tiles for at in (0, -1)] for axis in (0, 1))
    per_strip = len(master.settings.counters)
    left, right = min(cols) // per_strip, max(cols) // per_strip + 1
    box = range(min(rows), max(rows) + 1), range(left * per_strip, right * per_strip)
    if len(box[0]) * len(box[1]) > _MAX_FRAME_SAMPLES:
        raise damaged(location, f"its frames would have {len(box[1])} x {len(box[0])} pixels")
    return box


def uncovered(box: Box, tiles: Sequence[Tile]) -> NDArray[np.bool_] | None:
    """The samples of `box` that no port has, if there are any."""
    shape = len(box[0]), len(box[1])
    if sum(tile.shape[0] * tile.shape[1] for tile in tiles) == shape[0] * shape[1]:
        return None
    mask = np.ones(shape, bool)
    for tile in tiles:
        if shared := tile.under(box):
            mask[shared[1]] = False
    return mask


def crop_facts(box: Box, shape: tuple[int, int], per_strip: int = 1) -> dict[str, Any]:
    """Where frames that hold only `box` lie on a detector of this shape."""
    if (len(box[0]), len(box[1])) == shape:
        return {}
    return {
        "origin": [box[0].start, box[1].start // per_strip],
        "detector_shape": [shape[0], shape[1] // per_strip],
    }
