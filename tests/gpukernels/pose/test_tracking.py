import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from gpukernels.pose import (
    HeightCamera,
    Rig,
    TrackSettings,
    TrackStatus,
    fit_scale,
    forward_kinematics,
    make_rodent,
    render,
    simulate_video,
    skin,
    track,
)
from gpukernels.pose.settings import Freedom

RODENT = make_rodent(rings=10, sides=8)
CAMERA = HeightCamera((64, 64), 2.0)
TRACKED, LOST, EMPTY, UNDER_FLOOR, JUMPED = TrackStatus


def errors(rig, found, true):
    """The mean distance between matching vertices, in each frame. A flip gives over 30 mm."""
    return np.linalg.norm(skin(rig, found) - skin(rig, true), axis=-1).mean(axis=-1)


def test_a_real_rig_is_tracked_from_a_cold_start(sample_data):
    mouse = Rig(**np.load(sample_data("pose/mouse_rig.npz")))
    frames, poses = simulate_video(mouse, CAMERA, 90, scale=40)
    found = track(mouse, frames, CAMERA, scale=40)
    error = errors(mouse, found.pose, poses)
    assert error.mean() <= 0.35
    assert np.quantile(error, 0.95) <= 0.6
    assert error.max() < 2
    assert (found.evaluations[1:] == 2048).all()


def test_the_default_parameters_are_the_root_the_shape_and_the_bends(sample_data):
    expected = ["tx", "ty", "tz", "ry", "rz", "sx", "sy", "sz"]
    expected += [f"j{j}.{axis}" for j in range(1, 5) for axis in "yz"]
    for rig in RODENT, Rig(**np.load(sample_data("pose/mouse_rig.npz"))):
        assert [rig.parameter_names[i] for i in Freedom(rig, TrackSettings()).free] == expected


def test_cold_starts_find_the_head_whichever_way_it_points():
    for seed in range(5):
        frames, poses = simulate_video(RODENT, CAMERA, 1, seed=seed)
        assert errors(RODENT, track(RODENT, frames, CAMERA, scale=1).pose, poses) < 2


def test_an_animal_roams_a_large_arena_past_a_cable_and_its_yaw_unwraps():
    camera = HeightCamera((150, 171), 2.0)
    frames, poses = simulate_video(RODENT, camera, 60, roam=45, seed=3)
    frames[:, 70:73], frames[:, 3:9, 3:9] = 70, 40
    found = track(RODENT, frames, camera, scale=1, settings=TrackSettings(segment=20, overlap=2))
    assert errors(RODENT, found.pose, poses).mean() < 0.6
    assert np.ptp(poses[:, 5]) > 360
    assert np.ptp(found.pose[:, 5] - poses[:, 5]) < 30
    assert not found.status.any()


def test_empty_and_lost_frames_hold_the_pose_and_the_track_recovers():
    frames, poses = simulate_video(RODENT, CAMERA, 12)
    frames[[0, 3]], frames[4], frames[6] = 0, np.nan, 0
    frames[6, 12:52, 29:35] = frames[6, 29:35, 12:52] = 70
    frames[9:], poses[9:, 5], poses[9:, :2] = (
        frames[9:, ::-1, ::-1],
        poses[9:, 5] + 180,
        -poses[9:, :2],
    )
    found = track(RODENT, frames, CAMERA, scale=1, settings=TrackSettings(segment=4, overlap=1))
    assert found.status.tolist() == [EMPTY, 0, 0, EMPTY, EMPTY, 0, LOST, 0, 0, JUMPED, 0, 0]
    assert np.isnan([found.pose[0, 0], found.joints[0, 0, 0], found.cost[3]]).all()
    assert np.array_equal(found.pose[[3, 4, 6, 9]], found.pose[[2, 2, 5, 8]])
    tracked = found.status == TRACKED
    assert errors(RODENT, found.pose[tracked], poses[tracked]).max() < 2
    assert found.evaluations[9] > found.evaluations[10] == 2048


@pytest.mark.parametrize("scale", [0.8, (1.1, 1.3, 1.2)])
def test_the_scale_is_fitted(scale):
    frames, _ = simulate_video(RODENT, HeightCamera((80, 80), 2.0), 40, scale=scale)
    frames[0] = 0
    found = fit_scale(RODENT, frames[::8], HeightCamera((80, 80), 2.0), stretch=scale != 0.8)
    # From above, a taller animal is hard to tell from one that is lifted.
    assert (np.abs(found / scale - 1) < (0.015, 0.015, 0.06)).all()


def test_fixed_values_and_limits_hold():
    frames, _ = simulate_video(RODENT, CAMERA, 3)
    limits = {"head.y": (1, 2), "tx": (-100, 3)}
    settings = TrackSettings(
        ["tx", "ty", "rz", "j4.y"], {"tz": 0.25}, {"rz": 9}, limits, max_misfit=2
    )
    pose = track(RODENT, frames, CAMERA, scale=1, settings=settings).pose
    assert (np.delete(pose, [0, 1, 5, 22], axis=1) == [0.25, 0, 0, 1, 1, 1, *[0] * 14]).all()
    assert ((pose[:, 22] >= 1) & (pose[:, 22] <= 2) & (pose[:, 0] <= 3)).all()


def noisy(rig, poses, camera=CAMERA):
    frames = render(rig, poses, camera, device="cpu")
    return frames + np.random.default_rng(0).normal(0, 1.5, frames.shape)


