"""Faults of GPUs, workers, disks and other runs."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path
from types import SimpleNamespace

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, Security, get_worker

import gpuflow
from gpuflow.runtime import run
from gpuflow.runtime.api.options import Options
from gpuflow.runtime.cluster import crew, dask_internals, fitness
from gpuflow.runtime.cluster.clients import local_client
from gpuflow.runtime.conductor import Conductor, Workers
from gpuflow.runtime.execution.interruption import Interruption
from gpuflow.runtime.execution.progress import Progress
from gpuflow.runtime.planning.resources import Resources, local_resources
from gpuflow.runtime.resume import claim, stamps
from gpuflow.runtime.resume.destination import Destination
from gpukernels.device import GpuMemoryError, Workspace, probe_gpu
from tests.gpuflow.helpers import assert_histogram, random_frames, wait_for, write_zarr
from tests.gpuflow.sum_job import SumJob, added, assert_total

FRAMES = random_frames((48, 3, 4)) + 1


@pytest.fixture
def store(tmp_path):
    return write_zarr(tmp_path / "in.zarr", FRAMES, (1, 3, 4))


class Hungry(SumJob):
    """Takes 1 MB of the GPU for each step of a batch, which it never told the planner."""

    def batch_steps(self, parts, backend):
        return 16

    def start(self, parts, context):
        workspace = context.resources.enter_context(Workspace())
        self.held = workspace.empty((context.batch_steps << 20,), "uint8", "a batch")
        return super().start(parts, context)


@pytest.mark.emulator
def test_a_launch_that_finds_no_memory_gets_smaller_batches(store, tmp_path, monkeypatch):
    from cupy.cuda import driver

    start = Hungry.start

    def failing_while_large(self, parts, context):
        if context.batch_steps > 4:
            raise driver.CUDADriverError(2)
        return start(self, parts, context)

    monkeypatch.setattr(Hungry, "start", failing_while_large)
    assert_total(run(Hungry(store), tmp_path / "out", device="gpu"), FRAMES)


@pytest.mark.emulator
def test_a_gpu_out_of_memory_gets_smaller_batches(store, tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_EMULATOR_MEMORY", str(900 << 10))
    with pytest.raises(GpuMemoryError, match=r"even for the smallest batch.*--device cpu"):
        run(Hungry(store), tmp_path / "out", device="gpu")
    monkeypatch.setenv("GPU_EMULATOR_MEMORY", str(5 << 20))
    result = run(Hungry(store, log=tmp_path / "log"), tmp_path / "out", device="gpu")
    assert_total(result, FRAMES)
    assert [step for step, _ in added(tmp_path / "log")] == list(range(0, 48, 4))


class Poisoning(SumJob):
    """Once, midway, it leaves its process's GPU failing for good, as an illegal address does."""

    def reader(self, parts, context):
        read = super().reader(parts, context)

        def read_on_the_gpu(steps):
            if steps.start == 20 and not (flag := Path(f"{self.log}.poisoned")).exists():
                flag.touch()
                os.environ["GPU_EMULATOR_BROKEN"] = "0,1"
            probe_gpu()
            return read(steps)

        return read_on_the_gpu


@pytest.mark.emulator
@pytest.mark.deploy
def test_a_poisoned_context_restarts_its_worker(store, tmp_path):
    log = tmp_path / "log"
    with pytest.warns(gpuflow.GpuflowWarning, match="is restarting: a test kernel failed"):
        result = run(Poisoning(store, log=log), tmp_path / "out", device="gpu", workers=1)
    assert_total(result, FRAMES)
    assert sorted(step for step, _ in added(log)) == list(range(48))
    assert len({process for _, process in added(log)}) == 2


class Quitting(SumJob):
    """Midway, its worker closes itself, as Dask's do when a heartbeat raises."""

    def reader(self, parts, context):
        read, worker = super().reader(parts, context), get_worker()

        def read_or_quit(steps):
            flag = Path(f"{self.log}.quit")
            if steps.start == 20 and not flag.exists():
                flag.touch()
                worker.loop.add_callback(worker.close)
                wait_for(lambda: worker.status.name != "running")
            return read(steps)

        return read_or_quit


