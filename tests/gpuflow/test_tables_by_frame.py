"""A table's rows go to the frames that it names, and its remarks are no parameters."""

import numpy as np
import pytest

import gpuflow
from gpuflow.jobs.pose.candidates import open_candidates
from gpukernels.pose import make_rodent

HEADER = "m00,m01,m02,m10,m11,m12,m20,m21,m22"


def shifts_from(tmp_path, numbers, title=""):
    rows = [f"1,0,{number},0,1,0,0,0,1,{number},by eye" for number in numbers]
    (tmp_path / "t.csv").write_text("\n".join([f"{title}{HEADER},Frame,note", *rows]))
    result = gpuflow.warp_stack(np.ones((3, 4, 4)), tmp_path / "out", transforms=tmp_path / "t.csv")
    return result.matrix.values[:, 0, 2].tolist()


@pytest.mark.parametrize("title", ["", "Drift of run A\n"])
@pytest.mark.parametrize("numbers", [(2, 1, 0), (1, 2, 0), (3, 1, 2)])
def test_transforms_in_any_order(tmp_path, numbers, title):
    assert shifts_from(tmp_path, numbers, title) == sorted(numbers)


@pytest.mark.parametrize("numbers", [(0, 1, 1), (0, 2, 3), (5, 6, 7), (0, 0.5, 2), (0, 1, "nan")])
def test_a_frame_without_its_row_is_refused(tmp_path, numbers):
    with pytest.raises(gpuflow.InputError, match="frame column"):
        shifts_from(tmp_path, numbers)


def test_a_pose_table_has_remarks_but_no_misspelt_parameter(tmp_path):
    table, rig = tmp_path / "poses.csv", make_rodent()
    table.write_text('Note,frame,tx,seen by\n"rearing, slowly",1,7,\n,0,3,A. N.\n2,1,8,\nok,0,4,\n')
    assert open_candidates(table, rig, 2).fetch(())[..., 0].tolist() == [[3, 4], [7, 8]]
    table.write_text("tx,tyy,note\n1,2,rearing\n")
    with pytest.raises(gpuflow.InputError, match="'tyy'"):
        open_candidates(table, rig, 2)
