"""The HDF5 files of slsDetector's receiver. Each header field lies beside a port's frames."""

import posixpath
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.description import Description, mark_for, marks
from gpuflow.io.readers.files import reading
from gpuflow.io.readers.hdf5 import Dataset
from gpuflow.io.readers.hdf5_links import Files, Node, h5py
from gpuflow.io.readers.hdf5_parts import Joined
from gpuflow.io.readers.sls_frames import HEADER, describe_frames
from gpuflow.io.readers.sls_layout import crop_facts
from gpuflow.io.readers.sls_packets import caught_packets, lost_samples
from gpuflow.io.readers.sls_settings import (
    DEPTHS,
    STRIPS,
    Entry,
    Settings,
    unreadable,
    whole_number,
)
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
# Only a master file tells the bits of the counting detectors, and the size of their packets.
_DETECTOR_NUMBERS = {3: "jungfrau", 5: "moench", 7: "gotthard2"}
# A module sends through one port or two. Any other shape was cropped.
_PORT_SHAPES = {
    "jungfrau": ((512, 1024), (256, 1024)),
    "moench": ((400, 400), (200, 400)),
    "eiger": ((256, 512),),
    "mythen3": ((1, STRIPS), (1, 2 * STRIPS), (1, 3 * STRIPS)),
    "gotthard2": ((1, STRIPS),),
}
_NONE_CAUGHT = np.zeros(1, bool)


@dataclass(frozen=True)
class Receiver:
    """The frames that it wrote, with what its master file says. They are laid out as stored."""

    array: Joined
    settings: Settings
    is_padded: bool
    #: Of one port before any crop, or 0 if there is no master file.
    image_bytes: int
    #: False if the frames were copied without their header fields.
    has_headers: bool
    crop: dict[str, Any]

    def description(self, count: int) -> tuple[Description, list[str]]:
        """That of the first `count` frames, and any warnings."""
        settings, dtype = self.settings, self.array.dtype
        is_interleaved = settings.detector == "gotthard2" and self.array.shape[2] == 2 * STRIPS
        count = count if self.has_headers else 0
        said, warnings = describe_frames(
            self.array.file, settings, count, self.headers, is_interleaved=is_interleaved
        )
        # Every value of a byte may be a count, so it is left to the source to widen and mark them.
        invalid = () if dtype.itemsize == 1 else marks(mark_for(dtype))
        facts = {**said.facts, **self.crop}
        if settings.detector == "eiger":
            facts["halves_are_unturned"] = True  # So maps of a raw set do not fit.
        return replace(said, invalid=invalid, facts=facts), warnings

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
                    port = _port_with_most(group[_PACKETS][taken[0]])
                    for name, field in _FIELDS.items():
                        if name in group:
                            values = group[name][taken[0]].reshape(len(ours), -1)
                            ours[field][lacking] = values[lacking, port[lacking]]
        # The receiver places frames by number, so one that it never wrote can be counted to.
        if len(known := np.flatnonzero(found["number"])):
            counted = found["number"][known[0]] - known[0] + np.arange(len(found))
            found["number"] = np.where(found["number"], found["number"], counted)
        return found

    def find_lost(self, selection: Region) -> NDArray[np.bool_] | None:
        """The samples of lost packets, whatever they were padded with."""
        lost = None
        for part in self.array.parts_under(selection) if self.has_headers else ():
            if not all(part.under(selection)[1]):  # Its strides skip the selection.
                continue
            if caught := self._short_frames(part.dataset, part.boxes(selection)[0][0]):
                if lost is None:
                    lost = np.zeros([cut.stop - cut.start for cut in selection], bool)
                part.copy(selection, lost, partial(self._fill_lost, part.dataset, caught))
        return lost

    def _fill_lost(
        self, port: Dataset, caught: dict[int, NDArray[np.bool_]], box: Region, out: NDArray[Any]
    ) -> None:
        settings = self.settings
        frames, rows, cols = (range(cut.start, cut.stop) for cut in box)
        out[...] = False
        for index in caught.keys() & frames:
            form = port.shape[2], settings.bits, settings.packet_bytes
            out[index - frames.start][lost_samples(caught[index], (rows, cols), *form)] = True

    def _short_frames(self, port: Dataset, frames: slice) -> dict[int, NDArray[np.bool_]]:
        """Which packets came, for each of these frames that lacks any."""
        settings, found = self.settings, {}
        size = port.shape[1] * port.shape[2] * settings.bits // 8
        is_whole = port.shape[1:] in _PORT_SHAPES.get(settings.detector, ())
        is_whole &= self.image_bytes in (0, size)
        padding_tells = self.is_padded and port.dtype.itemsize > 1
        if not is_whole and (padding_tells or not self.image_bytes):
            return {}
        n_packets = (self.image_bytes or size) // settings.packet_bytes
        with reading(port.file), Files() as files:
            group = _group_of(files, port)
            packets = group[_PACKETS][frames]
            if packets.ndim > 1:  # Only GOTTHARD2 is interleaved, and its frames are one packet.
                return {}
            for index in np.flatnonzero(packets < n_packets).tolist():
                at = frames.start + index
                mask = _packet_mask(group, at) if is_whole else b""
                caught = caught_packets(mask, packets[index])
                if caught is not None or not packets[index]:
                    found[at] = _NONE_CAUGHT if caught is None else caught
                elif not padding_tells:
                    raise unreadable(port.file, "has lost packets that cannot be told from data")
        return found


