"""Axes in any order, scans, packing and marks, against NumPy and xarray."""

import pickle
from itertools import permutations

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import gpuflow
from gpuflow.io.description import PixelSize
from tests.gpuflow.helpers import random_frames

STACK = random_frames((5, 6, 7, 2), high=4000)


def whole(source):
    return pickle.loads(pickle.dumps(source)).fetch(())


@pytest.mark.parametrize("order", list(permutations(("time", "y", "x", "channel")))[::3])
def test_named_axes_in_any_order(tmp_path, order):
    array = xr.DataArray(STACK, dims=("time", "y", "x", "channel")).transpose(*order)
    array.to_dataset(name="movie").to_zarr(tmp_path, consolidated=False)
    expected = STACK if order.index("y") < order.index("x") else STACK.swapaxes(1, 2)
    for route in (array, tmp_path):
        np.testing.assert_array_equal(whole(gpuflow.open_frames(route)), expected)
        np.testing.assert_array_equal(
            whole(gpuflow.open_frames(route, channel=1)), expected[..., 1]
        )


@given(lengths=st.lists(st.integers(2, 4), min_size=2, max_size=3), data=st.data())
def test_any_run_of_a_scans_frames(lengths, data):
    scan = random_frames((*lengths, 3, 5))
    source, frames = gpuflow.open_frames(scan), scan.reshape(-1, 3, 5)
    start = data.draw(st.integers(0, len(frames)))
    cut = slice(start, data.draw(st.integers(start, len(frames))))
    out = np.zeros((2 * len(frames), 2, 10), scan.dtype)[2 * cut.start : 2 * cut.stop : 2, :, ::2]
    source.read((cut, slice(1, 3), slice(0, 5)), out)
    np.testing.assert_array_equal(out, frames[cut, 1:])
    assert list(source.description.scan.values()) == lengths


def test_a_scans_positions_are_not_taken_for_its_pixels():
    scan = random_frames((3, 4, 6, 7))
    for dims in (("y", "x", "ky", "kx"), ("y", "x", "row", "col"), ("y", "x", "a", "b")):
        source = gpuflow.open_frames(xr.DataArray(scan, dims=dims))
        assert (source.shape, source.description.scan) == ((12, 6, 7), {"y": 3, "x": 4})


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 0.25, "add_offset": 100, "_FillValue": -32768},
        {"dtype": "u1", "scale_factor": 8.0, "_FillValue": 255},
        {"dtype": "f4", "_FillValue": -9999.9},
        {"dtype": "f8", "missing_value": 1e30, "_FillValue": None},
    ],
)
def test_a_store_by_path_reads_as_xarray_decodes_it(tmp_path, version, encoding):
    values = np.where(STACK[..., 0] % 7, STACK[..., 0] / 4, np.nan)
    times = np.datetime64("2026-05-01") + np.arange(5) * np.timedelta64(250, "ms")
    coordinates = {"time": times, "y": ("y", np.arange(6) * 0.5, {"units": "\u00b5m"})}
    coordinates["x"] = ("x", np.arange(7) * 0.25, {"units": "\u00b5m"})
    dataset = xr.Dataset({"frames": (("time", "y", "x"), values)}, coordinates)
    dataset.to_zarr(
        tmp_path, zarr_format=version, encoding={"frames": encoding}, consolidated=False
    )
    decoded = xr.open_zarr(tmp_path, consolidated=False)

    by_path, by_object = gpuflow.open_frames(tmp_path), gpuflow.open_frames(decoded)

    np.testing.assert_array_equal(whole(by_path), decoded.frames.values)
    assert by_path.description == by_object.description
    assert by_path.description.pixel_size == PixelSize(5e-7, 2.5e-7, "m")
    assert by_path.description.per_frame["time"][1] == 1777593600.25


def write_ome(path, version, image):
    group = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2)
    group.create_array("0", data=image, chunks=(1, 1, 1, 6, 7))
    units = {"t": "millisecond", "z": "micrometer", "y": "nanometer", "x": "nanometer"}
    level, scales = {"path": "0"}, {"version": version}
    if version == "0.3":
        scales["axes"] = list("tczyx")
    elif version > "0.3":
        scales["axes"] = [{"name": name, "unit": units.get(name)} for name in "tczyx"]
        level["coordinateTransformations"] = [{"type": "scale", "scale": [40, 1, 2, 650, 325]}]
    said = {
        "multiscales": [{**scales, "datasets": [level]}],
        "omero": {"channels": [{"label": "DAPI"}, {"label": "GFP"}][: image.shape[1]]},
    }
    group.attrs.update({"ome": said} if version == "0.5" else said)


@pytest.mark.parametrize("version", ["0.2", "0.3", "0.4", "0.5"])
@pytest.mark.parametrize(("times", "slices"), [(1, 1), (5, 1), (5, 3)])
def test_ome_zarr(tmp_path, version, times, slices):
    image = random_frames((times, 2, slices, 6, 7))
    write_ome(tmp_path, version, image)
    assert gpuflow.open_frames(tmp_path).description.channels == ("DAPI", "GFP")
    for route in (tmp_path, tmp_path / "0", zarr.open_group(tmp_path, mode="r")):
        source = gpuflow.open_frames(route, channel="gfp")
        np.testing.assert_array_equal(whole(source), image[:, 1].reshape(-1, 6, 7))
        said = source.description
        assert said.scan == ({"t": 5, "z": 3} if slices > 1 else {})
        assert said.pixel_size == (PixelSize(650e-9, 325e-9, "m") if version > "0.3" else None)
        if version > "0.3" and times > 1:
            np.testing.assert_allclose(said.per_frame["time"], np.arange(5).repeat(slices) * 0.04)


@pytest.mark.parametrize("channel", [2, -1, "red", True, 0.5])
def test_a_channel_that_is_not_there_is_refused_with_the_choices(channel):
    with pytest.raises(gpuflow.InputError, match="from 0 to 1"):
        gpuflow.open_frames(STACK, channel=channel)


def test_a_mask_over_bytes_hides_no_valid_255():
    frames, mask = np.full((2, 3, 4), 255, "u1"), np.eye(3, 4, dtype=bool)
    array = xr.DataArray(frames, {"pixel_mask": (("row", "col"), mask)}, ("frame", "row", "col"))
    source = gpuflow.open_frames(array)
    np.testing.assert_array_equal(whole(source), np.where([mask] * 2, source.invalid_value, 255))
    assert source.invalid_value > 255


def test_frames_with_a_header_each(tmp_path):
    frames = STACK[..., 0]
    (tmp_path / "run.dat").write_bytes(b"start" + b"".join(b"hdr" + f.tobytes() for f in frames))
    options = {"frame_shape": (6, 7), "dtype": "u2", "offset": 5, "frame_header": 3}
    result = gpuflow.measure_pedestal(
        tmp_path / "run.dat", tmp_path / "out", roi=((1, 4), (2, 5)), **options
    )
    np.testing.assert_allclose(result.pedestal, frames.mean(axis=0)[1:4, 2:5], rtol=1e-6)
