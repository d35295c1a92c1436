"""A job that can fall back to the CPU, when its GPU fails."""

import os

import numpy as np
import pytest
from scipy import ndimage

import gpuflow
from gpuflow import label_regions
from gpuflow.runtime.cluster.clients import local_client
from gpuflow.runtime.planning.resources import local_resources
from gpukernels.device import GpuUnavailableError
from gpukernels.device.probe import raise_if_the_gpu_is_lost
from gpukernels.regions import cuda_labelling

pytestmark = pytest.mark.emulator

# One task, so that only the fall-back can notice the fault.
MASKS = np.random.default_rng(0).random((1, 9, 20)) < 0.5
LABELS = [ndimage.label(mask)[0] for mask in MASKS]


def fail(*arguments):
    raise RuntimeError("a harmless failure")


def poison(*arguments):
    from gpu_emulator import timeline

    timeline.inject_error()
    timeline.raise_errors()


def label_with(fault):
    cuda_labelling.label_stack = fault
    return os.getpid()


def labels(out, **where):
    return label_regions(MASKS, out, **where).labels.compute(scheduler="synchronous")


@pytest.mark.deploy
def test_a_worker_is_replaced_only_if_its_gpu_is_lost(tmp_path):
    with local_client(local_resources("gpu", 1, None)) as client:
        first = client.run(label_with, fail)
        with pytest.warns(gpuflow.GpuflowWarning, match="finished on the CPU.*harmless"):
            np.testing.assert_array_equal(labels(tmp_path / "a", client=client), LABELS)
        assert client.run(label_with, poison) == first

        with pytest.warns(gpuflow.GpuflowWarning) as caught:
            np.testing.assert_array_equal(labels(tmp_path / "b", client=client), LABELS)
        (warning,) = [w for w in caught if w.category is gpuflow.GpuflowWarning]
        assert "is restarting" in str(warning.message)
        assert set(client.run(os.getpid).values()).isdisjoint(first.values())


def test_in_the_clients_process_the_cpu_finishes(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_labelling, "label_stack", poison)
    with pytest.warns(gpuflow.GpuflowWarning, match="finished on the CPU.*IllegalAddress"):
        np.testing.assert_array_equal(labels(tmp_path / "out", workers=0), LABELS)


def test_a_full_gpu_is_not_lost(monkeypatch):
    with monkeypatch.context() as full:
        full.setenv("GPU_EMULATOR_MEMORY", "0")
        raise_if_the_gpu_is_lost()
    monkeypatch.setenv("GPU_EMULATOR_BROKEN", "0")
    with pytest.raises(GpuUnavailableError, match="ILLEGAL_ADDRESS"):
        raise_if_the_gpu_is_lost()
