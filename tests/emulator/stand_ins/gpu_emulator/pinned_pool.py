"""CuPy's pool of pinned host memory, in which `cupy.asarray` stages its copies.

A block is a power of two. It serves again once its copy has run, and is never given back.
"""

from dataclasses import dataclass

from gpu_emulator import timeline

_SMALLEST_BLOCK = 512
_blocks = []


@dataclass
class _Block:
    size: int
    is_free: object


def stage(n_bytes, has_run):
    """Take a block for a copy, until `has_run()` is true."""
    size = max(_SMALLEST_BLOCK, 1 << (n_bytes - 1).bit_length())
    with timeline.lock:
        for block in _blocks:
            if block.size == size and block.is_free():
                block.is_free = has_run
                return
        _blocks.append(_Block(size, has_run))


def bytes_held():
    return sum(block.size for block in _blocks)


def clear():
    """Start afresh, so that a test sees its own blocks only."""
    _blocks.clear()
