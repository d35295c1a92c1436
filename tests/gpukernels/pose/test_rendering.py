import numpy as np
import pytest

from gpukernels.pose import (
    HeightCamera,
    PinholeCamera,
    forward_kinematics,
    make_rodent,
    rasterize,
    render,
    skin,
)
from tests.gpukernels.pose import reference

QUAD = [(0.5, 0.5, 1), (4.5, 0.5, 5), (0.5, 4.5, 9), (4.5, 4.5, 13)]
RODENT = make_rodent(rings=7, sides=6)


def draw(corners, faces, shape, device, **options):
    points, camera = reference.at_pixels(corners, shape)
    return rasterize(points, faces, camera, device=device, **options)


@pytest.mark.parametrize(("n_joints", "n_weights"), [(1, 1), (7, 3), (40, 9)])
def test_kinematics_and_skinning_of_any_tree(device, n_joints, n_weights):
    rig = reference.random_rig(n_joints, n_joints, n_weights=n_weights)
    poses = reference.random_poses(rig, 11)
    poses[:, 9:] *= 20
    skeleton = forward_kinematics(rig, poses, device=device)
    world = np.array([reference.joint_matrices(rig, pose) for pose in poses])[:, :, :3]
    # Float32 holds these angles to 3e-5 degrees, and these lengths to 4e-6.
    np.testing.assert_allclose(skeleton.world, world, atol=3e-5)
    np.testing.assert_allclose(skeleton.joints, world[..., 3], atol=3e-5)
    expected = [reference.vertices(rig, pose) for pose in poses]
    np.testing.assert_allclose(skin(rig, skeleton, device=device), expected, atol=2e-4)


def test_right_angles_are_exact(device):
    poses = np.tile(RODENT.rest_pose(), (4, 1))
    poses[:, 5] = 90, 180, -90, 3600
    heads = forward_kinematics(RODENT, poses, device=device).joints[:, -1, :2]
    assert heads.tolist() == [[0, 22], [-22, 0], [0, -22], [22, 0]]


def test_a_split_quad_covers_each_pixel_once(device):
    first, second = (draw(QUAD, [face], (6, 7), device) for face in [(0, 1, 2), (3, 2, 1)])
    assert (np.count_nonzero(first), first.sum()) == (10, 40)
    assert (np.count_nonzero(second), second.sum()) == (6, 48)
    assert not (first * second).any()
    assert np.array_equal(draw(QUAD, [(0, 1, 2), (3, 2, 1)], (6, 7), device), first + second)


@pytest.mark.parametrize("reach", [3, 12, 9000], ids=["small", "large", "huge"])
def test_a_fan_whose_edges_run_through_samples_covers_each_pixel_once(device, reach):
    ring = [(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0)]
    rim = [(12.5 + reach * du, 12.5 + reach * dv, 1) for du, dv in ring]
    fan = [[(12.5, 12.5, 1), *rim[k : k + 2][:: (-1) ** k]] for k in range(8)]
    expected = np.zeros((26, 27))
    expected[(slice(max(0, 12 - reach), 12 + reach),) * 2] = 1
    assert np.array_equal(draw(fan, [(0, 1, 2)], (26, 27), device).sum(axis=0), expected)


@pytest.mark.parametrize("cull", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (19, 13), (3, 70)])
def test_faces_of_every_size_match_brute_force(device, shape, cull):
    rng = np.random.default_rng(1)
    sizes = rng.choice([0.2, 1, 1, 3, 3, 8, 100, 4000], (9, 14, 1, 1))
    corners = rng.uniform(-2, np.add(shape[::-1], 2), (9, 14, 1, 2))
    corners = corners + sizes * rng.uniform(-1, 1, (9, 14, 3, 2))
    # On this grid float32 snaps as float64 does, ties included.
    corners = np.rint(corners * 512) / 512
    corners = np.concatenate([corners, rng.uniform(-10, 50, (9, 14, 3, 1))], axis=-1)
    points, camera = reference.at_pixels(corners.reshape(9, -1, 3), shape)
    faces = [*np.arange(42).reshape(-1, 3), (0, 0, 1), (5, 5, 5)]
    expected = [reference.image(mesh, faces, camera, cull) for mesh in points]
    drawn = rasterize(points, faces, camera, cull=cull, device=device)
    assert drawn.any()
    np.testing.assert_allclose(drawn, expected, atol=1e-4)


