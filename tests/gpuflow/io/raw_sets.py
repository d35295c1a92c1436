"""Writes slsDetectorPackage raw sets, as the receiver does."""

import json

import numpy as np

HEADER = np.dtype(
    {
        "names": ["number", "packets", "row", "column", "mask", "timestamp", "daq_info"],
        "formats": ["<u8", "<u4", "<u2", "<u2", "64u1", "<u8", "<u4"],
        "offsets": [0, 12, 34, 36, 48, 24, 40],
        "itemsize": 112,
    }
)
LOST = 0xFFFF


def write_raw_set(
    folder,
    frames,
    *,
    ports=(1, 1),
    detector="Jungfrau",
    version=7.2,
    per_file=3,
    numbers=None,
    dropped=(),
    lost=(),
    padding=b"\xff",
    name="run",
    entries=None,
    timestamps=None,
    daq_info=None,
):
    """Returns the master file. `dropped` has (port, frame) and `lost` (port, frame, packet)."""
    rows, cols = frames.shape[1] // ports[0], frames.shape[2] // ports[1]
    packet = {"Moench": 6400}.get(detector, 8192)
    numbers = range(1, len(frames) + 1) if numbers is None else numbers
    for port in range(ports[0] * ports[1]):
        column, row = divmod(port, ports[0])
        records = []
        for index, (number, frame) in enumerate(zip(numbers, frames, strict=True)):
            if (port, index) in dropped:
                continue
            part = frame[row * rows : (row + 1) * rows, column * cols : (column + 1) * cols]
            body = bytearray(part.astype("<u2").tobytes())
            caught = np.arange(512) * packet < len(body)
            for k in (k for *where, k in lost if where == [port, index]):
                caught[k] = False
                body[k * packet : (k + 1) * packet] = padding * packet
            header = np.zeros(1, HEADER)
            mask = np.packbits(caught, bitorder="little")
            more = (0 if each is None else each[index] for each in (timestamps, daq_info))
            header[0] = number, caught.sum(), row, column, mask, *more
            records.append(header.tobytes() + body)
        for k, first in enumerate(range(0, max(1, len(records)), per_file)):
            content = b"".join(records[first : first + per_file])
            (folder / f"{name}_d{port}_f{k}_0.raw").write_bytes(content)
    master = {
        "Version": version,
        "Detector Type": detector,
        "Timing Mode": "auto",
        "Geometry": {"x": ports[1], "y": ports[0]},
        "Image Size" if version >= 8 else "Image Size in bytes": rows * cols * 2,
        "Pixels": {"x": cols, "y": rows},
        "Max Frames Per File": per_file,
        "Frame Discard Policy": "discardpartial" if dropped else "nodiscard",
        "Frame Padding": 1,
        "Total Frames": 1000,
        "Frames in File": len(frames),
        "Number of UDP Interfaces": 2 if ports[0] % 2 == 0 else 1,
    }
    if version >= 8:
        whole = {"xmin": 0, "xmax": frames.shape[2] - 1, "ymin": 0, "ymax": frames.shape[1] - 1}
        master["Receiver Rois"] = [whole]
    else:
        master["Receiver Roi"] = dict.fromkeys(["xmin", "xmax", "ymin", "ymax"], 2**32 - 1)
    path = folder / f"{name}_master_0.json"
    path.write_text(json.dumps(master | (entries or {}), indent=4))
    return path
