"""What HDF5, NeXus, netCDF-4, EMD and Velox files say of their samples."""

import json
from dataclasses import replace
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
import xarray as xr

from gpuflow.errors import InputError
from gpuflow.io.description import Description, PixelSize, Place, marks
from gpuflow.io.exporters.hdf5 import write_hdf5
from gpuflow.io.readers import open_frames
from gpuflow.io.readers.labels import as_attributes
from tests.gpuflow.io.test_read_arrays import assert_holds

FRAMES = np.random.default_rng(3).integers(0, 4000, (12, 6, 10), "u2")
TOP = 65535


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def group(file, path, nx_class, **attrs):
    made = file.require_group(path)
    made.attrs.update(attrs, NX_class=nx_class)
    return made


def field(parent, name, value, /, **attrs):
    parent.create_dataset(name, data=value).attrs.update(attrs)
    return parent[name]


def test_scales_and_cf_attributes_read_as_they_do_from_xarray():
    attrs = {"scale_factor": 0.5, "add_offset": 3.0, "_FillValue": 7, "grid_mapping": "crs"}
    coordinates = {
        "y": ("y", 4000.0 - 30 * np.arange(6), {"units": "m"}),
        "x": ("x", 500.0 + 30 * np.arange(10), {"units": "m"}),
        "time": ("time", np.arange(12), {"units": "hours since 2020-01-01"}),
        "crs": ((), 0, {"crs_wkt": "EPSG:32610"}),
    }
    array = xr.DataArray(np.moveaxis(FRAMES, 0, -1), coordinates, ("y", "x", "time"), attrs=attrs)
    with h5py.File("a.nc", "w") as file:
        as_netcdf = {k: np.bytes_(v) if isinstance(v, str) else [v] for k, v in attrs.items()}
        data = field(file, "z", array.values, **as_netcdf)
        for name, (_, values, labels) in coordinates.items():
            field(file, name, values, **labels)
        for axis, name in zip(data.dims, array.dims, strict=True):
            file[name].make_scale(name)
            axis.attach_scale(file[name])
    source = open_frames("a.nc")
    np.testing.assert_array_equal(source.fetch(()), np.where(FRAMES == 7, np.nan, FRAMES / 2 + 3))
    assert source.description == open_frames(array).description
    assert source.description.place == Place((30, 0, 485, 0, -30, 4015), "EPSG:32610")


def test_a_variable_that_lags_behind_its_unlimited_dimension():
    with h5py.File("a.nc", "w") as file:
        times = file.create_dataset("time", data=np.arange(13), maxshape=(None,))
        times.attrs["units"] = "s"
        times.make_scale("time")
        field(file, "z", FRAMES).dims[0].attach_scale(times)
    assert open_frames("a.nc").description.per_frame["time"].tolist() == list(range(12))


@pytest.mark.parametrize("style", ["group", "older", "indices"])
def test_nexus_axes(style):
    with h5py.File("a.nxs", "w") as file:
        data = group(file, "entry/data", "NXdata")
        counts = field(data, "counts", np.moveaxis(FRAMES, 0, -1))
        data["counts_errors"] = data["other"] = counts[...] + 1
        field(data, "y", np.arange(7) * 0.2, units="mm")  # edges
        field(data, "x", np.arange(10) * 0.1, units="mm")
        field(data, "time", np.arange(12) * 5, units="ms")
        if style == "older":
            counts.attrs.update(signal=1, axes="y:x:time")
        elif style == "group":
            data.attrs.update(signal="counts", axes=["y", "x", "time"])
        else:
            data.attrs.update(signal="counts", y_indices=0, x_indices=1, time_indices=[2])
    source = open_frames("a.nxs")
    assert_holds(source, FRAMES)
    assert source.description.pixel_size == PixelSize(2e-4, 1e-4, "m")
    np.testing.assert_allclose(source.description.per_frame["time"], np.arange(12) * 0.005)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("chunks", [None, (1, 1, 6, 10), (2, 3, 4, 4)])
