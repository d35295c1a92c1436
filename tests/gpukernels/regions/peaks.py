"""The most memory that a call holds."""

import tracemalloc

import pytest


def host_peak(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def emulated_gpu_peak(call):
    from gpu_emulator import memory

    held, allocate = [memory.bytes_used[0]], memory.Allocation.__init__

    def watched(*arguments):
        allocate(*arguments)
        held.append(memory.bytes_used[0])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory.Allocation, "__init__", watched)
        call()
    return max(held) - held[0]
