"""Which record of a raw set's data files belongs to which frame."""

from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.readers.files import open_file, reading, size_of
from gpuflow.io.readers.sls_frames import HEADER
from gpuflow.io.readers.sls_records import RECORD_HEADER, Records, header_at

# Records that follow one another in a file and in frame number. `start` is a place in the stack.
_RUN = np.dtype([(name, "<i8") for name in ("number", "count", "file", "record", "start")])
_MAX_FRAME_NUMBER = 2**62


@dataclass
class Port:
    """The files of one UDP port. `place` is the row and column in its first header."""

    records: Records
    files: list[str]
    runs: NDArray[np.void]
    place: tuple[int, int] | None

    def runs_over(self, frames: slice) -> list[tuple[int, ...]]:
        """The runs that hold any of `frames`."""
        starts = self.runs["start"]
        first = max(0, int(np.searchsorted(starts, frames.start, "right")) - 1)
        near = self.runs[first : np.searchsorted(starts, frames.stop)]
        return list(near[near["start"] + near["count"] > frames.start].tolist())


def index_port(records: Records, files: list[str], warnings: list[str], *, is_alone: bool) -> Port:
    """A port that `is_alone` has nothing to be matched with, so its records are simply counted."""
    runs: list[tuple[int, ...]] = []
    place = None
    for index, name in enumerate(files):
        with reading(name), open_file(name, ahead=RECORD_HEADER.itemsize) as file:
            count, rest = divmod(size_of(file), records.size)
            if rest:
                warnings.append(f"{name} ends in a cut record of {rest} bytes, which is left out.")
            if not count:
                continue
            header = header_at(file, 0)
            place = place or (int(header["row"]), int(header["column"]))
            end = runs[-1][0] + runs[-1][1] if runs else 0
            starts = [(0, end)] if is_alone else _find_runs(file, count, records.size)
            if starts[0][1] < end:
                raise ValueError("its frame numbers repeat those of the file before it")
        stops = [record for record, _ in starts[1:]] + [count]
        for (record, number), stop in zip(starts, stops, strict=True):
            runs.append((number, stop - record, index, record, 0))
    return Port(records, files, np.array(runs, _RUN), place)


def _find_runs(file: BinaryIO, count: int, record_bytes: int) -> list[tuple[int, int]]:
    """The first record and frame number of each run. Bisection spares reading every header."""

    def at(record: int) -> tuple[int, int]:
        number = int(header_at(file, record * record_bytes)["number"])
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


def match_ports(ports: list[Port]) -> int:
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


def frame_headers(ports: list[Port], frames: slice) -> NDArray[np.void]:
    """The `HEADER` of each of these frames. A later port is read only for what others lack."""
    found = np.zeros(frames.stop - frames.start, HEADER)
    for port in ports:
        for _, count, index, record, start in port.runs_over(frames):
            low, high = max(start, frames.start), min(start + count, frames.stop)
            ours = found[low - frames.start : high - frames.start]
            if not len(lacking := np.flatnonzero(ours["packets"] == 0)):
                continue
            name, content = port.files[index], bytearray()
            with reading(name), open_file(name, ahead=RECORD_HEADER.itemsize) as file:
                for at in lacking.tolist():
                    file.seek((record + low - start + at) * port.records.size)
                    content += file.read(HEADER.itemsize)
                ours[lacking] = np.frombuffer(content, HEADER, len(lacking))
    return found
