"""The keypoint record, and its conversion to and from OpenCV's and silx's."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gpukernels.device.arrays import DeviceArray, HostArray, load_cupy, require_gpu, to_host
from gpukernels.sift.cuda_frames import upload
from gpukernels.sift.scale_space import DESCRIPTOR_LENGTH, SCALES, SIGMA

_NUMBERS = ("x", "y", "scale", "angle", "response")
_DESCRIPTOR = ("desc", "u1", (DESCRIPTOR_LENGTH,))

#: ``x`` is the column and ``y`` the row, with pixel centres on integers. ``scale`` is the sigma
#: of the blob in pixels, and ``angle`` runs from +x towards +y, from 0 to 2 pi.
KEYPOINT = np.dtype([*((name, "f4") for name in _NUMBERS), _DESCRIPTOR])
_SILX_KEYPOINT = np.dtype([*((name, "f4") for name in _NUMBERS[:4]), _DESCRIPTOR])
# silx counts direction bins the other way round. The permutation is its own inverse.
_SILX_BINS = (8 * np.arange(16)[:, None] + -np.arange(8) % 8).ravel()
_OPENCV_DEFAULT_OFFSET = 0.25


class DeviceKeypoints:
    """Keypoints on the GPU. CuPy has no record arrays, so this stands in for one.

    ``points["x"]`` and the other fields are CuPy views, ``points[:100]`` is a slice, and `get`
    copies the records to the host.
    """

    dtype = KEYPOINT

    def __init__(self, words: DeviceArray) -> None:
        self._words = words

    def __len__(self) -> int:
        return len(self._words)

    def __getitem__(self, key: str | slice) -> Any:
        if isinstance(key, slice):
            return DeviceKeypoints(self._words[key])
        if key == "desc":
            return self._words.view(np.uint8)[:, 4 * len(_NUMBERS) :]
        if key not in _NUMBERS:
            raise KeyError(f"Give a slice or one of {KEYPOINT.names}, not {key!r}.")
        return self._words.view(np.float32)[:, _NUMBERS.index(key)]

    def get(self) -> HostArray:
        """The records as a NumPy array."""
        return to_host(self._words).reshape(-1).view(KEYPOINT)


Keypoints: TypeAlias = HostArray | DeviceKeypoints


def gathered(sets: Sequence[Keypoints]) -> DeviceArray:
    """The records of `sets` as rows of words on the current GPU. The copies are only queued."""
    cupy = load_cupy()
    words = cupy.empty((sum(map(len, sets)), KEYPOINT.itemsize // 4), np.uint32)
    start = 0
    for points in filter(len, sets):
        part = words[start : start + len(points)]
        if isinstance(points, DeviceKeypoints):
            require_gpu("the keypoints", points._words, words.device.id)
            cupy.copyto(part, points._words)
        else:
            records = np.ascontiguousarray(points, KEYPOINT)
            upload(part, records.view(np.uint32), cupy.cuda.get_current_stream())
        start += len(points)
    return words


def on_host(points: Keypoints) -> HostArray:
    """`points` as NumPy records."""
    return points.get() if isinstance(points, DeviceKeypoints) else points


def to_opencv(points: Keypoints, *, precise_upscale: bool = True) -> tuple[list[Any], HostArray]:
    """Convert to a list of ``cv2.KeyPoint`` and their (n, 128) float32 descriptors.

    The octave is filled in, so ``cv2.SIFT.compute`` accepts them. Needs OpenCV.

    Parameters
    ----------
    precise_upscale
        False adds the 0.25 pixels by which OpenCV's positions are too large unless its
        ``enable_precise_upscale`` is set.
    """
    import cv2

    points = on_host(points)
    offset = 0.0 if precise_upscale else _OPENCV_DEFAULT_OFFSET
    steps = SCALES * np.log2(points["scale"].astype(float) / SIGMA)
    octaves = np.maximum(np.floor((steps - 0.5) / SCALES), -1).astype(int)
    layers = np.rint(steps - SCALES * octaves).astype(int)
    columns = (
        points["x"] + offset,
        points["y"] + offset,
        2 * points["scale"],
        np.degrees(points["angle"]) % 360,
        points["response"],
        octaves & 255 | layers << 8,
    )
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [cv2.KeyPoint(*row) for row in rows], points["desc"].astype(np.float32)


def from_opencv(
    keypoints: Sequence[Any], descriptors: HostArray | None = None, *, precise_upscale: bool = True
) -> HostArray:
    """Convert what ``cv2.SIFT.detectAndCompute`` returns. Missing descriptors become zeros.

    Parameters
    ----------
    precise_upscale
        False removes the 0.25 pixels by which OpenCV's positions are too large unless its
        ``enable_precise_upscale`` is set.
    """
    points = np.zeros(len(keypoints), KEYPOINT)
    offset = 0.0 if precise_upscale else _OPENCV_DEFAULT_OFFSET
    points["x"], points["y"] = np.reshape([k.pt for k in keypoints], (-1, 2)).T - offset
    points["scale"] = [k.size / 2 for k in keypoints]
    points["angle"] = np.radians([k.angle % 360 for k in keypoints])
    points["response"] = [k.response for k in keypoints]
    if descriptors is not None:
        if np.shape(descriptors) != points["desc"].shape:
            raise ValueError(
                f"descriptors must have shape {points['desc'].shape}, not {np.shape(descriptors)}."
            )
        points["desc"] = np.clip(np.rint(descriptors), 0, 255)
    return points


def to_silx(points: Keypoints) -> HostArray:
    """Convert to the record array of ``silx.image.sift``: no response, and angles within ±pi."""
    converted = _with_bins_mirrored(on_host(points), _SILX_KEYPOINT)
    converted["angle"][converted["angle"] > np.pi] -= 2 * np.pi
    return converted.view(np.recarray)


def from_silx(points: HostArray) -> HostArray:
    """Convert the record array of ``silx.image.sift``. It has no response, so that is 0."""
    converted = _with_bins_mirrored(points, KEYPOINT)
    converted["angle"] %= 2 * np.pi
    return converted


def _with_bins_mirrored(points: HostArray, dtype: np.dtype[Any]) -> HostArray:
    converted = np.zeros(len(points), dtype)
    for name in _NUMBERS[:4]:
        converted[name] = points[name]
    converted["desc"] = points["desc"][:, _SILX_BINS]
    return converted
