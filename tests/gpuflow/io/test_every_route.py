"""One run in every format, written by other libraries or byte by byte, and read by every route."""

import shutil

import fabio
import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from PIL import Image

import gpuflow
from gpuflow.io.description import PixelSize
from tests.gpuflow.io.detector_files import edf_frame, mib_bytes
from tests.gpuflow.io.raw_sets import write_raw_set
from tests.gpuflow.io.test_servers import Ranged, serve  # noqa: F401

FRAMES = np.random.default_rng(5).integers(1, 4000, (12, 16, 256), "u2")
TIMES = 0.002 * np.arange(12)
SIZE, EXPOSURE = PixelSize(55e-6, 55e-6, "m"), 0.001
HERE = {"workers": 0, "device": "cpu", "quiet": True}
PART = slice(0, 6), slice(6, 12)


def labelled(frames, times):
    lengths = {"y": frames.shape[1], "x": frames.shape[2]}
    coordinates = {dim: (dim, 55.0 * np.arange(n), {"units": "um"}) for dim, n in lengths.items()}
    coordinates["time"] = ("time", 1000 * times, {"units": "ms"})
    return xr.DataArray(frames, coordinates, ("time", "y", "x"), attrs={"exposure_s": EXPOSURE})


def xarray_zarr(path, frames, times):
    labelled(frames, times).to_dataset(name="frames").to_zarr(path, zarr_format=2)


def ome_zarr(path, frames, _):
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.create_array("0", data=frames)
    units = {"t": "millisecond", "y": "micrometer", "x": "micrometer"}
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [2, 55, 55]}]}
    axes = [{"name": name, "unit": unit} for name, unit in units.items()]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [level]}]
    zarr.consolidate_metadata(path)


def nexus(path, frames, times):
    with h5py.File(path, "w") as file:
        data, detector = map(file.create_group, ("entry/data", "entry/instrument/detector"))
        for group in (file["entry"], file["entry/instrument"], data, detector):
            group.attrs["NX_class"] = "NX" + group.name.rpartition("/")[2]
        data.attrs.update(signal="data", axes=["time", ".", "."])
        data.create_dataset("data", data=frames, chunks=(1, *frames.shape[1:]), compression="gzip")
        data.create_dataset("time", data=times).attrs["units"] = "s"
        detector["data"] = data["data"]
        detector.create_dataset("count_time", data=1.0).attrs["units"] = "ms"
        for name in ("x_pixel_size", "y_pixel_size"):
            detector.create_dataset(name, data=np.float32(0.055)).attrs["units"] = "mm"


def ome_tiff(path, frames, times):
    planes = {"DeltaT": times.tolist(), "ExposureTime": [EXPOSURE] * len(times)}
    header = {"axes": "TYX", "PhysicalSizeX": 55, "PhysicalSizeY": 55, "Plane": planes}
    tifffile.imwrite(path, frames, ome=True, metadata=header, compression="zlib")


def imagej(path, frames, _):
    header = {"axes": "TYX", "unit": "um", "finterval": 0.002}
    tifffile.imwrite(path, frames, imagej=True, resolution=(1 / 55, 1 / 55), metadata=header)


def edf(path, frames, times):
    header = {"PSize_1": 55e-6, "PSize_2": 55e-6, "count_time": EXPOSURE}
    pairs = zip(frames, times, strict=True)
    path.write_bytes(b"".join(edf_frame(f, time_of_frame=t, **header) for f, t in pairs))


def mib(path, _, times):
    whole = mib_bytes(FRAMES)
    first, step = round(times[0] / 0.002), len(whole) // len(FRAMES)
    path.write_bytes(whole[first * step : (first + len(times)) * step])


def cbf(path, frames, times):
    text = (
        f"# Detector: PILATUS 100K\r\n# 2021-03-04T05:06:{times[0]:06.3f}\r\n"
        f"# Pixel_size 55e-6 m x 55e-6 m\r\n# Exposure_time {EXPOSURE} s\r\n"
    )
    header = {"_array_data.header_convention": "PILATUS_1.2", "_array_data.header_contents": text}
    fabio.cbfimage.CbfImage(frames[0].astype("i4"), header).write(str(path))


def smv(path, frames, _):
    header = (
        "{\nHEADER_BYTES=512;\nBYTE_ORDER=big_endian;\nTYPE=unsigned_short;\nPIXEL_SIZE=0.055;\n"
        f"TIME={EXPOSURE};\nSIZE1={frames.shape[2]};\nSIZE2={frames.shape[1]};\n}}"
    )
    path.write_bytes(header.ljust(512).encode() + frames.astype(">u2").tobytes())


def bruker(path, frames, _):
    fabio.bruker100image.Bruker100Image(frames[0].astype("i4"), {"CUMULAT": "0.001"}).write(path)


