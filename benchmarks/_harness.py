"""What all benchmarks share: timing, a description of the machine, and output.

A script exits with status 0 whether or not its targets are met. It gives no figures, and fails,
if its contenders' answers differ.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from gpukernels.device import GpuUnavailableError, WorkingGpu, probe_gpu

EMULATOR = "Emulated GPU"
CAN_PIN = hasattr(os, "sched_setaffinity")

_PACKAGES = ("gpuflow", "numpy", "numba", "dask", "zarr", "cupy-cuda12x", "cupy-cuda13x")

# Linux starts a child's peak at its parent's, so the command gets a parent that holds nothing.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, time.perf_counter() - start)
sys.exit(status)
"""
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Contender:
    """One way to do the work. Only `run` is timed, and it must not return before the work ends.

    `prepare` precedes each run. `answer` fetches the result of the last, for comparison.
    `warm_ups` untimed runs absorb compilation, tuning and the first touch of memory.
    """

    run: Callable[[], object]
    answer: Callable[[], Any] | None = None
    prepare: Callable[[], object] = lambda: None
    warm_ups: int = 1


@dataclass(frozen=True)
class Timing:
    """The seconds that each repeat took."""

    seconds: tuple[float, ...]

    @property
    def median(self) -> float:
        """The median, in seconds."""
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Slowest minus fastest, as a share of the median."""
        return (max(self.seconds) - min(self.seconds)) / self.median

    def figures(self) -> dict[str, float]:
        """The columns that every timed row has."""
        return {"median_s": self.median, "spread_percent": 100 * self.spread}


def race(
    contenders: Mapping[str, Contender],
    repeats: int,
    agree: Callable[[Any, Any], bool] = np.array_equal,
) -> dict[str, Timing]:
    """Time the contenders in turn, so that a change in the machine's load hits them all alike.

    Each answer of the last round is compared with the first before the next contender runs, so
    contenders may share an output.
    """
    for contender in contenders.values():
        for _ in range(contender.warm_ups):
            contender.prepare()
            contender.run()
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    first_name, first_answer = None, None
    for repeat in range(repeats):
        for name, contender in contenders.items():
            contender.prepare()
            start = time.perf_counter()
            contender.run()
            seconds[name].append(time.perf_counter() - start)
            if repeat < repeats - 1 or contender.answer is None:
                continue
            if first_name is None:
                first_name, first_answer = name, np.array(contender.answer())
            elif not agree(first_answer, contender.answer()):
                raise SystemExit(f"No figures: {name!r} and {first_name!r} give different answers.")
    return {name: Timing(tuple(times)) for name, times in seconds.items()}


class Usage(NamedTuple):
    """What a command took."""

    peak_bytes: int
    seconds: float


def usage_of(command: Sequence[str]) -> Usage:
    """Run `command`, and measure its peak resident memory and its wall time."""
    done = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, *command], stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        raise SystemExit(f"No figures: {' '.join(command)} failed with status {done.returncode}.")
    peak, seconds = done.stdout.split()
    return Usage(int(peak) * _MAXRSS_BYTES, float(seconds))


@contextmanager
def one_core() -> Iterator[None]:
    """Keep this thread on one core, where the system allows it. Also works as a decorator."""
    if not CAN_PIN:
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def describe_machine(*peers: str) -> dict[str, Any]:
    """The hardware, its load now, and the versions of our packages and of `peers`."""
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line for line in lines if line.startswith("model name")).split(":")[1].strip()
    machine = {
        "cpu": cpu,
        "cores": len(os.sched_getaffinity(0)) if CAN_PIN else os.cpu_count(),
        "memory_gb": psutil.virtual_memory().total / 1e9,
        "load_at_start": psutil.getloadavg()[0],
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    for package in (*_PACKAGES, *peers):
        with suppress(PackageNotFoundError):
            machine[package] = version(package)
    return machine


@dataclass
class Report:
    """A benchmark's figures. The rows of one table share their keys."""

    benchmark: str
    machine: dict[str, Any]
    settings: dict[str, Any]
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    targets: list[dict[str, Any]] = field(default_factory=list)

    def add_row(self, table: str, **columns: Any) -> None:
        """Append a row to `table`."""
        self.tables.setdefault(table, []).append(columns)

    def at_least(self, name: str, measured: float, target: float) -> None:
        """Record a figure that should reach `target`."""
        self._add_target(name, measured, "at least", target, measured >= target)

    def at_most(self, name: str, measured: float, target: float) -> None:
        """Record a figure that should not exceed `target`."""
        self._add_target(name, measured, "at most", target, measured <= target)

    def publish(self, json_path: Path | None) -> None:
        """Print everything, and write it to `json_path` if there is one."""
        print(self.benchmark)
        for facts in (self.machine, self.settings):
            print(", ".join(f"{name} {cell(value)}" for name, value in facts.items()))
        for title, rows in self.tables.items():
            print(f"\n{title}", *_aligned(rows), sep="\n")
        if self.targets:
            print()
        for target in self.targets:
            print(
                f"{'MET' if target['met'] else 'MISSED':6}  {target['name']}: "
                f"{target['measured']:.3f} (target: {target['bound']} {target['target']:g})"
            )
        if json_path is not None:
            json_path.write_text(json.dumps(asdict(self), indent=2) + "\n")

    def _add_target(self, name: str, measured: float, bound: str, target: float, met: bool) -> None:
        self.targets.append(
            {"name": name, "measured": measured, "bound": bound, "target": target, "met": bool(met)}
        )


def argument_parser(description: str | None, **sizes: int) -> argparse.ArgumentParser:
    """A parser with ``--json`` and, for each of `sizes`, a flag with that default."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=_new_file, metavar="FILE", help="also write the report here")
    for name, default in sizes.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(
            flag, type=_positive, default=default, metavar="N", help=f"default: {default}"
        )
    return parser


def gpu_or_exit(parser: argparse.ArgumentParser, only_checking: bool) -> WorkingGpu:
    """The GPU to measure. The emulator will do only for checking answers."""
    try:
        gpu = probe_gpu()
    except GpuUnavailableError as error:
        parser.exit(2, f"No figures: {error}; run this on a machine with a working GPU.\n")
    if gpu.name == EMULATOR and not only_checking:
        parser.exit(2, "No figures: the GPU is emulated; use a real card, or --check.\n")
    return gpu


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not {text!r}")
    return int(text)


def _new_file(text: str) -> Path:
    """Checked at the start, so that a mistyped path does not cost a run."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"give a file in a folder that exists, not {text!r}")
    return path


def cell(value: object) -> str:
    """A value as a table shows it."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def _aligned(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    columns = []
    for name, first in rows[0].items():
        cells = [name, *(cell(row[name]) for row in rows)]
        pad = str.ljust if isinstance(first, str) else str.rjust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return ["  " + "  ".join(line).rstrip() for line in zip(*columns, strict=True)]
