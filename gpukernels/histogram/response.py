"""The spectrum that photons leave in a pixel, and the table of it that the kernels fit.

Positions are in photons: 0 is the zero peak, and 1 is the whole charge of the main line. A photon
lands anywhere and spreads as a Gaussian cloud, so a square pixel takes the product of the shares
along its two axes. Deposits pile up, and noise and drift blur their sum.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Transforms = tuple[NDArray[np.complex128], NDArray[np.complex128]]

#: The grid covers `SPAN` photons from `START`. Fits keep to `LOWEST` to `HIGHEST`.
START, SPAN = -1, 4
LOWEST, HIGHEST = -0.9, 2.3
#: The table's planes. `BELOW` is `ZERO` summed from the left, for samples under the first bin.
ZERO, PHOTON, BELOW = range(3)
N_WIDTHS = 48

_CLOUD_REACH = 4.2
_LANDINGS = 160
# Sums are tilted by exp(-this x position), so that high pile-up does not wrap around the grid.
_TILT = 3.0
_LAST_KEPT = 2.6
# Of a peak's area, per photon. It bounds the pull of a stray count.
_FLOOR = 1e-4


@dataclass(frozen=True)
class Response:
    """What all pixels share.

    Attributes
    ----------
    zero_width, width
        The typical standard deviation of the zero peak and of the line, in photons.
    cloud
        The standard deviation of the charge cloud, in pixels.
    flat
        The share of photons that leave any part of their charge with equal chance.
    second_share, second_ratio
        The share of photons in a second line, and its energy over the main line's.
    pile_up
        Photons a pixel a frame, as the sums of their deposits show.
    shoulder
        The same, as the small deposits beside the zero peak show.
    background
        A level under the photon peak, as a share of the photons, per photon.
    drift
        The squared share of the zero peak's variance that is an even spread: drift, and bin width.
    """

    zero_width: float
    width: float
    cloud: float = 0.08
    flat: float = 0.05
    second_share: float = 0.05
    second_ratio: float = 1.11
    pile_up: float = 0.05
    shoulder: float = 0.05
    background: float = 0.002
    drift: float = 0.01

    @property
    def steps(self) -> int:
        """Grid points per photon."""
        wanted = 10 / min(self.zero_width, self.width)
        return int(min(2048, max(128, 2 ** math.ceil(math.log2(wanted)))))


class Table(NamedTuple):
    """`values` is (plane, width, position, 2): a part without the rate, and one that grows with it.

    Row r has a width of ``exp(log_width + r * log_step)``.
    """

    values: Floats
    log_width: float
    log_step: float


def positions(steps: int) -> Floats:
    """The grid."""
    return START + np.arange(SPAN * steps) / steps


def _on_grid(charges: Floats, weights: Floats, steps: int) -> Floats:
    """Each weight is split between two grid points, which keeps the mean. The grid starts at 0."""
    places = charges * steps
    left = places.astype(np.intp)
    to_right = weights * (places - left)
    size = SPAN * steps
    sums = np.bincount(left, weights - to_right, size) + np.bincount(left + 1, to_right, size)
    return np.asarray(sums, np.float64)


@lru_cache(maxsize=4)
def _cloud_deposits(cloud: float, steps: int) -> Floats:
    """How often each share of a charge is collected, per photon that lands on a pixel."""
    from scipy.special import ndtr

    inner = min(0.5, _CLOUD_REACH * cloud)
    stride = (inner + _CLOUD_REACH * cloud) / _LANDINGS
    outside = (np.arange(_LANDINGS) + 0.5) * stride - inner
    shares = np.append(ndtr(-outside / cloud) - ndtr(-(1 + outside) / cloud), 1.0)
    lengths = np.append(np.full(_LANDINGS, 2 * stride), 1 - 2 * inner)
    return _on_grid(np.outer(shares, shares).ravel(), np.outer(lengths, lengths).ravel(), steps)


def deposits(response: Response, steps: int) -> Transforms:
    """The Fourier transforms of single deposits, and of what pile-up adds to them."""
    size, grid = SPAN * steps, np.arange(steps + 1) / steps
    line = (1 - response.flat) * _cloud_deposits(response.cloud, steps)
    line[: steps + 1] += response.flat / steps
    line[[0, steps]] -= response.flat / steps / 2
    second = _on_grid(grid * response.second_ratio, line[: steps + 1], steps)
    single = (1 - response.second_share) * line + response.second_share * second
    single[0] = 0  # Adding nothing changes no sample.
    tilt = np.exp(-_TILT * np.arange(size) / steps)
    tilted, rate = np.fft.rfft(single * tilt), max(response.pile_up, 1e-6)
    piled = np.fft.irfft(np.expm1(rate * tilted) / rate - tilted) / tilt
    piled[int(_LAST_KEPT * steps) :] = 0
    return np.fft.rfft(single), np.fft.rfft(piled)


def blur(response: Response, plane: int, widths: Floats, steps: int) -> Floats:
    """The Fourier transform of the noise, for each of `widths`."""
    even = math.sqrt(response.drift)
    if plane == PHOTON:
        even *= min(1.0, response.zero_width / response.width) ** 2
    phase = np.multiply.outer(widths, 2 * np.pi / SPAN * np.arange(SPAN * steps // 2 + 1))
    gaussian = np.exp(-np.minimum((1 - even) / 2 * phase**2, 100))
    return np.asarray(gaussian * np.sinc(phase * math.sqrt(3 * even) / np.pi))


def densities(
    response: Response, plane: int, parts: Transforms, noise: Floats, steps: int
) -> tuple[Floats, Floats]:
    """On the grid, the part without the rate and the part that grows with it."""
    single, piled = parts
    steady, growing = (1.0, response.shoulder * (single + piled)) if plane == ZERO else parts
    without, with_rate = (
        np.roll(np.fft.irfft(part * noise), -START * steps, axis=-1).clip(0) * steps
        for part in (steady, growing)
    )
    return without + _FLOOR + (response.background if plane == PHOTON else 0), with_rate


@lru_cache(maxsize=1)
def tabulate(response: Response) -> Table:
    """The response for pixels from a third as wide as the typical one to five times."""
    steps, typical = response.steps, (response.zero_width, response.width)
    logs = np.linspace(math.log(min(typical) / 3), math.log(5 * max(typical)), N_WIDTHS)
    values, parts = np.empty((3, N_WIDTHS, SPAN * steps, 2)), deposits(response, steps)
    for plane in (ZERO, PHOTON):
        noise = blur(response, plane, np.exp(logs), steps)
        values[plane, ..., 0], values[plane, ..., 1] = densities(
            response, plane, parts, noise, steps
        )
    values[BELOW] = (values[ZERO].cumsum(axis=1) - values[ZERO] / 2) / steps
    return Table(values, float(logs[0]), float(logs[1] - logs[0]))


def photon_curve(response: Response, at: Floats, width: float, relative_rate: float) -> Floats:
    """The spectrum of one pixel at positions `at`, as a multiple of its value at 1."""
    steps = response.steps
    noise = blur(response, PHOTON, np.array(width), steps)
    steady, growing = densities(response, PHOTON, deposits(response, steps), noise, steps)
    curve = steady + relative_rate * growing
    return np.asarray(np.interp(at, positions(steps), curve) / curve[(1 - START) * steps])
