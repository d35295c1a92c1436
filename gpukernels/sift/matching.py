"""Match descriptors by Lowe's ratio test, on either back end."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpukernels._checks import as_array
from gpukernels.device import CudaModule, Device, select_backend
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    HostArray,
    is_device_array,
    load_cupy,
    to_host,
)
from gpukernels.device.launcher import device_limits
from gpukernels.device.threads import for_each_span, thread_count
from gpukernels.sift import checks
from gpukernels.sift.gpu_frames import on_device
from gpukernels.sift.records import DeviceKeypoints
from gpukernels.sift.scale_space import DESCRIPTOR_LENGTH

MODULE = CudaModule(
    Path(__file__).with_name("match.cu"), {"two_nearest": [()], "accept_matches": [()]}
)

_TILE, _BLOCK = 64, 256
_BLOCKS_PER_MULTIPROCESSOR = 4
_MAX_SHARES = 16
_QUERIES_WORTH_A_THREAD = 256


class Matches(NamedTuple):
    """Accepted matches, in the order of the first set.

    Attributes
    ----------
    pairs
        (m, 2) int64: an index into each set.
    distances
        (m,) float32: the Euclidean distance between the two descriptors.
    """

    pairs: Any
    distances: Any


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
        return _match_on_cpu(ours, theirs, ratio, mutual, threads)
    found = _match_on_gpu(ours, theirs, ratio, mutual)
    return found if stays else Matches(*map(to_host, found))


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


def _match_on_cpu(
    ours: HostArray, theirs: HostArray, ratio: float, mutual: bool, threads: int
) -> Matches:
    best, distances = _two_nearest_on_cpu(ours, theirs, threads)
    passing = np.flatnonzero(distances[:, 0] < ratio * distances[:, 1])
    if mutual:
        reverse, _ = _two_nearest_on_cpu(theirs[best[passing]], ours, threads)
        passing = passing[reverse == passing]
    pairs = np.column_stack([passing, best[passing]])
    return Matches(pairs, distances[passing, 0].astype(np.float32))


def _two_nearest_on_cpu(
    queries: HostArray, candidates: HostArray, threads: int
) -> tuple[HostArray, HostArray]:
    from gpukernels.sift.numba_kernels import matching

    queries, candidates = (
        np.require(each, requirements=["C", "W"]) for each in (queries, candidates)
    )
    best = np.zeros(len(queries), np.int64)
    scores = np.full((len(queries), 2), matching.FAR, np.float32)

    def search(start: int, stop: int) -> None:
        scratch = np.empty(matching.SCRATCH_SIZE, np.float32)
        part = slice(start, stop)
        matching.two_nearest(queries[part], candidates, scratch, best[part], scores[part])

    for_each_span(search, len(queries), _QUERIES_WORTH_A_THREAD, threads)
    norms = np.einsum("nk,nk->n", queries, queries, dtype=np.int64)
    return best, np.sqrt(scores + norms[:, None])


def _match_on_gpu(ours: Array, theirs: Array, ratio: float, mutual: bool) -> Matches:
    cupy = load_cupy()
    ours, theirs = _words(ours), _words(theirs)
    forward = _two_nearest_on_gpu(ours, theirs)
    reverse = _two_nearest_on_gpu(theirs, ours) if mutual else forward[:0]
    pairs, distances = cupy.empty((len(ours), 2), np.int64), cupy.empty((len(ours),), np.float32)
    count = cupy.empty((1,), np.uint32)
    MODULE.kernel("accept_matches").launch(
        *(forward, len(forward), len(ours), reverse, len(reverse), len(theirs), ratio),
        *(pairs, distances, count),
        blocks=1,
        block=min(-(-len(ours) // 32) * 32, 1024),
        stream=cupy.cuda.get_current_stream(),
    )
    n_matches = int(to_host(count)[0])
    return Matches(pairs[:n_matches], distances[:n_matches])


def _words(descriptors: Array) -> DeviceArray:
    """Contiguous and aligned for 16-byte loads, which a view of a single record is not."""
    plain = on_device(descriptors)
    if plain.data.ptr % 16:
        plain, view = load_cupy().empty(plain.shape, plain.dtype), plain
        load_cupy().copyto(plain, view)
    return plain.view(np.uint32)


def _two_nearest_on_gpu(queries: DeviceArray, candidates: DeviceArray) -> DeviceArray:
    """With too few queries to fill the GPU, several blocks share the candidates of each."""
    cupy = load_cupy()
    tiles = -(-len(queries) // _TILE)
    filling = _BLOCKS_PER_MULTIPROCESSOR * device_limits(queries.device.id).multiprocessors
    shares = min(-(-filling // tiles), -(-len(candidates) // _TILE), _MAX_SHARES)
    nearest = cupy.empty((shares, len(queries), 3), np.uint32)
    MODULE.kernel("two_nearest").launch(
        *(queries, len(queries), candidates, len(candidates), nearest),
        blocks=(tiles, shares),
        block=_BLOCK,
        stream=cupy.cuda.get_current_stream(),
    )
    return nearest
