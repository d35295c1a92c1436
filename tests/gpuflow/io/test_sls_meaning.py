"""What the receiver's headers say, as a raw set and as HDF5."""

import json
import pickle

import h5py
import numpy as np
import pytest

from gpuflow.io.description import Description, PixelSize, marks
from gpuflow.io.readers import open_frames, sls
from tests.gpuflow.io.raw_sets import HEADER, LOST, write_raw_set

NUMBERS = np.array([101, 102, 103, 104, 105, 106])
TICKS = np.array([10, 20, 5000, 5010, 9000, 9010])
CELLS = np.array([15, 0, 15, 0, 15, 0])
SCANS = {
    "text": "[enabled\ndac dac 4\nstart 900\nstop 800\nstep -50\nsettleTime 100us\n]",
    "record": {"enable": 1, "dacInd": 4, "start offset": 900, "stop offset": 800, "step size": -50},
}
EXPECTED = Description(
    invalid=marks(LOST),
    pixel_size=PixelSize(75e-6, 75e-6, "m"),
    exposure=1e-5,
    per_frame={
        "frame_number": NUMBERS,
        "time": TICKS * 1e-7,
        "storage_cell": CELLS,
        "scan_step": np.array([0, 0, 1, 1, 2, 2]),
        "scan_value": np.array([900, 900, 850, 850, 800, 800]),
    },
    facts={"detector": "JUNGFRAU", "period_s": 0.002, "high_gain": True},
)


def raw_set(folder, frames, scan="text", **options):
    entries = {
        "Exptime": "10us",
        "Period": "2ms",
        "Total Frames": 6,
        "Scan Parameters": SCANS[scan],
    }
    headers = {"numbers": NUMBERS, "timestamps": TICKS, "daq_info": CELLS << 8 | 0x20021}
    return write_raw_set(folder, frames, entries=entries, **headers, **options)


def as_hdf5(master):
    """The same records, as the receiver writes them: data files, a virtual file and a master."""
    folder, entries = master.parent, json.loads(master.read_text())
    record = np.dtype([("header", HEADER), ("image", "<u2", (256, 1024))])
    names = {"number": "frame number", "packets": "packets caught", "timestamp": "timestamp"}
    layout = h5py.VirtualLayout((6, 512, 1024), "u2")
    for port, part in np.ndindex(2, 2):
        records = np.fromfile(folder / f"run_d{port}_f{part}_0.raw", record)
        with h5py.File(folder / f"run_d{port}_f{part}_0.h5", "w") as file:
            file.create_dataset(
                "data", data=records["image"], chunks=(1, 256, 1024), fillvalue=LOST
            )
            for field, name in (names | {"daq_info": "detector specific 3"}).items():
                file[name] = records["header"][field]
            file["detector type"] = np.full(3, 3, "u1")
            text = h5py.h5t.C_S1.copy()
            text.set_size(64)
            masks = h5py.h5d.create(
                file.id, b"packets caught bit mask", text, h5py.h5s.create_simple((3,))
            )
            masks.write(h5py.h5s.ALL, h5py.h5s.ALL, records["header"]["mask"].copy(), mtype=text)
        source = h5py.VirtualSource(f"run_d{port}_f{part}_0.h5", "data", (3, 256, 1024))
        layout[3 * part : 3 * part + 3, 256 * port : 256 * port + 256] = source
    with h5py.File(folder / "run_virtual_0.h5", "w") as file:
        file.create_virtual_dataset("data", layout, fillvalue=LOST)
    with h5py.File(folder / "run_master_0.h5", "w") as file:
        file["entry/data/data"] = h5py.ExternalLink("run_virtual_0.h5", "data")
        renamed = {"Exptime": "Exposure Time", "Period": "Acquisition Period"}
        for name, value in entries.items():
            if isinstance(value, str | int):
                file[f"entry/instrument/detector/{renamed.get(name, name)}"] = value
    return folder / "run_master_0.h5"


@pytest.mark.parametrize("scan", SCANS)
def test_headers_come_from_any_port_that_has_the_frame(tmp_path, scan):
    frames = np.ones((6, 4, 4), "u2")
    source = open_frames(raw_set(tmp_path, frames, scan, ports=(2, 1), dropped={(0, 0), (0, 3)}))
    assert source.description.summary() == EXPECTED.summary()
    assert pickle.loads(pickle.dumps(source)).description == EXPECTED


def test_the_receivers_hdf5_reads_as_its_raw_set(tmp_path):
    frames = np.random.default_rng(0).integers(0, 2**14, (6, 512, 1024), "u2")
    lost = [(0, 1, 3), *((1, 4, packet) for packet in range(9))]
    master = raw_set(tmp_path, frames, ports=(2, 1), lost=lost, padding=b"\1")
    frames[1, 12:16] = frames[4, 256:292] = LOST
    for source in (open_frames(master), open_frames(as_hdf5(master))):
        assert np.array_equal(source.fetch(source.whole), frames)
        assert np.array_equal(source.fetch((slice(4, 6), slice(290, 300))), frames[4:, 290:300])
        assert (source.description.summary(), source.invalid_value) == (EXPECTED.summary(), LOST)
    assert source.fingerprint()["meaning"]
    alone = open_frames(tmp_path / "run_d1_f1_0.h5")
    assert np.array_equal(alone.fetch(alone.whole), frames[3:, 256:])
    assert alone.description.per_frame["storage_cell"].tolist() == [0, 15, 0]


def test_headers_are_read_only_when_they_are_looked_at(tmp_path, monkeypatch):
    master = write_raw_set(tmp_path, np.ones((500, 2, 2), "u2"), per_file=500)
    asked, headers = [], sls.frame_headers
    monkeypatch.setattr(sls, "frame_headers", lambda *a: asked.append(a[-1]) or headers(*a))
    source = open_frames(master)
    source.fingerprint()
    assert asked == [slice(0, 1), slice(499, 500)]
    assert source.description.per_frame["frame_number"].tolist() == list(range(1, 501))
