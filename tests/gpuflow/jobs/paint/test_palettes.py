"""Palettes, model sheets, and the exports that use their names."""

import io
import zipfile
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

import gpuflow
from gpuflow import GpuflowWarning, InputError
from gpuflow.jobs.paint.palette import code, read_palette
from tests.gpuflow.jobs.paint.running import paint, save
from tests.gpukernels.paint.drawing import COAT, EYE, RED, SHADE, SKIN, on_white, walk

LINES, CELS = walk(3)
DAY = {"Skin": SKIN, "=coat, <lit>": COAT, "../shade": SHADE, "Œil": EYE}
NIGHT_COAT, NIGHT_EYE = (10, 40, 60, 255), (200, 200, 40, 255)


def write_palette(path, colours):
    rows = (f"{r:3} {g:3} {b:3}\t{name}" for name, (r, g, b, _) in colours.items())
    path.write_text("\n".join(["GIMP Palette", "Name: test", "Columns: 4", "#", *rows]), "utf-8")
    return path


def model_sheet(cel):
    """The figure at another size and place, with lettering, swatches and lines that lead to it."""
    sheet = Image.new("RGB", (400, 300), "white")
    sheet.paste(
        Image.fromarray(on_white(cel)).resize((320, 240), Image.Resampling.NEAREST), (90, 40)
    )
    pen = ImageDraw.Draw(sheet)
    for number, (name, colour) in enumerate(DAY.items()):
        pen.text((8, 4 + 60 * number), name, "black")
        pen.rectangle((10, 18 + 60 * number, 40, 48 + 60 * number), colour, RED, 2)
    pen.line((40, 95, 140, 190), RED, 2)
    return np.array(sheet)


def read(path):
    return np.array(Image.open(path))


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """From a key whose colours are a little off, and with doubts about everything."""
    folder = tmp_path_factory.mktemp("cut")
    key = CELS[0] - (CELS[0] == COAT).all(axis=-1)[..., None] * np.uint8([3, 0, 5, 0])
    paint(
        LINES,
        folder / "out",
        {1: key},
        palette=write_palette(folder / "day.gpl", DAY),
        confidence=1,
    )
    return gpuflow.open_result(folder / "out")


@pytest.mark.parametrize(
    "text",
    [
        "name,colour\nskin,#f0c8a0\neye,#5A5AC8FF\n",
        "skin;#f0c8a0\r\neye;#5a5ac8\r\n",
        "Day colours\n\nid\tB\tG\tR\tName\n1\t160\t200\t240\tskin\n2\t200\t90\t90\teye\n",
        '240,200,160,"skin"\n90,90,200,"eye"\n',
        "Hex,Part\nF0C8A0,skin\n5A5AC8,eye\n",
        "GIMP Palette\n#\n240 200 160 skin\n 90  90 200\teye\n",
    ],
)
def test_palettes_as_people_save_them(tmp_path, text):
    (tmp_path / "colours.csv").write_text(text, "utf-8-sig")
    palette = read_palette(tmp_path / "colours.csv")
    assert palette.names == ("skin", "eye")
    assert list(map(code, palette.colours)) == ["#f0c8a0ff", "#5a5ac8ff"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"name,colour\nskin,#f0c8a0\neye,blue\n", "no colour on line 3"),
        ("a.csv", b"skin,#f0c8a0\nSkin,#f0c8a1\n", "two colours named"),
        ("a.csv", b"1,skin,240,200,160\n", "has 0 colours"),
        ("a.gpl", b"GIMP Palette\n300 0 0 red\n", "no colour on line 2"),
        ("a.aco", b"\0\1\0\2\xff\xfe\0", "not a text file"),
        ("a.png", b"\x89PNG\r\n\x1a\n", "a.png"),
    ],
)
def test_a_palette_that_cannot_be_read_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(gpuflow.GpuflowError, match=message) as refusal:
        paint(LINES, tmp_path / "out", {1: CELS[0]}, palette=tmp_path / name)
    assert name in str(refusal.value)


def test_keys_snap_to_the_palette_and_doubts_use_its_names(result, tmp_path):
    np.testing.assert_array_equal(result.painted, CELS)
    (table,) = gpuflow.export(result, tmp_path / "doubts.csv")
    assert set(pd.read_csv(table).guess) - {"clear"} == {"Skin", "'=coat, <lit>", "../shade", "Œil"}


def test_a_colour_outside_the_palette_is_named_and_corrections_use_its_names(tmp_path):
    palette = write_palette(tmp_path / "day.gpl", {n: DAY[n] for n in list(DAY)[:3]})
    with pytest.warns(GpuflowWarning, match=r"palette lacks \(#5a5ac8ff\)"):
        found = paint(
            LINES,
            tmp_path / "out",
            {1: CELS[0]},
            palette=palette,
            corrections=[(3, 53, 33, "skin")],
        )
    assert tuple(CELS[2, 33, 53]) == EYE
    assert tuple(found.painted.values[2, 33, 53]) == SKIN


def test_a_second_palette_recolours_the_cut(result, tmp_path, command):
    night = write_palette(tmp_path / "night.gpl", {"œil": NIGHT_EYE, "=coat, <lit>": NIGHT_COAT})
    status, _, said = command(
        "export", result.encoding["source"], tmp_path / "cels", "--palette", night
    )
    assert (status, "lacks Skin, ../shade" in said) == (0, True)
    for number, cel in enumerate(walk(3, coat=NIGHT_COAT, eye=NIGHT_EYE)[1], 1):
        np.testing.assert_array_equal(read(tmp_path / f"cels/000{number}.png"), cel)
    with pytest.raises(InputError, match="shares no name"):
        gpuflow.export(result, tmp_path / "other", palette=write_palette(night, {"sky": EYE}))


