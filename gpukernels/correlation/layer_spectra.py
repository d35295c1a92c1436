"""The shifts of a layer that moves over a still one, from the spectra of a few small planes.

At each frequency w, plane k is taken to be ``h[k] P + g[k] exp(-i w . d[k]) S`` and noise. P, S and
the noise are independent and Gaussian, each with its own power in each ring of frequencies.

The changes between planes alone cannot tell a short motion from a longer one of a fainter layer.
The likelihood can, because at the wrong length the still layer would have to contain the other.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpukernels.correlation.cpu_planes import fine_detail
from gpukernels.correlation.geometry import Floats
from gpukernels.device.arrays import HostArray

_FEWEST_WAVES, _HIGHEST_FREQUENCY, _RING_RATIO = 2.5, np.pi / 2, 1.3
_TAPERED_SHARE = 0.25
_ROUNDS, _POWER_UPDATES, _MOST_STRETCHES = 8, 4, 12
_FIRST_STRETCH, _LAST_STRETCH = 1.5, 1.02
# Where a layer is too faint to show its gain, that stays near the last one.
_DAMPING = np.diag([0, 0, 100, 100])
_MOST_GAIN, _TINY = 100, 1e-15


class Spectra:
    """Of tapered planes, between a few waves a side and a wave of four pixels.

    Attributes
    ----------
    values
        (planes, frequencies), scaled so that their power is white noise's variance.
    frequencies
        (2, frequencies): x and y, in radians a pixel.
    rings, counts
        The ring of each frequency, and the number in each.
    """

    def __init__(self, planes: list[HostArray]) -> None:
        rows, cols = self.shape = planes[0].shape
        self.window = np.outer(_taper(rows), _taper(cols))
        for plane in planes:
            self.window[np.isnan(fine_detail(plane))] = 0
        x, y = 2 * np.pi * np.array(np.meshgrid(np.fft.rfftfreq(cols), np.fft.fftfreq(rows)))
        rungs = np.hypot(x, y) * min(rows, cols) / (2 * np.pi * _FEWEST_WAVES)
        self._kept = (rungs >= 1) & (np.hypot(x, y) < _HIGHEST_FREQUENCY) & ((x > 0) | (y > 0))
        self.frequencies = np.array([x[self._kept], y[self._kept]], np.float32)
        steps = np.floor(np.log(rungs[self._kept]) / np.log(_RING_RATIO))
        _, self.rings, self.counts = np.unique(steps, return_inverse=True, return_counts=True)
        # The taper stays put, so broad shapes must go before it, or they would hold the fit back.
        impulse = np.zeros(self.shape, np.float32)
        impulse[rows // 2, cols // 2] = 1
        response = abs(np.fft.rfft2(np.nan_to_num(fine_detail(impulse)))[self._kept])
        response *= np.sqrt(np.sum(self.window**2)) + _TINY
        tapered = (np.nan_to_num(fine_detail(plane)) * self.window for plane in planes)
        self.values = np.array([np.fft.rfft2(p)[self._kept] / response for p in tapered], "c8")

    def ring_means(self, values: HostArray) -> Floats:
        """Of one value for each frequency."""
        return np.asarray(np.bincount(self.rings, values) / self.counts)

    def noise_of_one_layer(
        self, shifts: Floats | None = None, *, may_change: bool = False
    ) -> Floats:
        """The power in each ring that is left if the planes differ only by `shifts` and in gain.

        A layer that `may_change` also fades into some other image, as when it zooms or blurs.
        """
        values = self.values if shifts is None else self.values * self.waves(-shifts)
        mean = values.mean(axis=0)
        weights = 1 / (self.ring_means(power(values - mean).mean(axis=0))[self.rings] + _TINY)
        gains = (values @ (mean.conj() * weights)).real / (power(mean) @ weights + _TINY)
        left = values - np.outer(gains.astype(np.float32), mean)
        if may_change:
            course = np.linalg.eigh(((left * weights) @ left.conj().T).real)[1][:, -1]
            left -= np.outer(course, course @ left)
        return self.ring_means(power(left).sum(axis=0)) / (len(values) - 1 - may_change) + _TINY

    def waves(self, shifts: Floats) -> HostArray:
        """(planes, frequencies): what a spectrum is multiplied by when its plane is shifted."""
        phases = shifts.astype(np.float32) @ self.frequencies
        return np.asarray(np.cos(phases) - 1j * np.sin(phases))

    def plane_of(self, values: HostArray) -> HostArray:
        """The tapered plane that has these."""
        whole = np.zeros(self._kept.shape, complex)
        whole[self._kept] = values
        return np.fft.irfft2(whole, self.shape)


class _Layers(NamedTuple):
    """Their expected values, the noise's power in each ring, and minus the log likelihood."""

    still: HostArray
    moving: HostArray
    noise: Floats
    cost: float


