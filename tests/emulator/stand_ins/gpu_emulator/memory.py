"""Device allocations, pinned host ranges, and copies between them."""

import ctypes
import mmap
import os
from collections import Counter

import numpy as np

from gpu_emulator import machine, timeline
from gpu_emulator.machine import CUDARuntimeError, EmulatorError
from gpu_emulator.timeline import Touch

POISON = 0xCD
_GAP_BYTES = 1 << 20  # so that running off one array does not land in the next
bytes_used = Counter()
pinned = {}
#: Since a test last cleared it: bytes "to device", "to host", "to pinned host" and "pinned".
traffic = Counter()


def forget_allocations():
    """What earlier tests hold, or the collector has yet to free, then takes no room."""
    global bytes_used
    bytes_used = Counter()


def untouched_zeros(n_bytes):
    """Page-aligned bytes that cost nothing until they are used."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    return np.frombuffer(mmap.mmap(-1, max(1, n_bytes), flags=flags), np.uint8)


class Storage:
    """The bytes of an allocation, and which of them were ever written.

    Pending operations hold this, so it outlives the allocation that the program sees.
    """

    def __init__(self, size):
        self.bytes, self.written = untouched_zeros(size + _GAP_BYTES)[:size], untouched_zeros(size)
        self.start = self.bytes.ctypes.data

    def window(self, address, size):
        offset = address - self.start
        return self.bytes[offset : offset + size], self.written[offset : offset + size]


class Allocation:
    """Device memory. With `pool_queue` it comes from CuPy's pool, which reuses it on that queue."""

    def __init__(self, size, pool_queue=None):
        self._storage = None
        timeline.raise_errors()
        self.device_id = machine.current_device()
        if bytes_used[self.device_id] + size > machine.total_memory():
            if pool_queue is None:
                raise CUDARuntimeError(2)
            raise MemoryError(f"Out of memory allocating {size:,} bytes")  # as CuPy's pool does
        bytes_used[self.device_id] += size
        self._charged_to = bytes_used
        self.size, self._storage, self._pool_queue = size, Storage(size), pool_queue
        self.ptr = self._storage.start

    def _touch(self, address, size, writes):
        if address < self.ptr or address + size > self.ptr + self.size:
            raise EmulatorError(f"out-of-bounds copy of {size} bytes")
        return Touch(range(address, address + size), writes)

    def __del__(self):
        if self._storage is None:
            return
        self._charged_to[self.device_id] -= self.size
        # cudaFree waits for the device. The pool does not.
        if self._pool_queue is not None:
            for operation in timeline.pending_on(range(self.ptr, self.ptr + self.size)):
                if not operation.precedes(self._pool_queue.clock):
                    timeline.report_later(f"memory was freed while {operation.name} needs it")


def register_host(address, size):
    timeline.raise_errors()
    wanted = Touch(range(address, address + size), False)
    if any(wanted.overlaps(other) for other in pinned.values()):
        raise CUDARuntimeError(712)
    limit = os.environ.get("GPU_EMULATOR_PINNABLE")
    if limit is not None and size + sum(map(len, pinned.values())) > int(limit):
        raise CUDARuntimeError(2)
    pinned[address] = wanted.addresses
    traffic["pinned"] += size


def unregister_host(address):
    if address not in pinned:
        raise CUDARuntimeError(713)
    addresses = pinned.pop(address)
    timeline.raise_errors()
    if users := timeline.pending_on(addresses):
        raise EmulatorError(f"host memory was unpinned while {users[0].name} needs it")


def _host(address, size, writes):
    """The host bytes, and their touch if they are pinned and so copied asynchronously."""
    view = np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)
    touch = Touch(range(address, address + size), writes)
    for other in list(pinned.values()):
        if touch.overlaps(other):
            if address < other.start or address + size > other.stop:
                raise CUDARuntimeError(1)  # as CUDA does for a copy that is only partly pinned
            return view, [touch]
    return view, []


def copy_from_host(allocation, address, host_address, size, queue):
    source, host_touch = _host(host_address, size, writes=False)
    snapshot = source.copy()
    traffic["to device"] += size
    data, written = allocation._storage.window(address, size)

    def run():
        if host_touch and not np.array_equal(source, snapshot):
            raise EmulatorError("pinned memory was overwritten before its copy had run")
        data[:], written[:] = snapshot, 1

    name = "a copy from pinned memory" if host_touch else "a copy from pageable memory"
    queue.submit(name, [allocation._touch(address, size, True), *host_touch], run)


def copy_to_host(allocation, address, host_address, size, queue):
    target, host_touch = _host(host_address, size, writes=True)
    data, written = allocation._storage.window(address, size)
    traffic["to host"] += size
    traffic["to pinned host"] += size if host_touch else 0

    def run():
        target[:] = np.where(written, data, POISON)

    name = "a copy to pinned memory" if host_touch else "a copy to pageable memory"
    clock = queue.submit(name, [allocation._touch(address, size, False), *host_touch], run)
    if not host_touch:
        timeline.run_until(clock)


def set_bytes(allocation, address, value, size, queue):
    data, written = allocation._storage.window(address, size)

    def run():
        data[:], written[:] = value, 1

    queue.submit("a memset", [allocation._touch(address, size, True)], run)