def test_layers_add_up_to_the_cels(result, tmp_path):
    gpuflow.export(result, tmp_path / "layers", format="layers")
    for number in (1, 2):
        layers = [
            Image.open(tmp_path / f"layers/{name}/000{number}.png") for name in ("paint", "lines")
        ]
        np.testing.assert_array_equal(
            on_white(np.array(Image.alpha_composite(*layers))), on_white(CELS[number - 1])
        )
        paints, lines = map(np.array, layers)
        assert set(map(tuple, paints[paints[..., 3] > 0])) == set(DAY.values())
        assert (paints[..., 3] > 0)[lines[..., 3] > 0].mean() > 0.5
        folders = sorted((tmp_path / "layers/mattes").iterdir())
        assert [each.name for each in folders] == ["01_Skin", "02_coat_lit", "03_shade", "04_Œil"]
        for folder, colour in zip(folders, DAY.values(), strict=True):
            np.testing.assert_array_equal(
                read(folder / f"000{number}.png") == 255, (paints == colour).all(axis=-1)
            )


def test_an_openraster_file_follows_its_specification(result, tmp_path):
    gpuflow.export(result, tmp_path / "cels", format="ora")
    assert (tmp_path / "cels/0002.ora").read_bytes()[30:54] == b"mimetypeimage/openraster"
    with zipfile.ZipFile(tmp_path / "cels/0002.ora") as archive:
        image = ElementTree.fromstring(archive.read("stack.xml"))
        stacked = Image.new("RGBA", (int(image.get("w")), int(image.get("h"))))
        for layer in reversed(list(image.iter("layer"))):
            pixels = Image.open(io.BytesIO(archive.read(layer.get("src"))))
            stacked.alpha_composite(pixels, (int(layer.get("x")), int(layer.get("y"))))
        assert [layer.get("name") for layer in image.iter("layer")] == ["lines", *DAY]
        np.testing.assert_array_equal(on_white(np.array(stacked)), on_white(CELS[1]))
        np.testing.assert_array_equal(read(archive.open("mergedimage.png")), CELS[1])
        assert max(read(archive.open("Thumbnails/thumbnail.png")).shape) <= 256


def test_a_model_sheet_paints_cuts_that_have_no_key(tmp_path):
    sheet = save(tmp_path, {"sheet.png": model_sheet(CELS[0])}) / "sheet.png"
    assert list(map(code, read_palette(sheet).colours)) == [
        f"#{bytes(c).hex()}" for c in (SKIN, COAT, EYE, SHADE)
    ]
    for cut, lines in {"a": LINES[:2], "b": on_white(LINES[1:])}.items():
        save(tmp_path / "lines" / cut, {f"{n}.png": each for n, each in enumerate(lines)})
    found = paint(tmp_path / "lines", tmp_path / "out", None, model_sheet=sheet, palette=sheet)
    is_off = (on_white(found.painted.values) != on_white(CELS[[0, 1, 1, 2]])).any(axis=-1)
    assert not is_off[~(LINES[[0, 1, 1, 2]] == RED).all(axis=-1)].any()
    assert found.painted.values[:, 0, 0, 3].tolist() == [0, 0, 255, 255]


def test_something_must_show_the_colours(tmp_path):
    with pytest.raises(InputError, match="--keys, or a --model-sheet"):
        paint(LINES, tmp_path / "out", None)
    blank = save(tmp_path, {"blank.png": np.full((40, 40, 3), 255, "u1")}) / "blank.png"
    with pytest.raises(InputError, match=r"blank\.png is no model sheet"):
        paint(LINES, tmp_path / "out", None, model_sheet=blank)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
def test_in_betweens_have_letters_and_cels_keep_their_resolution(tmp_path, suffix):
    (tmp_path / "lines").mkdir()
    for name, drawing in zip(("A.2", "A.2a", "A.10"), on_white(LINES), strict=True):
        Image.fromarray(drawing).save(tmp_path / f"lines/{name}.{suffix}", dpi=(150, 300))
    keys = save(tmp_path / "keys", {"2A.png": on_white(CELS[1])})
    found = paint(tmp_path / "lines", tmp_path / "out", keys)
    assert (found.frame.values.tolist(), found.is_key.values.argmax()) == ([2, 2, 10], 1)
    gpuflow.export(found, tmp_path / "cels")
    with Image.open(tmp_path / "cels/A.10.png") as cel:
        np.testing.assert_array_equal(cel, on_white(CELS[2]))
        assert cel.info["dpi"] == pytest.approx((150, 300), abs=0.1)


def test_one_drawing_is_shown_in_full_with_its_gaps_and_numbered_doubts(tmp_path):
    lines = LINES.copy()
    lines[1, 80:83, 21:23] = 0
    found = paint(lines, tmp_path / "out", {1: CELS[0]}, confidence=1)
    (axes,) = gpuflow.plot(found, frames=[2]).axes
    numbers = {int(text.get_text()) for text in axes.texts}
    assert numbers == set(1 + np.flatnonzero(found.doubt_frame == 2)) != set()
    assert np.abs(axes.lines[0].get_xydata() - (22, 81.5)).max() < 4
    assert axes.get_window_extent().width >= axes.images[0].get_array().shape[1]
