"""Finds what is not terrain in a DEM: nodata values that it does not declare, and shading.

Such values stand alone beyond the real heights. So it is enough to know the few lowest and
highest distinct values, and those of the whole DEM are among those of its blocks.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

_KEPT = 12
_MOST_AT_ONE_END = 4
# No height in any unit reaches this: Olympus Mons has 2.2e7 mm.
_ABSURD = 1e9
_CUSTOMARY = np.array(
    [
        *(sign * (10**digits - 1) for digits in (4, 5, 6, 7) for sign in (-1, 1)),
        *(-99, -99.9, -99.99, -999, -999.9, -999.99, -999.999, -9999.9, -9999.99, -9999.999),
        *(-1000, -10_000, -100_000, -1_000_000, -7777, -8888, -9998, -88_888),
        *(-32_768, -32_767, -32_766, 32_767, 32_768, -65_535, -65_536, 65_535, 65_536),
    ],
    np.float32,
)
# A customary value needs a smaller gap from the terrain than any other. Each gap must exceed
# a height, and a multiple of the terrain's relief or of the steps between its outermost values.
_CUSTOMARY_GAP, _CUSTOMARY_RELIEFS, _CUSTOMARY_STEPS = 50, 1, 20
_OTHER_GAP, _OTHER_RELIEFS = 1500, 5
# Over this many cells, heights change far more than between neighbours. Slopes do not.
_FAR = 16
_SHADING_ROUGHNESS = 0.12
_FEWEST_SHADES = 30
# Level ground under a sun 45 degrees high is 180, and steep ground is darker on the whole.
_USUAL_SHADES = (150, 190)
# Shading is a slope towards the sun, and so 3 times as rough that way if the terrain has no grain.
_ROUGHER_TOWARDS_THE_SUN = 2.2


def survey(block: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
    """What `impossible_values` needs to know of a block of heights, which has NaN outside."""
    from gpukernels.drainage.numba_kernels.extremes import extremes  # Numba is slow to import.

    found = np.full((2, _KEPT), np.inf, np.float32)
    extremes(np.require(block, np.float32, ["C", "W"]).reshape(-1), found[0], found[1])
    values = np.concatenate([found[0], -found[1]])
    return {"extremes": np.unique(values[np.isfinite(values)])}


def impossible_values(surveys: Sequence[Mapping[str, Any]]) -> tuple[float, ...]:
    """The values that cannot be terrain beside the rest, from the `survey` of every block.

    How the DEM was cut into blocks does not matter. 0 is never among them.

    Examples
    --------
    >>> impossible_values([survey(np.float32([[310, 312, -9999]])), survey(np.float32([[305]]))])
    (-9999.0,)
    """
    values = np.unique(np.concatenate([[], *(each["extremes"] for each in surveys)]))
    if len(values) > 2 * _KEPT:
        values = np.concatenate([values[:_KEPT], values[-_KEPT:]])
    terrain = _terrain_among(values[np.abs(values) < _ABSURD])
    return tuple(np.setdiff1d(values, terrain).tolist())


def _terrain_among(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The shortest run of the sorted values from which all others stand apart."""
    if len(values) <= 2 and np.isin(values, _CUSTOMARY).all() and (np.abs(values) > 1000).all():
        return values[:0]
    best = values
    for n_low, n_high in product(range(_MOST_AT_ONE_END + 1), repeat=2):
        stop = len(values) - n_high
        if not 0 < stop - n_low < len(best):
            continue
        rest = values[n_low:stop]
        if 0 in values and 0 not in rest:
            continue
        low_is_apart = not n_low or _stands_apart(values[n_low - 1], rest)
        if low_is_apart and (not n_high or _stands_apart(values[stop], rest[::-1])):
            best = rest
    return best


def _stands_apart(value: float, terrain: NDArray[np.float64]) -> bool:
    """`terrain` is sorted, and starts with its value that is nearest."""
    gap, relief = abs(terrain[0] - value), abs(terrain[-1] - terrain[0])
    if value not in _CUSTOMARY:
        return bool(len(terrain) > 2 and gap > max(_OTHER_GAP, _OTHER_RELIEFS * relief))
    steps = np.abs(np.diff(terrain[: _KEPT - _MOST_AT_ONE_END]))
    step = np.median(steps) if len(steps) else 0
    least = min(_CUSTOMARY_RELIEFS * relief, _CUSTOMARY_STEPS * step)
    return bool(gap > max(_CUSTOMARY_GAP, least))


def is_shading(block: NDArray[np.float32]) -> bool:
    """Whether whole numbers from 0 to 255 vary as those of a hillshade do, and heights do not."""
    if min(block.shape) <= 2 * _FAR or np.isnan(block).all():
        return False
    if np.nanmax(block) - np.nanmin(block) < _FEWEST_SHADES:
        return False
    return _variation(block, 1) > _SHADING_ROUGHNESS**2 * _variation(block, _FAR)


def is_lit_from_a_corner(block: NDArray[np.float32]) -> bool:
    """Whether each quarter has the brightness, and the whole the grain, of the usual hillshade.

    Rough heights can pass `is_shading`, but have no reason to pass this as well.
    """
    quarters = [part for half in np.array_split(block, 2) for part in np.array_split(half, 2, 1)]
    means = [np.nanmean(part) for part in quarters if not np.isnan(part).all()]
    diagonals = (block[1:, 1:] - block[:-1, :-1], block[1:, :-1] - block[:-1, 1:])
    across, along = sorted(float(np.nansum(each**2)) for each in diagonals)
    is_usual = all(_USUAL_SHADES[0] <= mean <= _USUAL_SHADES[1] for mean in means)
    return is_usual and along > _ROUGHER_TOWARDS_THE_SUN * across


def _variation(block: NDArray[np.float32], lag: int) -> float:
    """The mean squared difference over `lag` cells, less the 1 that rounding can cause."""
    changes = (block[lag:] - block[:-lag], block[:, lag:] - block[:, :-lag])
    return sum(float(np.mean(np.fmax(np.abs(each) - 1, 0) ** 2)) for each in changes)
