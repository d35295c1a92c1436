"""A real rig, against figures that were worked out separately in float64, and by Maya."""

import numpy as np
import pytest

from gpukernels.pose import HeightCamera, Rig, forward_kinematics, render, score, skin

CAMERA = HeightCamera((64, 64), 2.0)


@pytest.fixture(scope="module")
def mouse(sample_data):
    return Rig(**np.load(sample_data("pose/mouse_rig.npz")))


def test_a_joint_bends_about_its_own_pivot(device, mouse):
    poses = np.tile(mouse.rest_pose(), (3, 1))
    poses[1, mouse.parameter_index("j2.y")] = poses[2, mouse.parameter_index("j2.z")] = 30
    noses = [(1.1131, 0, 0.7308), (0.9530, 0.5995, 0.7438), (1.0596, 0, 1.3520)]
    np.testing.assert_allclose(skin(mouse, poses, device=device)[:, 312], noses, atol=6e-5)
    assert not np.ptp(forward_kinematics(mouse, poses, device=device).joints[:, 2], axis=0).any()


def test_the_rest_image_and_a_shifted_pose(device, mouse):
    pose = mouse.rest_pose(40)
    image = render(mouse, pose, CAMERA, device=device)
    assert np.count_nonzero(image) == 440
    assert image.sum(dtype=float) == pytest.approx(15282.78, abs=0.01)
    assert image.max() == pytest.approx(41.666, abs=0.001)
    pose[0] = 2
    costs = [score(mouse, pose, image, CAMERA, tau=tau, device=device).cost for tau in (np.inf, 10)]
    assert costs == pytest.approx([1705.18, 886.85], abs=0.01)


def test_sixteen_poses(device, mouse, sample_data):
    expected = np.load(sample_data("pose/mouse_expected.npz"))
    poses, frame = expected["poses"], expected["height"][0]
    rest = forward_kinematics(mouse, mouse.rest_pose(), device=device)
    np.testing.assert_allclose(rest.world, expected["rest_world"][:, :3], atol=1e-5)
    skeleton = forward_kinematics(mouse, poses, device=device)
    np.testing.assert_allclose(skeleton.joints, expected["joints"], atol=1e-4)
    np.testing.assert_allclose(skin(mouse, poses, device=device), expected["vertices"], atol=2e-4)
    images = render(mouse, poses, CAMERA, device=device)
    np.testing.assert_allclose(images, expected["height"], atol=0.05)
    for name, tau in ("cost_l1", np.inf), ("cost_tau10", 10):
        cost = score(mouse, poses, frame, CAMERA, tau=tau, device=device).cost
        np.testing.assert_allclose(cost, expected[name], atol=0.05)
