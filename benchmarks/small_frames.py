"""What a job costs beyond a plain loop when each chunk holds one small frame, as detectors write.

The loop reads each chunk with the file's own library and calls the same function. The job also
plans, stamps its input, and stores its result. Times are of the CPU, summed over threads.
"""

import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import hdf5plugin
import numpy as np
import zarr
from _harness import Report, argument_parser, describe_machine

import gpuflow

TARGET = 1.2
RUN: dict[str, Any] = {"workers": 0, "device": "cpu", "quiet": True}


def maxima(block: np.ndarray) -> np.ndarray:
    """A number for each frame."""
    return block.max(axis=(1, 2))


def total(block: np.ndarray) -> np.ndarray:
    """The sum of the frames."""
    return block.sum(axis=0, dtype="float64")


JOBS = {
    "map_frames": (gpuflow.map_frames, maxima, lambda parts: np.concatenate(list(parts))),
    "reduce_frames": (gpuflow.reduce_frames, total, sum),
}


def cpu_seconds(call: Callable[[], Any]) -> tuple[float, Any]:
    """Of the whole process, and what the call returned."""
    began = time.process_time()
    answer = call()
    return time.process_time() - began, answer


def measure(report: Report, form: str, path: Path, opened: Any, name: str) -> None:
    """Add one row. The loop and the job take turns, after a first round that is not counted."""
    job, function, join = JOBS[name]
    out, loops, jobs, reruns = path.with_name("out.zarr"), [], [], []
    for _ in range(1 + report.settings["repeats"]):
        shutil.rmtree(out, ignore_errors=True)
        frames = range(opened.shape[0])
        loops.append(cpu_seconds(lambda f=frames: join(function(opened[i : i + 1]) for i in f)))
        jobs.append(cpu_seconds(lambda: job(path, out, function, **RUN)))
        reruns.append(cpu_seconds(lambda: job(path, out, function, **RUN)))
        np.testing.assert_array_equal(jobs[-1][1].result, loops[-1][1])
    loop, ours, rerun = (median(s for s, _ in each[1:]) for each in (loops, jobs, reruns))
    n_files = sum(file.is_file() for file in out.rglob("*"))
    figures = {"loop_s": loop, "job_s": ours, "ratio": ours / loop, "rerun_s": rerun}
    report.add_row("CPU time", job=name, input=form, **figures, files=n_files)
    report.at_most(f"{name} of {form}, CPU time over the loop's", ours / loop, TARGET)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, frames=3000, rows=128, cols=128, repeats=7)
    settings = vars(parser.parse_args(argv))
    json_path = settings.pop("json")
    report = Report("One small frame to a chunk", describe_machine("zarr", "h5py"), settings)
    chunk = (1, settings["rows"], settings["cols"])
    frames = np.random.default_rng(0).poisson(20, (settings["frames"], *chunk[1:])).astype("u2")
    with TemporaryDirectory() as scratch:
        store, file = Path(scratch, "frames.zarr"), Path(scratch, "frames.h5")
        array = zarr.create_array(store, data=frames, chunks=chunk)
        with h5py.File(file, "w") as hdf5:
            hdf5.create_dataset("frames", data=frames, chunks=chunk, **hdf5plugin.Bitshuffle())
        with h5py.File(file) as hdf5:
            for name in JOBS:
                measure(report, "Zarr", store, array, name)
                measure(report, "HDF5", file, hdf5["frames"], name)
    report.publish(json_path)


if __name__ == "__main__":
    main()
