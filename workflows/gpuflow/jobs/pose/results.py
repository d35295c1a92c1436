"""The scene as a pose result stores it, so that its poses can be drawn again."""

from typing import TYPE_CHECKING

import numpy as np

from gpuflow.io.result import Output
from gpuflow.jobs.pose.depth import Conversion
from gpukernels.pose import Camera, HeightCamera, PinholeCamera, Rig

if TYPE_CHECKING:
    import xarray as xr

_RIG_DIMS = {
    "vertices": ("vertex", "axis"),
    "faces": ("face", "corner"),
    "parents": ("joint",),
    "rest_local": ("joint", "matrix_row", "matrix_col"),
    "inverse_bind": ("joint", "matrix_row", "matrix_col"),
    "joint_index": ("vertex", "influence"),
    "joint_weight": ("vertex", "influence"),
}
_IMAGE = ("row", "col")


def pose_coordinates(rig: Rig, n_frames: int) -> list[Output]:
    """The coordinates ``frame`` and ``parameter``."""
    return [
        Output.coordinate("frame", np.arange(n_frames)),
        Output.coordinate("parameter", np.array(rig.parameter_names)),
    ]


def scene_outputs(rig: Rig, camera: Camera, conversion: Conversion) -> list[Output]:
    """The rig, and the floor and mask if there are any."""
    outputs = [
        Output.coordinate("joint", np.array(rig.joint_names)),
        Output.coordinate("axis", np.array(["x", "y", "z"])),
        *(Output.of(f"rig_{name}", dims, getattr(rig, name)) for name, dims in _RIG_DIMS.items()),
    ]
    floor = camera.background if isinstance(camera, PinholeCamera) else conversion.floor
    if floor is not None:
        image = np.full(camera.shape, floor, np.float32)
        outputs.append(Output.of("floor", _IMAGE, image, units="mm", long_name="from the camera"))
    if conversion.mask is not None:
        outputs.append(Output.of("mask", _IMAGE, conversion.mask.astype(np.uint8)))
    return outputs


def stored_rig(result: "xr.Dataset") -> Rig:
    """The rig that a result was made with."""
    arrays = {name: result[f"rig_{name}"].to_numpy() for name in _RIG_DIMS}
    return Rig(**arrays, joint_names=result["joint"].to_numpy().tolist())


def stored_view(result: "xr.Dataset") -> tuple[Camera, Conversion]:
    """A result's camera, and how its frames were converted."""
    parameters, (_, rows, cols) = result.attrs["parameters"], result.attrs["input"]["shape"]
    floor = result["floor"].to_numpy() if "floor" in result else None
    mask = result["mask"].to_numpy() != 0 if "mask" in result else None
    if "pixel_size" in parameters:
        camera = HeightCamera((rows, cols), parameters["pixel_size"])
        return camera, Conversion(parameters["unit"], floor, mask)
    optics = {
        name: parameters[name] for name in ("fx", "fy", "cx", "cy", "world_to_camera", "near")
    }
    if "world_to_camera" in result:  # a bare lens is placed by the floor that it sees
        optics["world_to_camera"] = result["world_to_camera"].to_numpy()
    pinhole = PinholeCamera((rows, cols), background=result["floor"].to_numpy(), **optics)
    return pinhole, Conversion(parameters["unit"], None, mask)
