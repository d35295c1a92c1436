"""TIFF stacks."""

import os
import struct
import sys

import fsspec
import numpy as np
import pytest
import tifffile

from gpuflow.errors import DamagedDataError, InputError, MissingExtraError
from gpuflow.io.readers import open_frames
from tests.gpuflow.io.test_read_arrays import assert_holds, noise, read


def page_by_page(path, frames, **options):
    for frame in frames:
        tifffile.imwrite(path, frame, append=True, **options)


def with_pillow(path, frames, **options):
    from PIL import Image

    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, **options)


STACKS = {
    "plain": (tifffile.imwrite, {}),
    "no metadata": (tifffile.imwrite, {"metadata": None}),
    "BigTIFF": (tifffile.imwrite, {"bigtiff": True, "byteorder": ">", "compression": "zlib"}),
    "one description": (tifffile.imwrite, {"truncate": True}),
    "ImageJ": (tifffile.imwrite, {"imagej": True}),
    "large ImageJ": (tifffile.imwrite, {"imagej": True, "truncate": True, "byteorder": ">"}),
    "OME": (tifffile.imwrite, {"ome": True}),
    "LZW strips": (tifffile.imwrite, {"compression": "lzw", "predictor": True, "rowsperstrip": 2}),
    "tiles": (tifffile.imwrite, {"compression": "zstd", "tile": (16, 16)}),
    "page by page": (page_by_page, {}),
    "Pillow": (with_pillow, {}),
    "libtiff": (with_pillow, {"compression": "tiff_lzw", "strip_size": 20}),
}


@pytest.mark.parametrize("kind", STACKS)
def test_stacks_whole_and_cut(tmp_path, kind):
    write, options = STACKS[kind]
    frames, path = noise((5, 6, 7)), tmp_path / "a.TIF"
    write(path, frames, **options)
    assert_holds(open_frames(path), frames)

    # A cut that takes only padding or metadata may pass, but never with other frames.
    size, refused = path.stat().st_size, 0
    cuts = [*range(size - 1, size - 30, -4), *range(size - 30, 0, -size // 25)]
    for cut in cuts:
        os.truncate(path, cut)
        try:
            np.testing.assert_array_equal(read(open_frames(path)), frames)
        except DamagedDataError:
            refused += 1
    assert refused >= sum(cut < frames.nbytes for cut in cuts) > 0


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("kind", ["contig", "separate", "imagej", "ome"])
def test_colour(tmp_path, kind, count):
    frames = noise((count, 6, 7, 3), "u1")
    stored = np.moveaxis(frames, 3, 1) if kind == "separate" else frames
    options = {kind: True} if kind in ("imagej", "ome") else {"planarconfig": kind}
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **options)
    assert_holds(open_frames(tmp_path / "a.tif"), frames)


def test_grey_planes_of_one_page_are_frames(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise(), photometric="minisblack", planarconfig="separate")
    assert_holds(open_frames(tmp_path / "a.tif"), noise())


def test_a_palette_gives_colours_except_from_imagej(tmp_path):
    indices, colours = noise(dtype="u1"), noise((256, 3), "u1")
    colormap = colours.T.astype("u2") * 257
    tifffile.imwrite(tmp_path / "a.tif", indices, colormap=colormap)
    assert_holds(open_frames(tmp_path / "a.tif"), colours[indices])
    tifffile.imwrite(tmp_path / "a.tif", indices, colormap=colormap, imagej=True)
    assert_holds(open_frames(tmp_path / "a.tif"), indices)


@pytest.mark.parametrize("options", [{}, {"bigtiff": True, "byteorder": ">"}])
def test_thumbnails_are_skipped(tmp_path, options):
    with tifffile.TiffWriter(tmp_path / "a.tif", **options) as tiff:
        for frame in noise(dtype="f4"):
            tiff.write(frame[::2, ::2], subfiletype=1)
            tiff.write(frame)
    assert_holds(open_frames(tmp_path / "a.tif"), noise(dtype="f4"))


@pytest.mark.parametrize("odd", [np.zeros((9, 12), "u2"), np.zeros((9, 11), "i2")])
def test_a_page_unlike_the_others(tmp_path, odd):
    page_by_page(tmp_path / "a.tif", [noise()[0], odd, noise()[0]])
    with pytest.raises(InputError, match=r"Page 2 of .*a\.tif"):
        read(open_frames(tmp_path / "a.tif"))


@pytest.mark.parametrize(("link", "message"), [(0, "only 2 of its pages"), (8, "in a circle")])
def test_a_broken_chain_of_pages(tmp_path, link, message):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, noise(), compression="zlib")
    with tifffile.TiffFile(path) as tiff:
        place = tiff.pages[1].offset + 2 + 12 * len(tiff.pages[1].tags)
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, place, link)
    path.write_bytes(data)
    with pytest.raises(DamagedDataError, match=message):
        open_frames(path)


def test_a_url_without_a_suffix(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise(), compression="zlib")
    fsspec.filesystem("memory").put_file(tmp_path / "a.tif", f"/{tmp_path.name}/a")
    assert_holds(open_frames(f"memory://{tmp_path.name}/a"), noise())


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", noise())
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(MissingExtraError, match=r"gpuflow\[tiff\]"):
        open_frames(tmp_path / "a.tif")
