"""From two images to the transform between them: detect, match, fit and polish."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import as_array, positive_number, require_choice, whole_number
from gpukernels._closing import Closing
from gpukernels._needs import Needs
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, to_host
from gpukernels.sift import checks, cuda_fitting, cuda_matching, cuda_polishing
from gpukernels.sift.fitting import (
    MINIMAL_PAIRS,
    Fit,
    FitSummary,
    Floats,
    Model,
    fit_transform,
    positions,
    transform_points,
)
from gpukernels.sift.matching import match
from gpukernels.sift.plan import SiftPlan, keypoint_bytes
from gpukernels.sift.polish_tasks import PolishTask
from gpukernels.sift.polishing import Polisher, require_polishable
from gpukernels.sift.records import KEYPOINT, Keypoints, on_host
from gpukernels.sift.scale_space import Settings

# With fewer inliers than this, the pattern of the spots may say more than their descriptors did.
_CONVINCING_INLIERS = 50
_LEASH_ERRORS, _LEAST_LEASH_PIXELS = 20, 0.5
# A block fits a pair, so this fills a GPU. More would only take more memory.
_GPU_PAIRS_AT_ONCE = 256

# Besides a batch's: the reference's, the copies that are matched, and their positions.
_FURTHER_KEYPOINT_SETS = 4
# RANSAC's residuals, and the scratch of the search for the nearest descriptors.
_FITTING_BYTES = 8 << 20
# The float planes of the search for spots on the host, and those that the polish adds.
_SPOT_BYTES_PER_PIXEL, _POLISH_BYTES_PER_PIXEL = 32, 16


class AlignStatus(IntEnum):
    """Whether a frame could be registered."""

    OK = 0
    NO_FEATURES = 1
    TOO_FEW_INLIERS = 2
    NO_MATCH = 3
    AMBIGUOUS = 4
    TWO_MOTIONS = 5
    MISFIT = 6


class Registration(NamedTuple):
    """How an image lies relative to a reference.

    Attributes
    ----------
    matrix
        Maps ``(x, y, 1)`` of the reference to the image. The identity unless `status` is OK.
    matches, inliers, rms
        The pairs of points, those that agree with the fit, and their distance from it in pixels.
    polished
        Whether the polish was asked for and settled.
    """

    matrix: Floats
    status: AlignStatus
    matches: int
    inliers: int
    rms: float
    polished: bool


@dataclass(eq=False)
class View:
    """An image with its keypoints. The image must not change while this is in use."""

    image: Array
    points: Keypoints
    polisher: Polisher

    @cached_property
    def positions(self) -> Floats:
        """The x and y of the keypoints."""
        return positions(self.points)

    @cached_property
    def plane(self) -> Array:
        """The image as the polish takes it."""
        return self.polisher.prepare(self.image)

    @cached_property
    def landmarks(self) -> list[Floats]:
        """Patterns of points to know the image by: bright spots, and strong keypoints."""
        from gpukernels.sift import spots  # Numba takes a while to import.

        plane, points = to_host(self.plane), on_host(self.points)
        responses = points["response"]
        strong = positions(points[responses >= 0.5 * responses[:1].sum()][: 4 * spots.MOST_SPOTS])
        bright = [spots.find_spots(plane, sigma) for sigma in spots.SPOT_SIGMAS]
        return [*bright, spots.distinct(strong)[: spots.MOST_SPOTS]]


_Image: TypeAlias = View | ArrayLike | Array


class Aligner(Closing):
    """Finds the transforms between images.

    Keypoints are matched both ways and fitted robustly. Where that gives few inliers, as on beads
    that all look alike, the pattern of the bright spots is tried too.

    Parameters
    ----------
    model, threshold, seed
        As in `fit_transform`.
    ratio
        As in `match`.
    min_inliers
        A fit with fewer is not trusted.
    polish
        Refine each fit on the intensities.
    mask
        Non-zero for the pixels to use, in every image.
    device, threads
        As for `SiftPlan`.
    **detector
        Further arguments of `SiftPlan`. Here `root_sift` is on by default.

    Examples
    --------
    >>> from scipy.ndimage import gaussian_filter
    >>> scene = gaussian_filter(np.random.default_rng(0).random((100, 100)), 2)
    >>> found = Aligner("translation", polish=True).register(scene[5:, 3:], scene[:-5, :-3])
    >>> found.status.name, found.matrix[:2, 2].round(2)
    ('OK', array([3., 5.]))
    """

    def __init__(
        self,
        model: Model = "rigid",
        *,
        ratio: float = 0.8,
        threshold: float = 3.0,
        min_inliers: int = 6,
        polish: bool = False,
        seed: int = 0,
        mask: ArrayLike | Array | None = None,
        device: Device = "auto",
        threads: int | None = None,
        **detector: Any,
    ) -> None:
        require_choice("model", model, MINIMAL_PAIRS)
        if polish:
            require_polishable(model)
        self._model = model
        self._ratio = checks.ratio(ratio)
        self._threshold = positive_number("threshold", threshold)
        self._min_inliers = whole_number("min_inliers", min_inliers, MINIMAL_PAIRS[model])
        self._polish, self._seed = polish, whole_number("seed", seed, 0)
        self._mask = None if mask is None else as_array("mask", mask, missing="0")
        self._backend = backend = select_backend(device, mask)
        self._where: dict[str, Any] = {"device": backend, "threads": threads}
        self._detector = {"root_sift": True, **detector}
        self._polisher = Polisher(model if polish else "affine", self._mask, backend)
        self._cuda_fitter = cuda_fitting.CudaFitter(model, self._threshold, self._seed)
        self._plan: SiftPlan | None = None

    @property
    def device(self) -> Backend:
        """The back end that was chosen: ``"gpu"`` or ``"cpu"``."""
        return self._backend

    def views(self, frames: ArrayLike | Array) -> list[View]:
        """Find the keypoints of a stack of frames, so that `register` can use them many times."""
        stack = as_array("frames", frames)
        shape, dtype = stack.shape[1:], checks.real_dtype(stack.dtype)
        if self._plan is None or (shape, dtype) != (self._plan.shape, self._plan.dtype):
            self.close()
            self._plan = SiftPlan(shape, dtype, **self._detector, **self._where)
        found = self._plan.keypoints_batch(stack, self._mask)
        return [View(stack[k], points, self._polisher) for k, points in enumerate(found)]

    def register(self, reference: _Image, image: _Image) -> Registration:
        """The transform from `reference` to `image`, each an image or one of `views`."""
        return self.register_batch([(reference, image)])[0]

    def register_batch(self, pairs: Iterable[tuple[_Image, _Image]]) -> list[Registration]:
        """What `register` gives for each (reference, image), however the pairs are batched.

        A GPU takes up to 256 pairs at once. Given `views` of CuPy frames, the host then waits once
        for all the fits and once for all the polishing. Only a pair with few inliers is fetched,
        to try the pattern of its spots.
        """
        at_once = _GPU_PAIRS_AT_ONCE if self._backend == "gpu" else 1
        views = ((self._view(reference), self._view(image)) for reference, image in pairs)
        found: list[Registration] = []
        while batch := list(islice(views, at_once)):
            found += self._register(batch)
        return found

    def fit(self, reference: View, image: View) -> Fit:
        """The fit that `register` starts from, with its pairs of points."""
        (summary,), fetch = self._keypoint_fits([(reference, image)])
        if self._is_convincing(summary):
            return fetch(0)
        return self._best(fetch(0), self._pattern_fits(reference, image))

    def close(self) -> None:
        """Release the detector's buffers. A later call allocates them again."""
        if self._plan is not None:
            self._plan.close()

    def _register(self, pairs: Sequence[tuple[View, View]]) -> list[Registration]:
        fits = self._fits(pairs)
        trusted = [k for k, fit in enumerate(fits) if fit.inliers >= self._min_inliers]
        polished: dict[int, Floats | None] = {}
        if self._polish:
            tasks = [_polish_task(*pairs[k], fits[k]) for k in trusted]
            polished = dict(zip(trusted, self._polisher.refine(tasks), strict=True))
        return [self._judged(fit, pairs[k][1], polished.get(k)) for k, fit in enumerate(fits)]

    def _judged(self, fit: FitSummary, image: View, polished: Floats | None) -> Registration:
        figures = (fit.matches, fit.inliers, fit.rms)
        if fit.inliers >= self._min_inliers:
            matrix = fit.matrix if polished is None else polished
            return Registration(matrix, AlignStatus.OK, *figures, polished=polished is not None)
        has_features = self._has_features(image)
        status = AlignStatus.TOO_FEW_INLIERS if has_features else AlignStatus.NO_FEATURES
        return Registration(np.eye(3), status, *figures, polished=False)

    def _fits(self, pairs: Sequence[tuple[View, View]]) -> list[FitSummary]:
        summaries, fetch = self._keypoint_fits(pairs)
        for k, pair in enumerate(pairs):
            if not self._is_convincing(summaries[k]):
                summaries[k] = FitSummary.of(self._best(fetch(k), self._pattern_fits(*pair)))
        return summaries

    def _keypoint_fits(
        self, pairs: Sequence[tuple[View, View]]
    ) -> tuple[list[FitSummary], Callable[[int], Fit]]:
        """The summary of each pair's fit, and a way to fetch any one with its points."""
        if self._backend == "cpu":
            fits = [self._fit_on_cpu(*pair) for pair in pairs]
            return list(map(FitSummary.of, fits)), fits.__getitem__
        sets = [(reference.points, image.points) for reference, image in pairs]
        batch = self._cuda_fitter.fit(cuda_matching.match_places(sets, self._ratio))
        return list(batch.summaries), batch.fetch

    def _fit_on_cpu(self, reference: View, image: View) -> Fit:
        pairs = match(reference.points, image.points, self._ratio, mutual=True, **self._where).pairs
        source, target = reference.positions[pairs[:, 0]], image.positions[pairs[:, 1]]
        # A place with several angles counts once.
        once = np.sort(np.unique(source @ [1, 1j], return_index=True)[1])
        how: dict[str, Any] = {"threshold": self._threshold, "seed": self._seed}
        return fit_transform(source[once], target[once], self._model, **how)

    def _is_convincing(self, fit: FitSummary) -> bool:
        return fit.inliers >= max(_CONVINCING_INLIERS, self._min_inliers)

    def _view(self, image: _Image) -> View:
        return image if isinstance(image, View) else self.views(as_array("image", image)[None])[0]

    def _has_features(self, view: View) -> bool:
        """Whether an image has enough keypoints or spots to be registered at all."""
        return (
            len(view.points) >= self._min_inliers
            or max(map(len, view.landmarks)) >= self._min_inliers
        )

    def _pattern_fits(self, ours: View, theirs: View) -> list[Fit]:
        from gpukernels.sift.spots import fit_pattern

        sets = zip(ours.landmarks, theirs.landmarks, strict=True)
        return [fit for both in sets if (fit := fit_pattern(*both, self._model)) is not None]

    def _best(self, fit: Fit, patterns: list[Fit]) -> Fit:
        """A pattern may be dust that stays put, so it can only sharpen a trusted fit."""
        patterns = [each for each in patterns if each.inliers.sum() >= self._min_inliers]
        if fit.inliers.sum() >= self._min_inliers:
            places = transform_points(fit.matrix, fit.source[fit.inliers])

            def is_sharper(pattern: Fit) -> bool:
                gaps = transform_points(pattern.matrix, fit.source[fit.inliers]) - places
                agrees = bool(np.abs(gaps).max() < self._threshold)
                return agrees and 2 * _standard_error(pattern) < _standard_error(fit)

            patterns = list(filter(is_sharper, patterns))
        return min(patterns, key=_standard_error, default=fit)