def _port_with_most(packets: NDArray[Any]) -> NDArray[np.intp]:
    """For each frame. A virtual file has a column for each port, and fills them with all ones."""
    return np.asarray(packets.reshape(len(packets), -1).astype(np.int32).argmax(axis=1))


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
    """None unless `array` holds a detector's frames as the receiver wrote them."""
    ports = [part.dataset for part in array.parts]
    if not ports or array.dtype.kind != "u" or any(len(a.shape) != 3 for a in (array, *ports)):
        return None
    group = Node(root.files, ports[0].file, ports[0].path).parent
    packets = group.get(_PACKETS)
    has_headers = bool(packets and (packets.shape or ())[:1] == ports[0].shape[:1])
    entry = partial(_entry, root)
    detector = str(entry("Detector Type") or "").strip().casefold()
    if not has_headers and (not detector or entry("Frame Padding") is None):
        return None
    if not detector and (kinds := group.get("detector type")):
        number = int(kinds.handle[:1024].max(initial=0))  # It is 0 where no packet came.
        detector = _DETECTOR_NUMBERS.get(number, "other") if number else ""
    stored_bits = 8 * array.dtype.itemsize
    bits = whole_number(entry("Dynamic Range")) or stored_bits
    if (detector, bits) == ("eiger", 4):
        raise unreadable(root.file, "holds EIGER counts of 4 bits, two to a byte")
    # The receiver widens 12 bits to 16 for HDF5.
    if bits not in (DEPTHS.get(detector, ()) if detector else (16,)):
        return None
    if stored_bits != (16 if bits == 12 else bits):
        return None
    settings = Settings.of(detector, entry, bits)
    crop = _crop(entry, array.shape[1:])
    is_padded, image_bytes = entry("Frame Padding") != 0, whole_number(entry("Image Size")) or 0
    return Receiver(array, settings, is_padded, image_bytes, has_headers, crop)


def _entry(root: Node, name: str) -> Any:
    path = f"entry/instrument/detector/{name}"
    node = root.get(path)
    if node is None or not node.shape or len(node.shape) != 1 or node.shape[0] < 2:
        return root.value(path)
    items = node.handle[:1024].tolist()
    return [item.decode("latin-1") if isinstance(item, bytes) else item for item in items]


def _crop(entry: Entry, shape: tuple[int, ...]) -> dict[str, Any]:
    """Where frames of this shape lie, if they are the one ROI that the master file gives."""

    def number(record: str, field: str, before_version_8: str) -> int:
        said = entry(record)
        value = said.get(field) if isinstance(said, dict) else entry(before_version_8)
        return -1 if (found := whole_number(value)) is None else found

    box, whole = [], []
    for axis in "yx":
        low, high = (
            number("Receiver Rois", axis + end, f"receiver roi {axis}{end}")
            for end in ("min", "max")
        )
        box.append(range(low, high + 1) if low >= 0 else range(1))
        ports = number("Geometry", axis, f"Geometry in {axis} axis")
        whole.append(max(ports, 0) * number("Pixels", axis, f"Number of pixels in {axis} axis"))
    if tuple(map(len, box)) != shape or box[0].stop > whole[0] or box[1].stop > whole[1]:
        return {}
    return crop_facts((box[0], box[1]), (whole[0], whole[1]))
