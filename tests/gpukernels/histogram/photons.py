"""Photons on a sensor, by brute force. It shares no formula with the fit.

Each photon lands anywhere and frees carriers, which are dealt out to the pixels around it by where
a stock of sampled carriers ended up.
"""

import numpy as np

K_ALPHA, K_BETA = 8.048, 8.905
PAIR_ENERGY, FANO = 0.00362, 0.115
_STOCK = 1_000_000


def _shares(rng, ends, n_photons):
    """(photon, 3, 3): the chance that a carrier ends in each pixel around a photon's own."""
    landing = rng.random((2, n_photons, 1))
    # A table of the stock's ranks is quicker than searching it for each photon.
    offsets = np.linspace(-1, 1, 4001)
    before = (np.searchsorted(ends, offsets) / len(ends))[
        np.rint((np.arange(2) - landing + 1) * 2000).astype(int)
    ]
    down, across = np.diff(before, prepend=0, append=1)
    return down[:, :, None] * across[:, None]


class Sensor:
    """Its edges wrap around, so every pixel has neighbours. `gain` is in ADU/keV."""

    def __init__(self, rows, cols, cloud, photon=150.0, noise=6.0, seed=0):
        self.rng = rng = np.random.default_rng(seed)
        self.gain = rng.normal(1, 0.04, (rows, cols)) * photon / K_ALPHA
        self.noise = rng.normal(1, 0.05, (rows, cols)) * noise
        self.pedestal = rng.normal(1000, 40, (rows, cols))
        ends = rng.normal(0, cloud, _STOCK // 2)
        self._ends = np.sort(np.append(ends, -ends))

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
            carriers = np.rint(rng.normal(kev / PAIR_ENERGY, np.sqrt(FANO * kev / PAIR_ENERGY)))
            chances = _shares(rng, self._ends, len(row)).reshape(-1, 9)
            parts = rng.multinomial(carriers.astype(int), chances) * PAIR_ENERGY
            near = np.arange(-1, 2)
            hit_rows = frame[:, None] * rows + (row[:, None] + near) % rows
            hit = hit_rows[:, :, None] * cols + ((col[:, None] + near) % cols)[:, None]
            energy = np.bincount(hit.ravel(), parts.ravel(), block.size).reshape(block.shape)
            moved = shift + drift * np.arange(start, start + len(block))[:, None, None] / n_frames
            noise = rng.standard_normal(block.shape, np.float32) * self.noise
            block[...] = np.rint(self.pedestal + moved + energy * self.gain + noise)
        return frames
