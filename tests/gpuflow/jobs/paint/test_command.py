import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import gpuflow
from gpuflow.cli import main
from tests.gpuflow.jobs.paint.running import save
from tests.gpukernels.paint.drawing import figure, on_white, walk

LINES, TRUTH = on_white(walk(3))


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """A cut on white whose two keys disagree about the eye."""
    folder = tmp_path_factory.mktemp("cut")
    lines = save(folder / "lines", {f"A_{n + 4:04d}.tga": LINES[n] for n in range(3)})
    other = on_white(figure(30, eye=(200, 90, 90, 255))[1])
    keys = save(folder / "keys", {"4.png": TRUTH[0], "6.png": other})
    arguments = ["paint", lines, folder / "out.zarr", "--keys", *keys.iterdir(), "--strict"]
    assert main([*map(str, arguments), "--workers", "0", "--device", "cpu", "--quiet"]) == 0
    return folder / "out.zarr"


@pytest.mark.parametrize(("options", "suffix"), [((), "tga"), (("--format", "png"), "png")])
def test_cels_are_exported_under_their_drawings_names(painted, command, tmp_path, options, suffix):
    assert command("export", painted, tmp_path / "cels", *options)[0] == 0
    names = sorted(path.name for path in (tmp_path / "cels").iterdir())
    assert names == [*(f"A_000{n}.{suffix}" for n in (4, 5, 6)), "doubts.csv"]
    key, between = (np.array(Image.open(tmp_path / "cels" / name)) for name in names[:2])
    np.testing.assert_array_equal(key, TRUTH[0])
    is_blank = between[..., 3] == 0
    np.testing.assert_array_equal(between[~is_blank, :3], TRUTH[1][~is_blank])

    (doubt,) = pd.read_csv(tmp_path / "cels/doubts.csv").itertuples()
    assert (doubt.frame, doubt.file, doubt.reason) == (5, "A_0005.tga", "keys_disagree")
    assert is_blank[doubt.y0 : doubt.y1, doubt.x0 : doubt.x1].sum() == is_blank.sum() == doubt.area


def test_other_formats_are_refused(painted, tmp_path):
    for dest, options in (("cels", {"format": "jpg"}), ("cel.png", {})):
        with pytest.raises(gpuflow.InputError, match="choose"):
            gpuflow.export(painted, tmp_path / dest, **options)
    assert not list(tmp_path.iterdir())


def test_the_contact_sheet_marks_doubtful_regions(painted):
    panels = gpuflow.plot(painted).axes
    assert [axes.get_title() for axes in panels] == ["4: key", "5: 1 doubtful", "6: key"]
    assert [len(axes.patches) for axes in panels] == [0, 1, 0]
    # A blank is shown grey, and a stripe is black and then white.
    stripe = np.uint8([236, 0, 255, 255, 236]).repeat(3).tobytes()
    assert [stripe in axes.images[0].get_array().tobytes() for axes in panels] == [
        False,
        True,
        False,
    ]
    with pytest.raises(gpuflow.InputError, match="no frame 0"):
        gpuflow.plot(painted, frames=[0])


def test_a_changed_key_is_never_ignored(command, tmp_path):
    lines, keys = (save(tmp_path / n, {"1.png": p[0]}) for n, p in (("l", LINES), ("k", TRUTH)))
    arguments = ("paint", lines, tmp_path / "out.zarr", "--keys", keys, "--workers", 0)
    assert command(*arguments)[0] == 0
    save(keys, {"1.png": TRUTH[0] // 2})
    status, _, message = command(*arguments)
    assert (status, "--overwrite" in message) == (2, True)


def test_painting_names_the_extra_that_it_needs(command, monkeypatch, tmp_path):
    (tmp_path / "A1.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    monkeypatch.setitem(sys.modules, "PIL", None)
    status, _, message = command("paint", tmp_path, tmp_path / "out", "--keys", tmp_path)
    assert (status, "gpuflow[images]" in message) == (2, True)
