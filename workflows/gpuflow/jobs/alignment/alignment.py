"""Align a stack: survey it, register every frame, settle the matrices, and warp."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.readers.interpreting import one_channel, with_nan
from gpuflow.io.source import Source
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.alignment.checking import CheckJob, Misfits
from gpuflow.jobs.alignment.detection import Detection, open_image, open_stack
from gpuflow.jobs.alignment.registering import Fitting, RegisterJob, Surveyed, SurveyJob
from gpuflow.jobs.alignment.reporting import report
from gpuflow.jobs.alignment.settling import ChainJob, SettleJob, bend_of
from gpuflow.jobs.alignment.warping import WarpJob
from gpuflow.runtime import PENDING, Job, Plan, ResultStore, Stages, Workflow, run
from gpukernels.correlation.correlator import Method
from gpukernels.correlation.survey import Scene
from gpukernels.sift import checks
from gpukernels.sift.fitting import Model
from gpukernels.sift.resampling import Interpolation

if TYPE_CHECKING:
    import xarray as xr

# Undoubled, a smaller frame often has too few keypoints.
_PIXELS_WITHOUT_UPSAMPLING = 256 * 256
# Earlier checks passed frames that a fixed pattern held back, or that the model did not fit.
_CHECKS = 4
_REMARKS = {
    Scene.PATTERNED: "Something stays put, such as dust or a sensor's pattern, while the rest of "
    "the scene moves; the frames were aligned to what moves.",
    Scene.CRAWLING: "Something moves while the rest of the scene stays put; the frames were "
    "aligned to what stays. If that is dust or a sensor's pattern, divide it out and align again.",
    Scene.ROUND: "The sample looks the same at any angle, so only its shifts were found; "
    "--model translation asks for that.",
}


def align_stack(
    source: SourceLike,
    out: PathLike,
    *,
    model: Model = "rigid",
    reference: "int | str | SourceLike" = 0,
    method: Method = "auto",
    max_shift: float | None = None,
    max_rotation: float | None = None,
    patch: int | None = None,
    polish: bool = False,
    warp: bool = True,
    fill: float = 0,
    margin: int = 0,
    interpolation: Interpolation = "linear",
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

    Every answer is scored. A frame that cannot be registered is flagged, and keeps the matrix of
    the last good frame. One that moves in a way that `model` cannot express is flagged too, and
    keeps the nearest matrix that it can.

    Parameters
    ----------
    source
        Grey, RGB or multi-channel frames of any real dtype: anything that `open_frames` reads.
    out
        Where the result goes.
    model
        ``"translation"``, ``"rigid"``, ``"similarity"``, ``"affine"`` or ``"homography"``.
    reference
        The number of the frame that fixes the coordinates. Frames are then compared with a
        template or with their neighbours, whichever suits them. Or an image or its path, or
        ``"previous"``. That last follows a scene that changes, but its errors add up.
    method
        ``"intensity"`` correlates the pixels, and ``"features"`` fits SIFT keypoints. ``"auto"``
        correlates, and starts from keypoints where that gives no clear answer.
    max_shift, max_rotation
        Bounds in pixels along each axis, and in degrees. By default the correlation covers half
        the side and 5 degrees, and keypoints have no bound.
    patch
        Also undo bends on the scale of this many pixels, such as 64.
    polish
        Refine the fits of ``"features"`` on the intensities. The other methods always do.
    warp
        False finds the transforms only.
    fill, margin
        The value of pixels that fall outside their frame, and pixels to add on every side.
    interpolation
        ``"nearest"``, ``"linear"`` or ``"cubic"``.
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
        See `RunOptions`, and `open_frames` for headerless binary. With ``channel``, the motion is
        found on that one, and all are moved.

    Returns
    -------
    xarray.Dataset
        ``aligned`` (frame, row, col) in the source's dtype, ``matrix`` (frame, 3, 3), and for each
        frame ``status``, ``score``, ``matches``, ``inliers``, ``rms``, ``polished``, ``reference``,
        ``shift_x``, ``shift_y`` and ``rotation``. ``template`` if one was built, and ``field`` with
        a `patch`. With ``dry_run=True``, the `Plan`.
    """
    channel = options.pop("channel", None)
    source, running = opened(source, options)
    stack = open_stack(source)
    guide = stack if channel is None else one_channel(stack, channel)
    is_small = prod(stack.shape[1:3]) < _PIXELS_WITHOUT_UPSAMPLING
    detection = Detection(
        with_nan(guide),
        mask,
        upsample=is_small if upsample is None else upsample,
        root_sift=root_sift,
        max_keypoints=max_keypoints,
        value_range=value_range,
        contrast_threshold=contrast_threshold,
        edge_threshold=edge_threshold,
    )
    search = {"max_shift": max_shift, "max_rotation": max_rotation, "patch": patch}
    matching = {"ratio": ratio, "threshold": threshold, "min_inliers": min_inliers, "seed": seed}
    fitting = Fitting(detection, method, search, model=model, polish=bool(polish), **matching)
    others = dict(detection.sources)
    if isinstance(reference, int | np.integer):
        chosen: int | str = _frame_number(int(reference), stack)
    elif isinstance(reference, str) and reference == "previous":
        chosen = reference
    else:
        chosen, image = "image", open_image("reference", reference, stack)
        if channel is not None and image.shape[3:] == stack.shape[3:]:
            image = one_channel(image, channel)
        others["reference"] = image
    warping = WarpJob(stack, None, fill, margin, interpolation) if warp else None
    workflow = AlignWorkflow(stack, guide, fitting, chosen, others, warping)
    if not options.get("dry_run"):
        workflow.reference_image()  # A blank one is refused before anything is written.
    return run(workflow, out, **running)


