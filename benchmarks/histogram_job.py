"""The whole histogram job, from a store to a store, beside dask.array and LiberTEM.

Workers are started once and pinned to a core each, and all kernels are compiled beforehand. The
input was just written, so it may be in the page cache. It goes in a temporary folder (see TMPDIR).
"""

import logging
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dask.array as da
import numba
import numpy as np
import zarr
from _harness import CAN_PIN, Contender, Report, argument_parser, describe_machine, race, usage_of
from _histogram import FrameMaker
from _workloads import repeated
from distributed import Client

import gpuflow
from gpuflow.runtime.cluster.clients import local_client
from gpuflow.runtime.planning.resources import local_resources

OURS = "gpuflow"
TARGET_OVER_PEERS = 2.0
TARGET_TWO_WORKERS = 1.7
TARGET_SMALL_JOB_SECONDS = 3.0


@numba.njit(nogil=True)
def count_plainly(frames, counts):
    """The kernel that a Numba user would write."""
    for frame in frames:
        for row in range(frame.shape[0]):
            for col in range(frame.shape[1]):
                if frame[row, col] < counts.shape[2]:
                    counts[row, col, frame[row, col]] += 1


def count_block(frames: np.ndarray, n_bins: int) -> np.ndarray:
    """For `map_blocks`."""
    counts = np.zeros((1, *frames.shape[1:], n_bins), np.uint32)
    count_plainly(frames, counts[0])
    return counts


def with_dask_array(client: Client, store: Path, out: Path, n_bins: int, block: int) -> None:
    """Count blocks of whole chunks, and sum them as a tree."""
    frames = da.from_zarr(str(store / "frames"))
    frames = da.from_zarr(str(store / "frames"), chunks=(block * frames.chunksize[0], -1, -1))
    chunks = ((1,) * frames.numblocks[0], *frames.chunks[1:], (n_bins,))
    counts = frames.map_blocks(count_block, n_bins, new_axis=3, chunks=chunks, dtype=np.uint32)
    total = counts.sum(axis=0, dtype=np.uint32, split_every=2).rechunk((25, -1, -1))
    client.compute(total.to_zarr(str(out / "counts"), compute=False), sync=True)


def with_libertem(context: Any, npy: Path, out: Path, n_bins: int) -> None:
    """The same kernel as a UDF on tiles, in the file's own dtype."""
    from libertem.udf import UDF

    class Histogram(UDF):
        def get_preferred_input_dtype(self):
            return self.USE_NATIVE_DTYPE

        def get_result_buffers(self):
            return {"counts": self.buffer(kind="sig", extra_shape=(n_bins,), dtype="uint32")}

        def process_tile(self, tile):
            count_plainly(tile, self.results.counts)

        def merge(self, dest, src):
            dest.counts[:] += src.counts

    result = context.run_udf(dataset=context.load("npy", path=str(npy)), udf=Histogram())
    zarr.create_array(str(out / "counts"), data=result["counts"].data)


@contextmanager
def libertem_context(workers: int) -> Iterator[Any]:
    """LiberTEM's own executor for one machine, which uses queues and opens no port."""
    from libertem.api import Context
    from libertem.executor.pipelined import PipelinedExecutor

    spec = PipelinedExecutor.make_spec(cpus=range(workers), cudas=[])
    with Context(executor=PipelinedExecutor(spec=spec, pin_workers=CAN_PIN)) as context:
        yield context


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


