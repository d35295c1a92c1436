"""Arrays, copies, streams and events. These hold on the stand-in and on real CuPy alike."""

import numpy as np
import pytest

from gpukernels.device.pinning import page_aligned_empty
from tests.emulator.kernels import kernel

pytestmark = pytest.mark.cuda

SCALE = """__global__ void __launch_bounds__(128)
k(double* x, long long n, double by, bool negate) {
    extern __shared__ double staged[];
    if (threadIdx.x >= n) return;
    staged[threadIdx.x] = x[threadIdx.x] * by;
    x[threadIdx.x] = negate ? -staged[threadIdx.x] : staged[threadIdx.x];
}"""


def scale(array, by, negate=False):
    kernel(SCALE)((1,), (128,), (array, array.size, by, negate), shared_mem=1024)


@pytest.fixture
def pinned(cupy):
    host = page_aligned_empty((100,), "float64")
    host[:] = np.arange(100)
    cupy.cuda.runtime.hostRegister(host.ctypes.data, host.nbytes, 0)
    yield host
    cupy.cuda.Device().synchronize()
    cupy.cuda.runtime.hostUnregister(host.ctypes.data)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float64"])
def test_round_trip(cupy, shape, dtype):
    host = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    array = cupy.asarray(host)
    for name in ("shape", "dtype", "ndim", "size", "nbytes"):
        assert getattr(array, name) == getattr(host, name)
    assert cupy.asarray(array) is array
    np.testing.assert_array_equal(array.get(), host, strict=True)
    np.testing.assert_array_equal(cupy.zeros(shape, dtype).get(), np.zeros_like(host), strict=True)


def test_views_share_memory(cupy):
    host = np.arange(12, dtype="int32").reshape(3, 4)
    array = cupy.asarray(host)
    assert len(array) == 3
    assert array[1:].data.ptr == array.data.ptr + 16
    assert not array[:, ::2].flags.c_contiguous
    assert cupy.ascontiguousarray(array[:, ::2]).flags.c_contiguous
    assert array[::-1, ::2].get().tolist() == [[8, 10], [4, 6], [0, 2]]
    array.reshape(-1)[4:8].data.memset_async(0xFF, 16)
    assert array.view("uint32")[1, 2].get() == 2**32 - 1


def test_a_view_can_be_filled_and_assigned_to(cupy):
    array = cupy.zeros((2, 3), "float32")
    array[:, 2:].fill(np.nan)
    array[1:, :2] = cupy.asarray(np.float32([[1, 2, 3, 4]]))[:, ::2]
    assert array.get().tobytes() == np.float32([[0, 0, np.nan], [1, 3, np.nan]]).tobytes()


@pytest.mark.parametrize("order", ["C", "F"])
def test_astype_keeps_the_order(cupy, order):
    host = np.array([[1, 2, 3], [4, 5, 6]], "int16", order=order)
    array = cupy.asarray(host).astype("float32")
    assert array.flags.c_contiguous == (order == "C")
    np.testing.assert_array_equal(array.get(), host.astype("float32"), strict=True)


def test_asarray_keeps_fortran_order_and_no_other_layout(cupy):
    host = np.arange(24, dtype="int32").reshape(2, 3, 4)
    for given, is_fortran in [
        (host.T, True),
        (host.astype(">i4", order="F"), True),
        (host.transpose(1, 0, 2), False),
        (host.T[::2], False),
    ]:
        array = cupy.asarray(given)
        assert (array.flags.f_contiguous, array.flags.c_contiguous) == (is_fortran, not is_fortran)
        assert array.dtype == np.int32
        assert array.get().flags.c_contiguous
        assert array.get().tolist() == given.tolist()


def test_a_fortran_array_is_reordered_by_copies_and_not_by_views(cupy):
    host = np.arange(12, dtype="int32").reshape(3, 4)
    array, target = cupy.asarray(np.asfortranarray(host)), cupy.empty((3, 4), "int32")
    cupy.copyto(target, array)
    for copy in (target, cupy.ascontiguousarray(array), array.reshape(2, 6)):
        assert copy.flags.c_contiguous
        assert copy.data.ptr != array.data.ptr
        assert copy.get().ravel().tolist() == list(range(12))
    for view in (array.view("uint32"), array.reshape(3, 2, 2)):
        assert view.data.ptr == array.data.ptr
        assert view.get().ravel().tolist() == list(range(12))
    with pytest.raises(ValueError, match="last axis must be contiguous"):
        array.view("uint8")
    cupy.copyto(array, cupy.asarray(-host))
    assert array.get().tolist() == (-host).tolist()


def test_ascontiguousarray_gives_a_number_an_axis(cupy):
    assert cupy.ascontiguousarray(cupy.zeros(())).shape == (1,)


@pytest.mark.emulator
def test_asarray_stages_pageable_memory_in_pinned_powers_of_two(cupy, pinned):
    from gpu_emulator import pinned_pool

    pinned_pool.clear()
    arrays = [cupy.asarray(np.ones(size, "uint8")) for size in (0, 1, 1025, 2048)]
    arrays.append(cupy.asarray(pinned))
    assert pinned_pool.bytes_held() == 512 + 2048 + 2048
    cupy.cuda.Device().synchronize()
    arrays.append(cupy.asarray(np.ones(2000, "uint8")))
    assert pinned_pool.bytes_held() == 512 + 2048 + 2048


