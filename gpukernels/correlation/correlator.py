"""From two images to a checked transform: search, refine and score, with keypoints at need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import comb, log, pi, prod
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import (
    optional_whole_number,
    real_array,
    real_number,
    require_choice,
    whole_number,
)
from gpukernels._closing import Closing
from gpukernels.correlation.engine import LIKENESS, RIVAL, Planes, engine_for
from gpukernels.correlation.geometry import (
    DIRECTIONS,
    KEPT_ANGLES,
    SMALLEST_PATCH,
    Floats,
    Geometry,
    Model,
)
from gpukernels.correlation.links import Links, unmoved
from gpukernels.correlation.verdict import NOTABLE_RIVAL, judged, within_bounds
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.device.threads import thread_count
from gpukernels.device.transfers import to_device
from gpukernels.sift import Aligner, AlignStatus, Registration, View

Method: TypeAlias = Literal["auto", "features", "intensity"]
METHODS = ("auto", "features", "intensity")

#: With this likeness, no other start could do much better.
BEYOND_DOUBT = 0.85
_CLEAR_SCORE = 9.0
# A symmetric sample fits as well when turned, so a later start must be better by a margin.
_MARGIN = 1.1
_SMALL_SIDE, _SMALL_LIKENESS, _SMALL_RIVAL = 64, 0.5, 0.9
_CHANCE_FITS, _CHANCE_PIXELS = 1e-3, 3.0
# Of a frame: its levels, plain and twice smoothed. Of a pair at work: the planes of a step.
_KEPT_BYTES_PER_PIXEL, _WORKING_BYTES_PER_PIXEL = 16, 24
# For each sample of the scored FFT, and of the searched one at each angle that is kept.
_KEPT_BYTES_PER_SCORED, _WORKING_BYTES_PER_SCORED, _BYTES_PER_SEARCHED = 14, 36, 4


@dataclass(eq=False)
class Image:
    """One frame of a stack, and its keypoints once they have been needed."""

    stack: Array
    index: int = 0
    view: View | None = None


class Batch(NamedTuple):
    """Frames that are ready to be registered. Their pixels must not change meanwhile."""

    images: Sequence[Image]
    planes: Planes

    def take(self, indices: Sequence[int]) -> "Batch":
        """Some of them, in this order."""
        return Batch([self.images[k] for k in indices], self.planes.take(indices))

    def joined(self, later: "Batch") -> "Batch":
        """These, and then those."""
        return Batch([*self.images, *later.images], self.planes.joined(later.planes))

    def last(self) -> "Batch":
        """The last frame, with its own copy of the pixels."""
        (image,), planes = self.take([len(self.images) - 1])
        stack = image.stack[image.index : image.index + 1].copy()
        if image.view is not None:
            image.view.image = stack[0]
        return Batch([Image(stack, 0, image.view)], planes)


def checked_geometry(
    shape: Sequence[int],
    model: Model = "rigid",
    max_shift: float | None = None,
    max_rotation: float | None = None,
    patch: int | None = None,
) -> Geometry:
    """Refuse options that `Correlator` cannot take."""
    require_choice("model", model, DIRECTIONS)
    if len(shape) not in (2, 3) or tuple(shape[2:]) not in ((), (1,), (3,), (4,)):
        raise ValueError(f"Frames must be (rows, cols), or for RGB (rows, cols, 3), not {shape}.")
    least = 1 if patch is None else 2
    rows, cols = (whole_number("Each side of a frame", side, least) for side in shape[:2])
    return Geometry(
        (rows, cols),
        model,
        None if max_shift is None else real_number("max_shift", max_shift, 0),
        None if max_rotation is None else real_number("max_rotation", max_rotation, 0, 180),
        optional_whole_number("patch", patch, SMALLEST_PATCH),
    )


class Correlator(Closing):
    """Finds the transforms between frames by their intensities, and checks them.

    Parameters
    ----------
    shape
        Of a frame: (rows, cols), or with RGB last.
    model
        ``"translation"``, ``"rigid"``, ``"similarity"``, ``"affine"`` or ``"homography"``.
    method
        ``"intensity"`` searches by FFT and refines. ``"auto"`` also starts from keypoints where
        that gives no clear answer, and so finds any rotation. ``"features"`` only scores their fit.
    max_shift, max_rotation
        Bounds in pixels along each axis, and in degrees. By default the FFT search covers half the
        side and 5 degrees, and keypoints have no bound.
    patch
        Also find a field of shifts, at nodes half as many pixels apart.
    mask
        Non-zero for the pixels to use, in every frame. Those that are not finite are left out too.
    aligner
        Fits the keypoints. By default, a `gpukernels.sift.Aligner` of this model and mask.
    device, threads
        As for `gpukernels.sift.SiftPlan`.

    Examples
    --------
    >>> from scipy.ndimage import gaussian_filter
    >>> scene = gaussian_filter(np.random.default_rng(0).random((100, 100)), 2)
    >>> correlator = Correlator((95, 97), "translation")
    >>> (found,) = correlator.register(scene[None, 5:, 3:], scene[None, :-5, :-3])
    >>> int(found["status"]), found["matrix"][:2, 2].round(2)
    (0, array([3., 5.]))
    """

    def __init__(
        self,
        shape: Sequence[int],
        model: Model = "rigid",
        *,
        method: Method = "auto",
        max_shift: float | None = None,
        max_rotation: float | None = None,
        patch: int | None = None,
        mask: ArrayLike | Array | None = None,
        aligner: Aligner | None = None,
        device: Device = "auto",
        threads: int | None = None,
    ) -> None:
        require_choice("method", method, METHODS)
        self.geometry = checked_geometry(shape, model, max_shift, max_rotation, patch)
        self.method, self.threads = method, thread_count(threads)
        self.device: Backend = select_backend(device, mask)
        #: True if whatever moves over a still scene is known to be small, and so no rival.
        self.is_scene_still = False
        #: What is taken off every frame. It is NaN where they are masked.
        self.ground: HostArray | None = None
        if mask is not None:
            usable = to_host(real_array("mask", mask, missing="0")) != 0
            if usable.shape != self.geometry.shape:
                raise ValueError(
                    f"mask must have a frame's shape {self.geometry.shape}, not {usable.shape}."
                )
            self.ground = np.where(usable, np.float32(0), np.float32(np.nan))
        where: dict[str, Any] = {"device": self.device, "threads": threads}
        self._aligner = aligner or Aligner(model, mask=mask, **where)
        self._engine = engine_for(self.device, self.geometry, self.threads)

    def take_off(self, pattern: HostArray) -> None:
        """Subtract a (rows, cols) pattern from the frames that are prepared from now on."""
        self.ground = np.asarray(pattern if self.ground is None else self.ground + pattern, "f4")

    def stop_turning(self) -> None:
        """Find only shifts from now on, and by intensity."""
        self.geometry, self.method = replace(self.geometry, model="translation"), "intensity"
        self._engine = engine_for(self.device, self.geometry, self.threads)

    def start_coarser(self) -> None:
        """From now on, let fits end at a level coarser than the search's."""
        self.geometry = replace(self.geometry, is_smooth=True)
        self._engine = engine_for(self.device, self.geometry, self.threads)

    def prepare(self, frames: ArrayLike | Array, *, is_template: bool = False) -> Batch:
        """Make a stack ready, so that `register` can use it many times.

        A template has moved against the camera, so neither mask nor pattern applies to it.
        """
        stack = real_array("frames", frames)
        if checked_geometry(stack.shape[1:]).shape != self.geometry.shape:
            raise ValueError(
                f"Frames must have {self.geometry.shape} pixels, not {stack.shape[1:3]}."
            )
        if self.device == "gpu":  # The detector reads the same copy.
            stack = to_device(stack)
        planes = self._engine.prepare(stack, None if is_template else self.ground)
        return Batch([Image(stack, k) for k in range(len(stack))], planes)

    def register(
        self,
        references: Batch | ArrayLike | Array,
        frames: Batch | ArrayLike | Array,
        *,
        clear_likeness: float = BEYOND_DOUBT,
        bend: bool = True,
    ) -> Links:
        """Register a stack of frames to a stack of one reference, or of one for each.

        Parameters
        ----------
        clear_likeness
            A match that is less alike is tried from keypoints too. Lower it for noisy frames.
        bend
            False leaves the fields at 0.

        Returns
        -------
        numpy.ndarray
            A record for each frame. ``matrix`` and ``field`` take p of the reference to
            ``matrix @ (p + field(p))`` in the frame, and hold only if ``status`` is 0. ``score``
            says how far the answer stands out among all shifts, and ``likeness`` is the
            correlation there. ``rival`` is the height of any other peak beyond noise, as a share of
            the answer's. ``matches``, ``inliers`` and ``rms`` are those of the keypoints, if
            they gave the start, and ``polished`` says whether the intensities refined it.
        """
        ours, theirs = (
            b if isinstance(b, Batch) else self.prepare(b) for b in (references, frames)
        )
        if len(ours.images) not in (1, len(theirs.images)):
            raise ValueError(
                f"Give one reference, or one for each of the {len(theirs.images)} frames, "
                f"not {len(ours.images)}."
            )
        if self.method == "features":
            links = self._by_keypoints(ours, theirs)
        else:
            links = self._by_intensity(ours, theirs, clear_likeness)
        if bend:
            self.bend(ours, theirs, links)
        return links

    def search(self, references: Batch, frames: Batch, *, thorough: bool = False) -> Links:
        """Like `register`, by intensity alone, with one try and no bend."""
        level = self.geometry.score_levels[0] if thorough else self.geometry.search_level
        starts = self._engine.search(references.planes, frames.planes, level)
        return self.refine(references, frames, starts)

    def refine(self, references: Batch, frames: Batch, starts: Array) -> Links:
        """Like `register`, from matrices that are nearly right, and with no bend."""
        return self._refined(references, frames, starts)[0]

    def bend(self, references: Batch, frames: Batch, links: Links) -> None:
        """Fill in the fields of the links that hold, if there is a patch."""
        good = np.flatnonzero(links["status"] == AlignStatus.OK).tolist()
        if self.geometry.patch and good:
            ours, theirs = _pairs(references, frames, good)
            fields = self._engine.bend(ours.planes, theirs.planes, links["matrix"][good])
            links["field"][good] = to_host(fields)

    def close(self) -> None:
        """Release the detector's buffers. A later call allocates them again."""
        self._aligner.close()

    def _by_intensity(self, references: Batch, frames: Batch, clear_likeness: float) -> Links:
        """Each further start is tried only for the frames that are still in doubt."""
        links = self.search(references, frames)
        unmatched = np.flatnonzero(links["status"] == AlignStatus.NO_MATCH).tolist()
        if self.geometry.score_levels[0] < self.geometry.search_level and unmatched:
            others = self.search(*_pairs(references, frames, unmatched), thorough=True)
            links[unmatched] = _better(links[unmatched], others)
        # One bright thing that moves by itself can outweigh a still scene in the search.
        if torn := np.flatnonzero(links["status"] == AlignStatus.AMBIGUOUS).tolist():
            still = unmoved(self.geometry, len(torn))["matrix"].copy()
            links[torn] = _better(
                links[torn], self.refine(*_pairs(references, frames, torn), still)
            )
        is_clear = (links["score"] >= _CLEAR_SCORE) & (links["likeness"] >= clear_likeness)
        is_clear &= (links["status"] == AlignStatus.OK) & (links["rival"] < NOTABLE_RIVAL)
        doubtful = np.flatnonzero(~is_clear & (links["status"] != AlignStatus.NO_FEATURES)).tolist()
        if self.method == "auto" and doubtful:
            others = self._by_keypoints(*_pairs(references, frames, doubtful))
            links[doubtful] = _better(links[doubtful], others)
        return links

    def _refined(self, references: Batch, frames: Batch, starts: Array) -> tuple[Links, Floats]:
        matrices = self._engine.refine(references.planes, frames.planes, starts)
        links, figures = self._scored(references, frames, matrices)
        links["polished"] = links["status"] == AlignStatus.OK
        return links, figures

    def _scored(self, references: Batch, frames: Batch, matrices: Array) -> tuple[Links, Floats]:
        figures = to_host(self._engine.score(references.planes, frames.planes, matrices))
        blank = to_host(frames.planes.blank)
        links = judged(self.geometry, to_host(matrices), figures, blank, self.is_scene_still)
        return links, figures

    def _by_keypoints(self, references: Batch, frames: Batch) -> Links:
        fits = self._keypoint_fits(references.images, frames.images)
        links = unmoved(self.geometry, len(fits))
        links["status"] = [fit.status for fit in fits]
        fitted = np.flatnonzero(links["status"] == AlignStatus.OK).tolist()
        if fitted:
            finish = self._scored if self.method == "features" else self._refined
            starts = np.array([fits[k].matrix for k in fitted])
            links[fitted], figures = finish(*_pairs(references, frames, fitted), starts)
            for k, finest in zip(fitted, figures[:, 0], strict=True):
                if self._is_small_but_sure(links[k : k + 1], fits[k], finest):
                    links["status"][k], links["polished"][k] = 0, self.method != "features"
        for name in ("matches", "inliers", "rms"):
            links[name] = [getattr(fit, name) for fit in fits]
        if self.method == "features":
            links["polished"] = [fit.polished for fit in fits]
        return links

    def _keypoint_fits(self, ours: Sequence[Image], theirs: Sequence[Image]) -> list[Registration]:
        """The only use of keypoints. `ours` has one image, or one for each of `theirs`."""
        for side in (theirs, ours):
            unseen = [image for image in dict.fromkeys(side) if image.view is None]
            # Frames that lie side by side in one stack go to the detector together.
            runs = groupby(enumerate(unseen), lambda at: (id(at[1].stack), at[1].index - at[0]))
            for _, run in runs:
                images = [image for _, image in run]
                views = self._aligner.views(images[0].stack[images[0].index : images[-1].index + 1])
                for image, view in zip(images, views, strict=True):
                    image.view = view
        pairs = ((ours[k % len(ours)].view, image.view) for k, image in enumerate(theirs))
        return self._aligner.register_batch(pairs)

    def _is_small_but_sure(self, link: Links, fit: Registration, figures: Floats) -> bool:
        """A small frame cannot score high, so its inliers are held against chance instead."""
        if min(self.geometry.shape) >= _SMALL_SIDE or link["status"][0] != AlignStatus.NO_MATCH:
            return False
        if figures[LIKENESS] < _SMALL_LIKENESS or figures[RIVAL] >= _SMALL_RIVAL:
            return False
        free = len(DIRECTIONS[self.geometry.model]) / 2
        by_luck = min(pi * _CHANCE_PIXELS**2 / prod(self.geometry.shape), 1)
        ways = comb(fit.matches, fit.inliers) * comb(fit.inliers, int(free))
        is_beyond_chance = log(ways) + (fit.inliers - free) * log(by_luck) < log(_CHANCE_FITS)
        return is_beyond_chance and bool(within_bounds(self.geometry, link["matrix"])[0])


