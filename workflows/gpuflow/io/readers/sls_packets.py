"""Which samples of a port's image were in packets that never came."""

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.readers.sls_master import Box


def caught_packets(packet_mask: bytes, packets: int) -> NDArray[np.bool_] | None:
    """By packet, or None if the mask does not bear out the header's count of `packets`."""
    caught = np.unpackbits(np.frombuffer(packet_mask, np.uint8), bitorder="little").view(bool)
    return caught if 0 < packets == caught.sum() else None


def lost_samples(
    caught: NDArray[np.bool_], box: Box, n_cols: int, bits: int, packet_bytes: int
) -> NDArray[np.bool_]:
    """An index into `box` of an image `n_cols` wide. It is of rows if packets hold whole ones."""
    rows, cols = (np.arange(cut.start, cut.stop) for cut in box)
    packet_bits = 8 * packet_bytes
    if not packet_bits % (n_cols * bits):
        return ~caught.take(rows * n_cols * bits // packet_bits, mode="clip")
    # A sample of 12 bits can lie in two packets.
    first = np.add.outer(rows * n_cols, cols) * bits
    starts, ends = (
        caught.take(bit // packet_bits, mode="clip") for bit in (first, first + bits - 1)
    )
    return np.asarray(~(starts & ends))