def test_sum_widens_and_copyto_casts_only_as_allowed(cupy):
    array = cupy.asarray(np.full((2, 3), 200, "uint8"))
    np.testing.assert_array_equal(array.sum(axis=1).get(), np.uint64([600, 600]), strict=True)
    floats = cupy.empty((2, 3), "float32")
    cupy.copyto(floats, array)
    assert floats.sum(dtype="float64").get() == 1200
    with pytest.raises(TypeError):
        cupy.copyto(array, floats)
    cupy.copyto(array[0], cupy.asarray(np.float32([1.5, 2.5, 3.5])), casting="unsafe")
    assert array.get().tolist() == [[1, 2, 3], [200] * 3]


def test_host_and_device_arrays_do_not_mix(cupy):
    with pytest.raises(TypeError, match="Implicit conversion"):
        np.asarray(cupy.zeros(4))
    with pytest.raises(TypeError):
        scale(np.zeros(4), 2.0)


def test_python_numbers_go_as_int64_float64_and_bool(cupy):
    array = cupy.asarray(np.ones(3))
    scale(array, 0.1, negate=True)
    assert array.get().tolist() == [-0.1] * 3


def test_kernel_limits_and_opting_in_to_more_shared_memory(cupy):
    fresh, array = kernel.__wrapped__(SCALE), cupy.asarray(np.ones(3))
    assert (fresh.max_threads_per_block, fresh.shared_size_bytes) == (128, 0)
    assert fresh.max_dynamic_shared_size_bytes == 48 << 10
    most = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
    fresh.max_dynamic_shared_size_bytes = most
    fresh((1,), (128,), (array, 3, 2.0, False), shared_mem=most)
    assert array.get().tolist() == [2] * 3


def test_device_describes_itself(cupy):
    import pynvml

    device = cupy.cuda.Device()
    assert device.id == cupy.cuda.runtime.getDevice() == cupy.zeros(1).device.id
    assert device.id < cupy.cuda.runtime.getDeviceCount()
    assert 0 < device.mem_info[0] <= device.mem_info[1]
    assert device.pci_bus_id.count(":") == 2
    limits = device.attributes
    assert [limits[f"MaxGridDim{axis}"] for axis in "XYZ"] == [2**31 - 1, 65_535, 65_535]
    assert [limits[f"MaxBlockDim{axis}"] for axis in "XYZ"] == [1024, 1024, 64]
    assert (limits["WarpSize"], limits["MaxThreadsPerBlock"]) == (32, 1024)
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    name = cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
    assert name.startswith(tuple(map(pynvml.nvmlDeviceGetName, handles)))


def test_array_over_raw_memory(cupy):
    memory = cupy.cuda.Memory(64)
    pointer = cupy.cuda.MemoryPointer(memory, 16)
    assert (memory.ptr % 256, pointer.ptr - memory.ptr, pointer.mem) == (0, 16, memory)
    pointer.memset_async(1, 4)
    assert cupy.ndarray((2,), "uint16", memptr=pointer).get().tolist() == [257, 257]


def test_more_memory_than_the_card_has(cupy):
    too_much = 2**44
    with pytest.raises(MemoryError):
        cupy.empty(too_much, "uint8")
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError) as error:
        cupy.cuda.Memory(too_much)
    assert error.value.status == 2
    assert cupy.zeros(1).get() == [0]


def test_current_stream_nests(cupy):
    default, outer, inner = cupy.cuda.get_current_stream(), cupy.cuda.Stream(), cupy.cuda.Stream()
    with outer:
        with inner:
            assert cupy.cuda.get_current_stream() is inner
        assert cupy.cuda.get_current_stream() is outer
    assert cupy.cuda.get_current_stream() == default


def test_events_order_a_copy_a_kernel_and_a_copy_back(cupy, pinned):
    up, work, down = (cupy.cuda.Stream(non_blocking=True) for _ in range(3))
    with up:
        array = cupy.empty(100)
    array.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, up)
    work.wait_event(cupy.cuda.Event())  # never recorded, so nothing to wait for
    work.wait_event(up.record())
    with work:
        scale(array, 3.0)
    down.wait_event(work.record())
    array.data.copy_to_host_async(pinned.ctypes.data, pinned.nbytes, down)
    down.record().synchronize()
    assert pinned.tolist() == list(range(0, 300, 3))


def test_default_stream_is_ordered_with_blocking_streams(cupy):
    array, stream = cupy.asarray(np.ones(3)), cupy.cuda.Stream()
    with stream:
        scale(array, 2.0)
    scale(array, 3.0)
    assert array.get().tolist() == [6] * 3


def test_pageable_memory_is_free_once_a_copy_returns(cupy):
    host, array, stream = np.ones(3), cupy.empty(3), cupy.cuda.Stream()
    array.data.copy_from_host_async(host.ctypes.data, host.nbytes, stream)
    host[:] = 2
    assert array.get().tolist() == [1] * 3


def test_only_timing_events_give_an_elapsed_time(cupy):
    array, start, end = cupy.zeros(100), cupy.cuda.Event(), cupy.cuda.Event()
    untimed = cupy.cuda.Event(disable_timing=True)
    start.record()
    scale(array, 2.0)
    untimed.record()
    end.record()
    end.synchronize()
    assert cupy.cuda.get_elapsed_time(start, end) > 0
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        cupy.cuda.get_elapsed_time(start, untimed)


def test_memory_is_pinned_and_unpinned_only_once(cupy, pinned):
    runtime = cupy.cuda.runtime
    with pytest.raises(runtime.CUDARuntimeError) as twice:
        runtime.hostRegister(pinned.ctypes.data, pinned.nbytes, 0)
    other = page_aligned_empty((1,), "uint8")
    with pytest.raises(runtime.CUDARuntimeError) as never:
        runtime.hostUnregister(other.ctypes.data)
    assert (twice.value.status, never.value.status) == (712, 713)
