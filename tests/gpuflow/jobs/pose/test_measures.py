"""What a track says of the body, against animals that are not the rig."""

import numpy as np
import pytest
import xarray as xr

import gpuflow
from gpuflow.errors import GpuflowWarning, InputError
from gpuflow.jobs.pose import track_jobs, tracking
from gpuflow.jobs.pose.track_jobs import Recording, SegmentsJob
from gpuflow.runtime import PENDING
from gpuflow.runtime.planning.plan import make_plan
from gpuflow.runtime.planning.resources import Resources
from gpukernels.pose import HeightCamera, TrackSettings, make_rodent, render, skin
from gpukernels.pose.settings import Freedom
from tests.gpukernels.pose.scenes import HALF_AXES, PLACE, animal, walk

QUICK = {"generations": 12, "population": 32, "workers": 0, "device": "cpu", "quiet": True}
CENTRES, HEIGHTS = walk(16, turn=90)
HEADINGS = np.angle(1j * CENTRES, deg=True)


def run(source, out, **options):
    return gpuflow.track_pose(source, out, **{"pixel_size": 3, **QUICK, **options}).compute()


def timed(frames, seconds):
    return xr.DataArray(frames, {"time": ("time", seconds, {"units": "s"})}, ("time", "row", "col"))


def off(headings, true):
    return np.abs((np.asarray(headings) - true + 180) % 360 - 180)


@pytest.mark.parametrize("size", [1, 2.5], ids=["mouse", "rat"])
def test_the_measures_of_a_walking_ellipsoid_with_dropped_frames(tmp_path, size):
    kept = np.delete(np.arange(16), [5, 6])
    frames = timed(size * HEIGHTS[kept], kept / 25)
    track = run(frames, tmp_path / "out", pixel_size=3 * size, crops=True)
    assert not track.status.any()
    assert not track.rearing.any()
    assert track.iou.min() > 0.7
    assert track.keypoints.sel(axis="z").min() >= 0
    assert track.confidence.min() > 0.9
    assert off(track.heading, HEADINGS[kept]).max() < 15
    np.testing.assert_allclose(
        track.centre @ xr.DataArray([1, 1j], dims="xy") / size, CENTRES[kept], atol=1
    )
    np.testing.assert_allclose(track.speed / size, 25 * abs(CENTRES[1] - CENTRES[0]), rtol=0.08)
    half_length, half_width, height = HALF_AXES
    true = {"length": 2 * half_length, "width": 2 * half_width, "height": height}
    for name, value in (true | {"area": size * np.pi * half_length * half_width}).items():
        assert track[name].median() / size == pytest.approx(value, rel=0.2), name
    # An ellipsoid is the same from both ends, so this holds the axes and the centre.
    y, x = 3 * (np.indices((80, 80)) - 39.5)
    lying = height * np.sqrt((1 - (x / half_length) ** 2 - (y / half_width) ** 2).clip(0))
    assert track.crop.dtype == np.uint8
    assert np.abs(track.crop.values / size - lying).sum() < 0.2 * len(kept) * lying.sum()


def test_keypoints_lie_on_the_skin_a_rear_is_named_and_crops_face_right(tmp_path):
    rig, camera = make_rodent(), HeightCamera((50, 90), 3.0)
    poses, pitch = np.tile(rig.rest_pose(), (14, 1)), np.append(np.zeros(9), [15, 30, 45, 45, 45])
    poses[:, 0], poses[:, 5] = 50 - 8 * np.arange(14), 180
    poses[:, 4], poses[:, 2] = -pitch, 34 * np.sin(np.radians(pitch))
    frames = render(rig, poses, camera, device="cpu")
    frames[4] = 0
    track = run(frames, tmp_path / "out", crops=True, frame_rate=60, generations=24)
    assert track.rearing.values[[0, 8, 11, 12, 13]].tolist() == [False, False, True, True, True]
    assert track.height[-1] == pytest.approx(frames[-1].max(), abs=3)
    assert track.speed[1] == pytest.approx(8 * 60, rel=0.05)
    empty = track.isel(frame=4)
    assert all(empty[name].isnull().all() for name in ("keypoints", "centre", "speed", "length"))
    assert not empty.crop.any()

    points = track.keypoints.isel(frame=0)
    np.testing.assert_allclose(points.sel(keypoint="nose"), (5, 0, 13), atol=3)
    np.testing.assert_allclose(points.sel(keypoint="tail_base"), (95, 0, 12), atol=3)
    # It faces -x, so its left is -y.
    assert (
        points.sel(keypoint="left_ear", axis="y")
        < -4
        < 4
        < points.sel(keypoint="right_ear", axis="y")
    )
    fine = skin(make_rodent(200, 100), track.pose.values[-1], device="cpu")
    gaps = np.linalg.norm(track.keypoints.values[-1, :, None] - fine, axis=2).min(axis=1)
    assert gaps.max() < 0.7
    assert track.crop[0, :, :40].sum() > 1.2 * track.crop[0, :, 40:].sum()


