"""The two nearest descriptors, exactly: every sum of byte products here fits float32's 24 bits."""

from numpy import float32, uint64

from gpukernels._simd import Lanes, bits, load, lowest_bit, store
from gpukernels.device.arrays import HostArray
from gpukernels.sift.numba_kernels import fast_inline, fast_kernel
from gpukernels.sift.scale_space import DESCRIPTOR_LENGTH

# Four queries against sixteen candidates keep eight AVX registers of sums busy.
_QUERIES, _LANES = 4, 16
#: Candidates converted at a time. They stay in L2 while all queries pass over them.
PANEL = 512
# A strip is `_LANES` candidates, transposed, and then their squared norms.
_STRIP = (DESCRIPTOR_LENGTH + 1) * _LANES
_QUERY_START = PANEL // _LANES * _STRIP
_SCORES_START = _QUERY_START + _QUERIES * DESCRIPTOR_LENGTH
SCRATCH_SIZE = _SCORES_START + _LANES
#: Beyond any score.
FAR = 1e9


@fast_kernel
def two_nearest(
    queries: HostArray,
    candidates: HostArray,
    scratch: HostArray,
    best: HostArray,
    scores: HostArray,
) -> None:
    """Update `best` (n,) and `scores` (n, 2), which start at `FAR`. A tie goes to the first.

    A score is the squared distance less the query's squared norm.
    """
    length, last = DESCRIPTOR_LENGTH, len(queries) - 1
    for start in range(0, len(candidates), PANEL):
        count = min(PANEL, len(candidates) - start)
        n_strips = _fill_panel(candidates, start, count, scratch)
        for first in range(0, len(queries), _QUERIES):
            for row in range(_QUERIES):
                query = queries[min(first + row, last)]
                for k in range(length):
                    scratch[uint64(_QUERY_START + row * length + k)] = float32(-2) * query[k]
            for strip in range(n_strips):
                a = b = c = d = load(scratch, strip * _STRIP + length * _LANES, _LANES)
                for k in range(length):
                    values = load(scratch, strip * _STRIP + k * _LANES, _LANES)
                    a = a + values * scratch[uint64(_QUERY_START + k)]
                    b = b + values * scratch[uint64(_QUERY_START + length + k)]
                    c = c + values * scratch[uint64(_QUERY_START + 2 * length + k)]
                    d = d + values * scratch[uint64(_QUERY_START + 3 * length + k)]
                for row, found in enumerate((a, b, c, d)):
                    if first + row <= last:
                        _keep(found, start + strip * _LANES, first + row, scratch, best, scores)


@fast_inline
def _fill_panel(candidates: HostArray, start: int, count: int, scratch: HostArray) -> int:
    n_strips = -(-count // _LANES)
    for index in range(n_strips * _LANES):
        at = index // _LANES * _STRIP + index % _LANES
        candidate, norm = candidates[start + min(index, count - 1)], float32(0)
        for k in range(DESCRIPTOR_LENGTH):
            value = scratch[uint64(at + k * _LANES)] = float32(candidate[k])
            norm += value * value
        scratch[uint64(at + DESCRIPTOR_LENGTH * _LANES)] = norm if index < count else 2 * FAR
    return n_strips


@fast_inline
def _keep(
    found: Lanes, first: int, query: int, scratch: HostArray, best: HostArray, scores: HostArray
) -> None:
    lanes = bits(found <= scores[query, 1])
    store(scratch, _SCORES_START, found)
    while lanes:
        lane = lowest_bit(lanes)
        lanes &= lanes - 1
        score = scratch[_SCORES_START + lane]
        scores[query, 1] = min(scores[query, 1], max(scores[query, 0], score))
        if score < scores[query, 0]:
            best[query], scores[query, 0] = first + lane, score
