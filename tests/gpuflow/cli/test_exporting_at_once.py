"""``--export`` takes a job from its file to the user's own format in one command."""

from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import gpuflow

MASKS = np.uint8(np.random.default_rng(0).random((3, 20, 30)) < 0.5)


@pytest.fixture
def label(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("masks.npy", MASKS)
    return lambda *more, out="out.zarr": command("label", "masks.npy", out, "--export", *more)


def test_the_file_has_the_answer_even_in_a_folder_that_the_job_makes(label):
    status, output, _ = label("new/labels.npy", out="new/out.zarr")
    assert (status, output) == (0, "Wrote new/labels.npy\n")
    np.testing.assert_array_equal(np.load("new/labels.npy"), [ndimage.label(m)[0] for m in MASKS])


@pytest.mark.parametrize(
    ("dest", "words"),
    [
        ("mine.csv", "exists; use --overwrite"),
        ("nowhere/a.csv", "does not exist"),
        ("out.zarr/a.csv", "within the result"),
        ("memory://a.csv", "give a local file"),
        ("", "give a local file"),
    ],
)
def test_a_destination_that_cannot_work_is_refused_before_the_job(label, dest, words):
    Path("mine.csv").write_text("mine")
    status, _, message = label(dest)
    assert (status, words in message, Path("out.zarr").exists()) == (2, True, False)
    assert Path("mine.csv").read_text() == "mine"


def test_after_a_refused_format_the_result_is_reused(label):
    status, _, message = label("labels.xyz")
    assert (status, "gpuflow export out.zarr DEST" in message) == (2, True)
    finished = gpuflow.open_result("out.zarr").attrs["finished"]
    assert label("regions.csv", "--quiet") == (0, "", "")
    assert gpuflow.open_result("out.zarr").attrs["finished"] == finished
    assert Path("regions.csv").exists()


def test_overwrite_replaces_an_export_but_never_the_input(label):
    Path("labels.npy").write_text("old")
    assert label("labels.npy", "--overwrite")[0] == 0
    assert np.load("labels.npy").shape == MASKS.shape
    status, _, message = label("masks.npy", "--overwrite")
    assert (status, "is an input" in message) == (2, True)
    np.testing.assert_array_equal(np.load("masks.npy"), MASKS)


def test_nothing_is_exported_from_a_dry_run_or_a_failure(label, command):
    assert label("a.csv", "--dry-run")[0] == 0
    np.save("noise.npy", np.random.default_rng(0).random((3, 64, 64)))
    assert command("align", "noise.npy", "out.zarr", "--export", "a.csv")[0] == 1
    assert not Path("a.csv").exists()
