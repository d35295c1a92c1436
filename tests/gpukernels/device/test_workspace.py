"""Device memory, pinning, and releasing both."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

from gpukernels.device import DeviceError, GpuMemoryError, Workspace
from gpukernels.device.arrays import copy_to_device, copy_to_host, load_cupy, to_host
from gpukernels.device.pinning import is_pinned, page_aligned_empty

pytestmark = pytest.mark.cuda


def test_arrays_make_the_round_trip():
    source = np.arange(24, dtype=np.int16).reshape(4, 6)[:, ::2]
    with Workspace() as workspace:
        np.testing.assert_array_equal(to_host(workspace.upload(source, "a")), source, strict=True)
        target = workspace.pinned_empty((5,), np.float64)
        target[...] = 1
        copy_to_host(target, workspace.zeros((5,), np.float64, "b"), workspace.stream)
        assert is_pinned(target)
    assert not is_pinned(target)
    assert target.tolist() == [0] * 5


@pytest.mark.parametrize("other", [np.ones(4, "i4"), np.ones(5, "f4"), np.ones(8, "f4")[::2]])
def test_raw_copies_need_twins(other):
    with Workspace() as workspace:
        on_device = workspace.zeros((4,), np.float32, "a")
        with pytest.raises(ValueError, match="raw copy needs"):
            copy_to_device(on_device, other, workspace.stream)
        with pytest.raises(ValueError, match="raw copy needs"):
            copy_to_host(other, on_device, workspace.stream)


def test_the_budget_holds_to_the_byte():
    with Workspace(budget=1000) as workspace:
        workspace.empty((100,), np.float64, "a")
        with workspace.borrow(np.zeros(200, np.uint8), "b"):
            assert workspace.used == 1000
        with pytest.raises(GpuMemoryError, match=r"the rest: 201 bytes on top of 800 .* 1,000"):
            workspace.empty((201,), np.uint8, "the rest")
        assert workspace.used == 800


def test_running_out_of_memory_leaves_the_gpu_usable():
    with Workspace() as workspace:
        with pytest.raises(GpuMemoryError, match=r"too much: 1,125,899,906,842,624 bytes .* free"):
            workspace.empty((2**50,), np.uint8, "too much")
        assert workspace.used == 0
        assert to_host(workspace.upload(np.arange(3), "a")).tolist() == [0, 1, 2]


@pytest.mark.emulator
def test_the_driver_may_refuse_memory_that_it_calls_free(monkeypatch):
    monkeypatch.setenv("GPU_EMULATOR_MEMORY", "0")
    monkeypatch.setattr(load_cupy().cuda.Device, "mem_info", (1000, 1000))
    with Workspace() as workspace, pytest.raises(GpuMemoryError, match="No room for a"):
        workspace.empty((10,), np.uint8, "a")


@pytest.mark.emulator
def test_cupys_pool_is_emptied_before_giving_up(monkeypatch):
    monkeypatch.setenv("GPU_EMULATOR_MEMORY", "0")
    pool = SimpleNamespace(free_all_blocks=lambda: monkeypatch.delenv("GPU_EMULATOR_MEMORY"))
    monkeypatch.setattr(load_cupy(), "get_default_memory_pool", lambda: pool)
    with Workspace() as workspace:
        assert workspace.empty((10,), np.uint8, "a").nbytes == 10


def test_garbage_collection_unpins():
    workspace = Workspace()
    workspace.cycle = workspace
    array = workspace.pinned_empty((10,), np.uint8)
    del workspace
    gc.collect()
    assert not is_pinned(array)


def test_a_closed_workspace_takes_nothing_that_it_could_not_release():
    workspace = Workspace()
    workspace.close()
    workspace.close()
    for use in (
        workspace.new_stream,
        lambda: workspace.pin(np.ones(1)),
        lambda: workspace.empty((1,), np.uint8, "a"),
    ):
        with pytest.raises(DeviceError, match="closed"):
            use()


def test_overlapping_pins_are_refused():
    array = page_aligned_empty((100,), np.uint8)
    with Workspace() as workspace:
        workspace.pin(array[:60])
        with pytest.raises(DeviceError, match="could not pin 60 bytes"):
            workspace.pin(array[40:])
        array[...] = range(100)
        assert to_host(workspace.upload(array, "a")).tolist() == list(range(100))
    assert not is_pinned(array[:60])


@pytest.mark.emulator
@pytest.mark.parametrize(("accepted", "tried"), [(0x01, [0x01]), (0x09, [0x01, 0x09])])
def test_the_read_only_flag_is_a_last_resort(monkeypatch, accepted, tried):
    runtime, calls = load_cupy().cuda.runtime, []
    register = runtime.hostRegister

    def choosy_register(address, size, flags):
        calls.append(flags)
        if flags != accepted:
            raise runtime.CUDARuntimeError(1)
        register(address, size, flags)

    monkeypatch.setattr(runtime, "hostRegister", choosy_register)
    with Workspace() as workspace:
        workspace.pin(np.frombuffer(bytes(100), np.uint8))
    assert calls == tried


@pytest.mark.emulator
def test_close_after_a_fault_unpins_and_keeps_the_first_error():
    from gpu_emulator import memory, timeline

    workspace = Workspace()
    arrays = [workspace.pinned_empty((10,), np.uint8) for _ in range(2)]
    timeline.inject_error()
    with pytest.raises(load_cupy().cuda.runtime.CUDARuntimeError) as raised, workspace:
        workspace.zeros((1,), np.uint8, "a")
    assert raised.value.__context__ is None
    assert not any(is_pinned(array) or array.ctypes.data in memory.pinned for array in arrays)
