import numpy as np
import pytest
from PIL import Image

import gpuflow
from gpuflow.jobs.paint.inputs import open_drawings, open_painted
from tests.gpuflow.jobs.paint.running import save

GREY = np.arange(48, dtype=np.uint8).reshape(6, 8)
RGBA = np.dstack([GREY, GREY, GREY, np.full_like(GREY, 255)])


def test_names_give_the_numbers_and_every_kind_of_picture_becomes_rgba(tmp_path):
    pictures = {
        "cut3_A0010.png": GREY,
        "A_0002.tga": RGBA[..., :3],
        "A.0007.tif": RGBA,
        "A0.png": GREY.astype(np.uint16) * 257,
        "A31_v.PNG": RGBA[..., 2:],
    }
    (save(tmp_path, pictures) / "notes.txt").write_text("not a drawing")
    drawings = open_drawings(tmp_path)
    assert [item.number for item in drawings.items] == [0, 2, 7, 10, 31]
    np.testing.assert_array_equal(drawings.fetch(()), [RGBA] * 5)
    assert [item.number for item in open_drawings(tmp_path / "*.png").items] == [0, 10, 31]


def test_a_stack_is_numbered_from_one(tmp_path):
    gpuflow.ingest(np.stack([RGBA] * 3), tmp_path / "stack.zarr", workers=0, quiet=True)
    drawings = open_drawings(tmp_path / "stack.zarr")
    assert [item.number for item in drawings.items] == [1, 2, 3]
    np.testing.assert_array_equal(open_painted({3: GREY}, drawings).items[0].read(), RGBA)


def test_the_scans_are_read_as_their_run_lengths_say(sample_data):
    drawings = open_drawings(sample_data("paint/dwanko/scan_tga"))
    assert drawings.shape == (6, 1100, 1738, 4)
    data = sample_data("paint/dwanko/scan_tga/A_0002.tga").read_bytes()
    at, decoded = 18 + data[0], bytearray()
    while len(decoded) < 1100 * 1738 * 3:
        count, is_run = data[at] % 128 + 1, data[at] >= 128
        stored = 3 if is_run else 3 * count
        decoded += data[at + 1 : at + 1 + stored] * (count if is_run else 1)
        at += 1 + stored
    rows = np.frombuffer(decoded, np.uint8).reshape(1100, 1738, 3)[..., ::-1]
    top_first = rows if data[17] & 32 else rows[::-1]
    np.testing.assert_array_equal(drawings.items[1].read()[..., :3], top_first)


@pytest.mark.parametrize(
    ("lines", "keys", "message"),
    [
        (["A1.png"], [], "no key in .*keys"),
        (["A1.png"], ["A2.png"], r"A2\.png has no drawing numbered 2"),
        (["A1.png", "A01.tga"], ["A1.png"], r"A1\.png and .*A01\.tga both have the number 1"),
        (["A1.png"], ["A1.png", "B1.png"], r"B1\.png both have the number 1"),
        (
            ["A1.png", "small2.png"],
            ["A1.png"],
            r"small2\.png is 8 x 3 pixels but .*A1\.png is 8 x 6",
        ),
        (["A1.png"], ["small1.png"], r"small1\.png is 8 x 3 pixels"),
        (["A1.png", "cover.png"], ["A1.png"], r"cover\.png has no number"),
        (["A1.png", "broken2.png"], ["A1.png"], r"Cannot read .*broken2\.png"),
        (["a/1.png", "b/1.png"], ["a/1.png"], "The cut b has no key"),
        (["a/1.png", "b/1.png"], ["c/1.png"], r"c/1\.png has no drawing .* in a cut named c"),
    ],
)
def test_errors_name_the_file(tmp_path, lines, keys, message):
    (tmp_path / "keys").mkdir()
    for folder, names in (("lines", lines), ("keys", keys)):
        for path in (tmp_path / folder / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(RGBA[:3] if "small" in path.name else RGBA).save(path)
            if "broken" in path.name:
                path.write_bytes(b"not a picture")
    with pytest.raises(gpuflow.GpuflowError, match=message):
        gpuflow.paint_frames(tmp_path / "lines", tmp_path / "out", keys=tmp_path / "keys")
