"""Jobs under the real LocalCUDACluster."""

import logging

import pytest

import gpuflow
from gpuflow.runtime import run
from gpuflow.runtime.cluster.clients import local_client
from gpuflow.runtime.planning.resources import local_resources
from gpukernels.device import GpuUnavailableError, find_gpus
from tests.gpuflow.helpers import assert_histogram, random_frames, write_zarr
from tests.gpuflow.sum_job import SumJob, assert_total

pytestmark = pytest.mark.cuda

FRAMES = random_frames((48, 5, 9)) + 1
BINS = {"n_bins": 8, "xmin": 2, "xmax": 18}


@pytest.fixture
def store(tmp_path):
    return write_zarr(tmp_path / "in.zarr", FRAMES, (2, 5, 9))


def bus_id():
    from gpukernels.device import probe_gpu

    return probe_gpu().pci_bus_id


def test_each_gpu_gets_a_worker_and_their_partials_meet_in_a_tree(store, tmp_path, watch):
    n_gpus = min(2, len(find_gpus()))
    with local_client(local_resources("gpu", n_gpus, None)) as client:
        tasks = watch(client)
        result = gpuflow.pixel_histogram(
            store, tmp_path / "out", client=client, device="gpu", **BINS
        )
        assert type(client.cluster).__name__ == "LocalCUDACluster"
        assert all(worker.startswith("tls://127.0.0.1:") for worker in client.nthreads())
        assert len(set(client.run(bus_id).values())) == n_gpus

    (root,) = tasks.named("store")
    assert len(tasks.workers_below(root)) == n_gpus
    assert tasks.merge_levels(root) == n_gpus  # 8 tasks a worker, merged 8 at a time
    assert (result.backend, result.devices) == ("gpu", [gpu.name for gpu in find_gpus()[:n_gpus]])
    assert_histogram(result, FRAMES, **BINS)


@pytest.mark.emulator
def test_a_worker_whose_gpu_fails_is_named_and_gets_no_work(store, tmp_path, watch, monkeypatch):
    monkeypatch.setenv("GPU_EMULATOR_BROKEN", "1")
    with local_client(local_resources("gpu", 2, None)) as client:
        tasks = watch(client)
        address = {w["name"]: a for a, w in client.scheduler_info()["workers"].items()}
        with pytest.warns(
            gpuflow.GpuflowWarning, match=f"{address[1]} gets no work: a test kernel"
        ):
            result = run(SumJob(store), tmp_path / "out", client=client)

    assert set(tasks.workers.values()) == {address[0]}
    assert result.devices == ["Emulated GPU"]
    assert_total(result, FRAMES)


@pytest.mark.emulator
def test_a_fall_back_is_logged_once_and_recorded(store, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("GPU_EMULATOR_BROKEN", "0,1")
    with pytest.raises(GpuUnavailableError, match="a test kernel failed"):
        gpuflow.pixel_histogram(store, tmp_path / "out", device="gpu", **BINS)

    result = gpuflow.pixel_histogram(store, tmp_path / "out", **BINS)

    (record,) = [r for r in caplog.records if r.levelno >= logging.WARNING]
    assert record.getMessage().startswith("Using the CPU: a test kernel failed")
    assert (result.backend, result.devices) == ("cpu", ["CPU"])
    assert result.cpu_fallback.startswith("a test kernel failed")
    assert_histogram(result, FRAMES, **BINS)


@pytest.mark.emulator
def test_a_job_fits_the_gpu_memory_that_it_planned(tmp_path, monkeypatch):
    from gpu_emulator import timeline

    frames, bins = random_frames((12, 8, 16)), {"n_bins": 4000, "xmin": 0, "xmax": 20}
    monkeypatch.setattr("gpuflow.jobs.detector.selection.CHUNK_BYTES", 1 << 18)
    monkeypatch.setenv("GPU_EMULATOR_MEMORY", "1700000")  # The counts alone are 2 MB.

    result = gpuflow.pixel_histogram(frames, tmp_path / "out", device="gpu", **bins)

    assert result.tasks == 2
    assert_histogram(result, frames, **bins)
    assert any(operation.name == "a copy from pinned memory" for operation in timeline.history)


def test_more_workers_than_gpus(store, tmp_path):
    with pytest.raises(gpuflow.InputError, match="Each worker needs a GPU"):
        gpuflow.pixel_histogram(store, tmp_path / "out", workers=len(find_gpus()) + 1, **BINS)
