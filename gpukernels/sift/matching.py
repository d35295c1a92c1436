"""Match descriptors by Lowe's ratio test, on either back end."""

from typing import Any, NamedTuple

import numpy as np

from gpukernels._checks import as_array
from gpukernels.device import Device, select_backend
from gpukernels.device.arrays import Array, is_device_array, load_cupy, to_host
from gpukernels.device.threads import thread_count
from gpukernels.sift import checks, cuda_matching
from gpukernels.sift.records import DeviceKeypoints
from gpukernels.sift.scale_space import DESCRIPTOR_LENGTH


class Matches(NamedTuple):
    """Accepted matches, in the order of the first set.

    Attributes
    ----------
    pairs
        (m, 2) int64: an index into each set.
    distances
        (m,) float32: the Euclidean distance between the two descriptors.
    """

    pairs: Array
    distances: Array


def match(
    points: Any,
    others: Any,
    ratio: float = 0.8,
    *,
    mutual: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Matches:
    """Pair each of `points` with the nearest of `others`, if that is clearly nearer than the next.

    The search is exact, the same on both back ends, and takes memory in proportion to the two sets
    rather than to their product. With fewer than two `others` nothing matches.

    Parameters
    ----------
    points, others
        Keypoints, or (n, 128) descriptors of whole numbers from 0 to 255. If either is on the
        GPU, so is the result.
    ratio
        Accept where the nearest distance is below this share of the second nearest.
    mutual
        Also require the point to be the nearest to its match.
    device, threads
        As for `SiftPlan`.

    Returns
    -------
    Matches
        The accepted pairs, and their distances.

    Examples
    --------
    >>> others = 200 * np.eye(3, 128, dtype=np.uint8)
    >>> match(others[[2, 0]], others).pairs.tolist()
    [[0, 2], [1, 0]]
    """
    ours, theirs = _descriptors("points", points), _descriptors("others", others)
    ratio = checks.ratio(ratio)
    threads = thread_count(threads)
    backend = select_backend(device, ours, theirs)
    stays = is_device_array(ours) or is_device_array(theirs)
    if not len(ours) or len(theirs) < 2:
        empty = load_cupy().empty if stays else np.empty
        return Matches(empty((0, 2), np.int64), empty((0,), np.float32))
    if backend == "cpu":
        from gpukernels.sift import cpu_matching  # Numba takes a while to import.

        return Matches(*cpu_matching.match_descriptors(ours, theirs, ratio, mutual, threads))
    found = cuda_matching.match_descriptors(ours, theirs, ratio, mutual)
    return Matches(*(found if stays else map(to_host, found)))


def _descriptors(name: str, points: Any) -> Array:
    has_fields = isinstance(points, DeviceKeypoints | dict) or getattr(
        getattr(points, "dtype", None), "names", None
    )
    values = as_array(name, points["desc"] if has_fields else points)
    if values.ndim != 2 or values.shape[1] != DESCRIPTOR_LENGTH:
        raise ValueError(
            f"{name} must be keypoints or (n, 128) descriptors, not of shape {values.shape}."
        )
    if values.dtype == np.uint8:
        return values
    if is_device_array(values) or not np.isin(values, np.arange(256)).all():
        raise ValueError(f"The descriptors of {name} must be bytes; scale and round them to uint8.")
    return values.astype(np.uint8)
