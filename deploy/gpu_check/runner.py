"""Run commands one after another within a deadline, and keep a report of them."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from .summary import Entry, failures, step_line

ROOT = Path(__file__).resolve().parents[2]
_MOST_CHARACTERS_A_STEP = 3000


@dataclass
class Step:
    """A command, with its claim on the time left.

    It is not run if `skip` gives a reason. To pass, it must exit with 0, print `must_print`, and
    leave JSON in `result` if that is set. The report has that JSON under `result_name`.
    """

    name: str
    command: list[str]
    seconds: float
    skip: str | None = None
    must_print: str = ""
    result: Path | None = None
    result_name: str = "result"


class Check:
    """Runs steps within one deadline, and keeps the report on disk up to date."""

    def __init__(self, out: Path, seconds: float, only: Sequence[str] = ()) -> None:
        self.out = out
        self.deadline = time.monotonic() + seconds
        self.environment = environment_for_steps()
        self.report: dict[str, Any] = {
            "passed": False,
            "finished": False,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "python": sys.executable,
            "only": only,
            "gpus": None,
            "steps": [],
        }
        self.save()

    def run_all(self, steps: list[Step]) -> None:
        """Share the time left in proportion, so that a step that hangs starves no later one.

        The step at hand counts twice: it matters more than later ones, and most steps end early.
        """
        for index, step in enumerate(steps):
            own = 2 * step.seconds
            later = sum(other.seconds for other in steps[index + 1 :] if not other.skip)
            self.record(self.run(step, self.time_left() * own / (own + later)))

    def run(self, step: Step, seconds: float | None = None) -> Entry:
        """Run one step and return its entry for the report."""
        log = self.out / f"{step.name}.log"
        entry: Entry = {"name": step.name, "log": log.name, "seconds": 0.0}
        if step.result:
            step.result.unlink(missing_ok=True)
        if step.skip:
            log.write_text(f"skipped: {step.skip}\n")
            return entry | {"status": "skipped", "reason": step.skip}
        seconds = min(step.seconds if seconds is None else seconds, self.time_left())
        entry["command"] = shlex.join(step.command)
        began = time.monotonic()
        code, reason = None, "interrupted"
        try:
            code, reason = self._execute(step.command, log, seconds)
        finally:
            entry |= {"exit_code": code, "seconds": round(time.monotonic() - began, 1)}
            entry |= _judge(step, log, code, reason)
            if reason == "interrupted":
                self.record(entry)
        return entry

    def record(self, entry: Entry) -> Entry:
        """Add a step's entry to the report, and print it in case the check is killed later."""
        self.report["steps"].append(entry)
        self.save()
        print(step_line(entry), flush=True)
        if details := failures([entry], self.out, _MOST_CHARACTERS_A_STEP):
            print(f"\n{details}\n", flush=True)
        return entry

    def finish(self) -> bool:
        """Give the verdict."""
        failed = any(step["status"] == "failed" for step in self.report["steps"])
        self.report |= {"finished": True, "passed": bool(self.report["gpus"] and not failed)}
        self.save()
        return bool(self.report["passed"])

    def save(self) -> None:
        """Write the report, so that even a killed check leaves one."""
        (self.out / "report.json").write_text(json.dumps(self.report, indent=2) + "\n")

    def time_left(self) -> float:
        """Seconds until the deadline."""
        return max(0.0, self.deadline - time.monotonic())

    def _execute(
        self, command: list[str], log: Path, seconds: float
    ) -> tuple[int | None, str | None]:
        """The exit status, or why there is none."""
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                return None, f"cannot start {command[0]}: {error.strerror}"
        try:
            return process.wait(seconds), None
        except subprocess.TimeoutExpired:
            return None, f"timed out after {seconds:.0f} s"
        finally:
            # Also after a normal exit: a worker left behind would hold the GPU's memory.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # stuck in the driver
                process.wait(2)


def environment_for_steps(*more_paths: Path) -> dict[str, str]:
    """This environment with the checkout on the path, and without the emulator."""
    inherited = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    real = [Path(p).resolve() for p in inherited if not Path(p, "gpu_emulator").exists()]
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "workflows", *more_paths, *real]))
    kept = {k: v for k, v in os.environ.items() if not k.startswith("GPU_EMULATOR")}
    return kept | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}


def _judge(step: Step, log: Path, code: int | None, reason: str | None) -> Entry:
    """The status of a step that has ended, the reason for it, and the JSON that it left."""
    entry: Entry = {}
    output = log.read_text(errors="replace")
    if code:
        last_line = output.strip().rpartition("\n")[2].strip("= ")
        reason = last_line[:200] or f"exit status {code}"
    elif not reason and step.must_print not in output:
        reason = f"it did not print {step.must_print!r}"
    if step.result:
        try:
            entry[step.result_name] = json.loads(step.result.read_text())
        except (OSError, ValueError):
            reason = reason or f"it left no JSON in {step.result.name}"
    return entry | {"status": "failed" if reason else "passed", "reason": reason}
