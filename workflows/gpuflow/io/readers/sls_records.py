"""The records of a raw set's data files: a header, and then one port's samples of one frame."""

from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.readers.binary import Block
from gpuflow.io.readers.sls_layout import Tile
from gpuflow.io.readers.sls_master import Master
from gpuflow.io.readers.sls_packets import caught_packets, lost_samples
from gpuflow.io.readers.sls_settings import unreadable
from gpuflow.io.source import Region

RECORD_HEADER = np.dtype(
    {
        "names": ["number", "packets", "row", "column", "packet_mask"],
        "formats": ["<i8", "<u4", "<u2", "<u2", "V64"],
        "offsets": [0, 12, 34, 36, 48],
        "itemsize": 112,
    }
)
# Records up to this size, such as a strip detector's, are read many at a time.
_SMALL_RECORD_BYTES = 32 << 10
_BATCH_BYTES = 1 << 20


def header_at(file: BinaryIO, offset: int) -> np.void:
    """The `RECORD_HEADER` that starts there."""
    header: np.void = np.frombuffer(_bytes_at(file, offset, RECORD_HEADER.itemsize), RECORD_HEADER)[
        0
    ]
    return header


def _bytes_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    if len(content := file.read(count)) < count:
        raise EOFError("it is cut short")
    return content


@dataclass(frozen=True)
class Records:
    """The form of one port's records."""

    master: Master
    tile: Tile

    @property
    def size(self) -> int:
        """Of one, in bytes."""
        return RECORD_HEADER.itemsize + self.tile.shape[0] * self._row_bytes

    @property
    def _row_bytes(self) -> int:
        return self.tile.shape[1] * self.master.settings.bits // 8

    def read(
        self, file: BinaryIO, first: int, pixels: Region, out: NDArray[Any], gap: int
    ) -> NDArray[np.void]:
        """Fill `out` with `pixels` of the records from `first` on, and return their headers."""
        size, bits = self.size, self.master.settings.bits
        shape, is_packed = (self.tile.shape[0], self._row_bytes), bits % 8 != 0
        if size <= _SMALL_RECORD_BYTES:
            headers = np.empty(len(out), RECORD_HEADER)
            record = np.dtype([("header", RECORD_HEADER), ("image", np.uint8, shape)])
            for start in range(0, len(out), _BATCH_BYTES // size):
                part = slice(start, min(len(out), start + _BATCH_BYTES // size))
                content = _bytes_at(file, (first + start) * size, (part.stop - start) * size)
                records = np.frombuffer(content, record)
                headers[part] = records["header"]
                out[part] = _samples(records["image"][:, pixels[0]], bits)[..., pixels[1]]
            return headers
        heads = []
        for index, frame in enumerate(out):
            offset = (first + index) * size
            heads.append(_bytes_at(file, offset, RECORD_HEADER.itemsize))
            offset += RECORD_HEADER.itemsize
            if is_packed:
                rows = _bytes_at(file, offset + pixels[0].start * shape[1], len(frame) * shape[1])
                stored = np.frombuffer(rows, np.uint8).reshape(len(frame), -1)
                frame[...] = _samples(stored, bits)[:, pixels[1]]
            else:
                block = Block(self.tile.shape, np.dtype(f"<u{bits // 8}"), offset)
                block.read(file, pixels, frame, gap)
        return np.frombuffer(b"".join(heads), RECORD_HEADER)

    def mark_lost(
        self, name: str, headers: NDArray[np.void], pixels: Region, out: NDArray[Any]
    ) -> None:
        """Mark the samples of packets that were lost, or that a partial readout never sent."""
        master, bits = self.master, self.master.settings.bits
        mark = master.settings.lost
        box = self.tile.kept[0][pixels[0]], self.tile.kept[1][pixels[1]]
        is_short = headers["packets"].astype(np.int64) * master.packet_bytes < master.image_bytes
        seen, lost = None, None
        for index in np.flatnonzero(is_short).tolist():
            header, frame = headers[index], out[index]
            packet_mask, packets = header["packet_mask"].tobytes(), int(header["packets"])
            if (packet_mask, packets) != seen:  # A partial readout has the same in every frame.
                seen, lost = (packet_mask, packets), None
                if (caught := caught_packets(packet_mask, packets)) is not None:
                    n_cols = master.port_shape[1]
                    lost = lost_samples(caught, box, n_cols, bits, master.packet_bytes)
            if lost is not None:
                frame[lost] = mark
            elif master.padded:  # Only the padding is left to tell.
                frame[frame == (1 << bits) - 1] = mark
            elif not packets:
                frame[...] = mark
            else:
                what = (
                    f"has lost packets in frame {header['number']}, no padding and no packet mask"
                )
                raise unreadable(name, what)


def _samples(stored: NDArray[np.uint8], bits: int) -> NDArray[Any]:
    """From the bytes of rows. Packed samples start in the low bits of a byte."""
    if not bits % 8:
        return stored.view(f"<u{bits // 8}")
    pair: list[NDArray[Any]]
    if bits == 4:
        pair = [stored & 0xF, stored >> 4]
    else:
        low, middle, high = (stored[..., at::3].astype(np.uint16) for at in range(3))
        pair = [low | (middle & 0xF) << 8, middle >> 4 | high << 4]
    return np.stack(pair, axis=-1).reshape(*stored.shape[:-1], -1)
