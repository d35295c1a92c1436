"""Choosing and using a cluster."""

import html
import os
import re
import time
from unittest.mock import Mock

import pytest
from distributed.system import MEMORY_LIMIT

import gpuflow
from gpuflow.runtime import run
from gpuflow.runtime.cluster import reporting
from gpuflow.runtime.execution.progress import Progress
from gpuflow.runtime.planning.resources import local_resources, machine_memory
from gpukernels._stopwatch import Stopwatch, timed
from gpukernels.device import GpuUnavailableError
from tests.gpuflow.helpers import random_frames, wait_for, write_zarr
from tests.gpuflow.sum_job import SumJob, added, assert_total, hurry

FRAMES = random_frames((64, 3, 4)) + 1


@pytest.fixture
def store(tmp_path):
    return write_zarr(tmp_path / "in.zarr", FRAMES, (1, 3, 4))


def test_a_small_job_runs_in_process(store, tmp_path, capsys):
    run(SumJob(store, log=tmp_path / "log"), tmp_path / "out.zarr")
    assert {process_id for _, process_id in added(tmp_path / "log")} == {os.getpid()}
    messages = capsys.readouterr().err
    assert "Running on this process" in messages
    assert re.search(r"64/64 \[\d\d:\d\d<\d\d:\d\d, .* frames/s\]", messages)


@pytest.mark.parametrize(
    ("cores", "seconds", "in_process"),
    [(2, 30, True), (2, 90, False), (8, 30, False), (8, 5, True)],
)
def test_few_cores_start_workers_only_for_a_long_job(
    store, tmp_path, monkeypatch, cores, seconds, in_process
):
    monkeypatch.setattr("gpuflow.runtime.planning.resources.default_threads", lambda: cores)
    monkeypatch.setattr(SumJob, "cpu_seconds", lambda job: seconds)
    plan = run(SumJob(store), tmp_path / "out.zarr", device="cpu", dry_run=True)
    assert plan.resources.in_process == in_process


def test_the_machines_memory_is_dasks_figure():
    assert machine_memory() == MEMORY_LIMIT


def test_the_current_client_is_used_and_left_as_it_was(store, tmp_path, threaded_cluster):
    with threaded_cluster(2) as client, client.as_current():
        plugins = set(client.cluster.scheduler.worker_plugins)
        assert len(run(SumJob(store), tmp_path / "a.zarr").devices) == 2
        assert len(run(SumJob(store), tmp_path / "b.zarr", workers=0).devices) == 1
        assert set(client.cluster.scheduler.worker_plugins) == plugins
        wait_for(lambda: not client.cluster.scheduler.tasks)


def test_an_existing_scheduler(store, tmp_path, threaded_cluster):
    with threaded_cluster(2) as client:
        client.write_scheduler_file(file := tmp_path / "scheduler.json")
        for option, where in {
            "scheduler": client.scheduler.address,
            "scheduler_file": file,
        }.items():
            result = run(SumJob(store), tmp_path / option, **{option: where})
            assert client.submit(abs, -1).result() == 1
            assert result.devices == ["CPU", "CPU"]
            assert_total(result, FRAMES)


def test_a_late_worker_finds_work(store, tmp_path, threaded_cluster):
    job = SumJob(store, log=tmp_path / "log", seconds_per_step=0.3)
    with threaded_cluster(1) as client:
        running = gpuflow.submit(run, job, tmp_path / "out.zarr", client=client)
        wait_for(lambda: added(job.log))
        (first,) = client.nthreads()
        client.cluster.scale(2)
        wait_for(lambda: any(keys for at, keys in client.processing().items() if at != first), 30)
        hurry(job.log)
        assert_total(running.result(), FRAMES)


def test_workers_report_progress_in_frames(store, tmp_path, threaded_cluster, monkeypatch):
    totals = {}
    monkeypatch.setattr(Progress, "update", lambda self, task, done: totals.update({task: done}))
    with threaded_cluster(2) as client:
        run(SumJob(store, tile=(2, 4)), tmp_path / "out.zarr", client=client)
    assert sum(totals.values()) == pytest.approx(64)


def test_progress_counts_a_repeated_task_once(capsys):
    progress = Progress(quiet=False)
    progress.begin("job", "frames", 100, reused={"a": 10})
    for task, done in [("a", 10), ("b", 30), ("b", 10), ("b", 40)]:
        progress.update(task, done)
    progress.end(complete=False)
    assert " 50/100 " in capsys.readouterr().err.split("\r")[-1]


