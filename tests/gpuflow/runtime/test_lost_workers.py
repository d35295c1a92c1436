"""A lost worker is explained, and a job ends whatever state its workers are in."""

import asyncio
import logging
import os
import resource
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, Nanny
from distributed.nanny import WorkerProcess

import gpuflow
from gpuflow.runtime.cluster import clients, crew, dask_internals, losses
from gpuflow.runtime.execution.progress import Progress
from gpuflow.runtime.planning.resources import local_resources
from tests.gpuflow.helpers import is_gone, wait_for

pytestmark = pytest.mark.deploy

FRAMES = np.ones((8, 2, 2))
RUN = {"device": "cpu", "quiet": True}


def each_once(folder, *mishaps):
    """A sum that meets each mishap once, on blocks of their own."""

    def total(block):
        for number, mishap in enumerate(mishaps):
            flag = Path(folder, f"mishap {number}")
            if not flag.exists():
                flag.touch()
                mishap()
        return block.sum(axis=0)

    return total


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def abort():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(2, b"libdetector: checksum mismatch\n")
    os.abort()


def leak():
    held = [np.ones(1 << 24) for _ in range(8)]
    time.sleep(20)
    return held


def test_each_loss_is_recorded_with_its_cause_and_its_log_is_kept(tmp_path):
    total, out = each_once(tmp_path, abort, leak, lambda: os._exit(7)), tmp_path / "out"
    with pytest.warns(gpuflow.GpuflowWarning, match="was lost"):
        result = gpuflow.reduce_frames(FRAMES, out, total, workers=1, memory_limit="900MB", **RUN)
    np.testing.assert_array_equal(result.result, FRAMES.sum(axis=0))
    aborted, leaked, exited = result.attrs["warnings"]
    assert all(words in aborted for words in ("SIGABRT", "checksum mismatch", "in abort"))
    assert "exceeding its memory limit" in leaked
    assert "exited with status 7" in exited
    logs = sorted((tmp_path / "out.logs").iterdir())
    assert [sum(str(log) in each for each in result.warnings) for log in logs] == [1, 1, 1]
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "out.logs", *logs)} == {0}


@contextmanager
def users_cluster(**settings):
    places = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        # Dask would close a nanny whose worker takes 15 s to restart, as on a busy machine.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(
            n_workers=1, threads_per_worker=1, silence_logs=logging.CRITICAL, **places, **settings
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.filterwarnings("ignore:Worker .* was lost")
def test_a_loss_on_a_cluster_of_the_users_is_recorded_and_a_retirement_is_not(
    tmp_path, monkeypatch
):
    """The worker restarts only once its loss has been told, as it would on a busy machine."""
    told, start = threading.Event(), Nanny.instantiate

    async def start_late(nanny):
        await asyncio.to_thread(told.wait, 60)
        return await start(nanny)

    total = each_once(tmp_path, die, lambda: wait_for((tmp_path / "retired").exists))
    with users_cluster() as client:
        monkeypatch.setattr(Nanny, "instantiate", start_late)
        monkeypatch.setattr(Progress, "say", lambda _, words: "lost" in words and told.set())
        job = gpuflow.submit(
            gpuflow.reduce_frames, FRAMES, tmp_path / "out", total, client=client, **RUN
        )
        wait_for((tmp_path / "mishap 1").exists)
        (second,) = client.nthreads()
        client.cluster.scale(2)
        client.wait_for_workers(2)
        assert second in client.retire_workers([second])
        (tmp_path / "retired").touch()
        (loss,) = job.result().attrs["warnings"]
    assert "SIGKILL" in loss


def test_a_cluster_of_the_users_tells_an_exit_from_a_lack_of_memory(tmp_path):
    total = each_once(tmp_path, lambda: os._exit(7), leak)
    with (
        users_cluster(memory_limit="900MB") as client,
        pytest.warns(gpuflow.GpuflowWarning, match="was lost"),
    ):
        result = gpuflow.reduce_frames(FRAMES, tmp_path / "out", total, client=client, **RUN)
    exited, leaked = result.attrs["warnings"]
    assert "exited with status 7" in exited
    assert "exceeding its memory limit" in leaked


@pytest.mark.filterwarnings("ignore:Worker .* was lost")
def test_a_job_goes_on_when_a_nanny_is_gone_with_its_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(crew, "_SECONDS_FOR_A_NANNY", 0.5)
    total = each_once(tmp_path, die)
    with users_cluster() as client:
        (nanny,) = client.cluster.workers.values()
        nanny.loop.add_callback(nanny.stop)  # It answers nobody, but still restarts its worker.
        result = gpuflow.reduce_frames(FRAMES, tmp_path / "out", total, client=client, **RUN)
    (loss,) = result.attrs["warnings"]
    assert "without a word" in loss


def test_a_worker_that_dies_before_its_nanny_hears_of_it_blocks_nothing(tmp_path, monkeypatch):
    """The nanny looks for a new worker's word so seldom that a second death always comes first."""
    monkeypatch.setattr(clients, "_SECONDS_TO_CLOSE", 3600)
    with clients.local_client(local_resources("cpu", 1, None), dashboard=False) as client:
        (nanny,) = client.cluster.workers.values()
        monkeypatch.setattr(WorkerProcess, "_init_msg_interval", 2)
        for _ in range(2):
            (process,) = client.run(os.getpid).values()
            (address,) = client.nthreads()
            os.kill(process, signal.SIGKILL)
            wait_for(lambda gone=address: set(client.nthreads()) - {gone})
        wait_for(lambda: nanny.worker_address in client.nthreads(), seconds=30)
    assert len(nanny.deaths) == 2


def test_a_cluster_that_does_not_close_is_ended(monkeypatch):
    async def never(*arguments, **options):
        await asyncio.Event().wait()

    monkeypatch.setattr(clients, "_SECONDS_TO_CLOSE", 0.5)
    monkeypatch.setattr(dask_internals.OwnNanny, "close", never)
    with clients.local_client(local_resources("cpu", 1, None), dashboard=False) as client:
        process = psutil.Process(*client.run(os.getpid).values())
        process.suspend()
    wait_for(lambda: is_gone(process), seconds=10)


def test_the_errors_of_a_shutdown_do_not_bury_its_reason(tmp_path):
    lines = ["1 ERROR Heartbeat failed", "2 INFO Stopping worker. Reason: missed", *["noise"] * 9]
    (log := tmp_path / "log").write_text("\n".join(lines))
    text = losses.described(0, 0, None, was_over_limit=False, log=log)
    assert text.endswith(f"{lines[0]} | {lines[1]}")


def test_many_losses_do_not_flood_a_result():
    assert losses.summed_up(["lost"] * 1020)[-2:] == ["lost", "1,000 more workers were lost."]
