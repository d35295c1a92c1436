"""CuPy arrays, streams, pinned buffers and device memory."""

import gc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest

from gpukernels.device import GpuMemoryError
from gpukernels.device.arrays import load_cupy
from gpukernels.device.pinning import is_pinned, page_aligned_empty
from gpukernels.histogram import PixelHistogram
from tests.gpukernels.histogram.reference import assert_counts, filled, noise

pytestmark = pytest.mark.cuda

AXIS = (9, 2, 20)
RESULTS = ("values", "underflow", "overflow", "invalid", "saturated")


def on_own_pages(array):
    copy = page_aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize(("dtype", "storage"), [("int16", "uint32"), ("int32", "float32")])
def test_cupy_in_gives_cupy_out(gpu, own_stream, dtype, storage):
    cupy, frames = load_cupy(), noise((30, 3, 5), dtype, low=-3)
    histogram = filled(frames[:5], *AXIS, storage_dtype=storage, batch_size=4, device=gpu)
    with cupy.cuda.Stream(non_blocking=True) if own_stream else nullcontext():
        buffer = cupy.asarray(frames[5:10])
        histogram.fill_histogram(buffer)
        cupy.copyto(buffer, cupy.asarray(frames[10:15]))  # overwritten with no wait
        histogram.fill_histogram(buffer)
        histogram.fill_histogram(cupy.asarray(np.repeat(frames[15:25], 2, axis=2))[:, :, ::2])
        assert all(isinstance(getattr(histogram, name)(), cupy.ndarray) for name in RESULTS)
        assert_counts(histogram, frames[:25])
    histogram.fill_histogram(frames[25:])
    assert all(isinstance(getattr(histogram, name)(), np.ndarray) for name in RESULTS)
    assert_counts(histogram, frames)


def test_values_fills_a_cupy_array(gpu):
    histogram = filled(noise((30, 3, 5)), *AXIS, device=gpu)
    out = load_cupy().empty(histogram.shape, np.uint32)
    assert histogram.values(out=out) is out
    np.testing.assert_array_equal(out.get(), histogram.values())


def test_the_cpu_refuses_cupy_arrays():
    histogram = PixelHistogram(3, 5, *AXIS, device="cpu")
    with pytest.raises(TypeError, match=r"array\.get\(\)"):
        histogram.fill_histogram(load_cupy().asarray(noise((1, 3, 5))))
    with pytest.raises(TypeError, match="cannot read a CuPy array"):
        histogram.values(out=load_cupy().empty(histogram.shape, np.uint32))


@pytest.mark.emulator
def test_cupy_frames_never_visit_the_host():
    from gpu_emulator import timeline

    frames = load_cupy().asarray(noise((30, 3, 5)))
    histogram = filled(frames, *AXIS, device="gpu")
    timeline.history.clear()
    histogram.fill_histogram(frames)
    histogram.values(), histogram.overflow()
    names = [operation.name for operation in timeline.history]
    assert any(name.startswith("count_in") for name in names)
    assert not [name for name in names if "copy" in name]


@pytest.mark.emulator
def test_a_histogram_keeps_to_its_own_gpu():
    cupy, frames = load_cupy(), noise((30, 3, 5))
    with cupy.cuda.Device(1):
        histogram, theirs = PixelHistogram(3, 5, *AXIS, device="gpu"), cupy.asarray(frames[10:20])
    histogram.fill_histogram(frames[:10])
    histogram.fill_histogram(theirs)
    histogram.merge(filled(frames[20:], *AXIS, device="gpu"))
    assert {getattr(histogram, name)().device.id for name in RESULTS} == {1}
    assert_counts(histogram, frames)
    with pytest.raises(ValueError, match="GPU 0 holds the frames, but the work is on GPU 1"):
        histogram.fill_histogram(cupy.asarray(frames))
    with pytest.raises(ValueError, match="GPU 0 holds the output, but the work is on GPU 1"):
        histogram.values(out=cupy.empty(histogram.shape, np.uint32))


@pytest.mark.emulator
@pytest.mark.parametrize("register", [False, True])
def test_the_next_copy_overlaps_the_kernel(register):
    from gpu_emulator import timeline

    frames = noise((20, 3, 5))
    histogram = filled(frames[:0], *AXIS, batch_size=4, device="gpu")
    if register:
        histogram.register_input_buffer(frames)
    timeline.history.clear()
    histogram.fill_histogram(frames)
    copies = [step for step in timeline.history if step.name.startswith("a copy")]
    kernels = [step for step in timeline.history if step.name.startswith("count_in")]
    assert [copy.name for copy in copies] == ["a copy from pinned memory"] * 5
    assert all(copy.precedes(kernel.clock) for copy, kernel in zip(copies, kernels, strict=True))
    assert not any(kernels[k].precedes(copies[k + 1].clock) for k in range(4))
    assert all(kernels[k].precedes(copies[k + 2].clock) for k in range(3))
    sources = [copy.touches[1].addresses.start for copy in copies]
    assert (sources == [frames[at:].ctypes.data for at in range(0, 20, 4)]) == register
    assert_counts(histogram, frames)


