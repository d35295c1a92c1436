"""Each fault in host code is caught, and its correct twin is not."""

import pickle
from contextlib import nullcontext

import numpy as np
import pytest

from tests.emulator.kernels import kernel

pytestmark = [pytest.mark.cuda, pytest.mark.emulator]

ADD = """__global__ void k(const int* in, int* out, int amount) {
    if (!(threadIdx.x | threadIdx.y | threadIdx.z | blockIdx.x | blockIdx.y | blockIdx.z))
        out[0] = in[0] + amount;
}"""
BOUNDED = """struct Pair { int a, b; };
__global__ void __launch_bounds__(128) k(int* out, Pair pair) {
    __shared__ int s[256];
    s[threadIdx.x] = pair.a + pair.b;
    __syncthreads();
    if (!threadIdx.x) out[0] = s[blockDim.x - 1];
}"""
ONE = np.int32(1)
PAIR = np.array((3, 4), "i4,i4")[()]


@pytest.fixture
def arrays(cupy):
    """Two arrays of one int, 5 and 0, with nothing pending."""
    made = cupy.asarray(np.int32([5])), cupy.zeros(1, "int32")
    cupy.cuda.Device().synchronize()
    return made


@pytest.fixture
def streams(cupy):
    return cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)


@pytest.fixture
def pinned(cupy):
    from gpu_emulator import memory

    host = np.int32([7])
    cupy.cuda.runtime.hostRegister(host.ctypes.data, host.nbytes, 0)
    yield host
    memory.pinned.pop(host.ctypes.data, None)


def add_one(source, target, stream=None):
    with stream or nullcontext():
        kernel(ADD)((1,), (1,), (source, target, ONE))


@pytest.mark.parametrize(
    ("allowed", "refused"),
    [
        (((1,), (1024,)), ((1,), (1025,))),
        (((1,), (32, 32)), ((1,), (32, 33))),
        (((1,), (1, 1, 64)), ((1,), (1, 1, 65))),
        (((1, 65_535), (1,)), ((1, 65_536), (1,))),
        (((1, 1, 65_535), (1,)), ((1, 1, 65_536), (1,))),
        (((1,), (1,)), ((0,), (1,))),
        (((1,), (1,)), ((1,), (0,))),
    ],
    ids=str,
)
def test_launch_limits(arrays, caught, allowed, refused):
    kernel(ADD)(*allowed, (*arrays, ONE))
    assert arrays[1].get() == [6]
    with caught("invalid launch"):
        kernel(ADD)(*refused, (*arrays, ONE))


def test_launch_bounds_limit_the_block(arrays, caught):
    kernel(BOUNDED)((1,), (128,), (arrays[1], PAIR))
    assert arrays[1].get() == [7]
    with caught("129 threads"):
        kernel(BOUNDED)((1,), (129,), (arrays[1], PAIR))


def test_over_48_kb_of_shared_memory_needs_opting_in_on_each_gpu(cupy, caught):
    fresh = kernel.__wrapped__(BOUNDED)
    room = (48 << 10) - 1024  # the static part counts too

    def launch(shared_bytes):
        out = cupy.empty(1, "int32")
        fresh((1,), (1,), (out, PAIR), shared_mem=shared_bytes)
        assert out.get() == [7]

    launch(room)
    with caught("shared memory"):
        launch(room + 1)
    fresh.max_dynamic_shared_size_bytes = 64 << 10
    launch(64 << 10)
    with cupy.cuda.Device(1), caught("shared memory"):
        launch(64 << 10)
    with caught("cannot opt in"):
        fresh.max_dynamic_shared_size_bytes = 99 << 10


def test_wrong_arguments(cupy, arrays, caught):
    source, target = arrays
    with cupy.cuda.Device(1):
        elsewhere = cupy.zeros(1, "int32")
    for message, arguments in [
        ("2 arguments for 3", (source, target)),
        ("4 arguments for 3", (source, target, ONE, ONE)),
        ("2 is int64, not int32", (source, target, 1)),
        ("2 is float64, not int32", (source, target, 1.0)),
        ("0 is uint32, not int32", (source.view("uint32"), target, ONE)),
        ("mixed up", (source, target, source)),
        ("mixed up", (ONE, target, ONE)),
        ("0 is strided", (cupy.zeros(4, "int32")[::2], target, ONE)),
        ("0 is on another GPU", (elsewhere, target, ONE)),
    ]:
        with caught(message):
            kernel(ADD)((1,), (1,), arguments)
    with caught("1 has 4 bytes, not 8"):
        kernel(BOUNDED)((1,), (1,), (target, ONE))


def test_host_array_passed_to_a_kernel(arrays):
    with pytest.raises(TypeError, match="Unsupported type"):
        add_one(np.zeros(4, "int32"), arrays[1])


@pytest.mark.parametrize("read", [np.asarray, np.array, np.sum, memoryview, bool, lambda a: a == 5])
def test_device_array_read_without_a_copy(arrays, read):
    with pytest.raises(TypeError):
        read(arrays[0])


def test_memory_never_written_is_poisoned(cupy, caught):
    assert cupy.empty(3, "uint8").get().tolist() == [0xCD] * 3
    with caught("never written"):
        cupy.empty(3, "uint8").sum().get()


