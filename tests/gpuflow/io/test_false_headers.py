"""Small files whose headers claim gigabytes are refused, by a process that has little memory."""

import io
import json
import struct
import sys
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from tests.gpuflow.helpers import python
from tests.gpuflow.io.raw_sets import write_raw_set

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")

PIXELS = np.arange(64, dtype="u1").reshape(8, 8)
OPEN_EACH = """
import json, resource, sys
import h5py, hdf5plugin, imagecodecs, PIL.Image, psutil, tifffile
from gpuflow.io.readers import open_frames

cap = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
outcomes = {}
for path in sys.argv[1:]:
    try:
        outcomes[path] = f"opened {open_frames(path)}"
    except Exception as error:
        outcomes[path] = f"{type(error).__name__}: {error}"
print(json.dumps(outcomes))
"""


def npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<u2", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


def patch(path, offset, form, *values):
    content = bytearray(path.read_bytes())
    struct.pack_into(form, content, offset, *values)
    path.write_bytes(content)


def npz(path, method):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("frames.npy", npy_header((1, 30000, 30000)))
    patch(path, path.read_bytes().rindex(b"PK\1\2") + 24, "<I", 2**31)


def tiff(path, tags, **options):
    tifffile.imwrite(path, PIXELS, metadata=None, **options)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in tags.items():
            file.pages[0].tags[name].overwrite(value)


def tiff_entry(path, field):
    tiff(path, {}, bigtiff=True)
    with tifffile.TiffFile(path) as file:
        page = file.pages[0]
        offset = page.offset if field == "tags" else page.tags[field].offset + 4
    patch(path, offset, "<Q", 2**40)


def png(path, side):
    Image.fromarray(PIXELS).save(path)
    patch(path, 16, ">II", side, side)
    patch(path, 29, ">I", zlib.crc32(path.read_bytes()[12:29]))


def picture(path, offset, form):
    Image.fromarray(PIXELS).save(path)
    offset += max(0, path.read_bytes().find(b"\xff\xc0"))
    patch(path, offset, form, 9000, 9000)


def hdf5(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", (1, 50000, 50000), "u1", **options)
        if options:
            file["data"].id.write_direct_chunk((0, 0, 0), zlib.compress(b"0"))


def zarr_store(path, shape, chunks):
    zarr.create_array(path, shape=shape, chunks=chunks, dtype="u2")


HUGE = {"ImageWidth": 10**5, "ImageLength": 10**5, "RowsPerStrip": 10**5}
WRITERS = {
    "shape.npy": lambda path: path.write_bytes(npy_header((10**6, 10**6, 10**6))),
    "header.npy": lambda path: path.write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\xff{"),
    "stored.npz": lambda path: npz(path, zipfile.ZIP_STORED),
    "deflated.npz": lambda path: npz(path, zipfile.ZIP_DEFLATED),
    "plain.tif": lambda path: tiff(path, HUGE),
    "deflated.tif": lambda path: tiff(path, HUGE, compression="zlib"),
    "zstd.tif": lambda path: tiff(path, HUGE, compression="zstd"),
    "strip.tif": lambda path: tiff(path, {"StripByteCounts": 2**31}, compression="zlib"),
    "imagej.tif": lambda path: tiff(path, {}, description="ImageJ=1.54\nimages=9000000000\n"),
    "tags.tif": lambda path: tiff_entry(path, "tags"),
    "offsets.tif": lambda path: tiff_entry(path, "StripOffsets"),
    "large.png": lambda path: png(path, 9000),
    "huge.png": lambda path: png(path, 10**6),
    "large.bmp": lambda path: picture(path, 18, "<II"),
    "large.tga": lambda path: picture(path, 12, "<HH"),
    "large.jpg": lambda path: picture(path, 5, ">HH"),
    "empty.h5": hdf5,
    "deflated.h5": lambda path: hdf5(path, chunks=(1, 50000, 50000), compression="gzip"),
    "chunk.zarr": lambda path: zarr_store(path, (1, 8, 8), (10**4, 10**4, 10**4)),
    "shape.zarr": lambda path: zarr_store(path, (10**18, 8, 8), (1, 8, 8)),
    "run_master_0.json": lambda path: write_raw_set(
        path.parent, PIXELS[None], entries={"Pixels": {"x": 4096, "y": 4096}, "Image Size": 2**25}
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    for name, write in WRITERS.items():
        write(folder / name)
    finished = python("-c", OPEN_EACH, *WRITERS, cwd=folder)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


@pytest.mark.parametrize("name", WRITERS)
def test_it_is_refused_on_opening(outcomes, name):
    assert outcomes[name].startswith(("InputError", "DamagedDataError")), outcomes[name]
    assert name in outcomes[name]
