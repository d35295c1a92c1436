"""slsDetectorPackage raw sets: a master file, and a series of data files for each UDP port."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import filesystem, is_local, version_of
from gpuflow.io.readers import listing
from gpuflow.io.readers.files import damaged, gap_bytes, open_file, reading, size_of
from gpuflow.io.readers.layout import brief, some
from gpuflow.io.readers.sls_frames import describe_frames
from gpuflow.io.readers.sls_layout import Tile, bounds_of, crop_facts, tiles_of, uncovered
from gpuflow.io.readers.sls_master import Box, Master, read_master
from gpuflow.io.readers.sls_ports import Port, frame_headers, index_port, match_ports
from gpuflow.io.readers.sls_records import RECORD_HEADER, Records, header_at
from gpuflow.io.source import Region, Source, Stamp, whole_frame_chunks

MASTER_NAME = re.compile(r"(.*)_master_(\d+)\.(json|raw)", re.IGNORECASE)
DATA_NAME = re.compile(r"(.*)_d(\d+)_f(\d+)_(\d+)\.raw", re.IGNORECASE)

#: Data files, by the numbers after their d and their f.
_Files: TypeAlias = dict[int, dict[int, str]]

_SCRATCH_SAMPLES = 1 << 20
_VETO_RECORD_BYTES = RECORD_HEADER.itemsize + 160
_MOST_EIGER_PORTS = 128


class RawSetSource(Source):
    """Frames, put together from the ports. What was lost reads as `invalid_value`."""

    def __init__(self, location: str, master: Master, ports: list[Port], n_frames: int) -> None:
        self.location = location
        self._master, self._ports = master, ports
        settings, tiles = master.settings, [port.records.tile for port in ports]
        self._box = rows, cols = bounds_of(location, master, tiles)
        self._per_strip = per_strip = len(settings.counters)
        channels = tuple(f"counter_{n}" for n in settings.counters) if per_strip > 1 else ()
        self.shape = (n_frames, len(rows), len(cols) // per_strip)
        if channels:
            self.shape += (per_strip,)
        self.dtype, self.invalid_value = settings.dtype, settings.lost
        self.chunks = whole_frame_chunks(self.shape, self.dtype)
        headers = partial(frame_headers, ports)
        said, self.warnings = describe_frames(
            location, settings, n_frames, headers, is_interleaved=master.is_interleaved
        )
        mask = uncovered(self._box, tiles)
        self.description = replace(
            said,
            channels=channels,
            mask=None if mask is None else mask.reshape(self.shape[1:]),
            mask_is_applied=mask is not None,
            facts={**said.facts, **crop_facts(self._box, master.shape, per_strip)},
        )

    def _box_of(self, region: Region) -> Box:
        """Its samples on the detector, with every counter of its strips."""
        cols = slice(region[2].start * self._per_strip, region[2].stop * self._per_strip)
        return self._box[0][region[1]], self._box[1][cols]

    def _ports_under(self, frames: slice, box: Box) -> Iterator[tuple[Port, Region, Region]]:
        """Each port that `box` touches, with the shared samples in its records and in the box."""
        for port in self._ports if frames.stop > frames.start else ():
            if shared := port.records.tile.under(box):
                yield port, *shared

    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Fill `out` with `region`."""
        frames, box = region[0], self._box_of(region)
        if self._per_strip == 1:
            self._read_box(frames, box, out)
            return
        shape = len(box[0]), len(box[1])
        length = max(1, _SCRATCH_SAMPLES // max(1, shape[0] * shape[1]))
        for first in range(0, len(out), length):
            part, start = out[first : first + length], frames.start + first
            samples = np.empty((len(part), *shape), self.dtype)
            self._read_box(slice(start, start + len(part)), box, samples)
            part[...] = samples.reshape(*part.shape[:3], self._per_strip)[..., region[3]]

    def _read_box(self, frames: slice, box: Box, out: NDArray[Any]) -> None:
        if self.description.mask is not None:
            out[...] = self.invalid_value
        for port, pixels, within in self._ports_under(frames, box):
            target, done = out[:, *within], 0
            for number, count, file, record, start in port.runs_over(frames):
                skip = max(0, frames.start - start)
                low, high = start + skip - frames.start, start + count - frames.start
                target[done:low] = self.invalid_value
                run = port.files[file], record + skip, number + skip
                self._read_run(port.records, *run, pixels, target[low:high])
                done = high
            target[done:] = self.invalid_value

    def _read_run(
        self,
        records: Records,
        name: str,
        first: int,
        number: int,
        pixels: Region,
        out: NDArray[Any],
    ) -> None:
        with reading(name), open_file(name, ahead=len(out) * records.size) as file:
            headers = records.read(file, first, pixels, out, gap_bytes(name))
            is_astray = headers["number"] != number + np.arange(len(out))
            if len(self._ports) > 1 and is_astray.any():
                record = first + is_astray.argmax()
                raise ValueError(f"the frame number of record {record} is out of order")
        records.mark_lost(name, headers, pixels, out)

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of each data file."""
        for port, _, _ in self._ports_under(region[0], self._box_of(region)):
            for index in dict.fromkeys(run[2] for run in port.runs_over(region[0])):
                yield Stamp(port.files[index], version_of(*filesystem(port.files[index])))

    def fingerprint(self) -> dict[str, Any]:
        """Adds a hash of which record goes where."""
        master = self._master
        digest = hashlib.sha256(repr(master).encode())
        for port in self._ports:
            digest.update(port.runs.tobytes())
        is_whole = self.description.mask is None and "origin" not in self.description.facts
        if not (is_whole and master.settings.detector in ("jungfrau", "moench")):
            tiles = [port.records.tile for port in self._ports]
            digest.update(repr((tiles, master.settings.bits, master.settings.counters)).encode())
        return super().fingerprint() | {"records_sha256": digest.hexdigest()}

    def local_paths(self) -> list[str]:
        """The master file and the data files, if they are local."""
        files = [self.location, *(file for port in self._ports for file in port.files)]
        return files if is_local(self.location) else []


def open_raw_set(location: str) -> RawSetSource:
    """The frames of the set whose master file is at `location`."""
    name = MASTER_NAME.fullmatch(listing.name_of(location))
    if not name:
        masters = [DATA_NAME.sub(rf"\1_master_\4.{end}", location) for end in ("json", "raw")]
        master_name = masters[1] if listing.kind_of(masters[1]) else masters[0]
        raise InputError(f"{location} is part of an slsDetector raw set; give {master_name}.")
    found = _data_files(location, name[1], int(name[2]))
    master = read_master(location, partial(_ports_by_headers, location, found))
    if master.is_interleaved and _second_port_has_vetoes(found):
        master = replace(master, ports=(1, 1))
    files_per_port = 1
    # A GOTTHARD2's master does not say that every second port holds vetoes.
    if master.settings.detector == "gotthard2" and max(found, default=0) >= master.n_ports:
        files_per_port = 2
    if found and max(found) >= master.n_ports * files_per_port:
        raise damaged(location, f"its geometry has no place for the files of port {max(found)}")
    warnings: list[str] = []
    shares: list[tuple[Tile, list[str]]] = []
    for tile in tiles_of(location, master):
        port = tile.port * files_per_port
        if files := found.get(port):
            if absent := max(files) + 1 - len(files):
                first = next(k for k in range(max(files)) if k not in files)
                warnings.append(f"{location} lacks {absent} files of port {port}, first f{first}.")
            shares.append((tile, [files[k] for k in sorted(files)]))
        elif found and _may_hide_disabled_ports(master):
            warnings.append(f"{location} has no files of port {port}, which is taken as disabled.")
        else:
            raise InputError(
                f"{location} has no data files for port {port}; put "
                f"{name[1]}_d{port}_f0_{name[2]}.raw and any that follow it in the same folder."
            )
    if not shares:
        raise damaged(location, "none of its ports wrote any data")
    ports = [
        index_port(Records(master, tile), files, warnings, is_alone=len(shares) == 1)
        for tile, files in shares
    ]
    n_frames = match_ports(ports)
    if not n_frames and (warnings or master.frames_written):
        raise damaged(location, "its data files hold no whole record")
    source = RawSetSource(location, master, ports, n_frames)
    source.warnings = [*_discrepancies(source, master, ports), *brief(warnings), *source.warnings]
    return source


def _data_files(location: str, stem: str, run: int) -> _Files:
    """The files beside the master that belong to it."""
    found: _Files = defaultdict(dict)
    for file in listing.entries(location.rpartition("/")[0] or "/"):
        name = DATA_NAME.fullmatch(listing.name_of(file))
        if name and (name[1], int(name[4])) == (stem, run):
            found[int(name[2])][int(name[3])] = file
    return dict(found)


def _may_hide_disabled_ports(master: Master) -> bool:
    """EIGER's ports could be switched off long before master files said so."""
    is_eiger = master.settings.detector == "eiger" and master.n_ports <= _MOST_EIGER_PORTS
    return is_eiger and master.disabled_ports is None


def _second_port_has_vetoes(found: _Files) -> bool:
    """Whether two ports are of one GOTTHARD2 module, and not the two of the 25 um model."""
    if found.keys() != {0, 1}:
        return False
    sizes = []
    for port in (0, 1):
        name = found[port][min(found[port])]
        with reading(name), open_file(name) as file:
            sizes.append(size_of(file))
    return 0 < 2 * sizes[1] < sizes[0] and not sizes[1] % _VETO_RECORD_BYTES


def _ports_by_headers(location: str, found: _Files) -> tuple[int, int]:
    """The rows and columns of ports, from the place that each gives in its first header."""
    places = []
    for files in found.values():
        name = files[min(files)]
        with reading(name), open_file(name, ahead=RECORD_HEADER.itemsize) as file:
            if size_of(file) >= RECORD_HEADER.itemsize:
                header = header_at(file, 0)
                places.append((int(header["row"]), int(header["column"])))
    if len(found) <= 1 and max(found, default=0) == 0:
        return 1, 1
    rows, cols = (max((place[axis] for place in places), default=0) + 1 for axis in (0, 1))
    if rows * cols != max(found) + 1:
        raise InputError(
            f"The headers of {location} do not tell how its ports are arranged; add a line such as "
            "'Geometry : [1, 2]' to it, with the number of ports across and down."
        )
    return rows, cols


def _discrepancies(source: Source, master: Master, ports: list[Port]) -> list[str]:
    location, n_frames, warnings = source.location, source.shape[0], []
    tiles = [port.records.tile for port in ports]
    # Port 0 does the counting.
    if tiles[0].port == 0 and master.frames_written not in (None, n_frames):
        warnings.append(
            f"{location} counts {master.frames_written} frames, but its data files hold {n_frames}."
        )
    stated, places = [port.place for port in ports], [tile.place for tile in tiles]
    if stated != places and set(stated) == set(places) and not master.is_quad:
        warnings.append(
            f"The headers of {location} put its ports in another order than their file names; "
            "the names were followed, with d0 first."
        )
    lacking = {port.records.tile.port: n_frames - int(port.runs["count"].sum()) for port in ports}
    if gaps := [f"{count} in port {port}" for port, count in lacking.items() if count]:
        warnings.append(
            f"{location} has frames that are missing from some ports ({some(gaps)}); their pixels "
            f"read as the invalid value {source.invalid_value}."
        )
    return warnings
