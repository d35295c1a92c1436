"""Run every workflow on a fresh local cluster, again and again, and report any worker that is lost.

Too slow for CI: python -m tests.soak --minutes 30. It finds more on a busy machine.
"""

import argparse
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from tests.gpuflow.cases import all_cases, assert_same_bits, with_output
from tests.gpuflow.helpers import python


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--scale", type=int, default=2)
    parser.add_argument("--only", nargs="+", metavar="WORKFLOW")
    options = parser.parse_args()
    cases = {k: v for k, v in all_cases().items() if not options.only or k in options.only}
    scratch, commands = Path(tempfile.mkdtemp(prefix="gpuflow-soak-")), {}
    deadline, n_runs, n_faults = time.monotonic() + 60 * options.minutes, 0, 0
    for name in cycle(cases):
        if time.monotonic() > deadline:
            break
        is_first, folder = name not in commands, scratch / name
        if is_first:
            folder.mkdir()
            commands[name] = [*cases[name](folder, options.scale), "--device", "cpu"]
        out = folder / ("first" if is_first else "again")
        done = python(
            "-m", "gpuflow", *with_output(commands[name], out, "--workers", 2, "--overwrite")
        )
        n_runs += 1
        if done.returncode or "was lost" in done.stderr or "Traceback" in done.stderr:
            n_faults += 1
            print(f"Run {n_runs}, of {name}:\n{done.stderr}", flush=True)
        else:
            assert_same_bits(out, folder / "first")
    print(f"{n_faults} of {n_runs} runs lost a worker or failed. Files and logs are in {scratch}.")
    return bool(n_faults)


if __name__ == "__main__":
    sys.exit(main())
