"""A model of a histogram job on many GPUs, from the measured overheads. It measures nothing."""

from collections.abc import Iterator, Mapping
from math import log2
from typing import Any

from gpuflow.runtime.planning.plan import INPUT_PER_PARTIAL

INPUT_BYTES = 100e12
CORES_PER_GPU = 4
SECONDS_TO_START = 5.0


def model(job: Mapping[str, Any], feeding: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A row for 1 and 8 GPUs, given the reports of `histogram_job` and `feeding`."""
    (overheads,) = job["tables"]["overheads, with TLS"]
    rate = 1e6 * feeding["tables"]["2 threads"][0]["mb_per_s"] * CORES_PER_GPU / 2
    n_tasks = INPUT_BYTES / (INPUT_PER_PARTIAL * 1e6 * overheads["partial_mb"])
    work = INPUT_BYTES / rate + n_tasks * overheads["merge_s"]
    trips = 2 * n_tasks * overheads["task_ms"] / 1e3  # Each task is followed by a merge.
    alone = SECONDS_TO_START + work + trips
    for gpus in (1, 8):
        seconds = SECONDS_TO_START + (work + trips) / gpus + log2(gpus) * overheads["merge_s"]
        yield {
            "GPUs": gpus,
            "seconds": seconds,
            "speed-up": alone / seconds,
            "decoded GB/s from storage": gpus * rate / 1e9,
        }
