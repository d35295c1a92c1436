"""Devices, streams, events and memory."""

import threading
from collections import defaultdict

from gpu_emulator import machine, memory, timeline
from gpu_emulator.machine import EmulatorError

from cupy.cuda import _driver as driver  # As in CuPy, `import cupy.cuda.driver` fails.
from cupy.cuda import runtime

__all__ = [
    "Device",
    "Event",
    "Memory",
    "MemoryPointer",
    "MemoryPool",
    "Stream",
    "driver",
    "get_current_stream",
    "get_elapsed_time",
    "runtime",
]


class _PerThread(threading.local):
    def __init__(self):
        self.earlier_devices = []
        self.streams = defaultdict(list)


_thread = _PerThread()
_default_streams = {}


class Device:
    def __init__(self, device=None):
        self._id = machine.current_device() if device is None else device

    id = property(lambda self: self._id)
    attributes = property(lambda self: dict(machine.ATTRIBUTES))
    pci_bus_id = property(lambda self: f"0000:0{machine.visible_gpus()[self._id]}:00.0")

    @property
    def mem_info(self):
        timeline.raise_errors()
        return machine.total_memory() - memory.bytes_used[self._id], machine.total_memory()

    def synchronize(self):
        timeline.run_device(self._id)

    def __enter__(self):
        _thread.earlier_devices.append(machine.current_device())
        machine.set_current_device(self._id)
        return self

    def __exit__(self, *exception):
        machine.set_current_device(_thread.earlier_devices.pop())


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self._queue = timeline.Queue(machine.current_device(), not non_blocking, default=null)

    def record(self, event=None):
        event = event or Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        self._queue.wait_for(event._clock)

    def synchronize(self):
        timeline.run_until(self._queue.submit("a wait", [], lambda: None))

    def __enter__(self):
        _thread.streams[self._current_queue().device].append(self)
        return self

    def __exit__(self, *exception):
        _thread.streams[self._queue.device].pop()

    def _current_queue(self):
        if self._queue.device != machine.current_device():
            raise EmulatorError("the stream belongs to another GPU than the current one")
        return self._queue


def get_current_stream():
    device = machine.current_device()
    if device not in _default_streams:
        _default_streams[device] = Stream(null=True)
    return (_thread.streams[device] or [_default_streams[device]])[-1]


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._timed = not disable_timing
        self._device = machine.current_device()
        self._clock = {}
        self._time = None

    def record(self, stream=None):
        queue = (stream or get_current_stream())._queue
        if queue.device != self._device:
            raise EmulatorError("the event and the stream belong to different GPUs")
        self._time = None
        self._clock = queue.submit(
            "an event", [], lambda: setattr(self, "_time", queue.busy_time())
        )

    def synchronize(self):
        timeline.run_until(self._clock)


def get_elapsed_time(start_event, end_event):
    """Pretend milliseconds, in proportion to the memory accesses of the kernels in between."""
    if not all(event._timed and event._time is not None for event in (start_event, end_event)):
        raise machine.CUDARuntimeError(600)
    return end_event._time - start_event._time


class Memory(memory.Allocation):
    def __init__(self, size):
        super().__init__(size)


class MemoryPool:
    def free_all_blocks(self):
        """Nothing is ever kept."""


class MemoryPointer:
    def __init__(self, mem, offset):
        self._mem, self._ptr = mem, mem.ptr + offset

    mem = property(lambda self: self._mem)
    ptr = property(lambda self: self._ptr)

    def copy_from_host_async(self, mem, size, stream=None):
        memory.copy_from_host(self._mem, self._ptr, mem, size, _queue_of(stream))

    def copy_to_host_async(self, mem, size, stream=None):
        memory.copy_to_host(self._mem, self._ptr, mem, size, _queue_of(stream))

    def memset_async(self, value, size, stream=None):
        memory.set_bytes(self._mem, self._ptr, value, size, _queue_of(stream))


def _queue_of(stream):
    return (stream or get_current_stream())._current_queue()
