"""Turn host frames of any real dtype into grey levels from 0 to 255, as ``contrast.cu`` does."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import HostArray

#: One pixel in this many lies beyond each end of the automatic range.
PIXELS_PER_OUTLIER = 1000
_RGB_WEIGHTS = (0.299, 0.587, 0.114)
_PIXELS_AT_A_TIME = 1 << 15


def scratch_bytes(shape: tuple[int, ...]) -> int:
    """The most that `stretch` allocates: a few float64 copies of some rows and of the outliers."""
    return 3 * 8 * (_rows_at_a_time(shape) * shape[1] + shape[0] * shape[1] // PIXELS_PER_OUTLIER)


def grey(image: HostArray) -> HostArray:
    """The brightness of each pixel, in a float type that loses nothing of it."""
    if image.ndim == 2:
        return image.astype(np.float32 if image.dtype.itemsize <= 2 else np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        total: HostArray = np.multiply(image[..., 0], _RGB_WEIGHTS[0], dtype=np.float64)
        for channel in (1, 2):
            total += np.multiply(image[..., channel], _RGB_WEIGHTS[channel], dtype=np.float64)
    return total


def percentile_range(image: HostArray) -> tuple[float, float]:
    """Percentiles 0.1 and 99.9 of the finite pixels, or their extremes if those two are equal."""
    most = ceil_div(image.shape[0] * image.shape[1], PIXELS_PER_OUTLIER) + 1
    darkest = brightest = grey(image[:0]).ravel()
    n_finite = 0
    for _, rows in _grey_rows(image):
        values = rows[np.isfinite(rows)] if _has_holes(image, rows) else rows.ravel()
        n_finite += len(values)
        darkest = _keep_smallest(darkest, values, most)
        brightest = _keep_smallest(brightest, np.negative(values, out=values), most)
    if not n_finite:
        return 0.0, 0.0
    darkest, brightest = np.sort(darkest), -np.sort(brightest)
    rank = ceil_div(n_finite - 1, PIXELS_PER_OUTLIER)
    rank = rank if darkest[rank] < brightest[rank] else 0
    return float(darkest[rank]), float(brightest[rank])


def stretch(image: HostArray, value_range: tuple[float, float] | None, out: HostArray) -> None:
    """Map `value_range` to 0..255 in `out`, clipping the rest and filling non-finite pixels."""
    low, high = value_range or percentile_range(image)
    gain = 255 / (high - low) if high > low else 0.0
    if image.dtype == np.uint8 and image.ndim == 2 and (low, high) == (0, 255):
        out[...] = image
        return
    with_holes = []
    for place, rows in _grey_rows(image):
        if _has_holes(image, rows):
            with_holes.append(place)
        with np.errstate(over="ignore", invalid="ignore"):
            rows -= low
            rows *= gain
        # Unlike clip, these leave no NaN, from which the kernels would make an index.
        np.fmin(np.fmax(rows, 0, out=rows), 255, out=out[place])
    for place in with_holes:
        _fill_holes(image, place, out)


def _fill_holes(image: HostArray, place: slice, out: HostArray) -> None:
    """Give each the mean of its finite neighbours, so that a dead pixel makes no spot."""
    top = max(place.start - 1, 0)
    finite = np.isfinite(grey(image[top : place.stop + 1]))
    known = np.pad(finite, 1)
    levels = np.pad(np.where(finite, out[top : place.stop + 1], 0), 1)
    rows, columns = np.nonzero(~finite[place.start - top : place.stop - top])
    rows += place.start - top
    total = sum(levels[rows + dy, columns + dx] for dy, dx in np.ndindex(3, 3))
    count = sum(known[rows + dy, columns + dx] for dy, dx in np.ndindex(3, 3))
    out[top + rows, columns] = np.where(count, total / np.maximum(count, 1), 127.5)


def _has_holes(image: HostArray, rows: HostArray) -> bool:
    return image.dtype.kind == "f" and not np.isfinite(rows).all()


def _rows_at_a_time(shape: tuple[int, ...]) -> int:
    return min(shape[0], max(1, _PIXELS_AT_A_TIME // shape[1]))


def _grey_rows(image: HostArray) -> Iterator[tuple[slice, HostArray]]:
    step = _rows_at_a_time(image.shape)
    for top in range(0, len(image), step):
        yield slice(top, top + step), grey(image[top : top + step])


def _keep_smallest(kept: HostArray, values: HostArray, most: int) -> Any:
    """The `most` smallest of both. Once there are that many, the largest comes last."""
    if len(kept) == most:
        values = values[values < kept[-1]]
    both = np.concatenate([kept, values])
    if len(both) >= most:
        both.partition(most - 1)
    return both[:most].copy()
