"""What both workflows start from: frames, a rig, a camera and a floor."""

import os
from dataclasses import replace
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.lazy_files import files_behind
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.readers.interpreting import require_one_channel, with_nan
from gpuflow.io.source import Source
from gpuflow.jobs._digest import digest
from gpuflow.jobs.pose.cameras import camera_of
from gpuflow.jobs.pose.depth import Conversion
from gpuflow.jobs.pose.results import scene_outputs
from gpuflow.jobs.pose.rigs import load_rig
from gpuflow.runtime import Stages
from gpukernels.device.arrays import HostArray
from gpukernels.pose import Camera, HeightCamera, PinholeCamera, Rig
from gpukernels.pose.calibration import sample_frames
from gpukernels.pose.cameras import NO_BACKGROUND, magnitude
from gpukernels.pose.floor import estimate_floor

RigLike: TypeAlias = Rig | PathLike
FloorLike: TypeAlias = float | SourceLike | None

# Frames whose median is above this many mm cannot be heights with a floor at 0.
_LEAST_DISTANCE = 100.0
# On one core, measured: to draw one face of one pose, and to compare a drawing with a frame.
SECONDS_PER_FACE, SECONDS_PER_COMPARISON = 8e-9, 4e-7


class Scene:
    """The checked inputs. It stays in the client; jobs take what they need of it.

    Parameters
    ----------
    for_tracking
        A depth camera's own lens then serves if nothing else is given, and a pinhole camera needs
        a floor: its background, if it has one, or else one that is estimated.

    Attributes
    ----------
    floor
        Its distance in mm, ``"auto"``, ``"estimate"``, or None.
    assumed_camera
        The name of the camera whose lens was taken, if any.
    """

    def __init__(
        self,
        source: SourceLike,
        rig: RigLike,
        pixel_size: float | None,
        camera: Camera | None,
        floor: FloorLike,
        unit: float,
        mask: SourceLike | None,
        *,
        for_tracking: bool = False,
    ) -> None:
        self.source = require_one_channel(open_frames(source))
        self.files: dict[str, Source] = {}
        if len(self.source.shape) != 3 or not self.source.shape[0]:
            raise InputError(
                f"{self.source.location} has shape {self.source.shape}; give at least one depth "
                "frame, with one value a pixel."
            )
        if not isinstance(rig, Rig | str | os.PathLike):
            raise InputError(f"rig must be a Rig or the path of one, not {type(rig).__name__}.")
        self.rig_files = [] if isinstance(rig, Rig) else files_behind(rig)
        self.rig = rig if isinstance(rig, Rig) else load_rig(rig)
        with as_input_errors():
            self.assumed_camera: str | None = None
            self.camera = self._camera(pixel_size, camera, for_tracking)
            valid = None if mask is None else self._image("mask", mask) != 0
            unit = magnitude("unit", unit)
            self.plain = Conversion(unit, None, valid, self.source.invalid_value)
            self.floor = self._checked_floor(floor)
        if for_tracking and isinstance(self.camera, PinholeCamera):
            self.floor = self._floor_behind(self.camera)

    def parameters(self) -> dict[str, Any]:
        """The scene's share of a workflow's parameters."""
        camera = {k: v for k, v in vars(self.camera).items() if k != "shape"}
        if isinstance(self.camera, PinholeCamera):
            camera["world_to_camera"] = self.camera.world_to_camera.tolist()
            camera["background"] = digest(self.camera.background)
        floor: Any = self.floor
        mask = self.plain.mask
        if isinstance(floor, np.ndarray):
            floor = digest(floor) if floor.ndim else float(floor)
        return {
            "rig": digest(*self.rig.arrays().values()),
            **camera,
            "floor": floor,
            "unit": self.plain.unit,
            "mask": digest(mask),
        }

    def settle(self, stages: Stages) -> tuple[Camera, Conversion]:
        """Find the floor, and keep in the result all that is needed to draw its poses again."""
        camera, conversion, floor = self.camera, self.plain, self._find_floor()
        if floor is not None:
            stages.summarise(floor_distance_mm=round(float(np.nanmedian(floor)), 2))
            if isinstance(camera, PinholeCamera):
                arguments: dict[str, Any] = {**vars(camera), "background": floor}
                camera = PinholeCamera(**arguments)
            else:
                conversion = replace(conversion, floor=floor)
        stages.store(*scene_outputs(self.rig, camera, conversion))
        return camera, conversion

    def _find_floor(self) -> HostArray | None:
        if not isinstance(self.floor, str):
            return self.floor
        if self.floor == "auto" and isinstance(self.camera, PinholeCamera):
            return None
        numbers = sample_frames(self.source.shape[0])
        sample = np.array([self.plain(self.source.frame(at)) for at in numbers])
        valid = np.isfinite(sample)
        if self.floor == "auto" and 2 * np.count_nonzero(sample > _LEAST_DISTANCE) <= valid.sum():
            return None
        sample[~valid | (sample == 0)] = np.nan
        if np.isnan(sample).all():
            raise InputError("The sampled frames have no valid pixel; give the floor's distance.")
        return estimate_floor(sample)

    def _floor_behind(self, camera: PinholeCamera) -> HostArray | str:
        if self.floor is None:
            raise InputError("Heights have no perspective; give their pixel size and no camera.")
        if isinstance(self.floor, str) and self.floor == "auto":
            return "estimate" if np.all(camera.background == NO_BACKGROUND) else camera.background
        return self.floor

    def _camera(self, pixel_size: float | None, camera: Camera | None, own_lens: bool) -> Camera:
        shape = self.source.shape[1], self.source.shape[2]
        size = self.source.description.pixel_size
        if (
            camera is None
            and pixel_size is None
            and size
            and (size.cols, size.unit) == (size.rows, "m")
        ):
            pixel_size = 1000 * size.rows
        if camera is None and pixel_size is not None:
            return HeightCamera(shape, pixel_size)
        if camera is None and own_lens and (known := camera_of(self.source)):
            self.assumed_camera, camera = known
        if not isinstance(camera, Camera) or pixel_size is not None:
            raise InputError("Give either a pixel size or a camera, and not both.")
        if camera.shape != shape:
            raise InputError(f"The camera has shape {camera.shape}; give it the frames' {shape}.")
        return camera

    def _checked_floor(self, floor: FloorLike) -> HostArray | str | None:
        if floor is None or (isinstance(floor, str) and floor in ("auto", "estimate", "none")):
            return None if floor == "none" else floor
        if isinstance(floor, Real):
            return np.array(magnitude("floor", floor), np.float32)
        image = self._image("floor", floor).astype(np.float32)
        known = np.isfinite(image) & (image > 0)
        if not known.any():
            raise InputError("The floor image holds no distance above 0; give it in mm.")
        return np.where(known, image, np.float32(np.nan))

    def _image(self, name: str, given: Any) -> HostArray:
        source = open_frames(given)
        if source.shape != (1, *self.source.shape[1:]):
            raise InputError(
                f"The {name} has shape {source.shape}; give one image of {self.source.shape[1:]}."
            )
        if source.local_paths():
            self.files[name] = source
        return (source.with_stored_marks() if name == "mask" else with_nan(source)).frame()
