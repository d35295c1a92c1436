"""What the kernels say they need, against what they allocate."""

import tracemalloc

import numpy as np
import pytest

from gpukernels.histogram import Axis, Corrections, Drift, Pedestal, PixelHistogram, fit_peaks
from gpukernels.histogram.dark_sums import statistics_bytes
from gpukernels.histogram.histogram import counting_memory
from gpukernels.histogram.peaks import fitting_memory
from gpukernels.histogram.pedestal import summing_memory

OBJECT_BYTES = 16 << 10
U32 = np.dtype("uint32")


def assert_host_peak(work, stated, at_least=0.7):
    """Numba allocates through Python's allocator, so its arrays are traced as NumPy's are."""
    work()  # compiles
    tracemalloc.start()
    try:
        work()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert at_least * stated <= peak <= stated + OBJECT_BYTES


@pytest.fixture
def assert_gpu_peak(monkeypatch):
    from gpu_emulator import memory

    used, allocate = [], memory.Allocation.__init__

    def noted(*arguments, **options):
        allocate(*arguments, **options)
        used.append(memory.bytes_used.total())

    def check(work, needs):
        before = memory.bytes_used.total()
        monkeypatch.setattr(memory.Allocation, "__init__", noted)
        work()
        stated = sum(needs.gpu.values())
        assert 0.95 * stated <= max(used) - before <= stated

    return check


def counting(shape, dtype, n_bins, map_stages, backend):
    frames = np.random.default_rng(0).integers(0, 99, shape).astype(dtype)
    plane, corrections = np.ones(shape[1:]), None
    if map_stages:
        planes = np.ones((3, *shape[1:])) if map_stages == 3 else None
        gain = plane if planes is None else planes
        corrections = Corrections(planes, gain, 0 * plane, drift=Drift(plane, 2, plane))
    options = {"batch_size": shape[0] if backend == "gpu" else 1, "device": backend, "threads": 1}

    def work():
        with PixelHistogram(*shape[1:], n_bins, 0, 99, corrections=corrections, **options) as made:
            made.fill_histogram(frames)

    sizes = {"map_stages": map_stages, "n_frames": shape[0], "backend": backend, "threads": 1}
    return work, counting_memory(plane.size, n_bins, frames.dtype, U32, **sizes)


def summing(shape, dtype, n_stages, backend):
    frames = np.ones(shape, dtype)
    options = {"gain_stages": n_stages > 1, "batch_size": shape[0], "device": backend, "threads": 1}

    def work():
        with Pedestal(*shape[1:], **options) as pedestal:
            pedestal.add(frames)
            pedestal.sums()

    sizes = {"n_frames": shape[0], "backend": backend, "threads": 1}
    return work, summing_memory(frames[0].size, frames.dtype, n_stages, **sizes)


def fitting(n_pixels, n_bins, backend):
    counts, axis = np.zeros((n_pixels, 2 * n_bins), U32), Axis(2 * n_bins, 0, 2)
    options = {"batch_size": 40, "threads": 1}

    def work():
        fit_peaks(counts, axis, (0, 1), device=backend, **options)

    return work, fitting_memory(n_pixels, n_bins, U32, backend=backend, **options)


@pytest.mark.parametrize(
    ("shape", "dtype", "n_bins", "map_stages"),
    [
        pytest.param((4, 64, 64), "float32", 200, 0, id="counts"),
        pytest.param((4096, 1, 8), "float32", 8, 0, id="a panel of one pass"),
        pytest.param((8192, 1, 2), "float32", 70_000, 0, id="wide slots"),
        pytest.param((4, 1, 8), "uint16", 99, 0, id="the table"),
        pytest.param((2, 400, 400), "uint16", 1, 1, id="maps"),
        pytest.param((2, 400, 400), "uint16", 1, 3, id="maps of three stages"),
    ],
)
def test_counting_on_the_host(shape, dtype, n_bins, map_stages):
    work, needs = counting(shape, dtype, n_bins, map_stages, "cpu")
    assert_host_peak(work, sum(needs.host.values()), at_least=0.6)


@pytest.mark.parametrize(("dtype", "n_stages"), [("uint16", 3), ("float64", 1)])
def test_summing_on_the_host(dtype, n_stages):
    work, needs = summing((3, 64, 64), dtype, n_stages, "cpu")
    assert_host_peak(work, sum(needs.host.values()))


@pytest.mark.parametrize(("dtype", "side"), [("float64", 24), ("uint16", 512)])
def test_the_statistics_of_sums(dtype, side):
    with Pedestal(side, side, device="cpu") as pedestal:
        pedestal.add(np.random.default_rng(0).uniform(0, 999, (3, side, side)).astype(dtype))
        sums = pedestal.sums()
    assert_host_peak(sums.statistics, statistics_bytes(side * side, 1))


@pytest.mark.parametrize(("n_pixels", "n_bins"), [(20_000, 8), (4, 40_000)])
def test_fitting_on_the_host(n_pixels, n_bins):
    work, needs = fitting(n_pixels, n_bins, "cpu")
    assert_host_peak(work, sum(needs.host.values()))


@pytest.mark.cuda
@pytest.mark.emulator
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(lambda: counting((6, 8, 8), "uint16", 20, 0, "gpu"), id="the table"),
        pytest.param(lambda: counting((6, 8, 8), "float32", 20, 1, "gpu"), id="maps"),
        pytest.param(lambda: summing((6, 8, 8), "uint16", 3, "gpu"), id="sums"),
        pytest.param(lambda: fitting(100, 30, "gpu"), id="fits"),
    ],
)
def test_on_the_gpu(assert_gpu_peak, case):
    assert_gpu_peak(*case())
