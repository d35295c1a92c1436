"""Align a stack: register every frame, settle the matrices, and warp."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.readers.interpreting import with_nan
from gpuflow.io.source import Source
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.alignment.detection import Detection, open_image, open_stack
from gpuflow.jobs.alignment.registering import BridgeJob, Method, RegisterJob, read_registrations
from gpuflow.jobs.alignment.warping import WarpJob, matrix_outputs
from gpuflow.runtime import Job, Output, Plan, Stages, Workflow, flag_attributes, run
from gpukernels.sift import AlignStatus, Registration, checks
from gpukernels.sift.chaining import Pair, follow_chain
from gpukernels.sift.fitting import Model

if TYPE_CHECKING:
    import xarray as xr

# Undoubled, a smaller frame often has too few keypoints.
_PIXELS_WITHOUT_UPSAMPLING = 256 * 256
_FRAMES_NAMED = 5


def align_stack(
    source: SourceLike,
    out: PathLike,
    *,
    model: Model = "rigid",
    reference: "int | str | SourceLike" = 0,
    polish: bool = False,
    warp: bool = True,
    fill: float = 0,
    margin: int = 0,
    mask: SourceLike | None = None,
    upsample: bool | None = None,
    root_sift: bool = True,
    max_keypoints: int | None = 4000,
    value_range: tuple[float, float] | None = None,
    contrast_threshold: float = 0.04,
    edge_threshold: float = 10.0,
    ratio: float = 0.8,
    threshold: float = 3.0,
    min_inliers: int = 6,
    seed: int = 0,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Find how each frame has moved, at any rotation and to a fraction of a pixel, and undo it.

    A frame that cannot be registered is flagged, keeps the matrix of the last good frame, and is
    no other frame's reference.

    Parameters
    ----------
    source
        Grey or RGB frames of any real dtype: anything that `open_frames` reads.
    out
        Where the result goes.
    model
        ``"translation"``, ``"rigid"``, ``"similarity"``, ``"affine"`` or ``"homography"``.
    reference
        A frame's number, an image or its path, or ``"previous"``. That last follows a scene that
        changes, but its errors add up.
    polish
        Refine each fit on the intensities, for about ten times the accuracy.
    warp
        False finds the transforms only.
    fill, margin
        The value of pixels that fall outside their frame, and pixels to add on every side.
    mask
        An image, or its path, that is non-zero for the pixels to use. Leave out what does not move
        with the scene, such as a scale bar.
    upsample
        By default, only frames of under 256 x 256 pixels are doubled.
    root_sift, max_keypoints, value_range, contrast_threshold, edge_threshold
        As in `gpukernels.sift.SiftPlan`.
    ratio, threshold, min_inliers, seed
        As in `gpukernels.sift.Aligner`.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``aligned`` (frame, row, col) in the source's dtype, ``matrix`` (frame, 3, 3), and for each
        frame ``status``, ``matches``, ``inliers``, ``rms``, ``polished``, ``reference``,
        ``shift_x``, ``shift_y`` and ``rotation``. With ``dry_run=True``, the `Plan`.
    """
    source, running = opened(source, options)
    stack = open_stack(source)
    is_small = prod(stack.shape[1:3]) < _PIXELS_WITHOUT_UPSAMPLING
    detection = Detection(
        with_nan(stack),
        mask,
        upsample=is_small if upsample is None else upsample,
        root_sift=root_sift,
        max_keypoints=max_keypoints,
        value_range=value_range,
        contrast_threshold=contrast_threshold,
        edge_threshold=edge_threshold,
    )
    fitting = {"ratio": ratio, "threshold": threshold, "min_inliers": min_inliers, "seed": seed}
    method = Method(detection, model=model, polish=bool(polish), **fitting)
    others = dict(detection.sources)
    if isinstance(reference, int | np.integer):
        chosen: int | str = _frame_number(int(reference), stack)
    elif isinstance(reference, str) and reference == "previous":
        chosen = reference
    else:
        chosen, others["reference"] = "image", open_image("reference", reference, stack)
    warping = WarpJob(stack, None, fill, margin) if warp else None
    workflow = AlignWorkflow(stack, method, chosen, others, warping)
    if not options.get("dry_run"):
        workflow.reference_image()  # A blank one is refused before anything is written.
    return run(workflow, out, **running)


