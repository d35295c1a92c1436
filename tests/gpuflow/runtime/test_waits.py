"""A job does not wait where it need not, and says what it waits for where it must."""

from concurrent.futures import CancelledError

import dask
import pytest
from distributed import Event
from distributed.core import Status

import gpuflow
from gpuflow.runtime import run
from gpuflow.runtime.cluster import on_cluster
from gpuflow.runtime.execution import progress
from gpuflow.runtime.resume import stamps
from tests.gpuflow.helpers import random_frames, wait_for
from tests.gpuflow.sum_job import SumJob, added, assert_total, hurry

FRAMES = random_frames((32, 3, 4))


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_WORD", 0)
    monkeypatch.setattr(progress.Progress, "_show", lambda self, line: lines.append(line))
    return lambda words: wait_for(lambda: any(words in line for line in lines), seconds=30)


def set_status(client, address, status):
    client.run(lambda dask_worker: setattr(dask_worker, "status", status), workers=[address])


def test_an_adaptive_cluster_wakes_for_a_job_and_for_its_spot_check(tmp_path, threaded_cluster):
    with threaded_cluster(0) as client:
        client.cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=5)
        for _ in range(2):
            wait_for(lambda: not client.nthreads())
            job = gpuflow.submit(gpuflow.map_frames, FRAMES, tmp_path, abs, client=client)
            assert job.result(60).attrs["warnings"] == []


def test_the_wait_for_a_first_worker_is_mentioned_even_by_a_quiet_job_in_the_end(
    tmp_path, threaded_cluster, said, monkeypatch
):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_WARNING", 0.3)
    with threaded_cluster(0) as client:
        job = gpuflow.submit(run, SumJob(FRAMES), tmp_path, client=client, quiet=True)
        said("Still waiting for the cluster's first worker")
        client.cluster.scale(1)
        assert_total(job.result(60), FRAMES)


@pytest.mark.filterwarnings("ignore:Worker .* was lost")
@pytest.mark.parametrize("is_cancelled", [False, True])
@pytest.mark.parametrize("task", ["store", "check-input"])
def test_a_job_whose_last_worker_goes_with_the_answer_says_so_and_can_be_stopped(
    tmp_path, threaded_cluster, said, monkeypatch, task, is_cancelled
):
    monkeypatch.setattr(stamps, "_SLAB_FRAMES", 16)  # The workers check a long input.
    with threaded_cluster(1) as client:
        scheduler = client.cluster.scheduler
        (address,) = scheduler.workers

        async def gather_too_late(keys, **options):
            if task in str(keys) and address in scheduler.workers:
                await scheduler.remove_worker(address, stimulus_id="test")
            return await scheduler.gather(keys, **options)

        scheduler.handlers["gather"] = gather_too_late
        job = gpuflow.submit(run, SumJob(FRAMES), tmp_path, client=client)
        said("Waiting for a worker to join")
        if is_cancelled:
            job.cancel()
            with pytest.raises(CancelledError):
                job.result(60)
        else:
            client.cluster.scale(2)
            assert_total(job.result(60), FRAMES)


def test_a_paused_workers_tasks_go_to_the_next_healthy_one(tmp_path, threaded_cluster, said):
    slow = SumJob(FRAMES, log=tmp_path / "log", seconds_per_step=0.2)
    with (
        dask.config.set({"distributed.worker.memory.pause": False}),  # Dask would resume it.
        threaded_cluster(1) as client,
    ):
        job = gpuflow.submit(run, slow, tmp_path / "out", client=client)
        wait_for(lambda: added(slow.log))
        (address,) = client.nthreads()
        set_status(client, address, Status.paused)
        hurry(slow.log)
        said(f"Waiting for Dask to resume {address}")
        client.cluster.scale(2)
        assert_total(job.result(60), FRAMES)


def test_a_job_behind_other_work_says_so(tmp_path, threaded_cluster, said, monkeypatch):
    monkeypatch.setattr(on_cluster, "_SECONDS_OF_SILENCE", 0.1)
    with threaded_cluster(1) as client:
        began, release = Event(client=client), Event(client=client)
        other = client.submit(
            lambda began, release: (began.set(), release.wait(60)), began, release
        )
        began.wait(60)
        job = gpuflow.submit(run, SumJob(FRAMES), tmp_path, client=client)
        said("Waiting for a worker that is not busy with other work")
        release.set()
        assert_total(job.result(60), FRAMES)
        other.result()