def mar345(path, frames, _):
    image = fabio.mar345image.Mar345Image(frames[0].astype("u4"))
    image.header.update(PIXEL_LENGTH=55, PIXEL_HEIGHT=55)
    image.byteorder = "<"
    image.write(str(path))


def raw_set(path, frames, times):
    name, entries = path.name.removesuffix("_master_0.json"), {"Exptime": "1ms"}
    write_raw_set(path.parent, frames, name=name, entries=entries, timestamps=np.rint(times * 1e7))


# By the end of a file's name: its writer, and which of size, exposure and times it holds.
STACKS = {
    ".zarr": (xarray_zarr, "set"),
    ".ome.zarr": (ome_zarr, "st"),
    ".nxs": (nexus, "set"),
    ".ome.tif": (ome_tiff, "set"),
    ".tif": (imagej, "st"),
    ".edf": (edf, "set"),
    ".mib": (mib, "set"),
    ".mrcs": (lambda path, frames, _: mrcfile.write(path, frames, voxel_size=55e4), "s"),
    ".npy": (lambda path, frames, _: np.save(path, frames.astype(">u2")), ""),
    ".npz": (lambda path, frames, _: np.savez_compressed(path, frames=frames), ""),
    "_master_0.json": (raw_set, "et"),
}
FRAME_FILES = {
    ".cbf": (cbf, "set"),
    ".img": (smv, "se"),
    ".sfrm": (bruker, "e"),
    ".mar2300": (mar345, "s"),
    ".png": (lambda path, frames, _: Image.fromarray(frames[0]).save(path), ""),
}
# These cannot be joined, or each piece of theirs would count its times from 0.
ONLY_WHOLE = (".zarr", ".ome.zarr", ".npz", ".tif", "_master_0.json")


def written(folder, ending, parts):
    folder.mkdir()
    paths = [folder / f"run{number}{ending}" for number in range(len(parts))]
    for path, part in zip(paths, parts, strict=True):
        (STACKS | FRAME_FILES)[ending][0](path, FRAMES[part], TIMES[part])
    return paths


def routes(folder, url, ending):
    """Each way to give the run, by name."""
    if ending in STACKS:
        (path,) = written(folder / "whole", ending, [slice(None)])
        yield from {"path": path, "list of one": [path], "URL": f"{url}/whole/{path.name}"}.items()
        yield "file URL", path.as_uri()
        if path.is_file() and not ending.endswith((".json", ".npz")):
            yield "its folder", path.parent
            yield "no suffix", shutil.copy(path, folder / "bare")
    if ending not in ONLY_WHOLE:
        parts = PART if ending in STACKS else [slice(n, n + 1) for n in range(len(FRAMES))]
        paths = written(folder / "parts", ending, parts)
        yield "pattern", f"{folder}/parts/run*"
        yield "list", paths
        yield "URLs", [f"{url}/parts/{path.name}" for path in paths]
        if ending != ".nxs":
            yield from {"folder": folder / "parts", "folder's URL": f"{url}/parts/"}.items()
    if ending == ".zarr":
        yield "Dataset", xr.open_zarr(path)
        yield "DataArray", xr.open_zarr(path).frames.transpose("y", "x", "time")
        yield "in memory", labelled(FRAMES, TIMES)
        yield "Zarr group", zarr.open_group(path, mode="r")


def passed_on(source, folder):
    copy = gpuflow.ingest(source, folder / "copy.zarr", **HERE)
    yield from {"ingested": folder / "copy.zarr", "result": copy, "frames": copy.frames}.items()
    for name in ("copy.h5", "copy.tif"):
        gpuflow.export(copy, folder / name)
        yield name, folder / name


@pytest.mark.parametrize("ending", STACKS | FRAME_FILES)
def test_samples_and_description_are_the_same(ending, tmp_path, serve):  # noqa: F811
    given = dict(routes(tmp_path, serve(Ranged), ending))
    given |= passed_on(next(iter(given.values())), tmp_path)
    opened = {route: gpuflow.open_frames(source) for route, source in given.items()}
    said = next(iter(opened.values())).description
    for route, source in opened.items():
        np.testing.assert_array_equal(source.fetch(()), FRAMES, route)
        assert source.description.summary() == said.summary(), route
        assert not source.warnings, route

    holds = (STACKS | FRAME_FILES)[ending][1]
    implied = PixelSize(75e-6, 75e-6, "m") if said.facts.get("detector") == "JUNGFRAU" else None
    assert said.pixel_size == (SIZE if "s" in holds else implied)
    assert said.exposure == (EXPOSURE if "e" in holds else None)
    if "t" in holds:
        times = said.per_frame["time"]
        np.testing.assert_allclose(times - times[0], TIMES, atol=1e-6)
    assert (said.scan, said.channels, said.is_packed) == ({}, (), False)
