"""`to_device`: any layout arrives in C order, and the source is free at once."""

import numpy as np
import pytest

from gpukernels.device import pinning
from gpukernels.device.arrays import load_cupy
from gpukernels.device.transfers import to_device

pytestmark = pytest.mark.cuda

CUBE = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
SMALL, LARGE = 8192, 2 << 20


@pytest.fixture
def cupy():
    return load_cupy()


@pytest.mark.parametrize(
    "array",
    [
        CUBE,
        CUBE.T,
        CUBE.transpose(1, 0, 2),
        CUBE[::-1, :, ::2],
        CUBE.astype(">f8", order="F"),
        np.broadcast_to(CUBE > 7, (2, *CUBE.shape)),
        np.array(7, ">u4"),
        np.empty((3, 0), ">f4"),
    ],
    ids=["C", "Fortran", "swapped", "strided", "big-endian", "broadcast", "0-d", "empty"],
)
def test_any_layout_arrives_in_c_order(array):
    copy = to_device(array)
    assert copy.flags.c_contiguous
    assert (copy.shape, copy.dtype) == (array.shape, np.dtype(array.dtype.name))
    assert copy.get().tolist() == array.tolist()
    assert to_device(copy) is copy


def test_a_strided_device_array_is_made_contiguous():
    copy = to_device(to_device(CUBE)[:, ::2])
    assert copy.flags.c_contiguous
    assert copy.get().tolist() == CUBE[:, ::2].tolist()


@pytest.mark.emulator
def test_an_array_on_another_gpu_is_refused(cupy):
    array = to_device(CUBE)
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="GPU 0 holds an input"):
        to_device(array)


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("pinned", ["not", "wholly", "partly", "by another library"])
def test_the_source_may_be_overwritten_at_once(cupy, request, size, pinned):
    source = pinning.page_aligned_empty((size,), np.uint8)
    source[:] = 5
    if pinned == "by another library":
        cupy.cuda.runtime.hostRegister(source.ctypes.data, size, 0)
        request.addfinalizer(lambda: cupy.cuda.runtime.hostUnregister(source.ctypes.data))
    elif pinned != "not":
        addresses = pinning.pin(source if pinned == "wholly" else source[: size // 2])
        request.addfinalizer(lambda: pinning.unpin(addresses))
    with cupy.cuda.Stream(non_blocking=True):
        copy = to_device(source)
        source[:] = 6
        assert (copy.get() == 5).all()


@pytest.mark.emulator
@pytest.mark.parametrize(
    "array", [np.ones(SMALL, "u1"), np.ones(LARGE, ">u2")], ids=["small", "swapped"]
)
def test_a_private_copy_of_the_source_needs_no_wait_and_no_pinned_memory(array):
    from gpu_emulator import pinned_pool, timeline

    pinned_pool.clear()
    to_device(array)
    assert [operation.name for operation in timeline.history] == ["a copy from pageable memory"]
    assert pinned_pool.bytes_held() == 0
