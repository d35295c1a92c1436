"""Sampling on the GPU: the host side of ``sampling.cu``."""

from pathlib import Path

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import DeviceArray, HostArray, load_cupy, to_host
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.regions.tables import FIRST_RUN, LAST_RUN, N_FIELDS, Batch, GuideTables

MODULE = CudaModule(
    Path(__file__).with_name("sampling.cu"), {"sample_requests": [("true",), ("false",)]}
)

# 16 KiB a block leaves room for four blocks on any multiprocessor.
SHARED_BINS = 4096
# Larger tables are in global memory, and a launch takes as many requests as fit this share of
# the card: 16 MiB of 4 GiB.
_MEMORY_PER_BYTE_OF_TABLES = 256
_WARP, _LARGEST_BLOCK = 32, 256


def upload_guide(tables: GuideTables) -> GuideTables:
    """A copy on the current GPU, ready for any stream."""
    copy = GuideTables(*map(to_device, tables))
    load_cupy().cuda.get_current_stream().synchronize()
    return copy


def sample_batch(
    guide: GuideTables, cols: int, n_bins: int, batch: Batch, shifts: DeviceArray | None = None
) -> HostArray:
    """The (requests, 9) records of a batch. `shifts` are added to the requests' own."""
    cupy = load_cupy()
    stream = cupy.cuda.get_current_stream()
    n_requests, shared = len(batch.requests), n_bins <= SHARED_BINS
    step = n_requests
    if not shared:
        table_bytes = cupy.cuda.Device().mem_info[1] // _MEMORY_PER_BYTE_OF_TABLES
        step = min(n_requests, max(1, table_bytes // (4 * n_bins)))
    tables = cupy.empty(1 if shared else step * n_bins, np.uint32)
    runs, requests = to_device(batch.runs), to_device(batch.requests)
    records = cupy.empty((n_requests, N_FIELDS), np.int64)
    longest = int((batch.requests[:, LAST_RUN] - batch.requests[:, FIRST_RUN]).max())
    busy_threads = max(1, longest, n_bins // 16)
    kernel = MODULE.kernel("sample_requests", "true" if shared else "false")
    for start in range(0, n_requests, step):
        part = slice(start, start + step)
        added = (guide.row_starts, False) if shifts is None else (shifts[part], True)
        kernel.launch(
            *(*guide, len(guide.row_starts) - 1, cols, runs, requests[part], *added),
            *(n_bins, tables, records[part]),
            blocks=len(records[part]),
            block=min(_LARGEST_BLOCK, ceil_div(busy_threads, _WARP) * _WARP),
            shared_bytes=4 * n_bins * shared,
            stream=stream,
        )
    return to_host(records)
