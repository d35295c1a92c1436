"""The painter's loop: look at the doubts, correct a region, and run again."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import gpuflow
from gpuflow import GpuflowWarning, InputError
from gpuflow.jobs.paint import handing, reading
from gpuflow.simulate import cartoon
from tests.gpuflow.helpers import flip_a_bit
from tests.gpuflow.jobs.paint.running import paint, save
from tests.gpukernels.paint.drawing import COAT, EYE, SKIN, figure, walk

LINES, CELS = walk(6)
GOLD = (230, 180, 20, 255)
GOLD_EYED = walk(6, eye=GOLD)[1]
KEY = {1: CELS[0]}


def eye_of(number):
    """x and y."""
    return (
        np.argwhere((CELS[number - 1] == EYE).all(axis=-1)).mean(axis=0).astype(int)[::-1].tolist()
    )


def dabbed(number, colour, picture=None):
    x, y = eye_of(number)
    picture = (LINES[number - 1] if picture is None else picture).copy()
    picture[y - 1 : y + 2, x - 1 : x + 2] = colour
    return picture


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("first") / "out"
    paint(LINES, out, KEY)
    return out


@pytest.fixture
def out(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "out")


def test_a_correction_fixes_its_region_alone_and_spreads_like_a_key(out, tmp_path, monkeypatch):
    corrections = [(4, *eye_of(4), GOLD)]
    afresh = paint(LINES, tmp_path / "afresh", KEY, corrections=corrections)
    np.testing.assert_array_equal(afresh.painted[3:], GOLD_EYED[3:])
    is_eye = (CELS == EYE).all(axis=-1)
    np.testing.assert_array_equal(afresh.painted.values[~is_eye], CELS[~is_eye])
    assert not afresh.doubtful[3].any()
    assert afresh.doubtful.values[1][is_eye[1]].all()  # between the key and the correction

    monkeypatch.setattr(reading, "cut_into_regions", None)
    monkeypatch.setattr(handing, "pair_up", None)
    again = paint(LINES, out, KEY, corrections=corrections, overwrite=True)
    assert again.equals(afresh)
    summary = again.attrs["summary"]
    assert (summary["drawings_reused"], summary["pairs_reused"]) == (6, again.sizes["pair"])


def test_only_what_a_redrawn_drawing_or_damage_has_spoilt_is_found_again(out, tmp_path):
    lines = LINES.copy()
    lines[5] = figure(70, 20)[0]
    flip_a_bit(out / "regions/c/1/0/0")
    (out / "candidates/c/0/0/0/0/0").unlink()
    again = paint(lines, out, KEY, overwrite=True)
    assert again.attrs["summary"]["drawings_reused"] == 4
    assert again.equals(paint(lines, tmp_path / "afresh", KEY))


@pytest.mark.parametrize("on", ["lines", "nothing", "white"])
def test_a_dab_is_a_correction(out, on):
    ground = {
        "lines": None,
        "nothing": np.zeros_like(LINES[0]),
        "white": np.full_like(LINES[0], 255),
    }
    result = paint(LINES, out, KEY, corrections={4: dabbed(4, GOLD, ground[on])}, overwrite=True)
    assert result.attrs["summary"]["corrected_regions"] == 1
    np.testing.assert_array_equal(result.painted[3], GOLD_EYED[3])


def test_a_dab_that_strays_over_a_line_counts_for_its_own_region(out):
    dab, (x, y) = LINES[3].copy(), eye_of(4)
    dab[y - 2 : y + 2, x - 4 : x + 11] = GOLD
    result = paint(LINES, out, KEY, corrections={4: dab}, overwrite=True)
    np.testing.assert_array_equal(result.painted[3], GOLD_EYED[3])


def test_an_unfinished_key_blanks_nothing(out):
    head = np.where((CELS[3] == SKIN).all(axis=-1)[..., None], CELS[3], dabbed(4, GOLD))
    with pytest.warns(GpuflowWarning, match="unfinished"):
        result = paint(LINES, out, KEY | {4: head}, overwrite=True)
    np.testing.assert_array_equal(result.painted[3:], GOLD_EYED[3:])
    assert result.is_key.values.tolist() == [True, *[False] * 5]


def test_a_key_with_a_large_region_left_out_is_named(out):
    key = np.where((CELS[3] == SKIN).all(axis=-1)[..., None], LINES[3], CELS[3])
    with pytest.warns(GpuflowWarning, match="unpainted regions stay clear"):
        paint(LINES, out, KEY | {4: key}, overwrite=True)


@pytest.mark.parametrize(
    "text",
    [
        "drawing,x,y,colour\n4,{x},{y},#E6B414\n",
        "4 {x} {y} #e6b414ff\n",
        "Fixes\r\n\r\nColor;Y;X;Frame;note\r\n#e6b414;{y},0;{x},5;4,0;eye, left\r\n;1;1;2;\r\n",
        "file\tx\ty\tcolour\nA0004.png\t{x}\t{y}\tclear\nA0004.png\t{x}\t{y}\t#e6b414\n",
    ],
)
@pytest.mark.filterwarnings("ignore:The correction at")
def test_a_table_as_people_save_it(out, tmp_path, text):
    x, y = eye_of(4)
    (tmp_path / "fix.csv").write_text(text.format(x=x, y=y), "utf-16")
    result = paint(LINES, out, KEY, corrections=tmp_path / "fix.csv", overwrite=True)
    np.testing.assert_array_equal(result.painted[3], GOLD_EYED[3])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("9,5,5,#ffffff", "line 2, names the drawing '9'"),
        ("2,160,5,#ffffff", "outside its drawing of 160 x 120"),
        ("2,5,-5,#ffffff", "x and y in pixels"),
        ("2,1.005,5,#ffffff", "thousands or a fraction"),
        ("2,5,5,", "No row of .*fix.csv has a colour"),
        ("2,5,5,gold", "the colour 'gold'.*--palette"),
        ("1,5,5,#ffffff", "is a key"),
    ],
)
def test_a_wrong_row_is_named_and_loses_nothing(out, tmp_path, row, message):
    (tmp_path / "fix.csv").write_text(f"drawing,x,y,colour\n{row}\n")
    with pytest.raises(InputError, match=message):
        paint(LINES, out, KEY, corrections=tmp_path / "fix.csv", overwrite=True)
    np.testing.assert_array_equal(gpuflow.open_result(out).painted, CELS)


def test_two_colours_for_one_region_are_named(out):
    rows = [(4, *eye_of(4), colour) for colour in (COAT, GOLD)]
    with pytest.warns(GpuflowWarning, match="replaces another"):
        result = paint(LINES, out, KEY, corrections=rows, overwrite=True)
    np.testing.assert_array_equal(result.painted[3], GOLD_EYED[3])


def test_the_doubts_once_filled_in_are_corrections(tmp_path, command):
    lines, cels = cartoon(4, (200, 240), seed=3)
    folder = save(tmp_path / "lines", {f"A{n}.png": each for n, each in enumerate(lines, 1)})
    key = save(tmp_path, {"A1.png": cels[0]}) / "A1.png"
    run = ("paint", folder, tmp_path / "out", "--keys", key, "--confidence", 0.999, "--workers", 0)
    said = command(*run)[2]
    assert command("export", tmp_path / "out", tmp_path / "doubts.csv")[0] == 0
    doubts, result = pd.read_csv(tmp_path / "doubts.csv"), gpuflow.open_result(tmp_path / "out")
    importance = (result.doubt_area * (1 - result.doubt_confidence)).values
    assert len(doubts) > 5
    assert (np.diff(importance) <= 1e-3).all()
    assert (doubts.guess != doubts.second).all()
    assert result.doubtful.values[doubts.frame - 1, doubts.y, doubts.x].all()
    assert (
        f"best next key is {doubts.assign(i=importance).groupby('file').i.sum().idxmax()}" in said
    )

    true = cels[doubts.frame - 1, doubts.y, doubts.x]
    doubts["colour"] = [f"#{colour.tobytes().hex()}" for colour in true]
    doubts.to_csv(tmp_path / "fixes.csv")
    assert command(*run, "--corrections", tmp_path / "fixes.csv")[0] == 2
    assert command(*run, "--corrections", tmp_path / "fixes.csv", "--overwrite")[0] == 0
    after = gpuflow.open_result(tmp_path / "out").compute()
    found = after.painted.values[doubts.frame - 1, doubts.y, doubts.x]
    np.testing.assert_array_equal(found * (true[:, 3:] > 0), true * (true[:, 3:] > 0))
    assert not after.doubtful.values[doubts.frame - 1, doubts.y, doubts.x].any()
    assert command("export", tmp_path / "out", tmp_path / "fixes.csv", "--overwrite")[0] == 2


def test_a_list_that_was_filled_in_where_it_lies_outlives_every_export(out, tmp_path, command):
    folder, (x, y) = tmp_path / "cels", eye_of(4)
    export = ("export", out, folder, "--overwrite")
    for _ in range(2):
        assert command(*export)[0] == 0
    assert [path.name for path in folder.glob("*.csv")] == ["doubts.csv"]
    header = pd.read_csv(edited := folder / "doubts.csv").columns
    row = {"file": "4.png", "x": x, "y": y, "colour": "#e6b414"}
    pd.DataFrame([row], columns=header).to_csv(edited, index=False)
    text = edited.read_text()

    for is_repainted in (False, True):
        if is_repainted:
            paint(LINES, out, KEY, corrections=edited, overwrite=True)
        status, said, _ = command(*export)
        assert (status, "the new doubts are in doubts-2.csv" in said) == (0, True)
        assert edited.read_text() == text
        assert len(pd.read_csv(folder / "doubts-2.csv")) == gpuflow.open_result(out).sizes["doubt"]
    with Image.open(sorted(folder.glob("*.png"))[3]) as cel:
        assert cel.convert("RGBA").getpixel((x, y)) == GOLD