@dataclass(frozen=True, eq=False)
class TwoLayers:
    """A guess at the motion, with the layers and the likelihood that follow from it.

    Attributes
    ----------
    shifts
        (planes, 2): x and y of the moving layer, from the first plane.
    gains
        (planes, 2): of the moving layer and of the still one.
    """

    spectra: Spectra
    shifts: Floats
    gains: Floats

    @property
    def waves(self) -> HostArray:
        """(planes, frequencies): what each plane multiplies the moving layer by."""
        return self.spectra.waves(self.shifts) * self.gains[:, :1].astype(np.float32)

    @cached_property
    def layers(self) -> _Layers:
        """The planes' mean holds both. Their changes hold only the moving one."""
        spectra, lights, waves = self.spectra, self.gains[:, 1].astype(np.float32), self.waves
        rings, ring_means, n_planes = spectra.rings, spectra.ring_means, len(lights)
        mean, smear = (lights @ each / (lights @ lights) for each in (spectra.values, waves))
        waves -= np.outer(lights, smear)
        changes = spectra.values - np.outer(lights, mean)
        reach, total = power(waves).sum(axis=0, dtype=float) + _TINY, power(changes).sum(axis=0)
        match = (waves.conj() * changes).sum(axis=0, dtype=complex)
        left = power(changes - waves * (match / reach).astype("c8")).sum(axis=0)
        noise = ring_means(left) / (n_planes - 2) + _TINY

        still_power = ring_means(power(mean)) / 2 + _TINY
        moving_power = (ring_means(power(match) / reach) - noise) / ring_means(reach)
        moving_power, n = np.maximum(moving_power, still_power / 50), noise[rings]
        for _ in range(_POWER_UPDATES):
            p, s = still_power[rings], moving_power[rings]
            doubt = 1 / (1 / s + reach / n)
            seen = doubt * match / n
            rest, scatter = mean - smear * seen, p + power(smear) * doubt + n / (lights @ lights)
            still, moving = p / scatter * rest, seen + smear.conj() * doubt / scatter * rest
            # MacKay's update: the power found, over the number of values that the data decide.
            decided = doubt * (reach / n + power(smear) * doubt / (s * scatter))
            moving_power = ring_means(power(moving)) / (ring_means(decided) + _TINY) + _TINY
            still_power = ring_means(power(still)) / ring_means(p / scatter) + _TINY
        cost = np.log(s / doubt * scatter) + (n_planes - 1) * np.log(n)
        cost += (total - doubt * power(match) / n) / n + power(rest) / scatter
        return _Layers(still, moving, noise, float(cost.sum()))

    def stepped(self) -> "TwoLayers":
        """After a Gauss-Newton step for each plane, if that is better."""
        spectra, (still, moving, noise, _) = self.spectra, self.layers
        weights, steps = noise[spectra.rings] ** -0.5, []
        for values, wave, light in zip(spectra.values, self.waves, self.gains[:, 1], strict=True):
            parts = np.array([wave * moving, light * still]) * weights
            slopes = np.vstack([-1j * spectra.frequencies * parts[0], parts])
            pull = (slopes.conj() @ (values * weights - parts.sum(axis=0))).real
            steps.append(np.linalg.lstsq((slopes.conj() @ slopes.T).real + _DAMPING, pull)[0])
        step = np.array(steps) - steps[0]
        shifted = replace(self, shifts=self.shifts + step[:, :2])
        lit = replace(shifted, gains=self.gains * np.exp(step[:, 2:].clip(-0.5, 0.5)))
        return min(self, shifted, lit, key=_cost)

    def stretched(self, factor: float) -> "TwoLayers":
        """With all shifts longer or shorter by a power of `factor`, which steps find slowly."""
        best = self
        for each in (factor, 1 / factor):
            for _ in range(_MOST_STRETCHES):
                if _cost(tried := best._times(each)) >= _cost(best):
                    break
                best = tried
            if best is not self:
                break
        return best

    def _times(self, factor: float) -> "TwoLayers":
        """A fainter layer must also fade more to change the planes as much."""
        own, light = self.gains.T
        gains = np.column_stack([light * (own / light) ** factor, light])
        return TwoLayers(self.spectra, self.shifts * factor, gains.clip(1 / _MOST_GAIN, _MOST_GAIN))


def fit_two_layers(spectra: Spectra, shifts: Floats) -> TwoLayers:
    """`shifts` are those of a fit of one layer. They may be nearly nothing."""
    starts = TwoLayers(spectra, shifts, np.ones((len(shifts), 2))), _first_order_fit(spectra)
    best = min((start.stretched(_FIRST_STRETCH) for start in starts), key=_cost)
    for stretch in np.geomspace(_FIRST_STRETCH - 1, _LAST_STRETCH - 1, _ROUNDS):
        best = best.stepped().stretched(1 + stretch)
    return best


def _first_order_fit(spectra: Spectra) -> TwoLayers:
    """To the mean and its gradient, in the rings that change most beside them. It falls short."""
    mean = spectra.values.mean(axis=0)
    changes, slopes = spectra.values - mean, -1j * spectra.frequencies * mean
    variance = spectra.ring_means(power(changes).mean(axis=0)) + _TINY
    weights = (1 - variance.min() / variance) / (spectra.ring_means(power(slopes).sum(0)) + _TINY)
    slopes = np.vstack([slopes, mean])
    weighted = slopes.conj() * weights[spectra.rings]
    steps = np.linalg.lstsq((weighted @ slopes.T).real, (weighted @ changes.T).real)[0].T
    steps -= steps[0]
    gains = np.column_stack([np.exp(steps[:, 2].clip(-1, 1)), np.ones(len(steps))])
    return TwoLayers(spectra, steps[:, :2], gains)


def power(values: HostArray) -> HostArray:
    """The squared magnitude."""
    return np.asarray(values.real**2 + values.imag**2)


def _cost(fit: TwoLayers) -> float:
    return fit.layers.cost


def _taper(side: int) -> HostArray:
    from_the_edge = side / 2 - abs(np.arange(side, dtype=np.float32) - (side - 1) / 2)
    return np.asarray(
        np.sin(np.pi / 2 * np.minimum(from_the_edge / (_TAPERED_SHARE * side), 1)) ** 2
    )
