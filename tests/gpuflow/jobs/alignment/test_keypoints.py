import numpy as np
import pandas as pd
import pytest
import zarr

import gpuflow
from gpuflow import find_keypoints, frame_keypoints
from gpuflow.errors import GpuflowWarning
from gpukernels.sift import SiftPlan

HERE = {"workers": 0, "quiet": True}


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_each_frame_has_the_keypoints_of_one_call(drift, where, tmp_path):
    frames = drift[0][:5, :40, :48].copy()
    frames[2:4] = 9  # A whole step with nothing.
    mask = np.arange(48) > np.zeros((40, 1)) + 10
    options = {"upsample": False, "root_sift": True, "max_keypoints": 9, "device": where}
    stack = zarr.create_array(tmp_path / "in", data=frames, chunks=(2, 16, 48))

    result = find_keypoints(stack, tmp_path / "out", mask=mask, **options, **HERE)

    expected = SiftPlan((40, 48), "u2", **options).keypoints_batch(frames, mask)
    assert [len(points) > 0 for points in expected] == [True, True, False, False, True]
    assert result["offsets"].values.tolist() == np.cumsum([0, *map(len, expected)]).tolist()
    for frame, points in enumerate(expected):
        assert frame_keypoints(result, frame).tobytes() == points.tobytes()
    assert frame_keypoints(tmp_path / "out", -1).tobytes() == expected[-1].tobytes()
    with pytest.raises(gpuflow.InputError, match="from 0 to 4"):
        frame_keypoints(result, 5)


def test_the_command_exports_and_draws_its_keypoints(drift, tmp_path, command):
    np.save(tmp_path / "in.npy", drift[0][:2])
    arguments = ("--no-upsample", "--range", 0, 25_000, "--workers", 0, "--quiet")
    assert command("keypoints", tmp_path / "in.npy", tmp_path / "out", *arguments)[0] == 0
    plan = SiftPlan((96, 112), "u2", upsample=False, value_range=(0, 25_000), device="cpu")
    first, second = plan.keypoints_batch(drift[0][:2])

    gpuflow.export(tmp_path / "out", tmp_path / "files")
    table = pd.read_csv(tmp_path / "files/keypoints.csv")
    np.testing.assert_array_equal(table[table.frame == 1].x.astype("f4"), second["x"])
    with np.load(tmp_path / "files/keypoints.npz") as arrays:
        np.testing.assert_array_equal(arrays["desc"][: arrays["offsets"][1]], first["desc"])

    panel = gpuflow.plot(tmp_path / "out", frames=[1]).axes[0]
    np.testing.assert_array_equal(panel.images[0].get_array(), drift[0][1])
    np.testing.assert_array_equal(panel.collections[0].get_offsets()[:, 1], second["y"])


def test_a_stack_without_keypoints_gives_an_empty_result_and_a_warning(tmp_path):
    with pytest.warns(GpuflowWarning, match="No frame has a keypoint"):
        result = find_keypoints(np.zeros((3, 20, 20), "u1"), tmp_path / "out", **HERE)
    assert result["desc"].shape == (0, 128)
    assert len(frame_keypoints(result, 1)) == 0
    assert len(gpuflow.export(result, tmp_path / "files")) == 2
    assert "input was not found" in gpuflow.plot(result).axes[0].get_xlabel()
