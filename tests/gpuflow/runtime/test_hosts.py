"""Local clusters on hosts with sockets, MIG slices, hidden GPUs and a stale driver."""

import copy
import os

import dask.config
import pytest
from distributed import worker
from distributed.diagnostics import nvml

import gpuflow
from gpuflow.runtime import run, turn_off_a_failing_monitor
from gpuflow.runtime.cluster.clients import local_client
from gpuflow.runtime.cluster.survey import survey
from gpuflow.runtime.planning.resources import local_resources
from gpukernels.device import find_gpus
from tests.gpuflow.helpers import assert_histogram, random_frames
from tests.gpuflow.sum_job import SumJob, assert_total

pytestmark = [pytest.mark.emulator, pytest.mark.deploy]

FRAMES = random_frames((12, 3, 5))
BINS = {"n_bins": 8, "xmin": 2, "xmax": 18}


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    import pynvml

    monkeypatch.setattr(nvml, "pynvml", pynvml)
    monkeypatch.setattr(nvml, "NVML_STATE", nvml.NVMLState.UNINITIALIZED)


def describe(dask_worker):
    return {
        "cores": os.sched_getaffinity(0),
        "visible": os.environ["CUDA_VISIBLE_DEVICES"],
        "watched": dask_worker.monitor.gpu_name,
        "store": type(dask_worker.data).__name__,
    }


@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize(
    ("variable", "value", "watched"),
    [
        ("CUDA_VISIBLE_DEVICES", "1", "Emulated GPU"),
        ("CUDA_VISIBLE_DEVICES", "-1", None),
        ("CUDA_VISIBLE_DEVICES", "7", None),
        ("CUDA_VISIBLE_DEVICES", "NoDevFiles", None),
        ("CUDA_VISIBLE_DEVICES", "GPU-1eee", None),
        ("GPU_EMULATOR_SLICES", "1,0", None),
    ],
)
def test_dask_watches_a_gpu_only_where_it_can(
    threaded_cluster, monkeypatch, used_before, variable, value, watched
):
    if used_before:
        assert nvml.one_time()["name"] == "Emulated GPU"
    monkeypatch.setenv(variable, value)
    turn_off_a_failing_monitor()
    with threaded_cluster(0) as client:
        assert client.cluster.scheduler.monitor.gpu_name == watched
    assert ("gpu" in worker.DEFAULT_METRICS) == bool(watched)


def test_a_stale_driver_leaves_the_cpu(tmp_path, monkeypatch, command):
    monkeypatch.setenv("GPU_EMULATOR_DRIVER", "stale")
    result = run(SumJob(FRAMES), tmp_path / "out", workers=1)
    assert_total(result, FRAMES)
    assert "version mismatch" in result.cpu_fallback
    status, output, _ = command("devices")
    assert (status, "version mismatch" in output) == (0, True)


def test_a_card_and_two_slices_each_get_a_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_EMULATOR_SLICES", "2,0")
    monkeypatch.delenv("RAPIDS_NO_INITIALIZE", raising=False)
    selectors = {gpu.selector for gpu in find_gpus()}
    resources = local_resources("gpu", None, None)
    environment, ucx = dict(os.environ), copy.deepcopy(dask.config.get("distributed-ucxx", "unset"))
    with local_client(resources) as client:
        workers = client.run(describe).values()
        result = gpuflow.pixel_histogram(FRAMES, tmp_path / "out", client=client, **BINS)

    assert {w["visible"] for w in workers} == selectors
    assert {w["store"] for w in workers} == {"SpillBuffer"}
    assert "Emulated GPU" in {w["watched"] for w in workers}
    assert result.devices == ["Emulated GPU"] * 3
    assert_histogram(result, FRAMES, **BINS)
    assert dict(os.environ) == environment
    assert dask.config.get("distributed-ucxx", "unset") == ucx
    assert dask.config.get("distributed.diagnostics.nvml")


@pytest.fixture
def two_sockets(monkeypatch):
    """Narrows this process to two cores, as ``taskset`` does, with a GPU near each."""
    before = os.sched_getaffinity(0)
    if len(before) < 2:
        pytest.skip("needs two cores")
    first, second = sorted(before)[:2]
    monkeypatch.setenv("GPU_EMULATOR_SOCKETS", f"0-{first},{second}-{max(before)}")
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    os.sched_setaffinity(0, {first, second})
    yield first, second
    os.sched_setaffinity(0, before)


def test_a_lone_worker_takes_both_sockets(two_sockets):
    with local_client(local_resources("gpu", 1, None)) as client:
        assert [w["cores"] for w in client.run(describe).values()] == [set(two_sockets)]
        assert survey(client, "cpu", None).threads == 2


def test_two_workers_take_a_socket_each(two_sockets):
    with local_client(local_resources("gpu", 2, None)) as client:
        cores = {w["visible"]: w["cores"] for w in client.run(describe).values()}
    assert cores == {"0,1": {two_sockets[0]}, "1,0": {two_sockets[1]}}
