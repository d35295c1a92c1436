"""Judge each pixel against its neighbours and against the whole detector."""

from dataclasses import dataclass
from enum import IntFlag
from numbers import Real

import numpy as np
from numpy.typing import NDArray

_NEIGHBOURHOOD = 5
# A hot pixel's excess must also be this many standard deviations of its expected hits.
_HOT_SIGNIFICANCE = 5


class BadPixel(IntFlag):
    """The bits of ``bad_pixels``. A good pixel has none."""

    #: Far fewer hits than its neighbours, or no noise at all.
    DEAD = 1
    #: Far more hits than its neighbours.
    HOT = 2
    NOISY = 4
    #: The fit failed; ``status`` says how.
    FAILED = 8
    #: No sample was valid, so nothing else is known.
    MASKED = 16


@dataclass(frozen=True)
class Limits:
    """Multiples of the typical pixel's hit rate and noise."""

    dead_below: float
    hot_above: float
    noisy_above: float

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            is_low = name == "dead_below"
            number = float(limit) if isinstance(limit, Real) else np.nan
            if not (0 <= number < 1 if is_low else number > 1):
                allowed = "from 0 to below 1" if is_low else "above 1"
                raise ValueError(f"{name} must be a number {allowed}, not {limit!r}.")
            object.__setattr__(self, name, number)


def find_bad_pixels(
    hits: NDArray[np.float64],
    n_samples: NDArray[np.float64],
    noise: NDArray[np.float64],
    failed: NDArray[np.bool_],
    limits: Limits,
) -> NDArray[np.uint8]:
    """The `BadPixel` flags, given each pixel's hits among its valid samples, and its noise."""
    from scipy.ndimage import median_filter

    is_valid = n_samples > 0
    rate = hits / np.maximum(n_samples, 1)
    overall = _median(rate[is_valid])
    # Neighbours, because illumination is seldom flat.
    nearby = median_filter(np.where(is_valid, rate, overall), _NEIGHBOURHOOD, mode="mirror")
    # Or a healthy pixel at the corner of a dead patch would be hot.
    expected = np.maximum(nearby, overall) * n_samples
    surplus = hits - expected > _HOT_SIGNIFICANCE * np.sqrt(expected + 1)
    typical_noise = _median(noise[is_valid & (noise > 0)])
    found = {
        BadPixel.DEAD: (rate <= limits.dead_below * nearby) | (noise == 0),
        BadPixel.HOT: (hits / limits.hot_above > expected) & surplus,
        BadPixel.NOISY: noise / limits.noisy_above > typical_noise,
        BadPixel.FAILED: failed,
    }
    flags = sum(int(flag) * where for flag, where in found.items())
    return np.where(is_valid, flags, int(BadPixel.MASKED)).astype(np.uint8)


def _median(values: NDArray[np.float64]) -> float:
    return float(np.median(values)) if values.size else 0.0
