"""Check a chunk's header and offsets, and list its LZ4 streams for the device.

Each function fills a `LAYOUT` and rows of (start, length) in `streams`, and returns how many rows.
It returns 0 for all that it does not vouch for, damaged or merely unusual: the host decodes that.
"""

from typing import Any

from gpukernels._jit import inline, kernel
from gpukernels.codecs.formats import BIT_SHUFFLE, BYTE_SHUFFLE, NO_SHUFFLE, RAW
from gpukernels.device.arrays import HostArray

_BLOSC_HEADER_BYTES, _BITSHUFFLE_HEADER_BYTES = 16, 12
_BLOSC_VERSION, _LZ4_VERSION, _LZ4 = 2, 1, 1
_BYTES_SHUFFLED, _UNCOMPRESSED, _BITS_SHUFFLED, _RESERVED, _UNSPLIT = 1, 2, 4, 8, 16
_MOST_PARTS, _FEWEST_ITEMS_TO_SPLIT = 16, 128
# Both libraries take blocks up to this size.
_LARGEST_BLOCK = 1 << 24
# Uncompressed data is cut into blocks of this size, so that many warps copy it.
_COPIED_BLOCK = 1 << 16


@inline
def _little(content: HostArray, at: int) -> int:
    value = 0
    for byte in range(4):
        value |= int(content[at + byte]) << 8 * byte
    return value


@inline
def _big(content: HostArray, at: int) -> int:
    value = 0
    for byte in range(4):
        value = value << 8 | int(content[at + byte])
    return value


@kernel
def list_blosc(content: HostArray, size: int, layouts: Any, streams: HostArray) -> int:
    """Describe a Blosc chunk of `size` bytes in ``layouts[0]``."""
    stored = len(content)
    if stored < _BLOSC_HEADER_BYTES or content[0] != _BLOSC_VERSION or content[1] != _LZ4_VERSION:
        return 0
    flags, width, block = int(content[2]), int(content[3]), _little(content, 8)
    is_shuffled_twice = flags & _BYTES_SHUFFLED and flags & _BITS_SHUFFLED
    if flags >> 5 != _LZ4 or flags & _RESERVED or is_shuffled_twice:
        return 0
    if _little(content, 4) != size or _little(content, 12) != stored:
        return 0
    if not width or size % width or block % width or not 0 < block <= min(size, _LARGEST_BLOCK):
        return 0
    layout = layouts[0]
    layout.blocked_bytes, layout.width = size, width
    if flags & _UNCOMPRESSED:
        return int(_list_uncompressed(stored, size, layout, streams))

    is_split = not flags & _UNSPLIT and width <= _MOST_PARTS
    n_parts = width if is_split and block // width >= _FEWEST_ITEMS_TO_SPLIT else 1
    n_blocks = (size + block - 1) // block
    if n_blocks * n_parts > len(streams) or _BLOSC_HEADER_BYTES + 4 * n_blocks > stored:
        return 0
    row = 0
    for index in range(n_blocks):
        at = _little(content, _BLOSC_HEADER_BYTES + 4 * index)
        block_size = min(block, size - index * block)
        parts_here = n_parts if block_size == block else 1
        for _ in range(parts_here):
            if at + 4 > stored:
                return 0
            length = _little(content, at)
            if at + 4 + length > stored:
                return 0
            streams[row, 0] = at + 4
            streams[row, 1] = RAW if length == block_size // parts_here else length
            at += 4 + length
            row += 1
    layout.shuffle = NO_SHUFFLE
    if flags & _BITS_SHUFFLED:
        layout.shuffle = BIT_SHUFFLE
    elif flags & _BYTES_SHUFFLED and width > 1:
        layout.shuffle = BYTE_SHUFFLE
    layout.n_blocks, layout.block_bytes, layout.n_parts = n_blocks, block, n_parts
    return row


@inline
def _list_uncompressed(stored: int, size: int, layout: Any, streams: HostArray) -> int:
    n_blocks = (size + _COPIED_BLOCK - 1) // _COPIED_BLOCK
    if stored != _BLOSC_HEADER_BYTES + size or n_blocks > len(streams):
        return 0
    for index in range(n_blocks):
        streams[index, 0] = _BLOSC_HEADER_BYTES + index * _COPIED_BLOCK
        streams[index, 1] = RAW
    layout.n_blocks, layout.block_bytes, layout.n_parts = n_blocks, _COPIED_BLOCK, 1
    layout.shuffle = NO_SHUFFLE
    return n_blocks


@kernel
def list_bitshuffle(
    content: HostArray, size: int, width: int, layouts: Any, streams: HostArray
) -> int:
    """Describe a bitshuffle-LZ4 chunk of `size` bytes, in items of `width`, in ``layouts[0]``."""
    stored = len(content)
    if stored < _BITSHUFFLE_HEADER_BYTES or _big(content, 0) or _big(content, 4) != size:
        return 0
    block = _big(content, 8)
    if block % (8 * width) or not 0 < block <= _LARGEST_BLOCK:
        return 0
    loose = size % (8 * width)
    block = min(block, max(size - loose, 8 * width))  # so that a small chunk has small blocks
    n_blocks = (size - loose + block - 1) // block
    if n_blocks + 1 > len(streams):
        return 0
    at = _BITSHUFFLE_HEADER_BYTES
    for index in range(n_blocks):
        if at + 4 > stored:
            return 0
        length = _big(content, at)
        streams[index, 0] = at + 4
        streams[index, 1] = length
        at += 4 + length
    if at + loose > stored:
        return 0
    if loose:  # The last few items make a block of their own.
        streams[n_blocks, 0] = at
        streams[n_blocks, 1] = RAW
        n_blocks += 1
    layout = layouts[0]
    layout.n_blocks, layout.block_bytes, layout.blocked_bytes = n_blocks, block, size - loose
    layout.n_parts, layout.width, layout.shuffle = 1, width, BIT_SHUFFLE
    return n_blocks
