"""The codecs, and how the host describes a chunk to ``codecs.cu``.

A chunk is cut into *blocks*, each shuffled and then compressed as one or more *parts*, which are
LZ4 streams. For n items of w bytes, a byte shuffle puts byte j of every item in row j. A bitshuffle
puts bit b of that byte in row 8j + b, with item i at bit i % 8 of byte i / 8; a block whose n is no
multiple of 8 is left as it is.

``"blosc"``
    The header is the bytes 2, 1, flags and w, then the size, block size and stored size as u32le.
    The flags are 1 for a byte shuffle, 2 for raw data, 4 for a bitshuffle and 16 for unsplit; the
    top three bits are 1 for LZ4. Each block lies at a u32le offset. It has w equal parts, but one
    if unsplit, in a short last block, under 128 items, or with w over 16. A part follows its length
    as u32le, and is raw if that is its own size.
``"bitshuffle-lz4"``
    The header is the size as u64be and the block size as u32be. Blocks come in a row, each one part
    after its length as u32be. The last is cut to a multiple of 8 items, and the rest follows raw.
"""

from typing import Literal

import numpy as np

Codec = Literal["blosc", "bitshuffle-lz4"]

#: ``Layout`` in ``codecs.cu``. A chunk without blocks is left to the host.
LAYOUT = np.dtype(
    [
        (name, np.int64)
        for name in (
            "content",
            "streams",
            "n_blocks",
            "block_bytes",
            "blocked_bytes",
            "n_parts",
            "width",
            "shuffle",
        )
    ]
)
NO_SHUFFLE, BYTE_SHUFFLE, BIT_SHUFFLE = range(3)
#: In place of a stream's length: its bytes are stored as they are.
RAW = 0xFFFFFFFF


class DamagedChunkError(ValueError):
    """A chunk cannot be decoded.

    Attributes
    ----------
    index
        Its place among the chunks that were given.
    reason
        What is wrong with it.
    """

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason

    def __str__(self) -> str:
        return (
            f"Cannot decode chunk {self.index} ({self.reason}); check the codec, the shape and "
            "the dtype, or restore the chunk."
        )
