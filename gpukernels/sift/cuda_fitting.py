"""Robust fits on the GPU, for many pairs of images at once: the host side of ``fitting.cu``."""

from functools import cached_property
from pathlib import Path

import numpy as np

from gpukernels.device.arrays import DeviceArray, load_cupy, to_host
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.sift.cuda_matching import PointPairs
from gpukernels.sift.fitting import MAX_TRIALS, MINIMAL_PAIRS, Fit, FitSummary, Model

MODULE = CudaModule(Path(__file__).with_name("fitting.cu"), {"fit_transforms": [()]})

_BLOCK = 256
_SUMMARY = np.dtype([("matrix", "f8", (3, 3)), *((name, "f8") for name in FitSummary._fields[1:])])
# The last round may overshoot the most trials by half, and a few words are skipped.
_WORDS_PER_POINT = 2 * MAX_TRIALS


def memory_needed(n_pairs: int, n_keypoints: int) -> int:
    """The bytes of the distances and summaries, and of the random words for any model."""
    words = np.dtype(np.uint32).itemsize * _WORDS_PER_POINT * max(MINIMAL_PAIRS.values())
    return words + n_pairs * (n_keypoints * np.dtype(float).itemsize + _SUMMARY.itemsize)


class CudaFits:
    """The fits of a batch. Their summaries are on the host, and their points on the GPU."""

    def __init__(
        self, pairs: PointPairs, distances: DeviceArray, summaries: DeviceArray, threshold: float
    ) -> None:
        self._pairs, self._distances, self._threshold = pairs, distances, threshold
        self.summaries = [
            FitSummary(matrix.copy(), int(matches), int(inliers), rms, median)
            for matrix, matches, inliers, rms, median in to_host(summaries).view(_SUMMARY).tolist()
        ]

    def fetch(self, index: int) -> Fit:
        """One fit with its points, which takes two more waits."""
        summary, slot = self.summaries[index], self._pairs.sets.slots[index]
        rows = slice(slot, slot + summary.matches)
        points, distances = to_host(self._pairs.points[rows]), to_host(self._distances[rows])
        inliers = (distances < self._threshold) & (summary.inliers > 0)
        return Fit(summary.matrix, inliers, summary.rms, points[:, :2], points[:, 2:], distances)


class CudaFitter:
    """Does what `fit_transform` does, with the same samples."""

    def __init__(self, model: Model, threshold: float, seed: int) -> None:
        self._model, self._threshold, self._seed = model, threshold, seed

    def fit(self, pairs: PointPairs) -> CudaFits:
        """Fit every pair of sets, and wait once."""
        cupy, n_fits = load_cupy(), len(pairs.sets)
        model = (list(MINIMAL_PAIRS).index(self._model), MINIMAL_PAIRS[self._model])
        distances = cupy.empty((len(pairs.points),), float)
        summaries = cupy.empty((n_fits * _SUMMARY.itemsize // 8,), float)
        MODULE.kernel("fit_transforms").launch(
            *(pairs.sets.table, pairs.points, pairs.counts, *model, self._threshold),
            *(self._words, len(self._words), distances, summaries),
            blocks=n_fits,
            block=_BLOCK,
            stream=cupy.cuda.get_current_stream(),
        )
        return CudaFits(pairs, distances, summaries, self._threshold)

    @cached_property
    def _words(self) -> DeviceArray:
        """Every fit starts from the same seed, so all draw on one run of the generator."""
        count = _WORDS_PER_POINT * MINIMAL_PAIRS[self._model]
        return to_device(
            np.random.default_rng(self._seed).integers(1 << 32, None, count, np.uint32)
        )
