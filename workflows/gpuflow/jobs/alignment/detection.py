"""What the jobs that run the detector share: its options, its memory and its extra inputs."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.readers.interpreting import require_one_channel
from gpuflow.io.source import Source
from gpuflow.jobs._digest import digest
from gpuflow.runtime import Memory, Setting, step_length
from gpuflow.runtime.api.frames import frames_worth_a_file
from gpukernels.sift.plan import checked_settings, keypoint_bytes, memory_needed
from gpukernels.sift.scale_space import Settings

_PIXELS_PER_STEP = 1 << 24
_MOST_FRAMES_PER_STEP = 256
_GPU_BATCH_BYTES = 1 << 30
_SECONDS_PER_PIXEL = 40e-9
# As it arrives at a worker, and unpickled.
_COPIES_OF_THE_MASK = 2


class Detection:
    """The detector's checked options for one source, and its mask.

    Attributes
    ----------
    options
        For `SiftPlan`, and as JSON data for a job's parameters.
    sources
        The mask's, if there is one.
    """

    def __init__(self, source: Source, mask: SourceLike | None, **options: Any) -> None:
        require_one_channel(source, or_colour=True)
        with as_input_errors():
            self._settings = checked_settings(source.shape[1:], source.dtype, **options)
        self.frame_shape = source.shape[1:]
        self.options = {name: getattr(self._settings, name) for name in options}
        self.sources = {} if mask is None else {"mask": open_image("mask", mask, source)}
        self.mask = None if mask is None else _usable_pixels(self.sources["mask"])
        self._step_frames = detection_step(source)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sources": {}}  # Workers need only the mask's values.

    def parameters(self) -> dict[str, Any]:
        """All that decides the keypoints of a frame."""
        return {**self.options, "mask": digest(self.mask)}

    def seconds_per_frame(self) -> float:
        """Roughly, on one core."""
        return _SECONDS_PER_PIXEL * prod(self._settings.shape[:2]) * self._settings.zoom**2

    def batch_size(self, setting: Setting) -> int:
        """Frames to give the plan at a time."""
        if setting.backend == "cpu":
            return 1
        each = memory_needed(self._settings, "gpu", 1).total
        fitting = int(setting.gpu_share * _GPU_BATCH_BYTES / each)
        return max(1, min(fitting, setting.batch_steps * self._step_frames))

    def plan_options(self, setting: Setting) -> dict[str, Any]:
        """The keywords of `SiftPlan` in a task."""
        where = {"device": setting.backend, "threads": setting.threads}
        return {**self.options, **where, "batch_size": self.batch_size(setting)}

    def keypoint_bytes(self) -> int:
        """What the keypoints of a richly textured frame take."""
        return keypoint_bytes(self._settings)

    def settings(self, setting: Setting) -> Settings:
        """Those of the plan in a task."""
        return self.settings_for(self.batch_size(setting))

    def settings_for(self, batch_size: int) -> Settings:
        """Those of a plan for so many frames at a time."""
        return replace(self._settings, batch_size=batch_size)

    def mask_memory(self) -> dict[str, int]:
        """On the host."""
        return {} if self.mask is None else {"the mask": _COPIES_OF_THE_MASK * self.mask.nbytes}

    def memory(self, setting: Setting, host: dict[str, int], gpu: dict[str, int]) -> Memory:
        """The plan's needs, on top of a job's own."""
        needed = memory_needed(self.settings(setting), setting.backend, setting.threads)
        plan = {"the detector": needed.total}
        host = host | self.mask_memory()
        return Memory(host, gpu | plan) if setting.backend == "gpu" else Memory(host | plan)


def _usable_pixels(mask: Source) -> NDArray[np.bool_]:
    usable = np.asarray(np.atleast_3d(mask.with_stored_marks().frame())[..., :3].any(axis=2))
    if not usable.any():
        raise InputError("The mask is zero everywhere; make it non-zero for the pixels to use.")
    return usable


def detection_step(source: Source) -> int:
    """Frames per step: few enough that detecting in them keeps a core for only some seconds."""
    most = min(_PIXELS_PER_STEP // prod(source.shape[1:3]), _MOST_FRAMES_PER_STEP)
    whole_chunks = min(frames_worth_a_file(source), most) // source.chunks[0] * source.chunks[0]
    return whole_chunks or step_length(source, most)


def open_stack(source: SourceLike) -> Source:
    """`open_frames`, refusing a stack with nothing in it."""
    stack = open_frames(source)
    if not stack.nbytes:
        raise InputError(f"{stack.location} holds no pixels; give a stack with at least one frame.")
    return stack


def open_image(role: str, image: SourceLike, frames: Source) -> Source:
    """One image with the rows and columns of `frames`."""
    opened = open_frames(image)
    if opened.shape[:3] != (1, *frames.shape[1:3]):
        found, wanted = (" x ".join(map(str, shape)) for shape in (opened.shape, frames.shape[1:3]))
        raise InputError(
            f"The {role} ({opened.location}) has the shape {found}; give one image of {wanted} "
            "pixels, like the frames."
        )
    return opened
