"""slsDetectorPackage raw sets: a master file, and a series of data files for each UDP port."""

import hashlib
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import filesystem, is_local, version_of
from gpuflow.io.readers import listing
from gpuflow.io.readers.binary import Block
from gpuflow.io.readers.files import damaged, gap_bytes, open_file, reading, size_of
from gpuflow.io.readers.layout import brief, overlap, some
from gpuflow.io.readers.sls_frames import HEADER, LOST, describe_frames, lost_rows
from gpuflow.io.readers.sls_master import Master, read_master, unreadable
from gpuflow.io.source import Region, Source, Stamp, whole_frame_chunks

MASTER_NAME = re.compile(r"(.*)_master_(\d+)\.(json|raw)", re.IGNORECASE)
DATA_NAME = re.compile(r"(.*)_d(\d+)_f(\d+)_(\d+)\.raw", re.IGNORECASE)

_STORED = np.dtype("<u2")
_HEADER = struct.Struct("<q4xI18xHH10x64s")
# Records that follow one another in a file and in frame number. `start` is a place in the stack.
_RUN = np.dtype([(name, "<i8") for name in ("number", "count", "file", "record", "start")])
_MAX_FRAME_NUMBER = 2**62


class _Header(NamedTuple):
    number: int
    packets: int
    row: int
    column: int
    packet_mask: bytes


@dataclass
class _Port:
    files: list[str]
    runs: NDArray[np.void]
    place: tuple[int, int] | None

    def runs_over(self, frames: slice) -> list[tuple[int, ...]]:
        """The runs that hold any of `frames`."""
        starts = self.runs["start"]
        first = max(0, int(np.searchsorted(starts, frames.start, "right")) - 1)
        near = self.runs[first : np.searchsorted(starts, frames.stop)]
        return list(near[near["start"] + near["count"] > frames.start].tolist())


class RawSetSource(Source):
    """Whole frames, put together from the ports. What was lost reads as `invalid_value`."""

    invalid_value = LOST

    def __init__(self, location: str, master: Master, ports: list[_Port], n_frames: int) -> None:
        self.location = location
        self._master = master
        self._ports = ports
        rows, cols = master.port_shape
        self.shape = (n_frames, master.ports[0] * rows, master.ports[1] * cols)
        self.dtype = np.dtype(np.uint16)
        headers = partial(_frame_headers, master, ports)
        self.description = describe_frames(master.settings, n_frames, headers)
        self.chunks = whole_frame_chunks(self.shape, self.dtype)

    def _ports_under(self, region: Region) -> Iterator[tuple[_Port, Region, Region]]:
        """Each port that `region` touches, with the shared pixels in the port and in the region."""
        shape = self._master.port_shape
        for port, (row, column) in zip(self._ports, _places(self._master), strict=True):
            shared = overlap(region[1:], (row * shape[0], column * shape[1]), shape)
            if shared and region[0].stop > region[0].start:
                yield port, *shared

    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Fill `out` with `region`."""
        frames = region[0]
        for port, pixels, within in self._ports_under(region):
            target, done = out[:, *within], 0
            for number, count, file, record, start in port.runs_over(frames):
                skip = max(0, frames.start - start)
                low, high = start + skip - frames.start, start + count - frames.start
                target[done:low] = LOST
                name = port.files[file]
                self._read_records(name, record + skip, number + skip, pixels, target[low:high])
                done = high
            target[done:] = LOST

    def _read_records(
        self, name: str, first: int, number: int, pixels: Region, out: NDArray[Any]
    ) -> None:
        master, gap = self._master, gap_bytes(name)
        record_bytes = _HEADER.size + master.image_bytes
        with reading(name), open_file(name, ahead=len(out) * record_bytes) as file:
            for index, frame in enumerate(out):
                offset = (first + index) * record_bytes
                header = _header_at(file, offset)
                if len(self._ports) > 1 and header.number != number + index:
                    raise ValueError(f"the frame number of record {first + index} is out of order")
                block = Block(master.port_shape, _STORED, offset + _HEADER.size)
                block.read(file, pixels, frame, gap)
                if header.packets * master.packet_bytes < master.image_bytes:
                    self._blank_lost_packets(name, header, pixels, frame)

    def _blank_lost_packets(
        self, name: str, header: _Header, pixels: Region, frame: NDArray[Any]
    ) -> None:
        master = self._master
        if not master.padded:
            raise unreadable(name, f"has lost packets in frame {header.number} and no padding")
        rows_per_packet, rest = divmod(master.packet_bytes, 2 * master.port_shape[1])
        # The padding is the lost value already. The mask is a second witness, if it is filled in.
        if not rest:
            lost = lost_rows(header.packet_mask, header.packets, pixels[0], rows_per_packet)
            if lost is not None:
                frame[lost] = LOST

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of each data file."""
        for port, _, _ in self._ports_under(region):
            for index in dict.fromkeys(run[2] for run in port.runs_over(region[0])):
                yield Stamp(port.files[index], version_of(*filesystem(port.files[index])))

    def fingerprint(self) -> dict[str, Any]:
        """Adds a hash of which record goes where."""
        digest = hashlib.sha256(repr(self._master).encode())
        for port in self._ports:
            digest.update(port.runs.tobytes())
        return super().fingerprint() | {"records_sha256": digest.hexdigest()}

    def local_paths(self) -> list[str]:
        """The master file and the data files, if they are local."""
        files = [self.location, *(file for port in self._ports for file in port.files)]
        return files if is_local(self.location) else []


