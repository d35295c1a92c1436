"""Kill every workflow at seeded random moments, resume it, and compare with an undisturbed run.

Too slow for CI: python -m tests.kill_campaign --kills 300
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count, cycle
from pathlib import Path

import numpy as np
import psutil

import gpuflow
from gpuflow.cli import main as gpuflow_main
from gpuflow.runtime.resume.ledger import holds_saved_work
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
    """The seconds from the blow to the end, and whether work was saved; None if it came late."""
    workers = 2 if "worker" in blow else rng.choice([0, 1, 2])
    # Most blows wait until work is saved. The others also meet the start and the default interval.
    is_patient = rng.random() < 0.75
    every = rng.choice([0, 0.05] if is_patient else [0, 0.05, 60])
    more = ("--workers", workers, "--checkpoint-every", every)
    watched = out
    if out.exists():
        more, watched = (*more, "--overwrite"), Path(f"{out}.replacement")
    with subprocess.Popen(
        [sys.executable, "-m", "gpuflow", *with_output(arguments, out, *more)],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        try:
            wait_for(lambda: has_begun(watched, is_patient) or run.poll() is not None)
            time.sleep(delay)
            try:
                if run.poll() is not None or has_ended(watched):
                    return None
                children = psutil.Process(run.pid).children(recursive=True)
                had_saved = has_begun(watched, must_have_saved=True)
                BLOWS[blow](run)
            except (psutil.NoSuchProcess, IndexError):
                return None
            struck = time.monotonic()
            errors = run.communicate(timeout=300)[1]
            seconds = time.monotonic() - struck
            wait_for(lambda: all(map(is_gone, children)), seconds=30)
            assert run.returncode == 0 or "worker" not in blow, errors
            assert "Traceback" not in errors or "SIGKILL" in blow, errors
            return seconds, had_saved
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def has_begun(out, must_have_saved):
    with suppress(FileNotFoundError):
        return (
            holds_saved_work(f"{out}/_progress") if must_have_saved else (out / "zarr.json").stat()
        )
    return False


def has_ended(out):
    with suppress(FileNotFoundError):
        return b'"complete": true' in (out / "zarr.json").read_bytes()
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=int, default=4)
    parser.add_argument("--only", nargs="+", metavar="WORKFLOW")
    options = parser.parse_args()
    rng, tally, slowest = random.Random(options.seed), Counter(), 0.0
    after_saving = 0
    cases = {k: v for k, v in all_cases().items() if not options.only or k in options.only}

    with tempfile.TemporaryDirectory() as scratch:
        commands = {}
        for name, build in cases.items():
            (folder := Path(scratch, name)).mkdir()
            commands[name] = [*build(folder, options.scale), "--device", "cpu", "--quiet"]
            calm = with_output(commands[name], folder / "calm", "--workers", 0, "--overwrite")
            for _ in range(2):  # The second is timed without compiling.
                assert not gpuflow_main(calm)
        for attempt, name in zip(count(), cycle(cases)):
            if tally.total() == options.kills:
                break
            calm, out = Path(scratch, name, "calm"), Path(scratch, name, f"out{attempt}")
            blow = rng.choice(list(BLOWS))
            delay = rng.uniform(0, gpuflow.open_result(calm).attrs["seconds"])
            if rng.random() < 0.2:  # The run is to replace an earlier result.
                gpuflow.ingest(np.ones((1, 2, 2)), out, quiet=True)
            if (struck := strike(commands[name], out, blow, delay, rng)) is None:
                continue
            seconds, had_saved = struck
            assert not gpuflow_main(with_output(commands[name], out, "--workers", 0))
            assert_same_bits(out, calm)
            tally[blow] += 1
            slowest = max(slowest, seconds if "SIGINT" in blow else 0)
            after_saving += had_saved
            reused = "{units_reused} of {units}".format(**gpuflow.open_result(out).attrs)
            assert not list(out.parent.glob(f"{out.name}.replacement*"))
            shutil.rmtree(out)
            print(f"{tally.total()}: {name}, {blow} at {delay:.2f} s; {reused} reused", flush=True)
    print(f"Every result had the same bits after {dict(tally)}. Slowest Ctrl-C: {slowest:.1f} s.")
    print(f"{after_saving} of the blows came after work was saved.")


if __name__ == "__main__":
    main()
