"""Matching on the CPU: scratch and threads around the Numba kernel."""

import numpy as np

from gpukernels.device.arrays import HostArray, read_only
from gpukernels.device.threads import for_each_span
from gpukernels.sift.numba_kernels import matching

_QUERIES_WORTH_A_THREAD = 256


def match_descriptors(
    ours: HostArray, theirs: HostArray, ratio: float, mutual: bool, threads: int
) -> tuple[HostArray, HostArray]:
    """The accepted pairs, and their distances."""
    best, distances = _two_nearest(ours, theirs, threads)
    passing = np.flatnonzero(distances[:, 0] < ratio * distances[:, 1])
    if mutual:
        reverse, _ = _two_nearest(theirs[best[passing]], ours, threads)
        passing = passing[reverse == passing]
    pairs = np.column_stack([passing, best[passing]])
    return pairs, distances[passing, 0].astype(np.float32)


def _two_nearest(
    queries: HostArray, candidates: HostArray, threads: int
) -> tuple[HostArray, HostArray]:
    queries, candidates = read_only(queries), read_only(candidates)
    best = np.zeros(len(queries), np.int64)
    scores = np.full((len(queries), 2), matching.FAR, np.float32)

    def search(start: int, stop: int) -> None:
        scratch = np.empty(matching.SCRATCH_SIZE, np.float32)
        part = slice(start, stop)
        matching.two_nearest(queries[part], candidates, scratch, best[part], scores[part])

    for_each_span(search, len(queries), _QUERIES_WORTH_A_THREAD, threads)
    norms = np.einsum("nk,nk->n", queries, queries, dtype=np.int64)
    return best, np.sqrt(scores + norms[:, None])
