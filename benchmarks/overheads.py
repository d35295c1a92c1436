"""What the runtime costs: a small job, a local cluster, a second worker, a task and a merge.

The second worker is tried on histograms, with workers that are running and pinned to a core each.
The input was just written, so it may be in the page cache. It goes in a temporary folder (see
TMPDIR).
"""

import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from _harness import CAN_PIN, Contender, Report, argument_parser, describe_machine, race, usage_of
from _histogram import FrameMaker
from _workloads import repeated
from distributed import Client

import gpuflow
from gpuflow.runtime.cluster.clients import local_client
from gpuflow.runtime.planning.resources import local_resources

TARGET_TWO_WORKERS = 1.8
TARGET_SMALL_JOB_SECONDS = 1.0
TARGET_CLUSTER_SECONDS = 1.5
_DISTINCT_FRAMES, _N_BINS = 1040, 256
_START_AND_END = """
import time, gpuflow.runtime
from gpuflow.runtime.planning.resources import local_resources
resources, start = local_resources("cpu", 2, None), time.perf_counter()
from gpuflow.runtime.cluster.clients import local_client
with local_client(resources):
    pass
print(time.perf_counter() - start)
"""


def pin(core: int) -> None:
    """Keep every thread of this process, and those to come, on one core."""
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})


@contextmanager
def pinned_workers(count: int) -> Iterator[Client]:
    """Workers as gpuflow starts them."""
    with local_client(local_resources("cpu", count, None)) as client:
        if CAN_PIN:
            for address, core in zip(client.nthreads(), os.sched_getaffinity(0), strict=False):
                client.run(pin, core, workers=[address])
        yield client


def overheads(client: Client, partial_bytes: int) -> dict[str, float]:
    """What the model of scaling rests on: a task's round trip, and a merge between two workers."""
    first, *_, last = [*client.nthreads()] * 2
    trips, merges = [], []
    for _ in range(50):
        start = time.perf_counter()
        client.submit(int, pure=False).result()
        trips.append(time.perf_counter() - start)
    for _ in range(3):
        ones = partial(client.submit, np.ones, partial_bytes // 4, np.uint32, pure=False)
        pair = [ones(workers=[address]) for address in (first, last)]
        client.gather(client.map(len, pair))
        start = time.perf_counter()
        client.submit(len, client.submit(np.add, *pair, workers=[first])).result()
        merges.append(time.perf_counter() - start)
    return {
        "task_ms": 1e3 * statistics.median(trips),
        "partial_mb": partial_bytes / 1e6,
        "merge_s": statistics.median(merges),
    }


def time_starts(report: Report, folder: Path, frames: np.ndarray) -> None:
    """Each in a new process. The cluster has two workers, TLS and a dashboard."""
    np.save(folder / "small.npy", frames[:200, :64, :64])
    job = [sys.executable, "-m", "gpuflow", "histogram", f"{folder}/small.npy", f"{folder}/small"]
    job += ["--bins", str(_N_BINS), "--range", "0", str(_N_BINS), "--overwrite", "--quiet"]
    repeats = range(2 * report.settings["repeats"] + 1)
    small = statistics.median(usage_of(job).seconds for _ in repeats)
    start = [sys.executable, "-c", _START_AND_END]
    cluster = statistics.median(float(subprocess.check_output(start)) for _ in repeats)
    report.at_most("seconds for a small job's command", small, TARGET_SMALL_JOB_SECONDS)
    report.at_most("seconds to start and end a local cluster", cluster, TARGET_CLUSTER_SECONDS)


def time_a_second_worker(report: Report, folder: Path, frames: np.ndarray) -> None:
    """Also the overheads between the two."""
    gpuflow.ingest(frames, folder / "short.zarr", workers=0, quiet=True)
    times, out = max(1, round(report.settings["frames"] / len(frames))), folder / "out.zarr"
    store = repeated(folder / "short.zarr", folder / "long.zarr", times)
    options = {
        "n_bins": _N_BINS,
        "xmin": -0.5,
        "xmax": _N_BINS - 0.5,
        "device": "cpu",
        "quiet": True,
    }

    def on(client: Client) -> Contender:
        return Contender(
            partial(gpuflow.pixel_histogram, store, out, client=client, **options),
            answer=lambda: zarr.open_array(str(out / "counts"), mode="r")[...],
            prepare=lambda: shutil.rmtree(out, ignore_errors=True),
        )

    with pinned_workers(2) as two, pinned_workers(1) as one:
        timings = race({"one": on(one), "two": on(two)}, report.settings["repeats"])
        report.add_row("overheads, with TLS", **overheads(two, 4 * _N_BINS * frames[0].size))
    n_frames = zarr.open_array(str(store), mode="r").shape[0]
    for name, timing in timings.items():
        report.add_row("histograms", frames=n_frames, workers=name, **timing.figures())
    gain = timings["one"].median / timings["two"].median
    report.at_least("two workers over one", gain, TARGET_TWO_WORKERS)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    settings = vars(argument_parser(__doc__, frames=48_000, side=400, repeats=3).parse_args(argv))
    json_path, side = settings.pop("json"), settings["side"]
    report = Report("What the runtime costs", describe_machine(), settings)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    frames = np.empty((min(settings["frames"], _DISTINCT_FRAMES), side, side), np.uint16)
    FrameMaker("narrow", side, side, _N_BINS).fill(frames)
    with tempfile.TemporaryDirectory(prefix="gpuflow-benchmark-") as scratch:
        time_starts(report, Path(scratch), frames)
        time_a_second_worker(report, Path(scratch), frames)
    report.publish(json_path)


if __name__ == "__main__":
    main()