def write_inputs(folder: Path, shape: tuple[int, int, int], n_bins: int) -> tuple[Path, Path]:
    """The same frames as an npy file and in `ingest`'s default layout."""
    npy, store = folder / "frames.npy", folder / "frames.zarr"
    frames = np.lib.format.open_memmap(npy, "w+", np.uint16, shape)
    maker = FrameMaker("narrow", *shape[1:], n_bins)
    for start in range(0, len(frames), 100):
        maker.fill(frames[start : start + 100])
    frames.flush()
    gpuflow.ingest(npy, store, workers=0, quiet=True)
    return npy, store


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


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    sizes = {"frames": 6000, "rows": 400, "cols": 400, "bins": 256, "long_times": 32, "repeats": 3}
    settings = vars(argument_parser(__doc__, **sizes).parse_args(argv))
    json_path, n_bins, repeats = settings.pop("json"), settings["bins"], settings["repeats"]
    shape = (settings["frames"], settings["rows"], settings["cols"])
    report = Report("The histogram job, end to end", describe_machine("libertem"), settings)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)

    with tempfile.TemporaryDirectory(prefix="gpuflow-benchmark-") as scratch:
        folder, out = Path(scratch), Path(scratch, "out.zarr")
        npy, store = write_inputs(folder, shape, n_bins)

        def contender(run: Any, *arguments: Any, warm_ups: int = 1) -> Contender:
            return Contender(
                partial(run, *arguments),
                answer=lambda: zarr.open_array(str(out / "counts"), mode="r")[...],
                prepare=lambda: shutil.rmtree(out, ignore_errors=True),
                warm_ups=warm_ups,
            )

        def ours(client: Client, source: Path) -> None:
            bins = {"n_bins": n_bins, "xmin": -0.5, "xmax": n_bins - 0.5}
            gpuflow.pixel_histogram(source, out, **bins, client=client, device="cpu", quiet=True)

        def compare(table: str, contenders: dict[str, Contender]) -> None:
            timings = race(contenders, repeats)
            for name, timing in timings.items():
                ratio = timing.median / timings[OURS].median
                report.add_row(table, contender=name, **timing.figures(), ours_is_faster_by=ratio)
            best = min(timing.median for name, timing in timings.items() if name != OURS)
            peer = list(timings)[-1].partition(",")[0]
            speed_up = best / timings[OURS].median
            report.at_least(f"{table}, speed-up over {peer}", speed_up, TARGET_OVER_PEERS)

        with pinned_workers(2) as two:
            peers = {
                f"dask.array, {block} chunk(s) a task": contender(
                    with_dask_array, two, store, out, n_bins, block
                )
                for block in (1, 16)
            }
            compare("Zarr, two workers", {OURS: contender(ours, two, store), **peers})
            if find_spec("libertem"):
                with libertem_context(2) as context:
                    peer = contender(with_libertem, context, npy, out, n_bins)
                    compare("npy, two workers", {OURS: contender(ours, two, npy), "LiberTEM": peer})
            else:
                print("LiberTEM is not installed, and is left out.", file=sys.stderr)
            report.add_row(
                "overheads, with TLS", **overheads(two, 4 * n_bins * shape[1] * shape[2])
            )

            with pinned_workers(1) as one:
                shutil.rmtree(out)
                ours(one, store)
                for times in (settings["long_times"] // 4 or 1, settings["long_times"]):
                    longer = repeated(store, folder / f"long{len(report.tables)}.zarr", times)
                    runs = {
                        name: contender(ours, client, longer, warm_ups=0)
                        for name, client in (("one", one), ("two", two))
                    }
                    timings = race(runs, repeats)
                    gain = timings["one"].median / timings["two"].median
                    for name, timing in timings.items():
                        report.add_row(
                            f"{times} times the frames", workers=name, **timing.figures()
                        )
        report.at_least("two workers over one, on the longest run", gain, TARGET_TWO_WORKERS)

        np.save(folder / "small.npy", np.load(npy, mmap_mode="r")[:200, :64, :64])
        job = [sys.executable, "-m", "gpuflow", "histogram", str(folder / "small.npy"), str(out)]
        more = ["--bins", str(n_bins), "--range", "0", str(n_bins), "--overwrite", "--quiet"]
        seconds = statistics.median(usage_of([*job, *more]).seconds for _ in range(repeats))
        report.at_most("seconds for a small job's command", seconds, TARGET_SMALL_JOB_SECONDS)
    report.publish(json_path)


if __name__ == "__main__":
    main()
