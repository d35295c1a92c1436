import json

import numpy as np
import pytest

from gpuflow import InputError
from gpuflow.jobs.pose.cameras import read_camera


def test_names_in_any_case_and_quoted_numbers(tmp_path):
    (file := tmp_path / "camera.json").write_text('{"FX": "500.5", "Fy": 510, "cx": 3, "cy": 2}')
    camera = read_camera(str(file), (4, 6))
    assert (camera.fx, camera.fy, camera.cx, camera.cy) == (500.5, 510, 3, 2)


def test_quoted_numbers_in_a_matrix(tmp_path):
    entries = {
        "fx": 5,
        "fy": 5,
        "cx": 3,
        "cy": 2,
        "world_to_camera": np.eye(4).astype(str).tolist(),
    }
    (file := tmp_path / "camera.json").write_text(json.dumps(entries))
    np.testing.assert_array_equal(read_camera(str(file), (4, 6)).world_to_camera[:3], np.eye(4)[:3])


@pytest.mark.parametrize("more", ['"fx": 5, "FX": 6', '"fx": "5,5"'])
def test_an_ambiguous_entry_is_refused(tmp_path, more):
    (file := tmp_path / "camera.json").write_text(f'{{{more}, "fy": 510, "cx": 3, "cy": 2}}')
    with pytest.raises(InputError, match="is no camera"):
        read_camera(str(file), (4, 6))
