"""Sampling on the CPU: threads around the Numba kernel."""

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import for_each_span
from gpukernels.regions.numba_kernels import sampling
from gpukernels.regions.tables import N_FIELDS, Batch, GuideTables

_RUNS_WORTH_A_THREAD = 1 << 16


def sample_batch(
    guide: GuideTables, cols: int, n_bins: int, batch: Batch, threads: int
) -> HostArray:
    """The (requests, 9) records of a batch."""
    records = np.empty((len(batch.requests), N_FIELDS), np.int64)

    def work(start: int, stop: int) -> None:
        part = slice(start, stop)
        # Masks do not overlap, so each piece ends a run of the guide or one of the mask.
        pieces = np.empty((len(guide.runs) + len(batch.runs), 4), np.int32)
        scratch = np.zeros(n_bins, np.int64), np.full(len(guide.areas), -1, np.int64), pieces
        sampling.sample_requests(
            *guide, cols, batch.runs, batch.requests[part], *scratch, records[part]
        )

    grain = max(1, _RUNS_WORTH_A_THREAD * len(records) // max(1, len(batch.runs)))
    for_each_span(work, len(records), grain, threads)
    return records