def _places(master: Master) -> list[tuple[int, int]]:
    """Each port's row and column. Ports run down the columns, as in aare and its calibrations."""
    return [(row, column) for column in range(master.ports[1]) for row in range(master.ports[0])]


def _header_at(file: BinaryIO, offset: int) -> _Header:
    file.seek(offset)
    content = file.read(_HEADER.size)
    if len(content) < _HEADER.size:
        raise EOFError("it is cut short")
    return _Header(*_HEADER.unpack(content))


def _frame_headers(master: Master, ports: list[_Port], frames: slice) -> NDArray[np.void]:
    """The `HEADER` of each of these frames. A later port is read only for what others lack."""
    found = np.zeros(frames.stop - frames.start, HEADER)
    record_bytes = _HEADER.size + master.image_bytes
    for port in ports:
        for _, count, index, record, start in port.runs_over(frames):
            low, high = max(start, frames.start), min(start + count, frames.stop)
            ours = found[low - frames.start : high - frames.start]
            if not len(lacking := np.flatnonzero(ours["packets"] == 0)):
                continue
            name, content = port.files[index], bytearray()
            with reading(name), open_file(name, ahead=_HEADER.size) as file:
                for at in lacking.tolist():
                    file.seek((record + low - start + at) * record_bytes)
                    content += file.read(HEADER.itemsize)
                ours[lacking] = np.frombuffer(content, HEADER, len(lacking))
    return found


