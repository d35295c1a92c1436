"""Maps of a region of interest, shown and addressed in the whole frame's rows and columns."""

from collections.abc import Sequence
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.plotting.maps import Pixel, checked_pixels, draw_map, mark_pixels


class Region:
    """Converts between a result's indices and the detector's pixels."""

    def __init__(self, result: xr.Dataset) -> None:
        self._rows, self._cols = (result[dim].to_numpy().tolist() for dim in ("row", "col"))
        self._result = result

    def indices(self, pixels: Sequence[Pixel]) -> list[Pixel]:
        """Where the detector's `pixels` are in the result, or an InputError."""
        rows, cols = self._rows, self._cols
        if (rows[-1], cols[-1]) == (len(rows) - 1, len(cols) - 1):
            return checked_pixels(pixels, self._result)
        try:
            return list(dict.fromkeys((rows.index(row), cols.index(col)) for row, col in pixels))
        except (TypeError, ValueError):
            raise InputError(
                f"Not all of {pixels!r} are in this result; give (row, col) pairs with a row from "
                f"{rows[0]} to {rows[-1]} and a column from {cols[0]} to {cols[-1]}."
            ) from None

    def pixel(self, index: Pixel) -> Pixel:
        """The detector's pixel at an index of the result."""
        return self._rows[index[0]], self._cols[index[1]]

    def draw(
        self,
        axes: Axes,
        values: NDArray[Any],
        title: str,
        limits: tuple[float, float],
        marked: Sequence[Pixel] = (),
    ) -> AxesImage:
        """Draw a map, and ring the pixels at the indices `marked`."""
        image = draw_map(axes, values, title, limits)
        rows, cols = self._rows, self._cols
        image.set_extent((cols[0] - 0.5, cols[-1] + 0.5, rows[-1] + 0.5, rows[0] - 0.5))
        mark_pixels(axes, [self.pixel(index) for index in marked])
        return image


def frames_used(result: xr.Dataset) -> int:
    """How many frames went into a result."""
    start, stop = result.attrs.get("parameters", {}).get("frames", (0, None))
    return int((result.attrs["input"]["shape"][0] if stop is None else stop) - start)