def correlator_memory(geometry: Geometry, n_frames: int, threads: int) -> int:
    """What a `Correlator` on the CPU needs besides its aligner, for `n_frames` with references."""
    pixels, level = prod(geometry.shape), geometry.score_levels[0]
    scored = prod(geometry.padded_shape(level))
    searched = prod(geometry.padded_shape(geometry.search_level, geometry.max_shift))
    angles = min(len(geometry.turns(geometry.search_level)), KEPT_ANGLES)
    kept = _KEPT_BYTES_PER_PIXEL * pixels + _KEPT_BYTES_PER_SCORED * scored
    kept += _BYTES_PER_SEARCHED * searched * (angles + 1)
    widest = max(scored, prod(geometry.padded_shape(level, geometry.max_shift)))
    working = _WORKING_BYTES_PER_PIXEL * pixels + _WORKING_BYTES_PER_SCORED * widest
    return n_frames * kept + min(threads, n_frames) * working


def _pairs(references: Batch, frames: Batch, indices: Sequence[int]) -> tuple[Batch, Batch]:
    ours = references if len(references.images) == 1 else references.take(indices)
    return ours, frames.take(indices)


def _better(links: Links, others: Links) -> Links:
    """A link that holds comes first, and then the greater likeness or score."""
    held, holds = links["status"] == AlignStatus.OK, others["status"] == AlignStatus.OK
    is_higher = _MARGIN * (1 - others["likeness"]) < 1 - links["likeness"]
    is_higher |= (others["score"] > _MARGIN * links["score"]) & (others["rival"] <= links["rival"])
    return np.where((holds & ~held) | (is_higher & (holds | ~held)), others, links)