class AlignWorkflow(Workflow):
    """Warping waits for all registrations, since a failed frame takes an earlier one's matrix.

    Parameters
    ----------
    guide
        The channel of `source` that the motion is found on, or `source` itself.
    reference
        A frame's number, ``"previous"``, or ``"image"`` for the one among `others`.
    warping
        How to warp, as a job that has no matrices yet. None finds the transforms only.
    """

    name = "align"

    def __init__(
        self,
        source: Source,
        guide: Source,
        fitting: Fitting,
        reference: int | str,
        others: Mapping[str, Source],
        warping: WarpJob | None,
    ) -> None:
        self.source, self._guide, self._fitting, self._others = source, guide, fitting, others
        self._reference, self._warping = reference, warping
        self._seen = with_nan(guide)  # What is not finite is left out.
        self._frame = reference if isinstance(reference, int) else 0
        self._may_choose = isinstance(reference, int) and fitting.method != "features"
        self._may_misfit = fitting.geometry.model != "homography" and not fitting.geometry.patch

    def parameters(self) -> dict[str, Any]:
        parameters = {"reference": self._reference, **self._fitting.parameters(), "warp": False}
        parameters["checks"] = _CHECKS
        if self._guide is not self.source:
            parameters["channel"] = self._guide.fingerprint()["channel"]
        if self._seen is not self._guide:
            parameters["invalid_samples"] = "left out"
        if self._warping:
            parameters |= {"warp": True, **self._warp_job(PENDING).parameters()}
            parameters.pop("field", None)
        return parameters

    def other_sources(self) -> Mapping[str, Source]:
        return self._others

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """No pixel is read for this. A chain needs no more memory than a template."""
        register = RegisterJob(self._seen, self._fitting, "template", None)
        jobs: list[Job] = [self._survey_job(), register]
        if self._may_misfit:
            jobs.append(CheckJob(self._seen, self._fitting, self._frame, None, None))
        return [*jobs, self._warp_job(PENDING)] if self._warping else jobs

    def conduct(self, stages: Stages) -> None:
        surveyed = Surveyed(stages.scratch(self._survey_job()))
        is_chain = surveyed.facts.is_chain or self._reference == "previous"
        templates = surveyed if self._may_choose and not is_chain else None
        against: Any = (
            "previous" if is_chain else "template" if templates else self.reference_image()
        )
        links = stages.scratch(RegisterJob(self._seen, self._fitting, against, surveyed))
        if is_chain:
            links = stages.scratch(ChainJob(self._seen, self._fitting, links, surveyed))
        origin = self._frame if isinstance(self._reference, int) else -1
        if templates and (origin := templates.load("origin")["origin"]) != self._frame:
            stages.warn(
                f"Frame {self._frame} matches no other, so frame {origin} fixes the coordinates."
            )
        if surveyed.facts.scene in _REMARKS:
            stages.warn(_REMARKS[surveyed.facts.scene])
        has_two_motions, misfits = surveyed.facts.scene == Scene.TWO_MOTIONS, None
        if self._may_misfit and not has_two_motions:
            anchor = against if self._reference == "image" else max(origin, 0)
            checking = CheckJob(self._seen, self._fitting, anchor, links, surveyed)
            misfits = Misfits.stored_in(stages.scratch(checking))
        settling = SettleJob(
            self.source,
            self._fitting.geometry,
            links,
            origin=origin,
            is_chain=is_chain,
            has_two_motions=has_two_motions,
            misfits=misfits,
            templates=templates,
        )
        result = stages.compute(settling)
        if self._warping:
            stages.compute(self._warp_job(result))
        kind = "neighbours" if is_chain else "a template" if templates else "the reference"
        stages.summarise(compared_with=kind)
        how = self._reference, self._fitting.polishes, misfits and misfits.model
        report(stages, result, self.source.shape[0], *how)

    def reference_image(self) -> NDArray[Any] | None:
        """Read the frame or image that was named. The default, 0, may give way to a later frame."""
        if "reference" in self._others:
            name, image = "The reference image", with_nan(self._others["reference"]).frame()
        elif self._reference == "previous" or (self._may_choose and self._reference == 0):
            return None
        else:
            name, image = f"Frame {self._frame}", self._seen.frame(self._frame)
        with as_input_errors():
            checks.image_shape(image.shape)
        values = image[np.isfinite(image)]
        if not len(values) or values.min() == values.max():
            raise InputError(
                f"{name} is blank, so nothing can be aligned to it; choose another reference, "
                "or 'previous'."
            )
        return image

    def _survey_job(self) -> SurveyJob:
        return SurveyJob(self._seen, self._fitting, self._frame, self._may_choose)

    def _warp_job(self, transforms: ResultStore) -> WarpJob:
        assert self._warping is not None
        how = self._warping.fill, self._warping.margin, self._warping.interpolation
        return WarpJob(self.source, transforms, *how, bend_of(self._fitting.geometry))


def _frame_number(number: int, stack: Source) -> int:
    if not -stack.shape[0] <= number < stack.shape[0]:
        raise InputError(
            f"There is no frame {number} to be the reference; give a number from 0 to "
            f"{stack.shape[0] - 1}, an image or 'previous'."
        )
    return number % stack.shape[0]
