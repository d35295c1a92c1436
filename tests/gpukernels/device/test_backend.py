"""Choosing the back end, and what the real CuPy does without a driver."""

import logging
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from gpukernels._caches import use_writable_caches
from gpukernels.device import GpuUnavailableError, backend, probe, probe_gpu, select_backend
from gpukernels.device.arrays import load_cupy
from tests.emulator.setup import without_stand_ins


@pytest.fixture(autouse=True)
def _as_in_a_new_process(caplog):
    caplog.set_level(logging.INFO, "gpukernels")
    backend._probe_until_it_works.cache_clear()
    backend._log_once.cache_clear()


def run_with_real_cupy(script, **variables):
    environment = without_stand_ins() | variables
    del environment["CUDA_VISIBLE_DEVICES"]
    if "HOME" in variables:
        environment.pop("CUPY_CACHE_DIR", None)
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, text=True, env=environment).splitlines()


def test_without_a_gpu(caplog):
    assert [select_backend(choice) for choice in ("auto", "auto", "cpu")] == ["cpu"] * 3
    assert [record.levelname for record in caplog.records] == ["INFO"]
    with pytest.raises(GpuUnavailableError, match="fix that or use device='cpu'"):
        select_backend("gpu")
    with pytest.raises(ValueError, match="not 'GPU'"):
        select_backend("GPU")


@pytest.mark.cuda
def test_with_a_gpu(caplog):
    assert [select_backend(choice) for choice in ("auto", "gpu", "cpu")] == ["gpu", "gpu", "cpu"]
    assert caplog.messages == ["Using the GPU."]
    found = probe_gpu()
    assert found.free_memory > 0
    assert found.pci_bus_id == load_cupy().cuda.Device().pci_bus_id


@pytest.mark.cuda
def test_a_cupy_input_decides():
    inputs = np.zeros(1), load_cupy().zeros(1)
    assert select_backend("auto", *inputs) == "gpu"
    with pytest.raises(TypeError, match="cannot read a CuPy array"):
        select_backend("cpu", *inputs)


@pytest.mark.cuda
@pytest.mark.emulator
def test_a_broken_gpu(monkeypatch, caplog):
    monkeypatch.setenv("GPU_EMULATOR_BROKEN", "0")
    assert [select_backend("auto"), select_backend("auto")] == ["cpu", "cpu"]
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "Using the CPU: a test kernel failed" in caplog.text
    with pytest.raises(GpuUnavailableError, match=r"test kernel failed .*ILLEGAL_ADDRESS"):
        select_backend("gpu")
    monkeypatch.delenv("GPU_EMULATOR_BROKEN")
    assert select_backend("gpu") == "gpu"


@pytest.mark.cuda
def test_a_gpu_that_computes_nothing_fails_the_probe(monkeypatch):
    monkeypatch.setattr(probe.MODULE.kernel("add_squared_index"), "launch", lambda *a, **k: None)
    with pytest.raises(GpuUnavailableError, match="wrong answer"):
        probe_gpu()


def test_importing_starts_no_cuda():
    script = """
import sys, gpukernels.histogram
print(sorted({"cupy", "cupy_backends", "cuda", "pynvml", "numba"} & set(sys.modules)))
"""
    assert run_with_real_cupy(script) == ["[]"]


@pytest.mark.skipif(not find_spec("cupy"), reason="CuPy is not installed")
def test_real_cupy_without_a_driver_or_a_home_is_no_gpu(tmp_path):
    script = """
import sys
from gpukernels.device import *
from gpukernels.device import backend, probe
if find_gpus():
    print("a real GPU")
    sys.exit()
print(select_backend("auto"), "cupy" in sys.modules, why_no_gpu())
backend.why_no_gpu = probe.why_no_gpu = lambda: None  # as if NVML alone worked
print(select_backend("auto"), "cupy_backends" in sys.modules)
try:
    select_backend("gpu")
except GpuUnavailableError as error:
    print(error)
"""
    (tmp_path / "file").touch()
    lines = run_with_real_cupy(script, HOME=str(tmp_path / "file"), TMPDIR=str(tmp_path))
    if lines == ["a real GPU"]:
        pytest.skip("this machine has an NVIDIA driver")
    assert lines[:2] == ["cpu False no NVIDIA GPU with a working driver was found", "cpu True"]
    assert "a test kernel failed on the GPU (cudaError" in lines[2]


@pytest.fixture
def kernel_cache(monkeypatch, tmp_path):
    """Returns the cache folder that a new process would get, given its home."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    (tmp_path / "file").touch()

    def choose(home, **variables):
        os.environ.pop("CUPY_CACHE_DIR", None)
        os.environ.update(variables, HOME=str(tmp_path / home))
        use_writable_caches()
        return os.environ.get("CUPY_CACHE_DIR")

    return choose


def test_a_usable_or_chosen_kernel_cache_is_left_alone(kernel_cache):
    assert kernel_cache("home") is None
    assert kernel_cache("file", CUPY_CACHE_DIR="chosen") == "chosen"


def test_the_spare_kernel_cache_is_reused_only_while_private(kernel_cache, tmp_path):
    folder = kernel_cache("file")
    assert Path(folder).parent == tmp_path
    assert kernel_cache("file") == folder
    Path(folder).chmod(0o777)
    assert kernel_cache("file") != folder
