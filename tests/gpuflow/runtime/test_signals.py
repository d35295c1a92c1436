"""Real signals to real processes. The script has no ``__main__`` guard, as users' often do not."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from gpuflow.runtime import run
from tests.gpuflow.helpers import is_gone, random_frames, wait_for, workers_of, write_zarr
from tests.gpuflow.sum_job import SumJob, added, assert_total, hurry

pytestmark = pytest.mark.deploy

FRAMES = random_frames((160, 3, 4)) + 1
SCRIPT = """
from gpuflow.runtime import run
from tests.gpuflow.sum_job import SumJob

print("started")
run(SumJob("in.zarr", log="log", seconds_per_step=0.2), "out.zarr", **{options})
"""


@contextmanager
def running(folder, until=None, **options):
    """The script, once it has added a few of its 160 steps or `until` holds for its process."""
    until = until or (lambda process: len(added(folder / "log")) >= 6)
    write_zarr(folder / "in.zarr", FRAMES, (1, 3, 4))
    (folder / "script.py").write_text(SCRIPT.format(options=options))
    with subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A test run started in the background would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_for(lambda: until(psutil.Process(process.pid)) or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def resume(folder):
    result = run(SumJob(folder / "in.zarr"), folder / "out.zarr")
    assert_total(result, FRAMES)
    return result.units_reused


@pytest.mark.parametrize(
    ("number", "workers"), [(signal.SIGTERM, 0), (signal.SIGTERM, 2), (signal.SIGINT, 2)]
)
def test_a_signal_to_the_process_group_loses_nothing(tmp_path, number, workers):
    with running(tmp_path, workers=workers, checkpoint_every=3600) as process:
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        process.communicate(timeout=60)
        wait_for(lambda: all(map(is_gone, children)), seconds=30)

    assert process.returncode == -number
    assert 6 <= resume(tmp_path) == len(added(tmp_path / "log")) < len(FRAMES)


def test_ctrl_c_while_the_cluster_starts_is_orderly(tmp_path):
    def is_importing(process):
        with suppress(psutil.NoSuchProcess):  # Imports start short-lived children too.
            return any(c.memory_info().rss > 30e6 for c in workers_of(process))

    with running(tmp_path, until=is_importing, workers=1) as process:
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=60)
        wait_for(lambda: all(map(is_gone, children)), seconds=30)

    assert errors.count("Traceback") == 1, errors  # the script's own
    assert errors.endswith("KeyboardInterrupt\n")


def test_a_kill_costs_only_the_work_since_the_last_checkpoint(tmp_path):
    with running(tmp_path, workers=0, checkpoint_every=0) as process:
        process.kill()
    n_added = len(added(tmp_path / "log"))
    assert resume(tmp_path) in (n_added - 1, n_added)


def test_a_killed_worker_is_replaced_and_nothing_is_counted_twice(tmp_path):
    with running(tmp_path, workers=1, checkpoint_every=0) as process:
        family = [
            psutil.Process(process.pid),
            *psutil.Process(process.pid).children(recursive=True),
        ]
        sockets = [s for member in family for s in member.net_connections() if s.status == "LISTEN"]
        os.kill(added(tmp_path / "log")[0][1], signal.SIGKILL)
        hurry(tmp_path / "log")
        output, errors = process.communicate(timeout=120)

    assert (process.returncode, output) == (0, "started\n"), errors
    assert "Traceback" not in errors
    assert "Dashboard: http://127.0.0.1:" in errors
    assert len(sockets) >= 4
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    log = added(tmp_path / "log")
    assert len({process_id for _, process_id in log}) == 2
    assert len(log) <= len(FRAMES) + 1
    resume(tmp_path)
