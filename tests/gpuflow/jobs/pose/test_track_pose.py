import numpy as np
import pandas as pd
import pytest

import gpuflow
from gpuflow import track_pose
from gpuflow.errors import InputError
from gpuflow.jobs.pose import measure_jobs, track_jobs
from gpukernels.pose import HeightCamera, TrackSettings, make_rodent, simulate_video, skin, track
from tests.gpuflow.helpers import write_zarr

RIG, CAMERA = make_rodent(rings=8, sides=7), HeightCamera((40, 44), 3.0)
QUICK = {"generations": 10, "population": 32, "segment": 4, "overlap": 2}


def run(source, out, **options):
    where = {} if "client" in options else {"workers": 0}
    options = {"rig": RIG, "pixel_size": 3, "scale": 1, "quiet": True, **QUICK, **where, **options}
    return track_pose(source, out, **options).compute(scheduler="sync")


def assert_same(result, expected):
    for name, values in expected._asdict().items():
        np.testing.assert_array_equal(result[name], values, name)


@pytest.fixture(scope="module")
def video():
    frames, _ = simulate_video(RIG, CAMERA, 22)
    frames[7:9] = 0
    return frames, track(
        RIG, frames, CAMERA, scale=1, settings=TrackSettings(**QUICK), device="cpu"
    )


def test_chunks_and_workers_change_no_bit(tmp_path, threaded_cluster, video, monkeypatch):
    frames, expected = video
    assert_same(alone := run(frames, tmp_path / "alone", crops=True), expected)
    monkeypatch.setattr(track_jobs, "_FRAMES_PER_VOTING_STEP", 5)
    monkeypatch.setattr(measure_jobs, "_CROPS_PER_CHUNK", 7)
    monkeypatch.setattr(measure_jobs, "FRAMES_PER_CHUNK", 8)
    store = write_zarr(tmp_path / "frames", frames, (3, 20, 44))
    with threaded_cluster(2) as client:
        assert run(store, tmp_path / "spread", client=client, crops=True).equals(alone)


def test_joining_resumes_from_a_checkpoint(tmp_path, video, monkeypatch):
    frames, expected = video
    monkeypatch.setattr(measure_jobs, "FRAMES_PER_CHUNK", 8)
    add, calls = measure_jobs._Joining.add, []

    def fail_once(self, steps, batch):
        calls.append(steps.start)
        if calls == [0, 1]:
            raise RuntimeError("the power went")
        add(self, steps, batch)

    monkeypatch.setattr(measure_jobs._Joining, "add", fail_once)
    with pytest.raises(RuntimeError, match="the power went"):
        run(frames, tmp_path / "out", checkpoint_every=0)
    assert_same(run(frames, tmp_path / "out"), expected)
    assert calls == [0, 1, 1, 2]


@pytest.mark.cuda
def test_the_gpu_gives_the_same_track(tmp_path):
    rig, camera = make_rodent(rings=4, sides=4), HeightCamera((16, 16), 8.0)
    frames, _ = simulate_video(rig, camera, 2)
    settings = {"population": 4, "generations": 2, "segment": 1, "overlap": 1, "max_misfit": 1}
    on_gpu, on_cpu = (
        run(frames, tmp_path / device, rig=rig, pixel_size=8, crops=True, device=device, **settings)
        for device in ("gpu", "cpu")
    )
    assert on_cpu.crop.any()
    assert on_gpu.equals(on_cpu)


def test_raw_depth_of_a_walled_arena_with_only_a_rig_and_a_pixel_size(tmp_path, command):
    heights, poses = simulate_video(RIG, HeightCamera((110, 130), 3.0), 8, scale=1.2, roam=60)
    heights[:, :6] = heights[:, :, -5:] = 250
    heights[4, 6:, :-5] = 0
    depth = 700 + 0.1 * np.arange(130) - heights
    np.save(tmp_path / "depth.npy", np.nan_to_num(np.rint(depth)).astype(np.uint16))
    np.savez(tmp_path / "rig.npz", **RIG.arrays())
    out = tmp_path / "out"
    arguments = tmp_path / "depth.npy", out, "--rig", tmp_path / "rig.npz", "--pixel-size", 3
    status, _, said = command("track-pose", *arguments, "--workers", 0)
    assert (status, "1 are empty and 0 fit badly" in said) == (0, True)

    result = gpuflow.open_result(out).compute()
    assert result.status.values.tolist() == [0, 0, 0, 0, 2, 0, 0, 0]
    assert result.status.flag_meanings == "tracked lost empty under_floor jumped"
    np.testing.assert_allclose(result.scale, 1.2, rtol=0.01)
    error = np.linalg.norm(skin(RIG, result.pose) - skin(RIG, poses), axis=-1)
    assert np.delete(error, 4, axis=0).mean() < 1

    assert command("export", out, tmp_path / "joints.csv")[0] == 0
    assert command("export", out, tmp_path / "track.csv")[0] == 0
    joints, table = (pd.read_csv(tmp_path / name) for name in ("joints.csv", "track.csv"))
    np.testing.assert_allclose(joints["head_y"], result.joints.sel(joint="head", axis="y"), 1e-6)
    np.testing.assert_allclose(table[RIG.parameter_names], result.pose)
    assert list(table["status"][3:5]) == ["tracked", "empty"]

    shown = [axes for axes in gpuflow.plot(out, frames=[1, 4]).axes if axes.images]
    assert [axes.get_title() for axes in shown[:2]] == ["Frame 1", "Frame 4 (empty)"]
    observed, fitted, residual = (axes.images[0].get_array() for axes in shown[::2])
    assert np.ma.allclose(observed - fitted, residual)
    assert np.abs(residual).mean() < 1.5 < fitted.mean()
    with pytest.raises(InputError, match="numbers from 0 to 7"):
        gpuflow.plot(out, frames=[8])


def test_the_tracking_options_of_the_command(tmp_path, command, video):
    np.save(tmp_path / "in.npy", video[0][:2])
    np.savez(tmp_path / "rig.npz", **RIG.arrays())
    common = ["track-pose", tmp_path / "in.npy", tmp_path / "out", "--rig", tmp_path / "rig.npz"]
    common += ["--pixel-size", 3, "--workers", 0, "--scale", "1,1.1,1", "--free", "tx,ty,rz,head.y"]
    for bad, message in (("--limit", "head.y=5"), "j1.y=-30:30"), (("--step", "tz=1"), "not free"):
        status, _, said = command(*common, *bad)
        assert (status, message in said) == (2, True)
    assert command(*common, "--fix", "tz=-1", "--limit", "j4.y=-2:-1", "--step", "rz=6")[0] == 0
    pose = gpuflow.open_result(tmp_path / "out").pose.sel(parameter=["tz", "sy", "j4.y"]).values
    assert (pose[:, :2] == (-1, 1.1)).all()
    assert (np.abs(pose[:, 2] + 1.5) <= 0.5).all()


def test_a_video_without_an_animal(tmp_path):
    frames = np.zeros((3, 40, 44))
    with pytest.raises(InputError, match="No animal shows"):
        run(frames, tmp_path / "out")
