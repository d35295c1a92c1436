"""Matching on the GPU, for many pairs of sets at once: the host side of ``matching.cu``."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array, DeviceArray, load_cupy, to_host
from gpukernels.device.launcher import device_limits
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.sift.records import KEYPOINT, Keypoints, gathered
from gpukernels.sift.scale_space import DESCRIPTOR_LENGTH

MODULE = CudaModule(
    Path(__file__).with_name("matching.cu"),
    {name: [()] for name in ("two_nearest", "accept_matches", "pair_places")},
)

_TILE, _BLOCK = 64, 256
_BLOCKS_PER_MULTIPROCESSOR = 4
_MOST_MULTIPROCESSORS = 256
_MAX_SHARES = 16
_DESCRIPTOR_WORDS = DESCRIPTOR_LENGTH // 4

# For a keypoint of a batch: its record, and then its descriptor and place apart.
_BYTES_PER_KEYPOINT = KEYPOINT.itemsize + DESCRIPTOR_LENGTH + 8
_BYTES_PER_SLOT = {"nearest": 12, "reverse": 8, "matches": 20, "firsts": 8, "points": 32}


class SetPairs:
    """Where each pair of sets lies among the keypoints of a batch, as in ``set_pairs.cuh``."""

    def __init__(self, queries: Sequence[range], candidates: Sequence[range]) -> None:
        *self.slots, self.n_slots = accumulate(map(len, queries), initial=0)
        *candidate_slots, self.n_candidate_slots = accumulate(map(len, candidates), initial=0)
        rows = [
            (ours.start, len(ours), theirs.start, len(theirs), *slots)
            for ours, theirs, *slots in zip(
                queries, candidates, self.slots, candidate_slots, strict=True
            )
        ]
        self.table = to_device(np.array(rows, np.uint64))
        self.most_queries = max(map(len, queries))
        self.most_candidates = max(map(len, candidates))

    def __len__(self) -> int:
        return len(self.slots)


class PointPairs(NamedTuple):
    """Pair k of `sets` has ``counts[k]`` rows of `points` from its slot on: source, then target."""

    sets: SetPairs
    points: DeviceArray
    counts: DeviceArray


def match_descriptors(
    ours: Array, theirs: Array, ratio: float, mutual: bool
) -> tuple[DeviceArray, DeviceArray]:
    """The accepted pairs, and their distances."""
    sets = SetPairs([range(len(ours))], [range(len(theirs))])
    pairs, distances, counts = _match(sets, _words(ours), _words(theirs), ratio, mutual)
    n_matches = int(to_host(counts)[0])
    return pairs[:n_matches], distances[:n_matches]


def match_places(pairs: Sequence[tuple[Keypoints, Keypoints]], ratio: float) -> PointPairs:
    """Queue the mutual matching of each pair of sets, with one match for each place of the first.

    A set that is in several pairs is copied once.
    """
    cupy = load_cupy()
    distinct = {id(points): points for pair in pairs for points in pair}
    ends = pairwise(accumulate(map(len, distinct.values()), initial=0))
    spans = {key: range(*span) for key, span in zip(distinct, ends, strict=True)}
    sets = SetPairs(*([spans[id(points)] for points in side] for side in zip(*pairs, strict=True)))
    descriptors, places = _descriptors_and_places(list(distinct.values()))
    matches, _, n_matches = _match(sets, descriptors, descriptors, ratio, mutual=True)
    firsts = cupy.empty((sets.n_slots, 2), np.uint32)
    points, counts = cupy.empty((sets.n_slots, 4), float), cupy.empty((len(sets),), np.uint32)
    MODULE.kernel("pair_places").launch(
        *(sets.table, places, matches, n_matches, firsts, points, counts),
        blocks=len(sets),
        block=_listing_block(sets),
        stream=cupy.cuda.get_current_stream(),
    )
    return PointPairs(sets, points, counts)


def memory_needed(n_pairs: int, n_keypoints: int) -> int:
    """The most bytes that `match_places` takes on any GPU, for pairs among one more set."""
    n_slots, filling = n_pairs * n_keypoints, _BLOCKS_PER_MULTIPROCESSOR * _MOST_MULTIPROCESSORS
    further_shares = min((_MAX_SHARES - 1) * n_slots, filling * _TILE)
    return (
        (n_pairs + 1) * n_keypoints * _BYTES_PER_KEYPOINT
        + n_slots * sum(_BYTES_PER_SLOT.values())
        + further_shares * _BYTES_PER_SLOT["nearest"]
    )


def _descriptors_and_places(sets: Sequence[Keypoints]) -> tuple[DeviceArray, DeviceArray]:
    """A record starts with its x and y, and ends with its descriptor."""
    cupy, records = load_cupy(), gathered(sets)
    descriptors = cupy.empty((len(records), _DESCRIPTOR_WORDS), np.uint32)
    cupy.copyto(descriptors, records[:, -_DESCRIPTOR_WORDS:])
    places = cupy.ascontiguousarray(records[:, :2]).view(np.float32)
    return descriptors, places


def _words(descriptors: Array) -> DeviceArray:
    """Contiguous and aligned for 16-byte loads, which a view of a single record is not."""
    plain = to_device(descriptors)
    if plain.data.ptr % 16:
        plain, view = load_cupy().empty(plain.shape, plain.dtype), plain
        load_cupy().copyto(plain, view)
    return plain.view(np.uint32)


def _match(
    sets: SetPairs, queries: DeviceArray, candidates: DeviceArray, ratio: float, mutual: bool
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """The accepted indices and distances by slot, and how many each pair of sets has."""
    cupy = load_cupy()
    stream, shares = cupy.cuda.get_current_stream(), _shares(sets, queries.device.id)
    nearest = cupy.empty((shares, sets.n_slots, 3), np.uint32)
    reverse = cupy.zeros((sets.n_candidate_slots if mutual else 0,), np.uint64)
    MODULE.kernel("two_nearest").launch(
        *(sets.table, queries, candidates, nearest, sets.n_slots, mutual, reverse),
        blocks=(ceil_div(sets.most_queries, _TILE), shares, len(sets)),
        block=_BLOCK,
        stream=stream,
    )
    pairs = cupy.empty((sets.n_slots, 2), np.int64)
    distances, counts = cupy.empty((sets.n_slots,), np.float32), cupy.empty((len(sets),), np.uint32)
    MODULE.kernel("accept_matches").launch(
        *(sets.table, nearest, shares, sets.n_slots, mutual, reverse, ratio),
        *(pairs, distances, counts),
        blocks=len(sets),
        block=_listing_block(sets),
        stream=stream,
    )
    return pairs, distances, counts


def _shares(sets: SetPairs, device_id: int) -> int:
    """With too few queries to fill the GPU, several blocks share the candidates of each."""
    filling = _BLOCKS_PER_MULTIPROCESSOR * device_limits(device_id).multiprocessors
    tiles = max(ceil_div(sets.n_slots, _TILE), 1)
    return min(ceil_div(filling, tiles), ceil_div(sets.most_candidates, _TILE), _MAX_SHARES)


def _listing_block(sets: SetPairs) -> int:
    return min(max(ceil_div(sets.most_queries, 32), 1) * 32, 1024)