@pytest.mark.parametrize("heading", [20, 200])
def test_the_tail_tells_the_head_of_an_animal_that_never_moves(tmp_path, heading):
    along = PLACE * np.exp(-1j * np.radians(heading))
    tail = 5 * ((along.real < 0) & (along.real > -100) & (abs(along.imag) < 3))
    track = run(np.array([np.maximum(animal(0, heading), tail)] * 4), tmp_path / "out")
    assert off(track.heading, heading).max() < 15


def test_a_guess_and_a_backward_walk_are_named_with_their_frames(tmp_path):
    with pytest.warns(GpuflowWarning, match="hard to tell apart in frames 0 to 3;"):
        run(np.array([animal(0, 20)] * 4), tmp_path / "still")
    with pytest.warns(GpuflowWarning, match=r"walks backwards.* in frames 1\d to 27;"):
        run(np.concatenate([HEIGHTS, HEIGHTS[-2:2:-1]]), tmp_path / "back")


def test_a_leap_has_its_own_status_unless_there_was_time_for_it(tmp_path):
    frames = np.concatenate([HEIGHTS[:8], HEIGHTS[8:, ::-1, ::-1]])
    with pytest.warns(GpuflowWarning, match="within one frame at frame 8;"):
        assert run(frames, tmp_path / "leap").status.values.tolist() == [0] * 8 + [4] + [0] * 7
    times = np.arange(16) / 30 + (np.arange(16) >= 8)
    paused = timed(frames, times)
    assert not run(paused, tmp_path / "pause").status.any()
    with pytest.raises(InputError, match=r"do not advance at frame 1; .* give the frame rate"):
        run(timed(frames, -times), tmp_path / "wrong")


def test_the_command_fails_if_nothing_was_tracked_and_keeps_the_result(tmp_path, command):
    np.save(tmp_path / "in.npy", HEIGHTS[::5])
    options = "--pixel-size", 3, "--generations", 2, "--workers", 0, "--max-misfit", 0.01
    status, _, said = command("track-pose", tmp_path / "in.npy", tmp_path / "out", *options)
    assert (status, "No frame was tracked" in said) == (1, True)
    assert (gpuflow.open_result(tmp_path / "out").status == 1).all()


def test_a_recording_that_is_decided_in_pieces_has_the_same_track(tmp_path, monkeypatch):
    whole = run(HEIGHTS, tmp_path / "whole")
    monkeypatch.setattr(track_jobs, "_FRAMES_PER_PATH", 6)
    monkeypatch.setattr(track_jobs, "_FRAMES_AROUND_A_PATH", 4)
    monkeypatch.setattr(track_jobs.Stage.column, "__defaults__", (2,))
    pieces = run(HEIGHTS, tmp_path / "pieces")
    for name in ("heading", "speed", "status"):
        np.testing.assert_array_equal(pieces[name], whole[name])


def test_a_gpu_gets_full_batches_of_segments():
    source = gpuflow.open_frames(np.broadcast_to(np.uint8(0), (16_384, 8, 8)))
    sightings = tracking.Sightings(2.0, 72, 90.0, 2100.0, 16_384, PENDING)
    recording = Recording(sightings, Freedom(make_rodent(), TrackSettings()), None, 30.0)
    job = SegmentsJob(source, recording, None, PENDING)
    resources = Resources("gpu", ["H100"], 16, 64 << 30, 78 << 30)
    (bundle,) = make_plan(job, resources, ()).bundles
    assert (bundle.leaves, bundle.setting.batch_steps) == ([range(128)], 128)


def test_a_real_mouse_is_tracked_head_first_as_it_walks_and_rears(tmp_path, sample_data):
    heights = np.load(sample_data("pose/real_mouse.npz"))["heights"][160:260]
    track = run(heights, tmp_path / "out", pixel_size=1.86)
    assert not track.status.any()
    assert track.joints.sel(axis="z").min() >= 0
    assert track.iou.median() > 0.8
    centre = track.centre.values @ (1, 1j)
    steps = centre[6:] - centre[:-6]
    walks = np.abs(steps) > 150 * 6 / 30
    assert walks.sum() > 8
    assert off(track.heading[3:-3], np.angle(steps, deg=True))[walks].max() < 60
    # It stands 28 mm high on all fours.
    tops = np.array([np.sort(frame, axis=None)[-20] for frame in heights])
    assert track.rearing.values[tops > 50].all()
    assert not track.rearing.values[tops < 32].any()
    assert (tops > 50).sum() > 8