def test_an_emd_scan_keeps_its_shape(first, chunks):
    with h5py.File("a.emd", "w") as file:
        cube = file.create_group("data/cube")
        options = {"chunks": chunks, **hdf5plugin.Bitshuffle()} if chunks else {}
        cube.create_dataset("data", data=FRAMES.reshape(3, 4, 6, 10), **options)
        for number, name in enumerate(["Rx", "Ry", "Qx", "Qy"], first):
            units = "[n_m]" if name[0] == "R" else "[n_m^-1]"
            field(cube, f"dim{number}", [1, 1.5], name=name, units=units)
    source = open_frames("a.emd")
    assert_holds(source, FRAMES)
    assert source.description.scan == {"rx": 3, "ry": 4}
    assert source.description.pixel_size == PixelSize(0.5, 0.5, "nm^-1")
    assert len(list(source.frame_stamps(3, 9))) == 1


@pytest.mark.parametrize("count", [1, 12])
def test_velox(count):
    result = {"PixelSize": {"width": "2e-10", "height": "3e-10"}, "PixelUnitX": "m"}
    text = json.dumps({"BinaryResult": result, "Scan": {"FrameTime": "0.5"}}).encode()
    with h5py.File("a.emd", "w") as file:
        file["Version"] = [b'{"version": "8", "format": "Velox"}']
        file["Data/Image/26f6/Data"] = np.moveaxis(FRAMES[:count], 0, -1)
        column = np.frombuffer(text.ljust(600, b"\0"), "u1")
        file["Data/Image/26f6/Metadata"] = np.tile(column[:, None], count)
    source = open_frames("a.emd")
    assert_holds(source, FRAMES[:count])
    assert source.description.pixel_size == PixelSize(3e-10, 2e-10, "m")
    assert source.description.per_frame["time"][-1] == (count - 1) / 2
    assert "order of axes" in source.fingerprint()["meaning"]


def test_the_choice_among_nexus_fields():
    with h5py.File("a.nxs", "w") as file:
        group(file, "entry/sample", "NXsample")["orientation_matrix"] = np.ones((12, 3, 3))
        group(file, "entry/control", "NXmonitor", signal="data")["data"] = 0 * FRAMES
        group(file, "entry/instrument/detector", "NXdetector")["flatfield"] = FRAMES[1]
    with pytest.raises(InputError, match=r"no frames.*orientation_matrix"):
        open_frames("a.nxs")
    assert open_frames("a.nxs::entry/sample/orientation_matrix").shape == (12, 3, 3)
    with h5py.File("a.nxs", "a") as file:
        group(file, "entry/map", "NXdata", signal="counts").update(counts=FRAMES[0], b=FRAMES[2])
    assert_holds(open_frames("a.nxs"), FRAMES[:1])
    with h5py.File("a.nxs", "a") as file:
        file["entry/instrument/detector/data"] = FRAMES
    assert_holds(open_frames("a.nxs"), FRAMES)


BITS = np.zeros((6, 10), "u4")
BITS[2], BITS[0, 0], BITS[1, 1], BITS[3, 3], BITS[4, 4] = 1, 1 << 15, 1 << 31, 1 << 16, 2
BAD = np.isin(BITS, [1, 2, 1 << 15])
MARKED = np.where(BAD, TOP, FRAMES).astype("u2")


def detector_in(file, applied):
    group(file, "entry", "NXentry")
    group(file, "entry/instrument", "NXinstrument")
    detector = group(file, "entry/instrument/detector", "NXdetector")
    detector.update(description=np.bytes_("Dectris EIGER2 Si 1M"), pixel_mask_applied=applied)
    detector.update(saturation_value=3500, flatfield_applied=1)
    for name, value, units in [
        ("x_pixel_size", 75e-6, "m"),
        ("y_pixel_size", 0.075, "mm"),
        ("count_time", 0.01, "s"),
        ("frame_time", 0.02, "s"),
    ]:
        field(detector, name, np.float32(value), units=units)
    return detector


def eiger(frames, *, applied=1, links=(1, 2, 3), nimages=12):
    with h5py.File("run_master.h5", "w") as file:
        specific = detector_in(file, applied).create_group("detectorSpecific")
        specific.update(pixel_mask=BITS, nimages=nimages, ntrigger=1)
        field(file, "entry/sample/goniometer/omega", np.arange(nimages) / 4, units="degree")
        field(file, "entry/instrument/beam/incident_wavelength", 0.98, units="angstrom")
        data = group(file, "entry/data", "NXdata", signal="data_000001")
        file.attrs["default"], file["entry"].attrs["default"] = "entry", "data"
        for k, part in enumerate(np.split(frames, 3), 1):
            with h5py.File(f"run_data_{k:06}.h5", "w") as other:
                options = {"chunks": (1, 6, 10), **hdf5plugin.Bitshuffle()}
                stored = other.create_dataset("entry/data/data", data=part, **options)
                stored.attrs["image_nr_low"] = 4 * k - 3
            if k in links:
                data[f"data_{k:06}"] = h5py.ExternalLink(f"run_data_{k:06}.h5", "entry/data/data")
    return open_frames("run_master.h5")