class AlignWorkflow(Workflow):
    """Warping waits for all registrations, since a failed frame takes an earlier one's matrix.

    Parameters
    ----------
    reference
        A frame's number, ``"previous"``, or ``"image"`` for the one among `others`.
    warping
        How to warp, as a job that has no matrices yet. None finds the transforms only.
    """

    name = "align"

    def __init__(
        self,
        source: Source,
        method: Method,
        reference: int | str,
        others: Mapping[str, Source],
        warping: WarpJob | None,
    ) -> None:
        self.source, self._method, self._others = source, method, others
        self._reference, self._warping = reference, warping
        self._seen = with_nan(source)  # The detector leaves out what is not finite.

    def parameters(self) -> dict[str, Any]:
        parameters = {"reference": self._reference, **self._method.parameters(), "warp": False}
        if self._seen is not self.source:
            parameters["invalid_samples"] = "left out"
        if self._warping:
            parameters |= {"warp": True, "fill": self._warping.fill, "margin": self._warping.margin}
        return parameters

    def other_sources(self) -> Mapping[str, Source]:
        return self._others

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """No pixel is read for this. Bridges need no more memory than the first pass."""
        unread = None if self._reference == "previous" else np.empty(0)
        register = RegisterJob(self._seen, self._method, unread)
        return [register, self._warping] if self._warping else [register]

    def conduct(self, stages: Stages) -> None:
        found, references = self._register(stages)
        columns = {
            name: np.array([getattr(each, name) for each in found]) for name in Registration._fields
        }
        matrices = _holding_last_good(columns["matrix"], columns["status"] == AlignStatus.OK)
        if self._warping:
            stages.compute(WarpJob(self.source, matrices, self._warping.fill, self._warping.margin))
        else:
            stages.store(*matrix_outputs(matrices))
        stages.store(*_quality(columns, references), *_drift(matrices, self.source.shape[1:3]))
        self._report(stages, columns)

    def reference_image(self) -> NDArray[Any] | None:
        """Read what all frames are registered to, unless that is the previous frame."""
        if isinstance(self._reference, int):
            name, image = f"Frame {self._reference}", self._seen.frame(self._reference)
        elif "reference" in self._others:
            name, image = "The reference image", with_nan(self._others["reference"]).frame()
        else:
            return None
        with as_input_errors():
            checks.image_shape(image.shape)
        values = image[np.isfinite(image)]
        if not len(values) or values.min() == values.max():
            raise InputError(
                f"{name} is blank, so nothing can be aligned to it; choose another reference, "
                "or 'previous'."
            )
        return image

    def _register(self, stages: Stages) -> tuple[list[Registration], list[int]]:
        """Each frame's registration, and the frame that it was matched with."""

        def bridge(pairs: list[Pair]) -> list[Registration]:
            return read_registrations(stages.scratch(BridgeJob(self._seen, self._method, pairs)))

        register = RegisterJob(self._seen, self._method, self.reference_image())
        found = read_registrations(stages.scratch(register))
        if self._reference == "previous":
            return follow_chain(found, bridge)
        if isinstance(self._reference, int):
            found[self._reference] = found[self._reference]._replace(matrix=np.eye(3))
            return found, [self._reference] * len(found)
        return found, [-1] * len(found)

    def _report(self, stages: Stages, columns: Mapping[str, NDArray[Any]]) -> None:
        good = columns["status"] == AlignStatus.OK
        stages.summarise(frames_aligned=int(good.sum()), frames_flagged=int((~good).sum()))
        if good.any():
            stages.summarise(
                median_inliers=float(np.median(columns["inliers"][good])),
                median_rms_pixels=round(float(np.median(columns["rms"][good])), 4),
            )
        if not good.all():
            stages.warn(
                f"{_some_frames(~good)} could not be registered and kept the last good matrix; "
                "see status, and if they are not blank try upsampling or another reference."
            )
        # A chain's origin is not registered to anything.
        unsettled = good & ~columns["polished"] & (columns["matches"] > 0)
        if self._method.polishes and unsettled.any():
            stages.warn(
                f"{_some_frames(unsettled)} kept the feature fit: the polish did not settle."
            )


def _frame_number(number: int, stack: Source) -> int:
    if not -stack.shape[0] <= number < stack.shape[0]:
        raise InputError(
            f"There is no frame {number} to be the reference; give a number from 0 to "
            f"{stack.shape[0] - 1}, an image or 'previous'."
        )
    return number % stack.shape[0]


def _holding_last_good(matrices: NDArray[Any], good: NDArray[np.bool_]) -> NDArray[Any]:
    """Frames before the first good one get the identity."""
    latest = np.maximum.accumulate(np.where(good, np.arange(len(good)), -1))
    return np.asarray(np.concatenate([matrices, [np.eye(3)]])[latest])


def _some_frames(chosen: NDArray[np.bool_]) -> str:
    frames = np.flatnonzero(chosen)
    named = ", ".join(map(str, frames[:_FRAMES_NAMED]))
    if len(frames) > _FRAMES_NAMED:
        named += ", ..."
    return f"{len(frames):,} of {len(chosen):,} frames ({named})"


def _per_frame(name: str, values: Any, dtype: str, meaning: str, **attrs: Any) -> Output:
    return Output.of(name, ("frame",), np.asarray(values, dtype), long_name=meaning, **attrs)


def _quality(columns: Mapping[str, NDArray[Any]], references: Sequence[int]) -> list[Output]:
    return [
        _per_frame("status", columns["status"], "u1", "outcome", **flag_attributes(AlignStatus)),
        _per_frame("matches", columns["matches"], "i4", "pairs of points"),
        _per_frame("inliers", columns["inliers"], "i4", "pairs that agree with the fit"),
        _per_frame("rms", columns["rms"], "f8", "distance of inliers from the fit", units="pixel"),
        _per_frame("polished", columns["polished"], "?", "refined on the intensities"),
        _per_frame("reference", references, "i8", "the frame matched with, or -1 for an image"),
    ]


def _drift(matrices: NDArray[Any], sides: tuple[int, ...]) -> list[Output]:
    centre = np.array([(sides[1] - 1) / 2, (sides[0] - 1) / 2, 1])
    x, y, w = (matrices @ centre).T
    (xx, xy), (yx, yy) = matrices[:, :2, :2].transpose(1, 2, 0)
    degrees = np.degrees(np.arctan2(yx - xy, xx + yy))
    return [
        _per_frame("shift_x", x / w - centre[0], "f8", "motion of the centre in x", units="pixel"),
        _per_frame("shift_y", y / w - centre[1], "f8", "motion of the centre in y", units="pixel"),
        _per_frame("rotation", degrees, "f8", "turn from +x towards +y", units="degree"),
    ]