def aligner_memory(settings: Settings, polish: bool = True) -> Needs:
    """What an `Aligner` needs besides its plan, by purpose: on the host, and on any GPU.

    That is to register `batch_size` views at once, to one reference or each to the one before.
    """
    pixels, n_pairs = settings.shape[0] * settings.shape[1], settings.batch_size
    keypoints = (n_pairs + _FURTHER_KEYPOINT_SETS) * keypoint_bytes(settings)
    host = {"matching": keypoints + _FITTING_BYTES, "spots": _SPOT_BYTES_PER_PIXEL * pixels}
    per_set = keypoint_bytes(settings) // KEYPOINT.itemsize
    views = (n_pairs + 1) * keypoint_bytes(settings)
    gpu = {
        "matching": views + cuda_matching.memory_needed(n_pairs, per_set),
        "fitting": cuda_fitting.memory_needed(n_pairs, per_set),
    }
    if polish:
        host["polishing"] = _POLISH_BYTES_PER_PIXEL * pixels
        gpu["polishing"] = cuda_polishing.memory_needed(settings.shape, settings.dtype, n_pairs)
    else:  # Each view may keep the plane that its spots were sought in.
        preparing = cuda_polishing.memory_needed(settings.shape, settings.dtype, 0)
        gpu["spots"] = preparing + n_pairs * np.dtype(np.float32).itemsize * pixels
    return Needs(host, gpu)


def _polish_task(reference: View, image: View, fit: FitSummary) -> PolishTask:
    # A polish that strays far beyond the fit's own error has been misled.
    leash = max(_LEAST_LEASH_PIXELS, _LEASH_ERRORS * fit.standard_error)
    return PolishTask(reference.plane, image.plane, fit.matrix, leash)


def _standard_error(fit: Fit) -> float:
    return FitSummary.of(fit).standard_error
