"""The codecs, and how the host describes a chunk to ``codecs.cu``. See docs/codecs.md."""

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
