"""Frames and peers for the histogram benchmarks. Every bin is one ADU wide, starting at 0."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukernels.histogram import peak_model

KINDS = ("narrow", "uniform")
MAX_BINS = 65_535

_NOISE_ADU = 3.0
_WINDOW_STARTS = 1 << 20


class FrameMaker:
    """Seeded uint16 frames with values below `n_bins`.

    "narrow" is a pedestal per pixel plus Gaussian noise, and "uniform" covers all bins. Each
    frame is a random window on one pool of draws, which is much quicker than drawing it afresh.
    """

    def __init__(self, kind: str, rows: int, cols: int, n_bins: int) -> None:
        if n_bins > MAX_BINS:
            raise SystemExit(f"uint16 frames cannot use {n_bins} bins; give at most {MAX_BINS}.")
        self._random = random = np.random.default_rng(0)
        pixels = rows * cols
        draws = pixels + min(_WINDOW_STARTS, 1024 * pixels)
        pool: NDArray[Any]
        if kind == "narrow":
            pedestal = random.uniform(0.2 * n_bins, 0.8 * n_bins, (rows, cols))
            pool = random.normal(0, _NOISE_ADU, draws).round()
        else:
            pedestal, pool = np.zeros((rows, cols)), random.integers(0, n_bins, draws)
        self._pedestal, self._pool = pedestal.astype(np.int32), pool.astype(np.int32)
        self._highest = n_bins - 1

    def fill(self, frames: NDArray[np.uint16]) -> NDArray[np.uint16]:
        """Overwrite `frames` with the next ones, and return it."""
        for frame in frames:
            start = self._random.integers(len(self._pool) - frame.size)
            window = self._pool[start : start + frame.size].reshape(frame.shape)
            np.clip(self._pedestal + window, 0, self._highest, out=frame, casting="unsafe")
        return frames


def peer_counts(pixels: int, n_bins: int) -> NDArray[np.uint32]:
    """An output for the CPU peers. ihist needs a power of two; slots past `n_bins` are spare."""
    return np.zeros((pixels, 1 << (n_bins - 1).bit_length()), np.uint32)


# Each CPU peer adds `samples` (frames, pixels) to `counts` (pixels, slots), `width` pixels at once.


def ihist_components(samples: NDArray[np.uint16], counts: NDArray[np.uint32], width: int) -> None:
    """Use ihist as documented: a tile is one row of an image, with a component per pixel."""
    import ihist  # type: ignore[import-untyped]

    bits = counts.shape[1].bit_length() - 1
    for tile in _tiles(len(counts), width):
        image = np.ascontiguousarray(samples[:, tile])[None]
        ihist.histogram(image, bits=bits, out=counts[tile], accumulate=True, parallel=False)


def ihist_packed(samples: NDArray[np.uint16], counts: NDArray[np.uint32], width: int) -> None:
    """Put the pixel's number in each sample's unused high bits, and count a tile as one image.

    This reaches ihist's tuned one-component loop. ``width * slots`` cannot exceed 65,536.
    """
    import ihist

    slots = counts.shape[1]
    # Whole arrays, because NumPy is slow to broadcast along rows this short.
    high_bits = np.tile((np.arange(width) * slots).astype(np.uint16), (len(samples), 1))
    last_slot = np.full_like(high_bits, slots - 1)
    for tile in _tiles(len(counts), width):
        image, out = samples[:, tile].copy(), counts[tile].reshape(-1)
        np.minimum(image, last_slot[:, : image.shape[1]], out=image)
        image |= high_bits[:, : image.shape[1]]
        bits = len(out).bit_length() - 1
        ihist.histogram(image.reshape(-1), bits=bits, out=out, accumulate=True, parallel=False)


def bincount_tiled(samples: NDArray[np.uint16], counts: NDArray[np.uint32], width: int) -> None:
    """Call `numpy.bincount` on each tile's flat index of pixel and bin."""
    slots = counts.shape[1]
    offsets = np.arange(width) * slots
    for tile in _tiles(len(counts), width):
        out = counts[tile].reshape(-1)
        index = np.minimum(samples[:, tile], slots - 1) + offsets[: tile.stop - tile.start]
        np.add(out, np.bincount(index.reshape(-1), minlength=len(out)), out=out, casting="unsafe")


def scatter_add(
    xp: Any,
    samples: NDArray[np.uint16],
    counts: Any,
    batch_size: int,
    streams: Sequence[AbstractContextManager[Any]] = (nullcontext(),),
) -> None:
    """Plain CuPy (or NumPy) as `xp`: upload each batch and add it with ``add.at``.

    `counts` is (pixels, n_bins + 1), the last slot for overflow. Batches take `streams` in turn,
    so one's upload overlaps another's counting; the additions are atomic. Does not synchronise.
    """
    pixels, slots = counts.shape
    offsets = xp.arange(0, counts.size, slots, dtype="int32" if counts.size < 2**31 else "int64")
    one = xp.ones((), dtype=counts.dtype)
    flat = counts.reshape(pixels * slots)
    for start, stream in zip(range(0, len(samples), batch_size), cycle(streams)):
        with stream:
            index = xp.minimum(xp.asarray(samples[start : start + batch_size]), slots - 1) + offsets
            xp.add.at(flat, index.ravel(), one)


def _tiles(pixels: int, width: int) -> Iterator[slice]:
    """Tiles of `width`, a power of two, and then of smaller powers for the remainder."""
    start = 0
    while start < pixels:
        while start + width > pixels:
            width //= 2
        yield slice(start, start + width)
        start += width


def photon_spectra(pixels: int, n_bins: int) -> tuple[NDArray[np.uint32], NDArray[np.float64]]:
    """Spectra of 2,000 photons with shared charge in bins centred on 0, 1, ..., and their peaks."""
    random = np.random.default_rng(0)
    mu = random.normal(0.5 * n_bins, 0.04 * n_bins, pixels)
    shape = peak_model(np.arange(n_bins), mu[:, None], 0.08 * n_bins, amplitude=1, sharing=0.2)
    return random.poisson(2000 * shape / shape.sum(axis=1, keepdims=True)).astype(np.uint32), mu