@pytest.mark.parametrize(
    ("stored", "applied", "is_packed"), [(MARKED, 1, True), (FRAMES, 0, False), (FRAMES, 1, False)]
)
def test_a_dectris_run(stored, applied, is_packed):
    source = eiger(stored, applied=applied)
    assert_holds(source, MARKED)
    assert (source.invalid_value, source.warnings) == (TOP, [])
    assert bool(source.packing and source.packed_chunks(source.whole)) == is_packed
    steps = np.arange(12)
    assert source.description == Description(
        invalid=marks(TOP),
        mask=BAD,
        mask_is_applied=True,
        saturation=3500,
        pixel_size=PixelSize(75e-6, 75e-6, "m"),
        exposure=0.01,
        per_frame={"time": 0.02 * steps, "frame_number": steps + 1, "angle_deg": steps / 4},
        facts={
            "detector": "Dectris EIGER2 Si 1M",
            "wavelength_m": 0.98e-10,
            "period_s": 0.02,
            "flatfield_applied": True,
        },
    )
    assert open_frames("run_data_*.h5").invalid_value == TOP
    assert_holds(
        open_frames("run_master.h5::entry/instrument/detector/detectorSpecific/pixel_mask"),
        BITS[None],
    )


def test_shortfalls_of_a_dectris_run_are_named():
    text = " ".join(eiger(MARKED, links=(1, 2)).warnings)
    assert "counts 12 frames (nimages x ntrigger), but holds 8" in text
    assert "does not link to run_data_000003.h5" in text
    source = eiger(MARKED, links=(1, 3))
    assert "lacks the links data_000002" in " ".join(source.warnings)
    said = source.description.per_frame
    assert said["frame_number"].tolist() == [1, 2, 3, 4, 9, 10, 11, 12]
    np.testing.assert_allclose(said["time"], 0.02 * (said["frame_number"] - 1))
    np.testing.assert_allclose(said["angle_deg"], (said["frame_number"] - 1) / 4)
    picked = open_frames("run_master.h5::entry/data/data_000003")
    assert (picked.warnings, picked.description.per_frame["angle_deg"][0]) == ([], 2)


