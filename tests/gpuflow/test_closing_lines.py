"""Every workflow that judges or finds things ends by counting them."""

import numpy as np
import pytest

import gpuflow
from tests.gpuflow.cases import all_cases, with_output


def count(array, value=0):
    return f"{np.count_nonzero(array.values == value):,}"


LINES = {
    "fit-peaks": lambda result: f"Pixels: {count(result.bad_pixels)} good",
    "fit-scurves": lambda result: f"Pixels: {count(result.bad_pixels)} good",
    "calibrate": lambda result: f": {count(result.status)} sound",
    "clusters": lambda result: f"Frames: {count(result.status)} sound",
    "track-pose": lambda result: f"Frames: {count(result.status)} tracked",
    "streamlines": lambda result: f"lines down: {count(result.status[0])} edge",
    "hillslopes": lambda result: f"Cells: {count(result.status)} complete",
    "align": lambda result: f"Frames: {count(result.status)} aligned",
    "keypoints": lambda result: f"Keypoints: {result.sizes['keypoint']:,},",
    "label": lambda result: f"Regions: {result.sizes['region']:,},",
    "paint": lambda result: f"Doubtful regions: {result.sizes['doubt']:,}.",
}


@pytest.mark.parametrize("workflow", LINES)
def test_the_closing_line_counts_what_was_stored(workflow, tmp_path, command):
    arguments = with_output(all_cases()[workflow](tmp_path), tmp_path / "out")

    status, _, said = command(*arguments, "--device", "cpu", "--workers", 0)

    assert status == 0
    assert LINES[workflow](gpuflow.open_result(tmp_path / "out")) in said
