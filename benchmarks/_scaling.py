"""A model of a histogram job on many GPUs, from the measured overheads. It measures nothing."""

from collections.abc import Iterator, Mapping
from math import log2
from typing import Any

from gpuflow.runtime.planning.plan import INPUT_PER_PARTIAL

#: The benchmarks that it rests on.
NEEDS = ("overheads", "feeding", "scheduler")
INPUT_BYTES = 100e12
CORES_PER_GPU = 4
SECONDS_TO_START = 5.0


def model(reports: Mapping[str, Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """A row for 1, 8 and 64 GPUs."""
    (overheads,) = reports["overheads"]["tables"]["overheads, with TLS"]
    waiting = reports["scheduler"]["tables"]["tasks that wait"][-1]
    rate = 1e6 * reports["feeding"]["tables"]["2 threads"][0]["mb_per_s"] * CORES_PER_GPU / 2
    n_reads = INPUT_BYTES / (INPUT_PER_PARTIAL * 1e6 * overheads["partial_mb"])
    n_tasks = 2 * n_reads  # Each is followed by a merge.
    work = (
        INPUT_BYTES / rate + n_reads * overheads["merge_s"] + n_tasks * overheads["task_ms"] / 1e3
    )
    scheduling = n_tasks / waiting["tasks_per_s"]

    def seconds(gpus: int) -> float:
        last_merges = log2(gpus) * overheads["merge_s"] + (gpus > 1) * waiting["last_merges_s"]
        return float(SECONDS_TO_START + max(work / gpus, scheduling) + last_merges)

    for gpus in (1, 8, 64):
        yield {
            "GPUs": gpus,
            "seconds": seconds(gpus),
            "speed-up": seconds(1) / seconds(gpus),
            "share of the scheduler's rate": scheduling / seconds(gpus),
            "decoded GB/s from storage": gpus * rate / 1e9,
        }