@pytest.mark.parametrize("count", [1, 2])
def test_thresholds_are_channels_with_a_mask_each(count):
    names, masks = ["threshold_1", "threshold_2"][:count], [BITS, BITS[::-1]][:count]
    stored = np.stack([FRAMES, FRAMES // 2][:count], axis=1)
    with h5py.File("run_data_000001.h5", "w") as file:
        layout = h5py.VirtualLayout(stored.shape, "u2")
        layout[:] = h5py.VirtualSource(field(file, "entry/data/data", stored))
    with h5py.File("run_master.h5", "w") as file:
        detector = detector_in(file, applied=0)
        for k, (name, mask) in enumerate(zip(names, masks, strict=True), 1):
            channel = group(detector, f"{name}_channel", "NXdetector_channel")
            channel["pixel_mask"] = mask
            field(channel, "threshold_energy", 4000.0 * k, units="eV")
        axes = {"axes": ["image_id", "channel", ".", "."], "start_time_indices": 0}
        data = group(file, "entry/data", "NXdata", signal="data", **axes)
        data.create_virtual_dataset("data", layout)
        data.update(image_id=np.arange(1, 13), channel=names, start_time=np.arange(12.0) ** 2)
    said = open_frames("run_master.h5").description
    assert said.channels == (tuple(names) if count > 1 else ())
    assert said.facts["threshold_ev"] == ([4000, 8000] if count > 1 else 4000)
    assert {k: v[-1] for k, v in said.per_frame.items()} == {"time": 121, "frame_number": 12}
    assert_holds(open_frames("run_master.h5", channel=0), MARKED)
    assert open_frames("run_data_000001.h5").shape[0] == 12
    if count > 1:
        second = open_frames("run_master.h5", channel="threshold_2")
        assert_holds(second, np.where(BAD[::-1], TOP, FRAMES // 2).astype("u2"))


def test_a_mask_for_each_frame_and_a_further_mask():
    moving = np.random.default_rng(0).integers(0, 2, FRAMES.shape, "u4")
    with h5py.File("a.nxs", "w") as file:
        detector = group(file, "entry/instrument/camera", "NXdetector")
        detector.update(data=FRAMES, pixel_mask=moving, pixel_mask_2=BITS, pixel_mask_3=BITS[1:])
    source = open_frames("a.nxs")
    assert_holds(source, np.where(moving, TOP, MARKED).astype("u2"))
    assert "pixel_mask_3 is not used" in source.warnings[0]


def test_a_master_that_is_a_symbolic_link():
    eiger(MARKED)
    Path("objects").mkdir()
    for number, file in enumerate(sorted(Path().glob("run_*"))):
        file.symlink_to(file.rename(f"objects/{number}"))
    source = open_frames("run_master.h5")
    assert_holds(source, MARKED)
    assert source.location.endswith("objects/3::/entry/data")


def test_hdf4_is_named():
    Path("a.h5").write_bytes(b"\x0e\x03\x13\x01" + bytes(4092))
    with pytest.raises(InputError, match=r"HDF ?4"):
        open_frames("a.h5")


@pytest.mark.parametrize("channels", [(), ("low", "hígh")])
def test_an_export_is_nxdata_and_reads_back_the_same(channels):
    stored, mask = MARKED, BAD
    if channels:
        stored, mask = np.stack([MARKED, FRAMES], -1), np.stack([BAD, 0 * BAD > 0], -1)
    said = Description(
        scan={"y": 3, "x": 4},
        channels=channels,
        invalid=marks(TOP),
        mask=mask,
        mask_is_applied=True,
        saturation=3500,
        pixel_size=PixelSize(75e-6, 50e-6, "m"),
        exposure=0.25,
        per_frame={"time": np.arange(12) / 8, "storage_cell": np.arange(12) % 3},
        facts={"detector": "EIGER", "threshold_ev": [1, 2]},
    )
    dims = ("frame", "row", "col", "channel")[: stored.ndim]
    coordinates = {
        "row": ("row", np.arange(6), {"units": "pixel"}),
        "col": ("col", np.arange(10), {"units": "pixel"}),
        "pixel_mask": (dims[1:], mask),
        "time": ("frame", said.per_frame["time"], {"units": "s"}),
        "storage_cell": ("frame", said.per_frame["storage_cell"]),
        "file": ("frame", [f"é{k}" for k in range(12)]),
        "spatial_ref": ((), 0, {"crs_wkt": "EPSG:32610"}),
        **({"channel": list(channels)} if channels else {}),
    }
    result = xr.Dataset({"frames": (dims, stored, as_attributes(said))}, coordinates).chunk(5)
    write_hdf5(Path("a.h5"), result, ["frames"])
    for name in ("a.h5", "a.h5::frames"):
        source = open_frames(name)
        assert_holds(source, stored)
        assert (
            source.description.summary() == replace(said, place=Place(crs="EPSG:32610")).summary()
        )
    with h5py.File("a.h5") as file:
        entry = file[file.attrs["default"]]
        data, detector = entry[entry.attrs["default"]], entry["instrument/detector"]
        assert (data.attrs["NX_class"], data[data.attrs["signal"]]) == ("NXdata", file["frames"])
        assert data.attrs["axes"].tolist() == [".", *dims[1:]]
        assert (detector["x_pixel_size"][()], detector["x_pixel_size"].attrs["units"]) == (
            5e-5,
            "m",
        )
        np.testing.assert_array_equal(data["pixel_mask"], mask)
        assert file["file"].asstr()[3] == "é3"


@pytest.mark.parametrize("storage", [{}, {"chunks": (3, 10), **hdf5plugin.Bitshuffle()}])
def test_data_files_without_a_frame_axis_are_a_frame_each(storage):
    with h5py.File("run_master.h5", "w") as master:
        group(master, "entry/data", "NXdata")
        for number, frame in enumerate(FRAMES, 1):
            with h5py.File(f"run_data_{number:06}.h5", "w") as file:
                file.create_dataset("data", data=frame, **storage)
            link = h5py.ExternalLink(f"run_data_{number:06}.h5", "data")
            master[f"entry/data/data_{number:06}"] = link
    assert_holds(open_frames("run_master.h5"), FRAMES)
