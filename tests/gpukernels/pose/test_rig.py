import numpy as np
import pytest

from gpukernels.pose import HeightCamera, PinholeCamera, Rig, make_rodent, skin

RODENT = make_rodent(rings=7, sides=6)


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("parents", 1, 3, r"parents\[1\] is 3, which leads into a cycle"),
        ("parents", 2, 2, r"parents\[2\] is 2, which leads into a cycle"),
        ("parents", slice(2), (1, -1), r"parents\[0\] is 1, which puts a child before"),
        ("parents", 4, -2, r"parents\[4\] is -2"),
        ("faces", (7, 1), 44, r"faces\[7, 1\] is 44.*from 0 to 43"),
        ("faces", (7, 1), 0.5, r"faces\[7, 1\] is 0.5"),
        ("joint_index", (3, 2), -1, r"joint_index\[3, 2\] is -1"),
        ("joint_index", (3, 2), 2**32, r"joint_index\[3, 2\] is 4294967296"),
        ("vertices", (9, 0), np.nan, r"vertices\[9, 0\] is nan"),
        ("vertices", (9, 0), 1e200, r"vertices\[9, 0\] is 1e\+200"),
        ("rest_local", (2, 1, 3), np.inf, r"rest_local\[2, 1, 3\] is inf"),
        ("inverse_bind", (1, 3, 0), 24, r"inverse_bind\[1, 3, 0\] is 24.*transpose"),
        ("joint_weight", (5, 1), -0.1, r"joint_weight\[5, 1\] is -0.1.*negative"),
        ("joint_weight", 6, 0, r"joint_weight\[6\] is \[0. 0. 0. 0.\].*some weight"),
    ],
)
def test_a_bad_rig_names_the_array_and_the_index(name, index, value, message):
    array = RODENT.arrays()[name].astype(float)
    array[index] = value
    if name == "parents":
        array = array.astype(int)
    with pytest.raises(ValueError, match=message):
        Rig(**RODENT.arrays() | {name: array})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parents": []}, "no skin"),
        ({"vertices": np.zeros((0, 3))}, "vertices is empty"),
        ({"vertices": np.zeros((44, 2))}, r"vertices must have shape \(V, 3\)"),
        ({"joint_weight": np.ones((44, 3))}, r"joint_weight must have shape \(44, 4\)"),
        ({"faces": [("a", "b", "c")]}, "faces must hold real numbers"),
        ({"joint_names": ["tail"]}, "joint_names must have shape"),
    ],
)
def test_wrong_shapes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        Rig(**RODENT.arrays() | change)


def test_weights_are_normalised_and_a_rig_cannot_change():
    rig = Rig(**RODENT.arrays() | {"joint_weight": RODENT.joint_weight * 0.2})
    np.testing.assert_allclose(skin(rig, rig.rest_pose()), rig.vertices, atol=1e-5)
    with pytest.raises(ValueError, match="read-only"):
        rig.vertices[0] = 0


def test_parameters_go_by_number_or_by_name():
    assert [RODENT.parameter_index(n) for n in ("tx", "rz", "j1.y", "head.z")] == [0, 5, 13, 23]
    with pytest.raises(ValueError, match=r"no parameter 'j5\.x'.*j4\.z"):
        RODENT.parameter_index("j5.x")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HeightCamera((0, 4), 1), "shape"),
        (lambda: HeightCamera((4, 10**9), 1), "shape"),
        (lambda: HeightCamera((4, 4), -2), "pixel_size"),
        (lambda: PinholeCamera((4, 4), 1, 1, np.nan, 0), "cx must be"),
        (lambda: PinholeCamera((4, 4), 1, 1, 0, 0, np.diag([1, 1, -1, 1])), "mirrors"),
        (lambda: PinholeCamera((4, 4), 1, 1, 0, 0, background=np.ones((2, 2))), "background"),
        (lambda: PinholeCamera((4, 4), 1, 1, 0, 0, background=np.inf), "background"),
    ],
)
def test_a_bad_camera_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
