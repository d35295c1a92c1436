"""Every workflow's command from store to store: one and two workers, and ten times the size.

Each figure is one run with warm caches. A worker has one kernel thread, and reads and writes on
others. Reading, kernel and writing are the kernel thread's times, per worker; the kernel's includes
loading its compiled code. Start-up is the rest of the wall time, mostly imports and the local
cluster. Compilation is what an empty Numba cache adds to a run in one process. Memory is the peak
resident size of the largest process, beside the plan's figure for a worker.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

from _harness import Report, argument_parser, describe_machine, usage_of
from _workloads import WORKLOADS
from dask.utils import parse_bytes

import gpuflow

TARGET_MEMORY_OVER_PLAN = 1.0
COMMAND = (sys.executable, "-m", "gpuflow")


def planned_bytes(arguments: Sequence[str]) -> int:
    """The host memory of a worker, by ``--dry-run``."""
    plan = subprocess.check_output([*COMMAND, *arguments, "--dry-run"], text=True)
    return int(parse_bytes(re.search(r"Host memory +(.*) of ", plan)[1]))


def run_on(workers: int, arguments: Sequence[str], out: Path) -> dict[str, float]:
    """The figures of one run."""
    shutil.rmtree(out, ignore_errors=True)
    arguments = [*arguments, "--workers", str(workers)]
    with patch.dict(os.environ, NUMBA_NUM_THREADS=str(workers)):
        planned = planned_bytes(arguments)
        usage = usage_of([*COMMAND, *arguments])
    spent = gpuflow.open_result(out).attrs["task_seconds"]
    return {
        "wall": usage.seconds,
        "start_up": usage.seconds - sum(spent.values()) / workers,
        "reading": spent.get("reading", 0.0) / workers,
        "kernel": spent.get("computing", 0.0) / workers,
        "writing": spent.get("writing", 0.0) / workers,
        "peak_mb": usage.peak_bytes / 1e6,
        "planned_mb": planned / 1e6,
    }


def measure(report: Report, name: str, scratch: Path) -> None:
    """Add a workflow's four runs, and a row that sums them up."""
    out, runs, compilation = scratch / "out", {}, 0.0
    for times in (1, 10):
        (folder := scratch / f"x{times}").mkdir()
        command, source, *options = WORKLOADS[name](folder, times * report.settings["scale"])
        arguments = [*map(str, (command, source, out, *options)), "--device", "cpu", "--quiet"]
        with patch.dict(os.environ, NUMBA_CACHE_DIR=str(scratch / "cache")):
            if times == 1:
                alone = [*COMMAND, *arguments, "--workers", "0", "--overwrite"]
                compilation = usage_of(alone).seconds - usage_of(alone).seconds
            runs |= {(times, workers): run_on(workers, arguments, out) for workers in (1, 2)}
    report.add_row(
        "in seconds and megabytes; from start-up on, at 10x on one worker",
        workflow=name,
        compiling=max(0.0, compilation),
        **{f"{times}x on {workers}": run["wall"] for (times, workers), run in runs.items()},
        **{column: value for column, value in runs[10, 1].items() if column != "wall"},
    )
    for (times, workers), run in runs.items():
        report.add_row("every run", workflow=name, size=times, workers=workers, **run)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, scale=1)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), metavar="WORKFLOW")
    settings = vars(parser.parse_args(argv))
    json_path, only = settings.pop("json"), settings.pop("only")
    report = Report("Every workflow, end to end, on the CPU", describe_machine(), settings)
    for name in only or WORKLOADS:
        with tempfile.TemporaryDirectory(prefix="gpuflow-benchmark-") as scratch:
            measure(report, name, Path(scratch))
    worst = max(run["peak_mb"] / run["planned_mb"] for run in report.tables["every run"])
    report.at_most("the largest peak of memory over its plan", worst, TARGET_MEMORY_OVER_PLAN)
    report.publish(json_path)


if __name__ == "__main__":
    main()
