"""How each workflow's time grows with its input, without the start-up that hides it in small runs.

The inputs are those of tests/gpuflow/cases. Figures are the CPU time of one run in this process.
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from _harness import Report, argument_parser, describe_machine

from gpuflow.cli import main as gpuflow_main

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.gpuflow.cases import all_cases, with_output


def cpu_seconds(case: Sequence[str], out: Path) -> float:
    """Run a case."""
    start = time.process_time()
    if gpuflow_main(with_output(case, out, "--device", "cpu", "--workers", 0, "--quiet")):
        raise SystemExit(f"No figures: {case[0]} failed.")
    return time.process_time() - start


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    settings = vars(argument_parser(__doc__, scale=2).parse_args(argv))
    json_path = settings.pop("json")
    report = Report("Time at ten times the size", describe_machine(), settings)
    for name, build in all_cases().items():
        seconds = []
        for scale in (1, settings["scale"], 10 * settings["scale"]):  # The first warms up.
            with tempfile.TemporaryDirectory(prefix="gpuflow-benchmark-") as scratch:
                seconds.append(cpu_seconds(build(Path(scratch), scale), Path(scratch, "out")))
        _, small, large = seconds
        report.add_row("CPU seconds", workflow=name, small=small, large=large, ratio=large / small)
    report.publish(json_path)


if __name__ == "__main__":
    main()
