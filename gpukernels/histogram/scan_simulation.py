"""Threshold scans of a simulated counting detector. Nothing here knows the fit's model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Photons land in a square this many pixels wide, centred on the pixel that is watched.
_FIELD = 2.0
_N_PHOTONS = 1 << 20


@dataclass(frozen=True)
class CountingDetector:
    """Pixels that count the pulses above a threshold, each with its own offset and gain.

    Attributes
    ----------
    energy, electronic_noise
        A photon's whole charge, and the noise on it, in units of the threshold at a gain of 1.
    cloud
        The standard deviation of a photon's charge cloud, in pixels. Up to 0.2.
    pile_up
        The share of pulses that hold a second photon.
    """

    rows: int
    cols: int
    energy: float = 60.0
    electronic_noise: float = 3.0
    cloud: float = 0.08
    pile_up: float = 0.0
    seed: int = 0

    @cached_property
    def _offset_and_gain(self) -> NDArray[np.float64]:
        normal = np.random.default_rng([self.seed, 0]).normal(size=(2, self.rows, self.cols))
        return np.stack([0.03 * self.energy * normal[0], 1 + 0.03 * normal[1]])

    @property
    def threshold(self) -> NDArray[np.float64]:
        """For each pixel, the threshold that equals a photon's whole charge."""
        offset, gain = self._offset_and_gain
        return np.asarray(offset + gain * self.energy)

    @property
    def noise(self) -> NDArray[np.float64]:
        """Each pixel's noise, in units of the threshold."""
        return np.asarray(self._offset_and_gain[1] * self.electronic_noise)

    @cached_property
    def _pulse_heights(self) -> NDArray[np.float64]:
        """Sorted. All pixels draw on these, since a photon for every count would take minutes."""
        from scipy.special import ndtr

        rng = np.random.default_rng([self.seed, 1])
        place = rng.uniform(-_FIELD / 2, _FIELD / 2, (2, _N_PHOTONS))
        collected = ndtr((0.5 - place) / self.cloud) - ndtr((-0.5 - place) / self.cloud)
        charge = self.energy * collected.prod(axis=0)
        charge += np.roll(charge, 1) * (rng.random(_N_PHOTONS) < self.pile_up * _FIELD**2)
        return np.asarray(np.sort(rng.normal(charge, self.electronic_noise)))

    def scan(
        self, thresholds: ArrayLike, photons: float = 1000, noise_counts: float = 0
    ) -> NDArray[np.uint32]:
        """A frame for each threshold.

        Parameters
        ----------
        photons
            The mean number that land on a pixel in a frame.
        noise_counts
            How often noise alone crosses a threshold at the baseline, in a frame.
        """
        offset, gain = self._offset_and_gain
        level = (np.asarray(thresholds, np.float64)[:, None, None] - offset) / gain
        above = 1 - np.searchsorted(self._pulse_heights, level) / _N_PHOTONS
        # Rice's rate of crossings.
        crossings = noise_counts * np.exp(-((level / self.electronic_noise) ** 2) / 2)
        rng = np.random.default_rng([self.seed, 2])
        return np.asarray(rng.poisson(photons * _FIELD**2 * above + crossings), np.uint32)

    def pulse_scan(self, thresholds: ArrayLike, pulses: int = 100) -> NDArray[np.uint32]:
        """A frame for each threshold, with test pulses of a photon's charge in place of photons."""
        rng = np.random.default_rng([self.seed, 3])
        shape = (pulses, self.rows, self.cols)
        frames = [
            (rng.normal(self.threshold, self.noise, shape) > threshold).sum(axis=0)
            for threshold in np.asarray(thresholds)
        ]
        return np.array(frames, np.uint32)
