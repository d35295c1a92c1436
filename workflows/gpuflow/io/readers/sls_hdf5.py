"""The HDF5 files of slsDetector's receiver. Each header field lies beside a port's frames."""

import posixpath
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.description import Description
from gpuflow.io.readers.files import reading
from gpuflow.io.readers.hdf5 import Dataset
from gpuflow.io.readers.hdf5_links import Files, Node, h5py
from gpuflow.io.readers.hdf5_parts import Joined
from gpuflow.io.readers.sls_frames import (
    HEADER,
    PACKET_BYTES,
    Settings,
    describe_frames,
    lost_rows,
)
from gpuflow.io.readers.sls_master import unreadable
from gpuflow.io.source import Region

_PACKETS, _PACKET_MASK = "packets caught", "packets caught bit mask"
_FIELDS = {
    "frame number": "number",
    "exp length or sub exposure time": "exposure",
    _PACKETS: "packets",
    "timestamp": "timestamp",
    "detector specific 3": "daq_info",
    "debug": "daq_info",  # Its name before version 7.
}
_DETECTOR_NUMBERS = {3: "jungfrau", 5: "moench"}
# A module sends through one port or two. Any other shape was cropped.
_PORT_SHAPES = {"jungfrau": ((512, 1024), (256, 1024)), "moench": ((400, 400), (200, 400))}


@dataclass(frozen=True)
class Receiver:
    """The frames that it wrote, with what its master file says."""

    array: Joined
    settings: Settings
    is_padded: bool

    def description(self, count: int) -> Description:
        """That of the first `count` frames."""
        return describe_frames(self.settings, count, self.headers)

    def headers(self, frames: slice) -> NDArray[np.void]:
        """The `HEADER` of each of these frames."""
        found = np.zeros(frames.stop - frames.start, HEADER)
        selection = (frames, *(slice(0, n) for n in self.array.shape[1:]))
        for part in self.array.parts_under(selection):
            taken, placed = part.boxes(selection)
            ours = found[placed[0]]
            if (lacking := ours["packets"] == 0).any():
                with reading(part.dataset.file), Files() as files:
                    group = _group_of(files, part.dataset)
                    for name, field in _FIELDS.items():
                        if name in group:
                            ours[field][lacking] = group[name][taken[0]][lacking]
        # The receiver places frames by number, so one that it never wrote can be counted to.
        if len(known := np.flatnonzero(found["number"])):
            counted = found["number"][known[0]] - known[0] + np.arange(len(found))
            found["number"] = np.where(found["number"], found["number"], counted)
        return found

    def find_lost(self, selection: Region) -> NDArray[np.bool_] | None:
        """The samples of lost packets, whatever they were padded with."""
        lost = None
        for part in self.array.parts_under(selection):
            taken, placed = part.boxes(selection)
            if rows := self._lost_in(part.dataset, taken):
                if lost is None:
                    lost = np.zeros([cut.stop - cut.start for cut in selection], bool)
                for index, is_lost in rows.items():
                    lost[placed][index, is_lost] = True
        return lost

    def _lost_in(self, port: Dataset, taken: Region) -> dict[int, Any]:
        """An index of the lost rows, for each of the `taken` frames that has any."""
        detector, found = self.settings.detector, {}
        if port.shape[1:] not in _PORT_SHAPES.get(detector, ()):
            return {}
        per_packet = PACKET_BYTES[detector] // (port.dtype.itemsize * port.shape[2])
        with reading(port.file), Files() as files:
            group = _group_of(files, port)
            packets = group[_PACKETS][taken[0]]
            for index in np.flatnonzero(packets < port.shape[1] // per_packet).tolist():
                mask = _packet_mask(group, taken[0].start + index)
                rows = lost_rows(mask, packets[index], taken[1], per_packet)
                if rows is not None or not packets[index]:
                    found[index] = slice(None) if rows is None else rows
                elif not self.is_padded:
                    raise unreadable(port.file, "has lost packets and no padding")
        return found


def _group_of(files: Files, dataset: Dataset) -> Any:
    return files.opened(dataset.file)[posixpath.dirname(dataset.path)]


def _packet_mask(group: Any, index: int) -> bytes:
    if _PACKET_MASK not in group or group[_PACKET_MASK].dtype.kind != "S":
        return b""
    # It is stored as a C string, which a conversion would end at the first zero.
    stored, h5s = group[_PACKET_MASK].id, h5py().h5s
    kind, space = stored.get_type(), stored.get_space()
    space.select_hyperslab((index,), (1,))
    content = np.zeros(1, f"S{kind.get_size()}")
    stored.read(h5s.create_simple((1,)), space, content, mtype=kind)
    return content.tobytes()


def find_receiver(root: Node, array: Joined) -> Receiver | None:
    """None unless `array` holds JUNGFRAU or MOENCH frames as the receiver wrote them."""
    ports = [part.dataset for part in array.parts]
    if not ports or array.dtype != np.uint16 or any(len(port.shape) != 3 for port in ports):
        return None
    group = Node(root.files, ports[0].file, ports[0].path).parent
    packets = group.get(_PACKETS)
    if len(array.shape) != 3 or not packets or packets.shape != ports[0].shape[:1]:
        return None

    def entry(name: str) -> Any:
        return root.value(f"entry/instrument/detector/{name}")

    detector = str(entry("Detector Type") or "").strip().casefold()
    if not detector and (kinds := group.get("detector type")):
        number = int(kinds.handle[:1024].max(initial=0))  # It is 0 where no packet came.
        detector = _DETECTOR_NUMBERS.get(number, "other") if number else ""
    if detector and detector not in PACKET_BYTES:
        return None
    return Receiver(array, Settings.of(detector, entry), entry("Frame Padding") != 0)
