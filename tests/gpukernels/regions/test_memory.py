import numpy as np
import pytest

from gpukernels.regions import label
from gpukernels.regions.labelling import memory_needed
from tests.gpukernels.regions.peaks import emulated_gpu_peak, host_peak


def checkerboard(shape):
    return np.indices(shape).sum(axis=0) % 2 == 0


@pytest.mark.parametrize("shape", [(2, 200, 301), (1, 5000, 1)])
def test_the_cpu_estimate_covers_a_checkerboard(shape):
    mask = checkerboard(shape)
    label(mask, device="cpu")  # compiles
    peak = host_peak(lambda: label(mask, device="cpu"))
    assert 1 <= memory_needed(shape, "cpu") / peak <= (1.1 if shape[2] > 1 else 2)


@pytest.mark.cuda
@pytest.mark.emulator
def test_the_gpu_estimate_covers_a_checkerboard():
    mask = checkerboard((2, 40, 101))
    peak = emulated_gpu_peak(lambda: label(mask, device="gpu"))
    assert 1 <= memory_needed(mask.shape, "gpu") / peak <= 1.1
