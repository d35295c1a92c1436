"""Lossless 16-bit video in AVI or Matroska: MoSeq's depth.avi, and an Azure Kinect's recording.

The container is read once, for where each frame's bytes lie. Workers then decode those bytes from
the key frame before them, so no read depends on a demuxer's seeking, or on an index being there.
"""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, import_extra
from gpuflow.io.readers.files import check_holds, open_file, reading, size_of
from gpuflow.io.readers.layout import stack_layout
from gpuflow.io.readers.sessions import SessionSource, read_settings, read_times, rising
from gpuflow.io.source import Region

_LOSSLESS = ("ffv1", "ffvhuff", "rawvideo")
_PACKET = np.dtype([("start", "i8"), ("size", "i4"), ("tick", "i8")])
_AVI_CHUNK_HEADER, _BLOCK_HEADER = 8, 4
_SCAN_BYTES = 1 << 20
_MICROSECONDS = 1e6
# An FFV1 frame opens with one range-coded bit, which is set from this value of its first bytes on.
_FFV1_KEY = b"\x7f\x80"
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_ALL_ONES = 0xFFFFFFFF


@dataclass(frozen=True)
class _Coding:
    codec: str
    extradata: bytes | None
    #: Of a sample, with its byte order.
    stored: str


def _av() -> ModuleType:
    return import_extra("av", "video", "Reading video")