@pytest.mark.emulator
def test_a_registered_output_takes_one_pinned_copy():
    from gpu_emulator import timeline

    histogram = filled(noise((20, 3, 5)), *AXIS, device="gpu")
    expected, out = histogram.values(), np.empty(histogram.shape, np.uint32)
    histogram.register_output_buffer(out)
    timeline.history.clear()
    np.testing.assert_array_equal(histogram.values(out=out), expected)
    assert [s.name for s in timeline.history if "copy" in s.name] == ["a copy to pinned memory"]


def test_a_registered_buffer_lives_until_close():
    histogram = PixelHistogram(3, 5, *AXIS, device="gpu")
    buffers = [on_own_pages(noise((4, 3, 5))), page_aligned_empty(histogram.shape, np.uint32)]
    histogram.register_input_buffer(buffers[0])
    histogram.register_output_buffer(buffers[1])
    references = list(map(weakref.ref, buffers))
    del buffers
    assert all(is_pinned(reference()) for reference in references)
    histogram.close()
    assert [reference() for reference in references] == [None, None]


def test_two_histograms_share_a_registered_buffer():
    frames = on_own_pages(noise((12, 3, 5)))
    first, second = (PixelHistogram(3, 5, *AXIS, device="gpu") for _ in range(2))
    first.register_input_buffer(frames)
    second.register_input_buffer(frames[2:])
    first.close()
    assert is_pinned(frames[2:])
    second.fill_histogram(frames[2:])
    assert_counts(second, frames[2:])
    second.close()
    assert not is_pinned(frames[2:])


def test_read_only_frames_can_be_registered():
    frames = on_own_pages(noise((12, 3, 5)))
    frames.flags.writeable = False
    with PixelHistogram(3, 5, *AXIS, device="gpu") as histogram:
        histogram.register_input_buffer(frames)
        histogram.fill_histogram(frames)
        assert_counts(histogram, frames)


def test_arrays_that_are_only_partly_pinned():
    frames = on_own_pages(noise((12, 3, 5)))
    with (
        PixelHistogram(3, 5, *AXIS, device="gpu") as histogram,
        PixelHistogram(1, 5, *AXIS, device="gpu") as first_row,
    ):
        out = page_aligned_empty(histogram.shape, np.uint32)
        first_row.register_output_buffer(out[:1])
        histogram.register_input_buffer(frames[:4])
        histogram.fill_histogram(frames)
        np.testing.assert_array_equal(histogram.values(out=out), histogram.values())
        assert_counts(histogram, frames)


def test_counts_beyond_the_limit_are_refused():
    with pytest.raises(GpuMemoryError, match=r"the counts: 4,000,000 bytes .* of 1,000,000"):
        PixelHistogram(100, 100, 100, 0, 1, gpu_memory_limit=10**6, device="gpu")


def test_a_refused_batch_leaves_the_budget_as_it_was():
    frames = noise((4, 3, 5), "float32")
    histogram = filled(frames[:0], *AXIS, batch_size=100, gpu_memory_limit=10_000, device="gpu")
    used = histogram._counter._workspace.used
    with pytest.raises(GpuMemoryError, match="see batch_size"):
        histogram.fill_histogram(frames)
    assert histogram._counter._workspace.used == used
    assert_counts(histogram, frames[:0])


def test_a_refused_merge_changes_nothing():
    # There is room to receive the 400 bytes of counts, but not the 2,400 outside the bins.
    frames = noise((4, 10, 10))
    histogram = PixelHistogram(10, 10, 1, 2, 20, gpu_memory_limit=4000, device="gpu")
    with pytest.raises(GpuMemoryError, match="the counts to merge"):
        histogram.merge(filled(frames, 1, 2, 20, device="cpu"))
    assert_counts(histogram, frames[:0])


@pytest.mark.emulator
@pytest.mark.parametrize("ending", ["close", "drop", "close after a fault"])
def test_everything_is_released(ending):
    from gpu_emulator import memory, timeline

    gc.collect()
    before = memory.bytes_used[0], dict(memory.pinned)
    frames = noise((10, 3, 5))
    histogram = filled(frames, *AXIS, batch_size=4, device="gpu")
    histogram.register_input_buffer(frames)
    assert memory.bytes_used[0] > before[0]
    assert len(memory.pinned) == len(before[1]) + 3
    if ending == "close after a fault":
        timeline.inject_error()
        with pytest.raises(load_cupy().cuda.runtime.CUDARuntimeError):
            histogram.values()
    if ending == "drop":
        del histogram
    else:
        histogram.close()
    assert (memory.bytes_used[0], memory.pinned) == before
    assert not is_pinned(frames)