@pytest.mark.deploy
def test_a_worker_that_closes_itself_is_replaced_even_after_a_long_sleep(
    store, tmp_path, monkeypatch
):
    log = tmp_path / "log"

    def clock_of_a_suspended_client():
        """Sleeps for an hour as the first worker quits, and wakes when it has gone."""
        if not (tmp_path / "log.quit").exists():
            return time.monotonic()
        wait_for(lambda: not psutil.pid_exists(added(log)[0][1]))
        return time.monotonic() + 3600

    clock = SimpleNamespace(monotonic=clock_of_a_suspended_client, sleep=time.sleep)
    monkeypatch.setattr(crew, "time", clock)
    job = Quitting(store, log=log)
    with pytest.warns(gpuflow.GpuflowWarning, match="was lost: it closed itself.*Reason: "):
        assert_total(run(job, tmp_path / "out", device="cpu", workers=1), FRAMES)
    assert len({process for _, process in added(log)}) == 2


def test_workers_start_under_pdb_and_after_a_notebooks_reset(store, tmp_path, monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__spec__")
    assert_total(run(SumJob(store), tmp_path / "out", device="cpu", workers=1), FRAMES)


@pytest.mark.deploy
def test_workers_that_keep_closing_end_the_job_and_it_resumes(store, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_internals, "_REPLACEMENTS", 0)
    monkeypatch.setattr(crew, "_SECONDS_TO_RESTART", 0)
    job = Quitting(store, log=tmp_path / "log")
    with pytest.raises(gpuflow.ClusterError, match=r"have ended.*resume.*--workers 0"):
        run(job, tmp_path / "out", device="cpu", workers=1, checkpoint_every=0)
    result = run(SumJob(store), tmp_path / "out")
    assert_total(result, FRAMES)
    assert result.units_reused > 0


def test_a_cluster_of_ours_admits_no_stranger():
    with local_client(Resources("cpu", [], 1, 1 << 30)) as client:
        address = client.scheduler.address
        assert address.startswith("tls://127.0.0.1:")
        with pytest.raises(Exception, match=r"(?i)certificate"):
            Client(address, security=Security.temporary(), timeout=1)
        with pytest.raises(OSError, match=r"closed|Timed out"):
            Client(address.replace("tls", "tcp"), timeout=1)


def test_credentials_are_private_and_configure_dask(command, tmp_path):
    folder = tmp_path / "keys é"
    assert command("credentials", folder)[0] == 0
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}
    script = (
        "from distributed import Security; s = Security(); "
        "print(s.require_encryption, s.get_connection_args('client')['ssl_context'].verify_mode)"
    )
    environment = {**os.environ, "DASK_CONFIG": str(folder)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"True 2\n"
    assert command("credentials", folder)[0] == 2


def test_another_version_or_no_access_is_reported_before_work(store, tmp_path, monkeypatch):
    """A real worker process, which sees what the client does until it is told otherwise."""
    monkeypatch.setattr(fitness, "_SECONDS_TO_APPEAR", 0)
    job, out = SumJob(store, log=tmp_path / "log"), tmp_path / "out"
    resources = local_resources("cpu", 1, None)
    with local_client(resources, tls=False) as client:
        (address,) = client.nthreads()
        assert address.startswith("tcp://127.0.0.1:")
        client.run(exec, "import gpuflow; gpuflow.__version__ = '0.0.1'")
        with pytest.raises(gpuflow.ClusterError, match=f"{address} has gpuflow 0.0.1"):
            run(job, out, client=client)
        assert not out.exists()
        client.run(exec, f"import gpuflow; gpuflow.__version__ = {gpuflow.__version__!r}")
        client.run(exec, f"import {fitness.__name__} as f; f._SECONDS_TO_APPEAR = 0")
        # Like a node's own disk, a memory file system has the same name in every process.
        with pytest.raises(gpuflow.ClusterError, match="cannot write memory://"):
            run(job, f"memory://{tmp_path.name}/out", client=client)
        private = write_zarr(f"memory://{tmp_path.name}/in", FRAMES, (1, 3, 4))
        with pytest.raises(gpuflow.ClusterError, match="cannot read memory://"):
            run(SumJob(private), out, client=client)
        assert not added(tmp_path / "log")
        assert_total(run(job, out, client=client, overwrite=True), FRAMES)

        # The check of a long input is shared out too, and a blind worker must not spoil it.
        with monkeypatch.context() as patch:
            patch.setattr(stamps, "_SLAB_FRAMES", 4)
            source, workers = gpuflow.open_frames(private), Workers(resources, client)
            watchers = Progress(quiet=True), Interruption()
            conductor = Conductor(Destination(job, out, False), workers, Options(), *watchers)
            assert conductor.audit(source) == stamps.of_source(source)

        # A paused worker would never go on, as no other task frees its memory.
        pauses_at = client.run(lambda dask_worker: dask_worker.memory_manager.memory_pause_fraction)
        assert pauses_at == {address: False}


def test_a_submitted_job_is_cancelled_and_resumed(store, tmp_path):
    log, out = tmp_path / "log", tmp_path / "out"
    first = gpuflow.submit(run, SumJob(store, log=log, seconds_per_step=0.25), out)
    wait_for(lambda: first.progress > 0)
    assert first.status == "running"
    assert first.cancel()
    with pytest.raises(CancelledError, match="run it again to resume"):
        first.result()
    done = len(added(log))

    second = gpuflow.submit(run, SumJob(store), out)
    assert_total(second.result(), FRAMES)
    assert 0 < second.result().units_reused == done < len(FRAMES)
    assert (second.cancel(), second.status) == (False, "finished")


def test_a_lost_scheduler_is_one_message_and_the_run_resumes(store, tmp_path, threaded_cluster):
    log, out = tmp_path / "log", tmp_path / "out"
    patience = dask.config.set({"distributed.comm.timeouts.connect": "3s"})
    with patience, threaded_cluster(1) as client:
        slow = SumJob(store, log=log, seconds_per_step=0.1)
        job = gpuflow.submit(run, slow, out, client=client, checkpoint_every=0)
        wait_for(lambda: len(added(log)) > 2)
        client.sync(client.cluster.scheduler.close)
        with pytest.raises(gpuflow.ClusterError, match="again to resume"):
            job.result(120)
    result = run(SumJob(store), out)
    assert_total(result, FRAMES)
    assert result.units_reused >= 2


def test_a_task_that_outlives_its_run_cannot_write_into_the_next(store, tmp_path):
    out, has_started, may_go_on = tmp_path / "out", threading.Event(), threading.Event()

    class Zombie(SumJob):
        def write(self, part, arrays, result):
            has_started.set()
            may_go_on.wait(60)
            super().write(part, {"total": -arrays["total"]}, result)

    zombie = gpuflow.submit(run, Zombie(store, step_frames=2), out)
    has_started.wait(60)
    (tmp_path / ".out.lock").unlink()  # as if its client had died
    run(SumJob(store), out, overwrite=True)
    may_go_on.set()
    with pytest.raises(gpuflow.ResultConflictError, match="replaced during this run"):
        zombie.result(60)
    assert_total(gpuflow.open_result(out), FRAMES)


def test_a_claim_on_a_url_holds_only_while_its_run_lives(store, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "_SECONDS_BETWEEN_RENEWALS", 0.05)
    out = f"memory://{tmp_path.name}/out"
    system, lock = claim.filesystem(f"{out}.lock")
    with claim.claimed(out, print), pytest.raises(gpuflow.ResultConflictError, match="Another run"):
        run(SumJob(store), out)

    slow = gpuflow.submit(run, SumJob(store, log=tmp_path / "log", seconds_per_step=0.25), out)
    wait_for(lambda: added(tmp_path / "log"))
    wait_for(lambda: system.pipe_file(lock, b"a run that took over, then died") or slow.done())
    with pytest.raises(gpuflow.ResultConflictError, match="Another run"):
        slow.result()
    assert_total(run(SumJob(store), out), FRAMES)
    assert not system.exists(lock)


ON_A_SMALL_DISK = """
import json, subprocess, sys
from gpuflow.cli import main
arguments = "histogram in.zarr disk/out --bins 64 --range 0 64 --checkpoint-every 0 --quiet".split()
statuses = []
for options in ("ro", "rw,size=4k", "size=64k", "size=96k", "size=16m"):
    subprocess.run(["mount", "-o", f"remount,{options}", "disk"], check=True)
    statuses.append(main(arguments))
subprocess.run(["cp", "-r", "disk/out", "out"], check=True)
print(json.dumps(statuses))
"""


def test_a_full_or_read_only_disk_is_one_line_and_the_run_resumes(tmp_path):
    frames = random_frames((40, 32, 32), high=64)
    write_zarr(tmp_path / "in.zarr", frames, (4, 32, 32))
    (tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs tmpfs disk && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], cwd=tmp_path).returncode:
        pytest.skip("cannot mount a private file system")
    script = [sys.executable, "-c", ON_A_SMALL_DISK]
    done = subprocess.run([*mounted, *script], cwd=tmp_path, capture_output=True, text=True)

    assert json.loads(done.stdout) == [2, 2, 2, 2, 0], done.stderr
    first, *others = done.stderr.splitlines()
    assert "Read-only file system" in first
    assert ["No space left" in line for line in others] == [True] * 3
    assert_histogram(gpuflow.open_result(tmp_path / "out", verify=True), frames, 64, 0, 64)