def test_a_body_that_shortens_and_then_rears_on_the_spot_is_fitted():
    poses, wave = np.tile(RODENT.rest_pose(), (24, 1)), np.sin(np.linspace(0, np.pi, 12))
    poses[:, 5], poses[:12, 6] = 130, 1 - 0.2 * wave
    poses[12:, 4], poses[12:, 2] = -45 * wave, 34 * np.sin(np.radians(45 * wave))
    found = track(RODENT, noisy(RODENT, poses), CAMERA)
    assert not found.status.any()
    assert np.abs(found.pose[:, 6] - poses[:, 6])[:12].max() < 0.02
    # From above, a pitch is hard to tell from lifted hips, so only the front is held to the truth.
    heads = forward_kinematics(RODENT, poses).joints[:, -1]
    assert heads[:, 2].max() > 50
    assert np.linalg.norm(found.joints[:, -1] - heads, axis=1).max() < 3


def test_a_joint_stays_above_the_floor_and_is_flagged_if_it_may_not():
    sunk = RODENT.rest_pose()
    sunk[[2, 14]] = -4, -22  # the head's joint is 4 mm under
    frames = noisy(RODENT, np.tile(sunk, (2, 1)))
    assert forward_kinematics(RODENT, sunk).joints[-1, 2] < -3
    found = track(RODENT, frames, CAMERA, scale=1)
    assert not found.status.any()
    assert found.joints[..., 2].min() >= 0
    forced = TrackSettings(["tx", "ty", "rz"], {"tz": -4, "hips.z": -22})
    assert (track(RODENT, frames, CAMERA, scale=1, settings=forced).status == UNDER_FLOOR).all()


@pytest.mark.parametrize("turn", [90, 180])
def test_a_rig_that_faces_another_way_walks_head_first(turn):
    spin = np.eye(4)
    spin[:3, :3] = Rotation.from_euler("z", turn, degrees=True).as_matrix()
    arrays = RODENT.arrays() | {
        "vertices": RODENT.vertices @ spin[:3, :3].T,
        "rest_local": [spin @ RODENT.rest_local[0], *RODENT.rest_local[1:]],
        "inverse_bind": RODENT.inverse_bind @ spin.T,
    }
    rig, camera = Rig(**arrays), HeightCamera((40, 90), 3.0)
    poses = np.tile(RODENT.rest_pose(), (8, 1))
    poses[:, 0] = 12 * np.arange(8) - 40
    # Another animal than the rig, so that only its walk can tell.
    frames = ndimage.grey_dilation(render(RODENT, poses, camera, device="cpu"), (1, 3, 3))
    found = track(rig, frames, camera, settings=TrackSettings(generations=12))
    assert not found.status.any()
    assert (found.joints[:, -1, 0] - found.joints[:, 0, 0] > 40).all()


def test_the_search_on_the_gpu_finds_the_pose_and_equals_the_cpu(gpu):
    rig, camera = make_rodent(rings=4, sides=4), HeightCamera((16, 16), 8.0)
    poses = np.tile(rig.rest_pose(), (2, 1))
    poses[:, [0, 1, 5]] = (3, -2, 200), (4, -1, 203)
    frames = render(rig, poses, camera, device="cpu")
    settings = TrackSettings(["tx", "ty", "rz"], population=8, generations=5, segment=1, overlap=1)
    found = track(rig, frames, camera, scale=1, settings=settings, device=gpu)
    assert errors(rig, found.pose, poses).max() < 2
    on_cpu = track(rig, frames, camera, scale=1, settings=settings, device="cpu")
    assert all(map(np.array_equal, found, on_cpu))


def test_the_gpu_keeps_to_limits_and_breaks_ties_as_the_cpu_does(gpu):
    rig, camera = make_rodent(rings=4, sides=4), HeightCamera((16, 16), 8.0)
    frames = render(rig, rig.rest_pose()[None], camera, device="cpu")
    # So small a tau makes each pixel all or nothing, and many costs equal.
    effort = {"population": 8, "generations": 3, "tau": 1e-4, "max_misfit": np.inf}
    settings = TrackSettings(["tx", "ty"], limits={"tx": (2, 3), "ty": (-9, -1)}, **effort)
    found, on_cpu = (
        track(rig, frames, camera, scale=1, settings=settings, device=where).pose
        for where in (gpu, "cpu")
    )
    assert 2 <= found[0, 0] <= 3
    assert -9 <= found[0, 1] <= -1
    assert np.array_equal(found, on_cpu)


def test_threads_change_no_bit_and_the_seed_does():
    frames, _ = simulate_video(RODENT, CAMERA, 6)
    one, three, other = (
        track(RODENT, frames, CAMERA, scale=1, threads=threads, settings=settings).pose
        for threads, seed in [(1, 0), (3, 0), (1, 1)]
        for settings in [TrackSettings(generations=4, segment=2, overlap=1, seed=seed)]
    )
    assert np.array_equal(one, three)
    assert not np.array_equal(one, other)


def test_no_frames_and_no_animal():
    assert track(RODENT, np.zeros((0, 64, 64)), CAMERA, scale=1).joints.shape == (0, 5, 3)
    with pytest.raises(ValueError, match="No animal shows"):
        track(RODENT, np.zeros((2, 64, 64)), CAMERA)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"free": ["tail.y"]}, "no parameter 'tail.y'"),
        ({"free": []}, "number of free parameters"),
        ({"steps": {"rx": 1}}, "rx has a step or limits but is not free"),
        ({"limits": {"tz": (2, 1)}}, "limits of tz"),
        ({"free": ["tx"], "fixed": {"tx": 1}}, "tx is free"),
        ({"population": 30}, "multiple of 4"),
        ({"segment": 4}, "overlap must be a whole number from 1 to 4"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        Freedom(RODENT, TrackSettings(**settings))
