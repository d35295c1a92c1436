"""Photons on a sensor, by brute force. It shares no formula with the fit.

Each photon lands anywhere, frees carriers, and each of those diffuses into whichever pixel it does.
"""

import numpy as np

K_ALPHA, K_BETA = 8.048, 8.905
PAIR_ENERGY, FANO = 0.00362, 0.115
# Enough for a pixel's share to scatter far less than the noise.
CARRIERS = 2000
_CLOUDS = 4096


def _shares(rng, cloud):
    """(photon, 3, 3): the share of its carriers that each pixel around a photon's own collects."""
    # One photon in each cell of a lattice, so that this finite stock covers the pixel evenly.
    side = int(_CLOUDS**0.5)
    landing = (np.indices((side, side)).reshape(2, -1) + rng.random((2, _CLOUDS))) / side
    ends = rng.standard_normal((2, _CLOUDS, CARRIERS), np.float32) * np.float32(cloud)
    row, col = np.floor(ends + landing[..., None].astype(np.float32)).clip(-1, 1).astype("i4") + 1
    cell = np.arange(_CLOUDS, dtype="i4")[:, None] * 9 + row * 3 + col
    return np.bincount(cell.ravel(), minlength=9 * _CLOUDS).reshape(-1, 3, 3) / CARRIERS


class Sensor:
    """Its edges wrap around, so every pixel has neighbours. `gain` is in ADU/keV."""

    def __init__(self, rows, cols, cloud, photon=150.0, noise=6.0, seed=0):
        self.rng = rng = np.random.default_rng(seed)
        self.gain = rng.normal(1, 0.04, (rows, cols)) * photon / K_ALPHA
        self.noise = rng.normal(1, 0.05, (rows, cols)) * noise
        self.pedestal = rng.normal(1000, 40, (rows, cols))
        self._shares = _shares(rng, cloud)

    def frames(self, n_frames, rate=0.1, beta=0.12, shift=0.0, drift=0.0):
        """`rate` is photons a pixel a frame. The pedestal is `shift` up, and rises by `drift`."""
        rng, (rows, cols) = self.rng, self.gain.shape
        frames = np.empty((n_frames, rows, cols), "uint16")
        step = max(1, (1 << 20) // self.gain.size)
        for start in range(0, n_frames, step):
            block = frames[start : start + step]
            landed = rng.poisson(np.broadcast_to(rate, (rows, cols)).ravel() * len(block))
            row, col = np.divmod(np.arange(rows * cols).repeat(landed), cols)
            frame = rng.integers(len(block), size=len(row))
            kev = np.where(rng.random(len(row)) < beta, K_BETA, K_ALPHA)
            kev = rng.normal(kev, np.sqrt(FANO * PAIR_ENERGY * kev))
            parts = self._shares[rng.integers(_CLOUDS, size=len(row))] * kev[:, None, None]
            near = np.arange(-1, 2)
            hit_rows = frame[:, None] * rows + (row[:, None] + near) % rows
            hit = hit_rows[:, :, None] * cols + ((col[:, None] + near) % cols)[:, None]
            energy = np.bincount(hit.ravel(), parts.ravel(), block.size).reshape(block.shape)
            moved = shift + drift * np.arange(start, start + len(block))[:, None, None] / n_frames
            noise = rng.standard_normal(block.shape, np.float32) * self.noise
            block[...] = np.rint(self.pedestal + moved + energy * self.gain + noise)
        return frames