def _find_runs(file: BinaryIO, count: int, record_bytes: int) -> list[tuple[int, int]]:
    """The first record and frame number of each run. Bisection spares reading every header."""

    def at(record: int) -> tuple[int, int]:
        number = _header_at(file, record * record_bytes).number
        if not 0 <= number < _MAX_FRAME_NUMBER:
            raise ValueError(f"record {record} has no valid header")
        return record, number

    def starts_after(low: tuple[int, int], high: tuple[int, int]) -> list[tuple[int, int]]:
        records, numbers = high[0] - low[0], high[1] - low[1]
        if numbers < records:
            raise ValueError(f"its frame numbers do not rise from record {low[0]} to {high[0]}")
        if numbers == records:
            return []
        if records == 1:
            return [high]
        middle = at(low[0] + records // 2)
        return starts_after(low, middle) + starts_after(middle, high)

    first = at(0)
    return [first, *starts_after(first, at(count - 1))]


def _index_port(master: Master, files: list[str], warnings: list[str]) -> _Port:
    record_bytes = _HEADER.size + master.image_bytes
    runs: list[tuple[int, ...]] = []
    place = None
    for index, name in enumerate(files):
        with reading(name), open_file(name, ahead=_HEADER.size) as file:
            count, rest = divmod(size_of(file), record_bytes)
            if rest:
                warnings.append(f"{name} ends in a cut record of {rest} bytes, which is left out.")
            if not count:
                continue
            header = _header_at(file, 0)
            place = place or (header.row, header.column)
            end = runs[-1][0] + runs[-1][1] if runs else 0
            # A lone port has nothing to be matched with, so its records are simply counted.
            starts = [(0, end)] if master.ports == (1, 1) else _find_runs(file, count, record_bytes)
            if starts[0][1] < end:
                raise ValueError("its frame numbers repeat those of the file before it")
        stops = [record for record, _ in starts[1:]] + [count]
        for (record, number), stop in zip(starts, stops, strict=True):
            runs.append((number, stop - record, index, record, 0))
    return _Port(files, np.array(runs, _RUN), place)


def _match_ports(ports: list[_Port]) -> int:
    """Place each run in a stack of the frames that any port has, and return its length."""
    runs = np.sort(np.concatenate([port.runs for port in ports]), order="number")
    if not len(runs):
        return 0
    reached = np.maximum.accumulate(runs["number"] + runs["count"])
    skipped = np.cumsum(np.maximum(0, runs["number"] - np.append(0, reached[:-1])))
    for port in ports:
        numbers = port.runs["number"]
        port.runs["start"] = numbers - skipped[np.searchsorted(runs["number"], numbers)]
    return int(reached[-1] - skipped[-1])


def _data_files(location: str, stem: str, run: int) -> dict[int, dict[int, str]]:
    """The files beside the master that belong to it, by port and file number."""
    found: dict[int, dict[int, str]] = defaultdict(dict)
    for file in listing.entries(location.rpartition("/")[0] or "/"):
        name = DATA_NAME.fullmatch(listing.name_of(file))
        if name and (name[1], int(name[4])) == (stem, run):
            found[int(name[2])][int(name[3])] = file
    return found


def open_raw_set(location: str) -> RawSetSource:
    """The frames of the set whose master file is at `location`."""
    name = MASTER_NAME.fullmatch(listing.name_of(location))
    if not name:
        master_name = DATA_NAME.sub(r"\1_master_\4.json", location)
        raise InputError(f"{location} is part of an slsDetector raw set; give {master_name}.")
    if name[3].lower() == "raw":
        raise unreadable(location, "is a plain-text master file of an old slsDetectorPackage")
    master = read_master(location)
    n_ports = master.ports[0] * master.ports[1]
    found = _data_files(location, name[1], int(name[2]))
    if found and max(found) >= n_ports:
        raise damaged(location, f"its geometry has no place for the files of port {max(found)}")
    warnings: list[str] = []
    ports = []
    for port in range(n_ports):
        files = found.get(port, {})
        if not files:
            raise InputError(
                f"{location} has no data files for port {port}; put "
                f"{name[1]}_d{port}_f0_{name[2]}.raw and any that follow it in the same folder."
            )
        if absent := max(files) + 1 - len(files):
            first = next(k for k in range(max(files)) if k not in files)
            warnings.append(f"{location} lacks {absent} files of port {port}, first f{first}.")
        ports.append(_index_port(master, [files[k] for k in sorted(files)], warnings))
    n_frames = _match_ports(ports)
    if not n_frames and (warnings or master.frames_written):
        raise damaged(location, "its data files hold no whole record")
    source = RawSetSource(location, master, ports, n_frames)
    source.warnings = _discrepancies(location, master, ports, n_frames) + brief(warnings)
    return source


def _discrepancies(location: str, master: Master, ports: list[_Port], n_frames: int) -> list[str]:
    warnings = []
    if master.frames_written not in (None, n_frames):
        warnings.append(
            f"{location} counts {master.frames_written} frames, but its data files hold {n_frames}."
        )
    stated = [port.place for port in ports]
    if stated != _places(master) and set(stated) == set(_places(master)):
        warnings.append(
            f"The headers of {location} put its ports in another order than their file names; "
            "the names were followed, with d0 first."
        )
    lacking = (n_frames - int(port.runs["count"].sum()) for port in ports)
    if gaps := [f"{count} in port {port}" for port, count in enumerate(lacking) if count]:
        warnings.append(
            f"{location} has frames that are missing from some ports ({some(gaps)}); their pixels "
            f"read as the invalid value {LOST}."
        )
    return warnings