def test_a_required_gpu_is_never_replaced_by_the_cpu(store, tmp_path, threaded_cluster):
    with threaded_cluster(1) as client:
        for where in ({"workers": 0}, {"workers": 2}, {"client": client}):
            with pytest.raises(GpuUnavailableError, match="use --device cpu"):
                run(SumJob(store), tmp_path / "out.zarr", device="gpu", **where)
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "auto, gpu or cpu"),
        ({"workers": -1}, "whole number"),
        ({"workers": 2, "scheduler": "127.0.0.1:1"}, "give only one"),
        ({"memory_limit": "lots"}, "such as 8GB"),
        ({"memory_limit": 0}, "such as 8GB"),
        ({"checkpoint_every": float("nan")}, "0 or more seconds"),
        ({"report": "r.html", "workers": 0}, "at least one worker"),
        ({"report": "no/such/folder/r.html"}, "folder that exists"),
        ({"report": "frames.npy"}, "an .html file"),
        ({"client": "a name"}, "must be a dask.distributed.Client"),
        ({"scheduler_file": "no-such-file.json"}, "start the scheduler first"),
    ],
)
def test_bad_options(store, tmp_path, options, message):
    with pytest.raises(gpuflow.GpuflowError, match=message):
        run(SumJob(store), tmp_path / "out.zarr", **options)
    assert not (tmp_path / "out.zarr").exists()


def test_a_mistyped_option(store, tmp_path):
    with pytest.raises(TypeError, match="Unknown option 'worker'"):
        run(SumJob(store), tmp_path / "out.zarr", worker=2)


def test_the_dashboard_and_the_summary_say_where_the_time_goes(
    store, tmp_path, threaded_cluster, capsys
):
    seen = tmp_path / "seen"

    class SlowDisk(SumJob):
        def reader(self, parts, context):
            read = super().reader(parts, context)
            return lambda steps: time.sleep(0 if seen.exists() else 0.3) or read(steps)

    with threaded_cluster(1) as client:
        scheduler = client.cluster.scheduler
        (worker,) = scheduler.workers.values()
        job = gpuflow.submit(run, SlowDisk(store), tmp_path / "out", client=client)
        wait_for(lambda: worker.metrics.get("frames/s") and worker.metrics.get("reading s"))
        seen.touch()
        spent = job.result().task_seconds
        assert ("sum",) in scheduler.extensions["spans"].spans_search_by_name
    assert spent["reading"] >= 0.1
    assert "The limit was " in capsys.readouterr().err
    resources = local_resources("cpu", 0, None)
    assert reporting.verdict({"reading": 3, "computing": 1}, resources) == (
        "The limit was storage and decoding (reading 75%, computing 25%)."
    )
    assert reporting.verdict({"computing": 1}, resources).startswith("The limit was the CPU")


def test_an_activity_within_another_is_not_counted_twice(monkeypatch):
    monkeypatch.setattr(
        "gpukernels._stopwatch.time", Mock(perf_counter=iter([0, 1, 4, 6]).__next__)
    )
    stopwatch = Stopwatch()
    with stopwatch.timing("computing"), timed("copying"):
        pass
    assert stopwatch.seconds == {"computing": 3, "copying": 3}


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("SSH_CONNECTION", "ssh -N -L 8123:127.0.0.1:8123 ada@node7, then"),
        ("SLURM_SUBMIT_HOST", "ssh -N -L 8123:127.0.0.1:8123 -J ada@login ada@node7, then"),
        ("UNRELATED", "None"),
    ],
)
def test_a_remote_session_gets_its_tunnel(monkeypatch, variable, expected):
    monkeypatch.setattr(reporting.os, "environ", {variable: "login", "LOGNAME": "ada"})
    monkeypatch.setattr(reporting.socket, "gethostname", lambda: "node7")
    assert str(reporting.tunnel_command("http://127.0.0.1:8123/status")).startswith(expected)


def test_a_report_stands_alone_and_file_names_stay_text(tmp_path, threaded_cluster):
    job = SumJob(write_zarr(tmp_path / "<img src=x>.zarr", FRAMES, (32, 3, 4)))
    plan = run(job, tmp_path / "out", dry_run=True)._repr_html_()
    with threaded_cluster(1) as client:
        run(job, tmp_path / "out", client=client, report=tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert "merge-sum" in report
    assert not re.search(r"<script[^>]* src=.http", report)
    # Bokeh escapes its whole document once, and puts the summary's text back as HTML.
    for page in (plan, html.unescape(report)):
        assert "&lt;img src=x&gt;.zarr" in page
        assert "<img src=x>" not in page


def test_a_job_that_waits_for_a_first_worker_can_be_cancelled(store, tmp_path, threaded_cluster):
    with threaded_cluster(0) as client:
        job = gpuflow.submit(run, SumJob(store), tmp_path / "out", client=client)
        assert job.cancel()
    with pytest.raises(gpuflow.ClusterError, match="client is closed"):
        run(SumJob(store), tmp_path / "out", client=client)