def test_a_model_larger_than_a_tile(device):
    corners = [(-9, 3, 4), (150, -8, 30), (20, 90, 9), (145, 75, 2), (70, 30, 50), (73, 33, 50)]
    faces = [(0, 1, 2), (1, 2, 3), (3, 4, 5)]
    points, camera = reference.at_pixels(corners, (70, 141))
    expected = reference.image(points, faces, camera)
    np.testing.assert_allclose(rasterize(points, faces, camera, device=device), expected, atol=1e-4)


def test_a_mesh_shrunk_to_three_pixels_still_draws(device):
    rig, camera = make_rodent(), HeightCamera((9, 9), 2.0)
    pose = rig.rest_pose(6 / 90)
    drawn = render(rig, pose, camera, device=device)
    assert np.count_nonzero(drawn) == 3
    expected = reference.image(reference.vertices(rig, pose), rig.faces, camera)
    np.testing.assert_allclose(drawn, expected, atol=1e-4)


def test_pinhole_depth_is_z_and_interpolates_in_perspective(device):
    camera = PinholeCamera((3, 21), fx=100, fy=100, cx=10, cy=1, background=1000)
    wall = [(-5, -50, 100), (-5, 50, 100), (15, -50, 300), (15, 50, 300)]
    drawn = rasterize(wall, [(0, 1, 2), (3, 2, 1)], camera, device=device)
    np.testing.assert_allclose(drawn[:, [4, 5, 10, 15]], [[1000, 100, 150, 1000]] * 3, rtol=1e-6)


def test_pinhole_keeps_the_nearer_of_model_and_background(device):
    background = np.full((20, 26), 310.0)
    background[:, :12], background[0, 0] = 250, 0
    camera = reference.overhead_pinhole((20, 26), background=background)
    poses = reference.random_poses(RODENT, 3)
    expected = [reference.image(reference.vertices(RODENT, p), RODENT.faces, camera) for p in poses]
    drawn = render(RODENT, poses, camera, device=device)
    np.testing.assert_allclose(drawn, expected, atol=0.05)
    assert drawn[0, 0, 0] == 310
    assert (drawn[:, 1:, :12] == 250).all()
    assert (drawn[..., 12:] < 300).sum() > 30


def test_culling_leaves_a_closed_mesh_unchanged(device):
    poses = np.tile(RODENT.rest_pose(), (2, 1))
    poses[:, 2:6] = (0, 0, 0, 30), (50, 140, 20, 10)
    for camera in HeightCamera((24, 24), 4.0), reference.overhead_pinhole((24, 24)):
        both = render(RODENT, poses, camera, device=device)
        assert np.array_equal(render(RODENT, poses, camera, cull=True, device=device), both)


def test_invalid_poses_are_nan_and_leave_the_others_alone(device):
    camera = HeightCamera((12, 12), 8.0)
    poses = np.tile(RODENT.rest_pose(), (9, 1))
    faults = [(0, np.nan), (23, np.inf), (7, 0), (8, -1), (1, 8 * 16_400), (2, 1e300), (0, 900)]
    for pose, (entry, value) in zip(poses[1:], faults, strict=False):
        pose[entry] = value
    drawn = render(RODENT, poses, camera, device=device)
    assert np.isnan(drawn[1:7]).all()
    assert not drawn[7].any()
    assert np.array_equal(drawn[[0, 8]], [render(RODENT, poses[0], camera, device=device)] * 2)


def test_a_vertex_before_the_near_plane_is_invalid(device):
    camera = PinholeCamera((4, 4), 5, 5, 2, 2, near=10)
    meshes = [[(0, 0, z), (9, 0, 20), (0, 9, 20)] for z in (10, 9.99, 0, -30)]
    drawn = rasterize(meshes, [(0, 1, 2)], camera, device=device)
    assert np.isnan(drawn).mean(axis=(1, 2)).tolist() == [0, 1, 1, 1]


def test_leading_axes_are_kept_and_may_be_empty(device):
    camera = HeightCamera((5, 6), 20.0)
    for leading in (), (0,), (2, 1), (3, 0):
        poses = np.broadcast_to(RODENT.rest_pose(), (*leading, 24))
        assert render(RODENT, poses, camera, device=device).shape == (*leading, 5, 6)
        assert skin(RODENT, poses, device=device).shape == (*leading, 44, 3)
