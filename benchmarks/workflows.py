"""Every workflow's command from store to store: one and two workers, and ten times the size.

The inputs are those of tests/gpuflow/cases. Each figure is one run with warm caches. Reading,
kernel and writing are the workers' own times, per worker; start-up is the rest of the wall time.
Compilation is what an empty Numba cache adds to a run in one process. Memory is the peak resident
size of the largest process, beside the plan's figure for a worker.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

from _harness import Report, argument_parser, describe_machine, usage_of

import gpuflow
from gpuflow.cli import main as gpuflow_main

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.gpuflow.cases import all_cases, with_output

TARGET_MEMORY_OVER_PLAN = 1.0


def planned_bytes(arguments: Sequence[str]) -> int:
    """The host memory of a worker, by ``--dry-run``."""
    with patch("builtins.print") as shown:
        gpuflow_main([*arguments, "--dry-run"])
    return sum(shown.call_args.args[0].host_memory.values())


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, scale=1)
    parser.add_argument("--only", nargs="+", choices=list(all_cases()), metavar="WORKFLOW")
    settings = vars(parser.parse_args(argv))
    json_path, only = settings.pop("json"), settings.pop("only")
    report = Report("Every workflow, end to end, on the CPU", describe_machine(), settings)
    command, worst = [sys.executable, "-m", "gpuflow"], 0.0

    for name, build in all_cases().items():
        if only and name not in only:
            continue
        with tempfile.TemporaryDirectory(prefix="gpuflow-benchmark-") as scratch:
            out, compilation = Path(scratch, "out"), None
            for times in (1, 10):
                (folder := Path(scratch, f"x{times}")).mkdir()
                case = build(folder, times * settings["scale"])
                arguments = with_output(case, out, "--device", "cpu", "--quiet")
                with patch.dict(os.environ, NUMBA_CACHE_DIR=str(Path(scratch, "cache"))):
                    if compilation is None:
                        alone = [*command, *arguments, "--workers", "0", "--overwrite"]
                        compilation = usage_of(alone).seconds - usage_of(alone).seconds
                    for workers in (1, 2):
                        shutil.rmtree(out)
                        options = [*arguments, "--workers", str(workers)]
                        planned = planned_bytes(options)
                        usage = usage_of([*command, *options])
                        spent = gpuflow.open_result(out).attrs["task_seconds"]
                        worst = max(worst, usage.peak_bytes / planned)
                        report.add_row(
                            "seconds, and megabytes",
                            workflow=name,
                            size=f"{times}x",
                            workers=workers,
                            wall=usage.seconds,
                            start_up=usage.seconds - sum(spent.values()) / workers,
                            compilation=compilation,
                            reading=spent.get("reading", 0.0) / workers,
                            kernel=spent.get("computing", 0.0) / workers,
                            writing=spent.get("writing", 0.0) / workers,
                            peak_mb=usage.peak_bytes / 1e6,
                            planned_mb=planned / 1e6,
                        )
    report.at_most("the largest peak over its plan", worst, TARGET_MEMORY_OVER_PLAN)
    report.publish(json_path)


if __name__ == "__main__":
    main()
