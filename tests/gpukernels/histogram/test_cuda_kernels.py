"""Each CUDA kernel at each block size, whatever the tuner would choose."""

import numpy as np
import pytest

from gpukernels.device.arrays import load_cupy
from gpukernels.device.signature import cuda_type
from gpukernels.histogram import SaturationWarning
from gpukernels.histogram.axis import nearest_edge_scale
from gpukernels.histogram.cuda import MODULE, CudaCounter, LaunchShape
from tests.gpukernels.histogram.reference import (
    DTYPE_PAIRS,
    assert_counts,
    counted_many_times,
    filled,
    noise,
)

TILED = [LaunchShape(True, block) for block in (32, 96, 256, 512, 1024)]
IN_PLACE = [LaunchShape(False, block) for block in (32, 128, 256)]
each_shape = pytest.mark.parametrize("shape", TILED + IN_PLACE, ids=str)
each_kernel = pytest.mark.parametrize("shape", [TILED[2], IN_PLACE[1]], ids=str)


@pytest.fixture
def forced(shape, monkeypatch):
    """Run only `shape`, and fail if the test never did."""
    asked = []

    def only_this_shape(counter, n_frames):
        asked.append(n_frames)
        return [shape]

    monkeypatch.setattr(CudaCounter, "_launch_shapes", only_this_shape)
    yield
    assert asked


@pytest.mark.cuda
def test_these_shapes_include_all_that_the_tuner_tries():
    counter = filled(noise((1, 1, 1)), 4, 0, 4, device="gpu")._counter
    assert {shape.tiled for shape in counter._launch_shapes(1000)} == {True, False}
    assert set(counter._launch_shapes(1000)) <= {*TILED, *IN_PLACE}


@each_shape
@pytest.mark.parametrize(("dtype", "n_bins"), [("uint16", 131), ("float32", 6)])
def test_every_block_size(gpu, forced, dtype, n_bins):
    # Enough frames for each of 32 warps to run both its unrolled loop and the remainder.
    frames = noise((300, 5, 7), dtype, -10, 150)
    assert_counts(filled(frames, n_bins, 3, 140, batch_size=295, device=gpu), frames)


@each_shape
def test_several_blocks(gpu, forced, shape):
    frames = noise((3, 1, 65 if shape.tiled else 2 * shape.block + 1))
    assert_counts(filled(frames, 5, 2, 20, device=gpu), frames)


@each_kernel
@pytest.mark.parametrize(("dtype", "storage"), DTYPE_PAIRS)
def test_every_dtype(gpu, forced, dtype, storage):
    frames = noise((70, 3, 11), dtype, -10, 120)
    histogram = filled(frames, 33, -3, 110, storage_dtype=storage, batch_size=66, device=gpu)
    assert_counts(histogram, frames)


@each_kernel
def test_bisection(gpu, forced):
    step = np.spacing(1.0)
    frames = 1 + np.floor(noise((90, 1, 3), "float64", -2, 12)) * step
    histogram = filled(frames, 6, 1, 1 + 8 * step, device=gpu)
    assert nearest_edge_scale(histogram.axis) == 0
    assert_counts(histogram, frames)


@each_kernel
def test_more_shared_memory_than_a_kernel_gets_by_default(gpu, forced):
    frames = noise((100, 1, 3), high=1100)
    assert_counts(filled(frames, 1000, 10, 1010, device=gpu), frames)


@each_kernel
def test_a_device_stack_longer_than_16_bits_count(gpu, forced):
    frames = np.broadcast_to(np.uint16([[1, 2]]), (65_537, 1, 2)).copy()
    assert_counts(filled(load_cupy().asarray(frames), 4, 0, 4, device=gpu), frames)


@each_kernel
def test_uint8_saturates(gpu, forced):
    frames = noise((600, 1, 3), "int16", 0, 2)
    histogram = filled(frames, 2, 0, 2, storage_dtype="uint8", batch_size=400, device=gpu)
    with pytest.warns(SaturationWarning):
        assert_counts(histogram, frames)


@each_kernel
def test_uint32_saturates(gpu, forced):
    histogram = counted_many_times(np.uint16([[1]]), 2**32 - 3, device=gpu)
    histogram.fill_histogram(np.uint16([1, 1, 0, 1, 1]).reshape(-1, 1, 1))
    with pytest.warns(SaturationWarning, match="^2 samples"):
        assert histogram.values().tolist() == [[[1, 2**32 - 1]]]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("block", [32, 256, 1024])
def test_add_counts(gpu, dtype, block):
    cupy, top = load_cupy(), np.iinfo(dtype).max
    values = np.array([0, 1, top // 2, top // 2 + 1, top - 1, top], dtype)
    first, second = np.random.default_rng(0).choice(values, (2, 1030))
    counts, stream = cupy.asarray(first), cupy.cuda.get_current_stream()
    MODULE.kernel("add_counts", cuda_type(dtype)).launch(
        counts, cupy.asarray(second), 1029, threads=1029, block=block, stream=stream
    )
    sums = [min(int(a) + int(b), top) for a, b in zip(first, second, strict=True)]
    assert counts.get().tolist() == [*sums[:-1], first[-1]]