class VideoSource(SessionSource):
    """One track of a video."""

    def __init__(
        self, location: str, frame_shape: tuple[int, int], coding: _Coding, packets: NDArray[Any]
    ) -> None:
        dtype = np.dtype(np.uint16)
        shape = (len(packets), *frame_shape)
        super().__init__(location, stack_layout(location, shape, dtype, colour=False), dtype)
        self._coding = coding
        self._starts, self._sizes = packets["start"].copy(), packets["size"].copy()
        self._has_checksums = False
        if coding.codec == "ffv1":
            with reading(location), open_file(location) as file:
                self._look_at_ffv1(file)

    def _look_at_ffv1(self, file: BinaryIO) -> None:
        """Whether it has checksums, and chunks that start on key frames."""
        count, usual = self.shape[0], self.chunks[0]
        samples = {0, count // 2, count - 1}
        self._has_checksums = any(_passes_checksums(self._bytes(file, at)) for at in samples)
        later = range(1, min(count, 2 * usual + 1))
        if group := next((at for at in later if self._is_key(file, at)), None):
            self.chunks = (max(1, usual // group) * group, *self.shape[1:])

    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Fill `out` with `region`."""
        if out.size:
            self._read_stored(region, out)

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        frames = selection[0]
        decoder = self._decoder()
        with reading(self.location), open_file(self.file) as file:
            key = next((at for at in range(frames.start, 0, -1) if self._is_key(file, at)), 0)
            for index in range(key, frames.stop):
                with reading(f"frame {index} of {self.location}"):
                    image = self._decode(decoder, self._bytes(file, index))
                if index >= frames.start:
                    out[index - frames.start] = image[selection[1:]]

    def _decoder(self) -> Any:
        if self._coding.codec == "rawvideo":
            return None
        decoder = _av().CodecContext.create(self._coding.codec, "r")
        decoder.height, decoder.width = self.shape[1:]
        decoder.extradata = self._coding.extradata
        decoder.thread_count = 1  # The runtime has a thread for each run of frames.
        return decoder

    def _is_key(self, file: BinaryIO, index: int) -> bool:
        """By the frame's own word: an AVI that has lost its index calls every frame a key."""
        file.seek(int(self._starts[index]))
        return self._coding.codec != "ffv1" or file.read(2) >= _FFV1_KEY

    def _bytes(self, file: BinaryIO, index: int) -> bytes:
        file.seek(int(self._starts[index]))
        data = file.read(int(self._sizes[index]))
        if len(data) < self._sizes[index]:
            raise EOFError("it is cut short")
        return data

    def _decode(self, decoder: Any, data: bytes) -> NDArray[Any]:
        if self._has_checksums and not _passes_checksums(data):
            raise ValueError("it fails its checksum")
        rows, cols = self.shape[1:]
        if decoder is None:
            return np.frombuffer(data, self._coding.stored).reshape(rows, cols)
        (frame,) = decoder.decode(_av().Packet(data))
        if frame.is_corrupt or (frame.height, frame.width) != (rows, cols):
            raise ValueError("it is damaged")
        return np.frombuffer(frame.planes[0], self._coding.stored).reshape(rows, -1)[:, :cols]


def _passes_checksums(frame: bytes) -> bool:
    """FFmpeg would fill a bad slice from the frame before, and say so only in its log.

    Each slice ends in its CRC-32, which leaves no remainder. zlib's has the other order of bits.
    """
    remainder = zlib.crc32(frame.translate(_BITS_REVERSED), _ALL_ONES) ^ _ALL_ONES
    return remainder == 0 and any(frame)


def open_video(location: str) -> VideoSource:
    """The depth track of a video, with the times beside it or else its own."""
    av = _av()
    # Left to itself, FFmpeg would also follow a playlist of this name to other files.
    only = {"format_whitelist": "avi,matroska"}
    with (
        reading(location),
        open_file(location, _SCAN_BYTES) as file,
        av.open(file, container_options=only, metadata_errors="replace") as container,
    ):
        size = size_of(file)
        track = _depth_track(location, container)
        coding, frame_shape = _coding(location, track), (track.height, track.width)
        check_holds(location, 2 * track.height * track.width, size)
        packets, is_cut = _indexed(container, track, size), False
        if packets is None:
            packets, is_cut = _scanned(location, container, track)
        if not len(packets):
            raise EOFError("it holds no whole frame")
        seconds = packets["tick"] * float(track.time_base)
        has_own_clock = _title(track) == "DEPTH"
    source = VideoSource(location, frame_shape, coding, packets)
    if is_cut:
        source.warnings = [f"{location} is cut short; its first {len(packets):,} frames are read."]
    settings = {}
    with suppress(InputError):  # A video needs none, so it may be another program's.
        settings = read_settings(location)
    times = None if has_own_clock else read_times(location)
    source.describe(times or rising(seconds, location), settings)
    return source


def _title(track: Any) -> str:
    return str(track.metadata.get("title", "")).upper()


def _depth_track(location: str, container: Any) -> Any:
    """An Azure Kinect names its tracks COLOR, DEPTH and IR, and the last two look alike."""
    tracks = list(container.streams.video)
    if named := [track for track in tracks if _title(track) == "DEPTH"]:
        return named[0]
    if not tracks or any(_title(track) == "IR" for track in tracks):
        raise InputError(f"{location} has no depth track; give a recording that was made with one.")
    deep = [track for track in tracks if _is_deep_grey(track)]
    if len(deep) > 1:
        raise InputError(
            f"{location} has {len(deep)} 16-bit tracks and none is named DEPTH; copy one out, as "
            f"with: ffmpeg -i VIDEO -map 0:{deep[0].index} -c copy depth.mkv"
        )
    return (deep or tracks)[0]


def _is_deep_grey(track: Any) -> bool:
    pixels = track.codec_context and track.format
    return bool(pixels) and len(pixels.components) == 1 and 8 < pixels.components[0].bits <= 16


def _coding(location: str, track: Any) -> _Coding:
    if not (track.codec_context and track.format):
        raise ValueError("no frame of it can be decoded")
    codec, pixels = track.codec_context.name, track.format
    if codec in _LOSSLESS and _is_deep_grey(track):
        stored = ">u2" if pixels.is_big_endian else "<u2"
        return _Coding(codec, track.codec_context.extradata, stored)
    if (_title(track), codec, pixels.name) == ("DEPTH", "rawvideo", "yuyv422"):
        return _Coding(codec, None, "<u2")  # as the first Azure Kinects labelled their depth
    kind = f"{pixels.components[0].bits}-bit"
    kind += " colour" if len(pixels.components) > 1 else ""
    kind += "" if codec in _LOSSLESS or pixels.components[0].bits <= 8 else ", perhaps lossy"
    raise InputError(
        f"{location} is {kind} video ({codec}, {pixels.name}), which does not keep depth; give "
        "the camera's own file or 16-bit grey FFV1, or for pictures save its frames, as with: "
        "ffmpeg -i VIDEO frames/%06d.png"
    )


def _indexed(container: Any, track: Any, size: int) -> NDArray[Any] | None:
    """The packets by an AVI's own index, if that is whole. It saves reading gigabytes."""
    entries = track.index_entries
    if container.format.name != "avi" or not len(entries):
        return None
    last = entries[len(entries) - 1]
    if last.timestamp + 1 != track.frames or last.pos + _AVI_CHUNK_HEADER + last.size > size:
        return None
    return np.array([(e.pos + _AVI_CHUNK_HEADER, e.size, e.timestamp) for e in entries], _PACKET)


def _scanned(location: str, container: Any, track: Any) -> tuple[NDArray[Any], bool]:
    """The packets, and whether the file ends before its header says."""
    rows: list[tuple[int, int, int]] = []
    header, end, is_cut = 0, 0.0, False
    for packet in container.demux():
        tick = packet.dts if packet.pts is None else packet.pts
        if not packet.size or tick is None:
            continue
        end = max(end, float((tick + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != track.index:
            continue
        if is_cut := packet.is_corrupt:
            break
        if not rows:
            header = _header_bytes(location, container, packet)
        rows.append((packet.pos + header, packet.size, tick))
    packets = np.array(rows, _PACKET)
    if container.format.name == "avi":
        return packets, is_cut or bool(rows and rows[-1][-1] + 1 < track.frames)
    step = np.median(np.diff(packets["tick"])) * float(track.time_base) if len(rows) > 1 else 0
    return packets, is_cut or (container.duration or 0) / _MICROSECONDS > end + step / 2 > end


def _header_bytes(location: str, container: Any, packet: Any) -> int:
    """How far a packet's data lies behind its position: in Matroska, by a block's header."""
    header = 0 if container.format.name == "avi" else _BLOCK_HEADER
    with open_file(location) as file:
        file.seek(packet.pos + header)
        if file.read(packet.size) == bytes(packet):
            return header
    raise InputError(
        f"{location} has its frames laced or compressed by the container; write it again, as "
        "with: ffmpeg -i VIDEO -map 0 -c copy depth.mkv"
    )
