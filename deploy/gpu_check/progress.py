"""A pytest plugin for a run under xdist that may be killed at any moment.

It prints each failure at once, and keeps the state of the run in the file that --progress names.
"""

import json
import os
import sys
import time
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add --progress."""
    parser.addoption("--progress", type=Path, metavar="FILE", help="keep the results so far here")


def pytest_configure(config: pytest.Config) -> None:
    """The workers run the tests, and their parent hears of each result."""
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(ContextGuard() if is_worker else Progress(config))


class ContextGuard:
    """Ends a worker whose CUDA context a test has spoilt, so that xdist starts a fresh one.

    After a fault such as an illegal address, every later test in that process would fail.
    """

    failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Note a failure."""
        self.failed |= report.failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logfinish(self) -> None:
        """Try the context, now that the failure has been sent."""
        if self.failed and (cupy := sys.modules.get("cupy")):
            try:
                cupy.cuda.Device().synchronize()
            except Exception:
                os._exit(1)
        self.failed = False


class Progress:
    """What has passed, failed and been skipped, and what is running."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.collected = 0
        self.started: dict[str, float] = {}
        self.running: set[str] = set()
        self.passed: set[str] = set()
        self.failed: dict[str, str] = {}
        self.skipped: dict[str, str] = {}

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        """Count the tests."""
        self.collected = len(ids)
        self._save()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Record a file that cannot be imported."""
        if report.failed:
            self._fail(report.nodeid, str(report.longrepr))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        """Record a test's start."""
        self.started[nodeid] = time.monotonic()
        self.running.add(nodeid)
        self._save()

    @pytest.hookimpl(tryfirst=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        """Say how long a test had run when its process ended."""
        seconds = time.monotonic() - self.started.setdefault(crashitem, time.monotonic())
        report.longrepr = f"It hung or crashed: its process ended after {seconds:.0f} s."
        self.running.discard(crashitem)
        if crashitem in self.failed:
            report.longrepr = "Its process was replaced after this failure."

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        """Record a result, after pytest has printed its own line."""
        yield
        if report.failed:
            self._fail(report.nodeid, str(report.longrepr))
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "known to fail"
            self.skipped[report.nodeid] = reason.removeprefix("Skipped: ")
        elif report.when == "call":
            self.passed.add(report.nodeid)
        if report.when == "teardown":
            self.running.discard(report.nodeid)
            self._save()

    def _fail(self, name: str, traceback: str) -> None:
        self.failed.setdefault(name, traceback)
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        terminal.write_line(f"\nFAILED {name}\n{traceback}")
        terminal.flush()
        self._save()

    def _save(self) -> None:
        state = {
            "passed": len(self.passed - self.failed.keys() - self.running),
            "failed": self.failed,
            "skipped": self.skipped,
            "unfinished": sorted(self.running),
            "not_reached": self.collected - len(self.started),
        }
        path = self.config.option.progress
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(state, indent=2))
        draft.replace(path)
