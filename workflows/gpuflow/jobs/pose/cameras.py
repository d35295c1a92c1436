"""Pinhole cameras from JSON files, and the lenses of known depth cameras."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gpuflow.errors import InputError
from gpuflow.io.source import Source
from gpuflow.io.text import read_text
from gpukernels.pose import PinholeCamera

_MAX_BYTES = 1 << 16
_BY_FRAME_SHAPE = {
    (424, 512): {"name": "Kinect v2", "fx": 365, "fy": 365, "cx": 255.5, "cy": 211.5}
}


def camera_of(source: Source) -> tuple[str, PinholeCamera] | None:
    """The name and lens of the camera that a source names, or that its frames' shape gives away."""
    shape = source.shape[1], source.shape[2]
    facts: Any = source.description.facts.get("camera")
    if not (isinstance(facts, Mapping) and {"name", "fx", "fy", "cx", "cy"} <= facts.keys()):
        facts = _BY_FRAME_SHAPE.get(shape)
    if facts is None:
        return None
    return facts["name"], PinholeCamera(shape, facts["fx"], facts["fy"], facts["cx"], facts["cy"])


def read_camera(path: str, shape: tuple[int, int]) -> PinholeCamera:
    """The camera whose arguments, other than its `shape`, are the entries of a JSON object."""
    text = read_text(path, limit=_MAX_BYTES)
    try:
        return PinholeCamera(shape, **json.loads(text, object_pairs_hook=_entries))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is no camera ({str(error).rstrip('.')}); give a JSON object with fx, fy, cx "
            "and cy, and perhaps world_to_camera, background and near."
        ) from None


def _entries(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Names in any letter case, and numbers that are quoted."""
    entries = {name.strip().casefold(): _unquoted(value) for name, value in pairs}
    if len(entries) < len(pairs):
        raise ValueError("a name appears twice")
    return entries


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unquoted, value))
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value
