import numpy as np
import pytest

from gpukernels.pose import (
    HeightCamera,
    Rig,
    forward_kinematics,
    likelihood,
    make_rodent,
    rasterize,
    render,
    score,
    skin,
)
from tests.gpukernels.pose import reference

RODENT = make_rodent(rings=7, sides=6)
CAMERA = HeightCamera((18, 21), 5.0)
POSES = reference.random_poses(RODENT, 9)
UNEVEN_FLOOR = np.random.default_rng(0).integers(305, 315, CAMERA.shape)
CAMERAS = pytest.mark.parametrize(
    "camera",
    [CAMERA, reference.overhead_pinhole((18, 21), background=UNEVEN_FLOOR)],
    ids=["height", "pinhole"],
)


def noisy_frames(camera, n):
    rng = np.random.default_rng(2)
    frames = render(RODENT, reference.random_poses(RODENT, n, seed=5), camera, device="cpu")
    frames += rng.normal(0, 2, frames.shape)
    frames[rng.random(frames.shape) < 0.1] = np.nan
    return frames


@CAMERAS
@pytest.mark.parametrize("tau", [10.0, np.inf])
def test_costs_match_the_reference(device, camera, tau):
    frames = noisy_frames(camera, 3)
    images = [reference.image(reference.vertices(RODENT, p), RODENT.faces, camera) for p in POSES]
    result = score(RODENT, POSES, frames, camera, tau=tau, sigma=4, device=device)
    # Float32 may snap a vertex the other way, which moves a steep face by hundredths of a mm.
    np.testing.assert_allclose(result.cost, reference.cost(images, frames[:, None], tau), atol=0.1)
    assert np.array_equal(result.n_valid, np.isfinite(frames).sum(axis=(1, 2)))
    assert np.array_equal(result.log_likelihood, -result.cost / 4)


@CAMERAS
def test_the_fused_kernel_equals_its_four_stages(device, camera):
    frames, poses = noisy_frames(camera, 2), POSES[:6].reshape(2, 3, -1).copy()
    poses[1, 1, 6] = 0
    for given in poses, poses[1]:
        vertices = skin(RODENT, forward_kinematics(RODENT, given, device=device), device=device)
        images = rasterize(vertices, RODENT.faces, camera, device=device)
        fused = score(RODENT, given, frames, camera, device=device)
        assert np.array_equal(fused.cost, likelihood(images, frames, camera, device=device).cost)
        assert fused.n_invalid.tolist() == [given.ndim == 2, 1]
        assert fused.cost[1, 1] == np.inf


@CAMERAS
def test_the_back_ends_agree_to_the_bit(gpu, camera):
    arguments = RODENT, POSES, noisy_frames(camera, 2), camera
    assert np.array_equal(score(*arguments, device=gpu).cost, score(*arguments, device="cpu").cost)


