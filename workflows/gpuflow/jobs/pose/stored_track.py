"""What the exports and pictures take from a track, whichever release and rig made it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from gpuflow.io.readers.sessions import usual_step
from gpuflow.io.source import Source
from gpuflow.jobs.pose.depth import Conversion
from gpuflow.jobs.pose.results import stored_view
from gpukernels.device.arrays import HostArray
from gpukernels.pose import PinholeCamera, TrackStatus
from gpukernels.pose.clips import USUAL_RATE

if TYPE_CHECKING:
    import xarray as xr

#: The landmarks that a picture marks, to show which way the animal faces.
FRONTS = ("nose", "head")
_SKIN_EDGES = (
    ("tail_base", "spine"),
    ("spine", "neck"),
    ("neck", "nose"),
    ("left_ear", "nose"),
    ("right_ear", "nose"),
)


class Measure(NamedTuple):
    """An array along the frames: its column in a table, its unit in NWB, and what it is."""

    column: str
    unit: str
    in_unit: float
    meaning: str


MEASURES = {
    "heading": Measure("heading_deg", "degrees", 1.0, "Of the nose, from +x towards +y"),
    "speed": Measure("speed_mm_s", "m/s", 1e-3, "Of the body's centre"),
    "length": Measure("length_mm", "meters", 1e-3, "Of the body"),
    "width": Measure("width_mm", "meters", 1e-3, "Of the body"),
    "height": Measure("height_mm", "meters", 1e-3, "Of the body, above the floor"),
    "area": Measure("area_mm2", "m^2", 1e-6, "Of the body, seen from above"),
    "rearing": Measure("rearing", "n.a.", 1.0, "1 if the animal rears, and else 0"),
    "iou": Measure("iou", "n.a.", 1.0, "Intersection over union of the fit and the outline"),
    "confidence": Measure("confidence", "n.a.", 1.0, "Of head against tail, from 0 to 1"),
}


class Landmarks(NamedTuple):
    """The keypoints on the skin, or else the joints.

    Attributes
    ----------
    positions
        (frame, landmark, 3) in mm, NaN where the frame was not tracked.
    edges
        The pairs that a line joins.
    """

    names: list[str]
    positions: HostArray
    edges: list[tuple[int, int]]


def is_tracked(result: "xr.Dataset") -> HostArray:
    """By frame."""
    return np.asarray(result["status"].to_numpy() == TrackStatus.TRACKED)


def where_tracked(result: "xr.Dataset", name: str) -> HostArray:
    """An array along the frames, with NaN in place of what an untracked frame holds."""
    values = result[name].to_numpy()
    values = values.astype(np.result_type(values.dtype, np.float32))
    values[~is_tracked(result)] = np.nan
    return values


def distinct_names(names: Sequence[str]) -> list[str]:
    """Joints' names, or their numbers if the names would not tell them apart."""
    is_distinct = len(set(names)) == len(names) and all(names)
    return list(names) if is_distinct else [f"j{j}" for j in range(len(names))]


def landmarks(result: "xr.Dataset") -> Landmarks:
    """Those of each frame."""
    if "keypoints" in result:
        names = result["keypoint"].to_numpy().tolist()
        edges = [(names.index(a), names.index(b)) for a, b in _SKIN_EDGES if {a, b} <= set(names)]
        return Landmarks(names, where_tracked(result, "keypoints"), edges)
    names = distinct_names(result["joint"].to_numpy().tolist())
    parents = result["rig_parents"].to_numpy().tolist()
    edges = [(parent, joint) for joint, parent in enumerate(parents) if parent >= 0]
    return Landmarks(names, where_tracked(result, "joints"), edges)


def centres(result: "xr.Dataset") -> HostArray:
    """(frame, 2) in mm: as stored, or else the mean of the joints."""
    if "centre" in result:
        return where_tracked(result, "centre")
    return np.asarray(where_tracked(result, "joints")[..., :2].mean(axis=1))


def likelihoods(result: "xr.Dataset") -> tuple[HostArray, str]:
    """How far each frame's landmarks can be trusted, from 0 to 1, and what that number is."""
    if "iou" not in result:
        return np.clip(1 - where_tracked(result, "misfit"), 0, 1), "1 minus the fit's misfit"
    least = np.minimum(where_tracked(result, "iou"), where_tracked(result, "confidence"))
    return least, "The lesser of the silhouette's IoU and the confidence of head against tail"


def given_rate(result: "xr.Dataset") -> float | None:
    """The frames a second that the tracker was told. They overrule the source's times."""
    return cast("float | None", result.attrs["parameters"].get("frame_rate"))


def times(result: "xr.Dataset") -> HostArray | None:
    """Of the frames in seconds, by a given rate or the source's clock. None if there is neither."""
    if rate := given_rate(result):
        return np.asarray(result["frame"].to_numpy() / rate)
    return result["time"].to_numpy() if "time" in result else None


def frame_rate(result: "xr.Dataset") -> float:
    """Frames a second, not counting those that were dropped."""
    seconds = times(result)
    if seconds is None or len(seconds) < 2:
        return given_rate(result) or USUAL_RATE
    return given_rate(result) or 1 / usual_step(seconds)


def stored_arena(result: "xr.Dataset") -> HostArray | None:
    """The pixels in which the animal was sought, unless those were all."""
    name = next((name for name in ("arena", "mask") if name in result), None)
    if name is None:
        return None
    arena: HostArray = result[name].to_numpy() != 0
    return None if arena.all() else arena


def to_heights(result: "xr.Dataset", video: Source) -> Conversion:
    """From the source's frames to mm above the floor, along each pixel's own ray."""
    camera, conversion = stored_view(result)
    floor = camera.background if isinstance(camera, PinholeCamera) else conversion.floor
    return replace(conversion, floor=floor, invalid_value=video.invalid_value)