def test_copy_past_the_end(arrays, caught):
    host = np.zeros(2, "int32")
    for copy in (arrays[0].data.copy_from_host_async, arrays[0].data.copy_to_host_async):
        with caught("out-of-bounds copy"):
            copy(host.ctypes.data, host.nbytes)


@pytest.mark.parametrize("wait", ["event", "host"])
def test_missing_stream_wait(arrays, streams, caught, wait):
    (a, b), (first, second) = arrays, streams
    too_early = first.record()
    add_one(a, b, first)
    second.wait_event(too_early)
    with caught("missing stream wait"):
        add_one(b, a, second)
    if wait == "event":
        second.wait_event(first.record())
    else:
        first.synchronize()
    add_one(b, a, second)
    second.synchronize()
    assert a.get() == [7]


def test_streams_may_share_reads_but_not_overwrite_them(cupy, arrays, streams, caught):
    (a, b), (first, second) = arrays, streams
    with second:
        c = cupy.empty(1, "int32")
    add_one(a, b, first)
    add_one(a, c, second)
    with caught("missing stream wait"):
        a.data.memset_async(0, 4, second)
    cupy.cuda.Device().synchronize()


def test_default_stream_does_not_wait_for_a_non_blocking_one(arrays, streams, caught):
    add_one(*arrays, streams[0])
    with caught("missing stream wait"):
        arrays[1].get()
    streams[0].synchronize()


def test_work_is_held_back_until_something_waits_for_it(cupy, arrays, streams, pinned):
    arrays[0].data.copy_to_host_async(pinned.ctypes.data, 4, streams[0])
    streams[1].synchronize()
    cupy.cuda.Device(1).synchronize()
    assert pinned == [7]
    streams[0].synchronize()
    assert pinned == [5]


def test_stream_of_another_gpu(cupy, arrays, streams, caught):
    with cupy.cuda.Device(1), caught("another GPU"):
        arrays[0].data.memset_async(0, 4, streams[0])


def test_pinned_memory_overwritten_in_flight(arrays, streams, pinned, caught):
    arrays[0].data.copy_from_host_async(pinned.ctypes.data, 4, streams[0])
    streams[0].synchronize()
    pinned[0] = 8
    arrays[0].data.copy_from_host_async(pinned.ctypes.data, 4, streams[0])
    pinned[0] = 9
    with caught("overwritten before its copy"):
        streams[0].synchronize()


def test_memory_unpinned_in_flight(cupy, arrays, streams, pinned, caught):
    arrays[0].data.copy_from_host_async(pinned.ctypes.data, 4, streams[0])
    with caught("unpinned while"):
        cupy.cuda.runtime.hostUnregister(pinned.ctypes.data)
    streams[0].synchronize()


def test_pool_memory_freed_while_another_stream_uses_it(cupy, arrays, streams, caught):
    add_one(arrays[0], cupy.empty(1, "int32"))  # the pool reuses it only after this kernel
    cupy.cuda.Device().synchronize()
    add_one(arrays[0], cupy.empty(1, "int32"), streams[0])
    with caught("freed while k needs it"):
        streams[0].synchronize()
    streams[0].synchronize()


def test_running_out_of_memory(cupy, monkeypatch):
    with cupy.cuda.Device(1) as device:
        free, total = device.mem_info
        monkeypatch.setenv("GPU_EMULATOR_MEMORY", str(total - free + 1000))
        held = cupy.empty(600, "uint8")
        assert device.mem_info[0] == 400
        with pytest.raises(MemoryError):
            cupy.empty(401, "uint8")
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="MemoryAllocation"):
            cupy.cuda.Memory(401)
        del held
        assert cupy.cuda.Memory(1000).size == 1000


def test_an_injected_error_fails_every_later_call(cupy, arrays):
    from gpu_emulator import timeline

    timeline.inject_error()
    for call in (arrays[0].get, lambda: cupy.cuda.Memory(1)):
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="IllegalAddress") as error:
            call()
    assert pickle.loads(pickle.dumps(error.value)).status == 700
    timeline.finish()
    assert arrays[0].get() == [5]


def test_after_a_fault_kernels_raise_the_drivers_error(cupy, arrays):
    from gpu_emulator import timeline

    loaded = kernel(ADD)
    timeline.inject_error()
    for call in (
        lambda: add_one(*arrays),
        lambda: kernel.__wrapped__(ADD),
        lambda: setattr(loaded, "max_dynamic_shared_size_bytes", 1024),
    ):
        with pytest.raises(cupy.cuda.driver.CUDADriverError, match="ILLEGAL_ADDRESS") as error:
            call()
    assert not isinstance(error.value, cupy.cuda.runtime.CUDARuntimeError)
    assert pickle.loads(pickle.dumps(error.value)).status == 700


def test_a_broken_gpu_is_named_by_its_physical_index(cupy, arrays, monkeypatch):
    monkeypatch.setenv("GPU_EMULATOR_BROKEN", "1")
    add_one(*arrays)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="ILLEGAL_ADDRESS"):
        add_one(*arrays)


def test_a_fault_nobody_waited_for_surfaces_when_the_test_ends(cupy, arrays, caught):
    from gpu_emulator import timeline

    add_one(cupy.empty(1, "int32"), arrays[1])
    with caught("never written"):
        timeline.finish()