def test_passes_and_neighbours_change_no_bit(device):
    frames = noisy_frames(CAMERA, 3)
    whole = score(RODENT, POSES, frames, CAMERA, device=device).cost
    cut = score(RODENT, POSES[::-1], frames, CAMERA, pass_bytes=6000, device=device).cost
    assert np.array_equal(cut[:, ::-1], whole)
    for budget in 5000, 1 << 20:
        own = score(
            RODENT, POSES.reshape(3, 3, -1), frames, CAMERA, pass_bytes=budget, device=device
        )
        assert np.array_equal(own.cost.ravel(), whole[np.arange(9) // 3, np.arange(9)])


def test_threads_change_no_bit():
    arguments = RODENT, reference.random_poses(RODENT, 999).reshape(3, 333, -1)
    arguments += noisy_frames(CAMERA, 3), CAMERA
    assert np.array_equal(score(*arguments, threads=3).cost, score(*arguments, threads=1).cost)


def test_more_frames_than_one_drawing_serves(device):
    camera = HeightCamera((3, 4), 20.0)
    frames = np.random.default_rng(0).uniform(0, 30, (300, 3, 4))
    expected = reference.cost(render(RODENT, POSES[0], camera, device="cpu"), frames, 10)
    found = score(RODENT, POSES[0], frames, camera, device=device).cost
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_mesh_too_large_for_shared_memory_on_a_frame_too_large_for_a_tile(device):
    rig = reference.random_rig(3, n_vertices=2500, n_weights=1)
    camera, poses = HeightCamera((70, 135), 0.3), reference.random_poses(rig, 2) * [[1], [0.5]]
    poses[:, :3] = 0, 0, 20
    frame = np.random.default_rng(0).uniform(0, 30, camera.shape)
    images = render(rig, poses, camera, device=device)
    expected = reference.image(reference.vertices(rig, poses[0]), rig.faces, camera)
    assert np.count_nonzero(np.abs(images[0] - expected) > 0.05) <= 2
    found = score(rig, poses, frame, camera, device=device).cost
    np.testing.assert_allclose(found, reference.cost(images, frame, 10), atol=0.01)


def test_twin_vertices_change_nothing():
    corners = RODENT.faces.ravel()
    arrays = RODENT.arrays() | {"faces": np.arange(corners.size).reshape(-1, 3)}
    soup = Rig(
        **arrays | {k: arrays[k][corners] for k in ("vertices", "joint_index", "joint_weight")}
    )
    assert np.array_equal(render(soup, POSES, CAMERA), render(RODENT, POSES, CAMERA))
    assert np.array_equal(skin(soup, POSES), skin(RODENT, POSES)[:, corners])


@CAMERAS
def test_missing_pixels_units_and_unsigned_frames(device, camera):
    rng = np.random.default_rng(0)
    frames = (rng.uniform(0, 3200, (3, 18, 21)) * (rng.random((3, 18, 21)) < 0.8)).astype(">u2")
    image = render(RODENT, POSES[0], camera, device="cpu")
    masks = rng.random(frames.shape) < 0.7
    masks[2] = False
    for mask in masks, masks[0]:
        valid = mask & ((frames > 0) | (camera is CAMERA))
        options = {"mask": mask, "unit": 0.1, "tau": np.inf, "device": device}
        result = score(RODENT, POSES[0], frames, camera, **options)
        expected = reference.cost(image, np.where(valid, frames * 0.1, np.nan), np.inf)
        np.testing.assert_allclose(result.cost, expected, rtol=1e-6)
        assert np.array_equal(result.n_valid, valid.sum(axis=(1, 2)))


def test_absurd_frames_neither_overflow_nor_count_as_valid(device):
    frames = np.full((3, 18, 21), [[[np.inf]], [[np.nan]], [[3e38]]])
    result = score(RODENT, POSES[0], frames, CAMERA, tau=np.inf, device=device)
    assert result.n_valid.tolist() == [0, 0, 378]
    np.testing.assert_allclose(result.cost, [0, 0, 2**42], rtol=1e-6)


def test_nothing_to_score(device):
    frames = np.zeros((2, 18, 21))
    assert score(RODENT, [], frames[0], CAMERA, device=device).cost.shape == (0,)
    assert score(RODENT, POSES, frames[:0], CAMERA, device=device).cost.shape == (0, 9)
    assert score(RODENT, POSES[:0], frames, CAMERA, device=device).n_valid.tolist() == [378] * 2


def test_cupy_in_gives_cupy_out(gpu):
    import cupy

    frames = np.uint16(np.nan_to_num(noisy_frames(CAMERA, 2)).clip(0))
    poses = cupy.asarray(POSES)[::2]
    result = score(RODENT, poses, cupy.asarray(frames), CAMERA)
    images = render(RODENT, poses, CAMERA)
    assert all(isinstance(x, cupy.ndarray) for x in (result.cost, result.n_valid, images))
    expected = score(RODENT, POSES[::2], frames, CAMERA, device="cpu").cost
    np.testing.assert_allclose(result.cost.get(), expected, atol=0.1)
    assert np.array_equal(likelihood(images, frames, CAMERA).cost.get(), result.cost.get())


def test_every_launch_shape_gives_the_same_bits(gpu):
    camera = HeightCamera((66, 66), 1.4)
    frame = np.full(camera.shape, 7.0)
    pose = RODENT.rest_pose((1, 2, 1))
    costs = {float(score(RODENT, pose, frame, camera, device=gpu).cost) for _ in range(6)}
    assert len(costs) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"poses": np.zeros((2, 23))}, r"poses has shape \(2, 23\).* 24 numbers"),
        ({"poses": np.zeros((3, 2, 24))}, "one list of poses for all frames, or one for each"),
        ({"frames": np.zeros((21, 18))}, "frames has shape"),
        ({"mask": np.ones((2, 2))}, "mask must have the shape"),
        ({"tau": 0}, "tau must be a number above 0"),
        ({"tau": np.nan}, "tau must be"),
        ({"sigma": np.inf}, "sigma must be"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"rig": RODENT, "poses": POSES, "frames": np.zeros((2, 18, 21)), "camera": CAMERA}
    with pytest.raises(ValueError, match=message):
        score(**arguments | change)
