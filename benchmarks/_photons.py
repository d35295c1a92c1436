"""Frames for the photon benchmarks."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

NOISE = 10
_PHOTON_ADU = 600
_CLOUD_PIXELS = 0.3
_PACKET_BYTES = {"Jungfrau": 8192, "Moench": 6400}
_HEADER = np.dtype(
    {
        "names": ["number", "packets", "mask"],
        "formats": ["<u8", "<u4", "64u1"],
        "offsets": [0, 12, 48],
        "itemsize": 112,
    }
)


class Run(NamedTuple):
    """Raw frames and their maps."""

    frames: NDArray[np.uint16]
    pedestal: NDArray[np.float64]
    gain: NDArray[np.float64] | None = None


def sparse_run(n_frames: int, side: int, n_photons: int) -> Run:
    """Photons whose charge spreads over neighbouring pixels, as in MOENCH."""
    rng = np.random.default_rng(0)
    pedestal = rng.normal(1000, 30, (side, side)).round()
    frames = np.empty((n_frames, side, side), np.uint16)
    for frame in frames:
        places = rng.uniform(1, side - 2, (2, n_photons, 1))
        pixels = places.round().astype(int) + np.arange(-1, 2)
        offsets = (pixels - places) / _CLOUD_PIXELS
        down, across = ndtr(offsets + 0.5 / _CLOUD_PIXELS) - ndtr(offsets - 0.5 / _CLOUD_PIXELS)
        signal = pedestal + rng.normal(0, NOISE, pedestal.shape)
        charge = _PHOTON_ADU * down[:, :, None] * across[:, None, :]
        np.add.at(signal, (pixels[0][:, :, None], pixels[1][:, None, :]), charge)
        frame[...] = signal.round()
    return Run(frames, pedestal)


def staged_run(n_frames: int, rows: int, cols: int) -> Run:
    """JUNGFRAU's samples, of which one in ten has switched its gain."""
    rng = np.random.default_rng(0)
    codes = np.array([0] * 18 + [1 << 14, 3 << 14], np.uint16)
    frames = rng.integers(1 << 14, size=(n_frames, rows, cols), dtype=np.uint16)
    for frame in frames:
        frame |= rng.choice(codes, frame.shape)
    pedestal = rng.normal(3000, 100, (3, rows, cols))
    gain = rng.normal(1, 0.03, pedestal.shape) * np.reshape([40, -1.5, -0.1], (3, 1, 1))
    return Run(frames, pedestal, gain)


def write_raw_set(folder: Path, detector: str, frames: NDArray[Any], n_frames: int) -> str:
    """`frames` over and over, as slsDetectorPackage's receiver stores one port."""
    folder.mkdir()
    header = np.zeros(1, _HEADER)
    header["packets"] = n_packets = frames[0].nbytes // _PACKET_BYTES[detector]
    header["mask"] = np.packbits(np.arange(512) < n_packets, bitorder="little")
    with (folder / "run_d0_f0_0.raw").open("wb") as file:
        for index in range(n_frames):
            header["number"] = index + 1
            file.writelines([header.data, frames[index % len(frames)].data])
    master = {
        "Version": 7.2,
        "Detector Type": detector,
        "Timing Mode": "auto",
        "Geometry": {"x": 1, "y": 1},
        "Image Size in bytes": frames[0].nbytes,
        "Pixels": {"x": frames.shape[2], "y": frames.shape[1]},
        "Max Frames Per File": n_frames,
        "Frame Discard Policy": "nodiscard",
        "Frame Padding": 1,
        "Total Frames": n_frames,
        "Frames in File": n_frames,
        "Number of UDP Interfaces": 1,
        "Exptime": "10us",
        "Period": "1ms",
        "Receiver Roi": dict.fromkeys(["xmin", "xmax", "ymin", "ymax"], 2**32 - 1),
    }
    (folder / "run_master_0.json").write_text(json.dumps(master))
    return str(folder / "run_master_0.json")
