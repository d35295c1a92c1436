"""Kill every workflow at seeded random moments, resume it, and compare with an undisturbed run.

Too slow for CI: python -m tests.kill_campaign --kills 100
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count, cycle
from pathlib import Path

import psutil

import gpuflow
from gpuflow.cli import main as gpuflow_main
from tests.gpuflow.cases import all_cases, assert_same_bits, with_output
from tests.gpuflow.helpers import is_gone, wait_for, workers_of

BLOWS = {
    "SIGKILL to the client": lambda run: run.kill(),
    "SIGKILL to a worker": lambda run: workers_of(run)[0].kill(),
    "SIGKILL to the group": lambda run: os.killpg(run.pid, signal.SIGKILL),
    "SIGTERM to the group": lambda run: os.killpg(run.pid, signal.SIGTERM),
    "SIGINT to the group": lambda run: os.killpg(run.pid, signal.SIGINT),
}


def strike(arguments, out, blow, delay, rng):
    """Returns the seconds from the blow to the end, or None if the run finished before it."""
    workers = 2 if "worker" in blow else rng.choice([0, 1, 2])
    more = ("--workers", workers, "--checkpoint-every", rng.choice([0, 0.1, 60]))
    with subprocess.Popen(
        [sys.executable, "-m", "gpuflow", *with_output(arguments, out, *more)],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        try:
            wait_for(lambda: out.exists() or run.poll() is not None)
            time.sleep(delay)
            try:
                if run.poll() is not None or b'"complete": true' in root_metadata(out):
                    return None
                children = psutil.Process(run.pid).children(recursive=True)
                BLOWS[blow](run)
            except (psutil.NoSuchProcess, IndexError):
                return None
            struck = time.monotonic()
            errors = run.communicate(timeout=300)[1]
            seconds = time.monotonic() - struck
            wait_for(lambda: all(map(is_gone, children)), seconds=30)
            assert run.returncode == 0 or "worker" not in blow, errors
            assert "Traceback" not in errors or "SIGKILL" in blow, errors
            return seconds
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def root_metadata(out):
    with suppress(FileNotFoundError):
        return (out / "zarr.json").read_bytes()
    return b""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=int, default=2)
    parser.add_argument("--only", nargs="+", metavar="WORKFLOW")
    options = parser.parse_args()
    rng, tally, slowest = random.Random(options.seed), Counter(), 0.0
    cases = {k: v for k, v in all_cases().items() if not options.only or k in options.only}

    with tempfile.TemporaryDirectory() as scratch:
        commands = {}
        for name, build in cases.items():
            (folder := Path(scratch, name)).mkdir()
            commands[name] = [*build(folder, options.scale), "--device", "cpu", "--quiet"]
            assert not gpuflow_main(with_output(commands[name], folder / "calm", "--workers", 0))
        for attempt, name in zip(count(), cycle(cases)):
            if tally.total() == options.kills:
                break
            calm, out = Path(scratch, name, "calm"), Path(scratch, name, f"out{attempt}")
            blow = rng.choice(list(BLOWS))
            delay = rng.uniform(0, 0.5 + gpuflow.open_result(calm).attrs["seconds"])
            if (seconds := strike(commands[name], out, blow, delay, rng)) is None:
                continue
            assert not gpuflow_main(with_output(commands[name], out, "--workers", 0))
            assert_same_bits(out, calm)
            tally[blow] += 1
            slowest = max(slowest, seconds if "SIGINT" in blow else 0)
            reused = "{units_reused} of {units}".format(**gpuflow.open_result(out).attrs)
            print(f"{tally.total()}: {name}, {blow} at {delay:.2f} s; {reused} reused", flush=True)
    print(f"Every result had the same bits after {dict(tally)}. Slowest Ctrl-C: {slowest:.1f} s.")


if __name__ == "__main__":
    main()
