"""What slsDetector's receiver writes, from the images that each UDP port sends."""

import json
from dataclasses import dataclass, field

import h5py
import numpy as np

from tests.gpuflow.io.raw_sets import HEADER

NO_ROI = dict.fromkeys(["xmin", "xmax", "ymin", "ymax"], 2**32 - 1)


def packed(image, bits):
    """The low `bits` of each sample, one after another, the lowest first."""
    if not bits % 8:
        return image.astype(f"<u{bits // 8}").tobytes()
    digits = image.reshape(-1, 1) >> np.arange(bits, dtype=image.dtype) & 1
    return np.packbits(digits.astype(bool), bitorder="little").tobytes()


@dataclass
class Run:
    """`sent` is (port, frame, row, col). `lost` has (port, frame, packet)."""

    detector: str
    sent: np.ndarray
    geometry: tuple[int, int]  # Ports down and across.
    packet_bytes: int
    bits: int = 16
    entries: dict = field(default_factory=dict)
    lost: tuple = ()
    #: By port: the rows and columns that the receiver keeps, or None if it writes no file.
    kept: dict = field(default_factory=dict)
    numbers: list | None = None
    #: By port: the row and column in its headers.
    places: dict = field(default_factory=dict)

    def master(self):
        n_frames, rows, cols = self.sent.shape[1:]
        size = "Image Size" if self.entries.get("Version", 7.2) >= 8 else "Image Size in bytes"
        return {
            "Version": 7.2,
            "Detector Type": self.detector,
            "Timing Mode": "auto",
            "Geometry": {"x": self.geometry[1], "y": self.geometry[0]},
            size: rows * cols * self.bits // 8,
            "Pixels": {"x": cols, "y": rows},
            "Max Frames Per File": 10000,
            "Frame Discard Policy": "nodiscard",
            "Frame Padding": 1,
            "Total Frames": n_frames,
            "Receiver Roi": NO_ROI,
            "Dynamic Range": self.bits,
            "Frames in File": n_frames,
        } | self.entries

    def records(self, port):
        """The headers and the padded images of one port."""
        images = self.sent[port].copy()
        headers = np.zeros(len(images), HEADER)
        headers["number"] = self.numbers or range(1, len(images) + 1)
        headers["row"], headers["column"] = self.places.get(port, (0, 0))
        caught = np.tile(
            np.arange(512) * self.packet_bytes * 8 < images[0].size * self.bits, (len(images), 1)
        )
        for frame, packet in (where for at, *where in self.lost if at == port):
            caught[frame, packet] = False
            start, stop = (at * self.packet_bytes * 8 / self.bits for at in (packet, packet + 1))
            padding = 2**self.bits - 1 if self.master()["Frame Padding"] else 1
            images[frame].reshape(-1)[int(start) : int(np.ceil(stop))] = padding
        headers["packets"] = caught.sum(axis=1)
        headers["mask"] = np.packbits(caught, axis=1, bitorder="little")
        return headers, images[:, *self.kept.get(port, np.s_[:, :])]

    def write_data(self, folder, files_per_port=1):
        for port in range(len(self.sent)):
            if self.kept.get(port, True):
                pairs = zip(*self.records(port), strict=True)
                content = b"".join(
                    head.tobytes() + packed(image, self.bits) for head, image in pairs
                )
                (folder / f"run_d{port * files_per_port}_f0_0.raw").write_bytes(content)

    def write(self, folder, files_per_port=1):
        self.write_data(folder, files_per_port)
        (folder / "run_master_0.json").write_text(json.dumps(self.master()))
        return folder / "run_master_0.json"

    def write_hdf5(self, folder, shape, placed):
        """`placed` has each port's rows and columns in the virtual frames, of this shape."""
        dtype = f"u{-(-self.bits // 8)}"
        layout = h5py.VirtualLayout((self.sent.shape[1], *shape), dtype)
        for port, place in enumerate(placed):
            headers, images = self.records(port)
            with h5py.File(folder / f"run_d{port}_f0_0.h5", "w") as file:
                file["data"] = images.astype(dtype)
                file["frame number"], file["packets caught"] = headers["number"], headers["packets"]
                file["packets caught bit mask"] = headers["mask"].copy().view("S64")[:, 0]
            layout[:, *place] = h5py.VirtualSource(f"run_d{port}_f0_0.h5", "data", images.shape)
        with h5py.File(folder / "run_master_0.h5", "w") as file:
            file.create_virtual_dataset("entry/data/data", layout)
            every = np.stack([self.records(port)[0] for port in range(len(placed))], axis=1)
            file["entry/data/frame number"] = every["number"]
            file["entry/data/packets caught"] = every["packets"]
            for name, value in self.master().items():
                one = value[0] if name == "Receiver Rois" else value
                if isinstance(one, dict):
                    one = np.array(tuple(one.values()), [(key, "i8") for key in one])
                file[f"entry/instrument/detector/{name}"] = one
        return folder / "run_master_0.h5"