class Running(SumJob):
    """Each step depends on all before it."""

    sequential = True

    def start(self, parts, context):
        state = super().start(parts, context)
        if context.saved:
            state.total = np.concatenate([band["total"] for band in context.saved])
        add = state.add
        state.add = lambda steps, batch: add(steps, batch + state.total % 7)
        return state


def test_a_sequential_job_is_split_only_into_parts_and_resumes(store, tmp_path, threaded_cluster):
    expected = np.zeros(FRAMES.shape[1:], np.int64)
    for frame in FRAMES:
        expected += frame + expected % 7
    with pytest.raises(OSError, match="hiccupped"):
        run(Running(store, fail_at=(0, 30), band_rows=1), tmp_path / "out")
    with threaded_cluster(2) as client:
        result = run(Running(store, band_rows=1), tmp_path / "out", client=client)
    assert_total(result, expected[None])
    assert (result.tasks, result.units_reused) == (2, 3 * 30)


class Dying(SumJob):
    """Kills its worker once as it arrives there, and once in a merge."""

    def __setstate__(self, state):
        vars(self).update(state)
        self.die_once("on arrival")

    def merge(self, earlier, later):
        self.die_once("in a merge")
        return super().merge(earlier, later)

    def die_once(self, moment):
        flag = self.log.with_name(f"died {moment}")
        if multiprocessing.parent_process() and not flag.exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.deploy
def test_a_worker_killed_outside_a_task_costs_no_reading(store, tmp_path):
    job = Dying(store, log=tmp_path / "log")
    # As on a busy machine, a restart takes longer than Dask's cluster would wait for it.
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "100ms"}),
        pytest.warns(gpuflow.GpuflowWarning, match="SIGKILL"),
    ):
        assert_total(run(job, tmp_path / "out", workers=1, checkpoint_every=0), FRAMES)
    assert {flag.name for flag in tmp_path.glob("died *")} == {"died on arrival", "died in a merge"}
    assert sorted(step for step, _ in added(job.log)) == list(range(len(FRAMES)))
