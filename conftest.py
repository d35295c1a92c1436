"""Test set-up. It sits here so that it also covers the examples in docstrings."""

import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.emulator.setup import set_up_cuda

CUDA = set_up_cuda()
# Importing and compiling make millions of objects that all stay alive.
gc.set_threshold(500_000)
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    """Say what the `cuda` tests ran on, so that an emulated pass is never taken for a real one."""
    terminalreporter.write_line(f"CUDA tests run on: {CUDA.description}")


@pytest.fixture(autouse=True, scope="module")
def _collect_only_new_objects():
    """Otherwise each collection walks all that the files before have imported and compiled."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _gpus_only_for_cuda_tests(request, monkeypatch):
    needs_emulator = request.node.get_closest_marker("emulator")
    if not (needs_emulator or request.node.get_closest_marker("cuda")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif CUDA.problem:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(CUDA.problem)
    elif needs_emulator and not CUDA.emulated:
        pytest.skip("needs the emulator (GPU_EMULATOR=1)")
    yield
    if CUDA.emulated:
        from gpu_emulator import memory, timeline

        memory.forget_allocations()
        timeline.finish()


@pytest.fixture(
    params=[
        pytest.param("gpu", marks=pytest.mark.cuda),
        pytest.param("gpu-descending", marks=[pytest.mark.cuda, pytest.mark.emulator]),
    ]
)
def gpu(request, monkeypatch):
    """Run a test on the GPU; on the emulator, in both orders of threads and blocks."""
    return _use(request.param, monkeypatch)


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("gpu", marks=pytest.mark.cuda),
        pytest.param("gpu-descending", marks=[pytest.mark.cuda, pytest.mark.emulator]),
    ]
)
def device(request, monkeypatch):
    """Run one test body on both back ends."""
    return _use(request.param, monkeypatch)


def _use(choice, monkeypatch):
    name, _, order = choice.partition("-")
    monkeypatch.setenv("GPU_EMULATOR_ORDER", order)
    return name


@pytest.fixture(scope="session")
def sample_data():
    """Finds a file of the real sample data, which is not part of the repository, or skips."""
    folder = os.environ.get("GPUFLOW_SAMPLE_DATA")

    def find(name):
        if not (folder and Path(folder, name).exists()):
            pytest.skip(f"sample data {name} not found; set GPUFLOW_SAMPLE_DATA")
        return Path(folder, name)

    return find
