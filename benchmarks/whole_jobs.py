"""Whole jobs, from a file to a file, beside the tool that their users would otherwise run.

Each run is a new process with default options, on the first two cores, so imports and the start of
any workers count. Caches of compiled code are warm, and the input was just written, so it may be in
the page cache. The peers are the scripts in peers/. They write their own formats, without
compression or checksums. All goes in a temporary folder (see TMPDIR), which needs 20 GB.

`--data` is the folder of real samples that the tests use, and `--baseline` a checkout of version
0.1, which stands in for a peer in painting. Tracking is set against the length of the recording.
"""

import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from _harness import CAN_PIN, Report, Usage, argument_parser, describe_machine, usage_of
from _jobs import JOBS, Command, Job, Sources

import gpuflow

OURS = "gpuflow"
TARGET_SPEED_UP = 2.0
TARGET_SECONDS_BEHIND = 1.0
TARGET_SHARE_OF_WRITING = 1 / 3
_LARGER_BY = 10
# A peer that is this many times slower than any contender decides no target, and runs once.
_NOT_WORTH_REPEATING = 4
_PEERS = ("aare", "topotoolbox", "pystackreg", "opencv-python-headless", "connected-components-3d")


def timed(command: Command, out: Path, keep: Path) -> Usage:
    """Run into an empty folder. What it wrote is kept, in place of its last run's."""
    shutil.rmtree(keep, ignore_errors=True)
    out.mkdir()
    if hasattr(os, "sync"):  # Otherwise the disk is still busy with the run before.
        os.sync()
    usage = usage_of([str(word) for word in command])
    out.rename(keep)
    return usage


def contest(job: Job, folder: Path, repeats: int, *, warm_up: bool) -> dict[str, list[Usage]]:
    """Run the contenders in turn, and leave the last files of all in ``out``."""
    commands, out = {OURS: job.ours}, folder / "out"
    for name, peer in job.peers.items():
        if find_spec(peer.package):
            commands[name] = peer.command
        else:
            print(f"{name} is not installed, and is left out.", file=sys.stderr)
    kept = {name: folder / f"kept{number}" for number, name in enumerate(commands)}
    for name in commands if warm_up else ():
        timed(commands[name], out, kept[name])
    usages: dict[str, list[Usage]] = {name: [] for name in commands}
    for _ in range(repeats):
        best = min((usage.seconds for each in usages.values() for usage in each), default=0)
        for name, command in commands.items():
            earlier = usages[name]
            if name == OURS or not earlier or earlier[0].seconds < _NOT_WORTH_REPEATING * best:
                earlier.append(timed(command, out, kept[name]))
    out.mkdir()
    for file in (file for each in kept.values() for file in list(each.iterdir())):
        file.rename(out / file.name)
    return usages


def measure(report: Report, name: str, job: Job, folder: Path, *, is_large: bool) -> None:
    """Add a row for each peer, and the targets against the fastest."""
    usages = contest(job, folder, report.settings["repeats"], warm_up=not is_large)
    seconds = {who: statistics.median(u.seconds for u in each) for who, each in usages.items()}
    ours = seconds.pop(OURS)
    differences = {who: float(job.peers[who].difference()) for who in seconds}
    for who, difference in differences.items():
        if not difference <= job.tolerance:
            raise SystemExit(
                f"No figures: {name} differs from {who} by {difference} {job.measure}."
            )
    if job.recording_seconds:
        seconds["the recording"] = job.recording_seconds
    spent = gpuflow.open_result(folder / "out/ours.zarr").attrs["task_seconds"]
    writing = spent.get("writing", 0.0) / sum(spent.values())
    for who, theirs in seconds.items() or [(None, None)]:
        report.add_row(
            "whole jobs",
            job=name,
            input=job.input,
            seconds=ours,
            peer=who or "none",
            peer_seconds=theirs,
            speed_up=theirs and theirs / ours,
            difference=f"{differences[who]:.2g} {job.measure}" if who in differences else "-",
            waiting_to_write=writing,
            peak_mb=max(usage.peak_bytes for usage in usages[OURS]) / 1e6,
        )
    if is_large:
        report.at_most(f"{name}: share of writing", writing, TARGET_SHARE_OF_WRITING)
    if seconds and is_large:
        report.at_least(f"{name}: speed-up", min(seconds.values()) / ours, TARGET_SPEED_UP)
    elif seconds:
        behind = ours - min(seconds.values())
        report.at_most(f"{name}: seconds behind at the usual size", behind, TARGET_SECONDS_BEHIND)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, repeats=3, shrink=1)
    parser.add_argument("--only", nargs="+", choices=list(JOBS), metavar="JOB")
    for flag, variable in (("--data", "GPUFLOW_SAMPLE_DATA"), ("--baseline", "GPUFLOW_BASELINE")):
        given, text = os.environ.get(variable), f"default: ${variable}"
        parser.add_argument(flag, type=Path, default=given, metavar="FOLDER", help=text)
    options = parser.parse_args(argv)
    sources = Sources(*(path and path.resolve() for path in (options.data, options.baseline)))
    if CAN_PIN:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    settings = {"repeats": options.repeats, "real_data": bool(sources.data)}
    report = Report("Whole jobs on two cores", describe_machine(*_PEERS, "libertem"), settings)
    for name in options.only or JOBS:
        build, usual = JOBS[name]
        for times in (1, _LARGER_BY):
            with tempfile.TemporaryDirectory(prefix="gpuflow-benchmark-") as scratch:
                folder = Path(scratch)
                if job := build(folder, max(2, usual // options.shrink) * times, sources):
                    measure(report, name, job, folder, is_large=times > 1)
    report.publish(options.json)


if __name__ == "__main__":
    main()
