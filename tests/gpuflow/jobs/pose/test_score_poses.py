import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
import zarr
from scipy.special import logsumexp

import gpuflow
from gpuflow import score_poses, track_pose
from gpuflow.errors import GpuflowWarning, InputError, ResultConflictError
from gpuflow.io.readers.memory import ArraySource
from gpuflow.jobs.pose import tiling
from gpukernels.pose import HeightCamera, make_rodent, render, score
from tests.gpuflow.helpers import write_zarr
from tests.gpukernels.pose.reference import overhead_pinhole, random_poses

RIG, CAMERA = make_rodent(rings=4, sides=5), HeightCamera((14, 17), 7.0)
POSES = random_poses(RIG, 700).astype(np.float32)
ARRAYS = "best_index", "best_cost", "best_pose", "log_sum_exp", "n_valid", "n_invalid", "cost"
PLANNED = {"dry_run": True, "workers": 0}


@cache
def drawn():
    """Not on import, when every test process would compile the kernel."""
    return render(RIG, POSES[[5, 300, 699, 20, 21]], CAMERA, device="cpu")


def run(source, out, **options):
    where = {} if "client" in options else {"workers": 0}
    options = {"rig": RIG, "poses": POSES, "pixel_size": 7, "quiet": True, **where, **options}
    return score_poses(source, out, **options).compute(scheduler="sync")


def assert_ranks(result, cost, sigma=1.0):
    order = np.argsort(cost, axis=1, kind="stable")[:, : result.sizes["rank"]]
    np.testing.assert_array_equal(result.best_index, order)
    np.testing.assert_array_equal(result.best_cost, np.take_along_axis(cost, order, axis=1))
    np.testing.assert_allclose(result.log_sum_exp, logsumexp(-cost / sigma, axis=1), atol=1e-7)


def test_chunks_and_workers_change_no_bit(tmp_path, threaded_cluster):
    frames, poses = np.tile(drawn(), (28, 1, 1)), np.tile(POSES, (2, 1))
    options = {"table": True, "sigma": 50, "top_k": 3}
    alone = run(frames, tmp_path / "alone", poses=poses, **options)
    cost = score(RIG, poses, frames, CAMERA).cost
    np.testing.assert_array_equal(alone.cost, cost)
    assert_ranks(alone, cost, 50)
    assert alone.best_index[:3, :2].values.tolist() == [[5, 705], [300, 1000], [699, 1399]]
    np.testing.assert_array_equal(alone.best_pose, poses[alone.best_index])
    stores = (
        write_zarr(tmp_path / "f", frames, (64, 8, 17)),
        write_zarr(tmp_path / "p", poses, (500, 24)),
    )
    with threaded_cluster(2) as client:
        spread = run(stores[0], tmp_path / "spread", poses=stores[1], client=client, **options)
    assert all(np.array_equal(alone[name], spread[name]) for name in ARRAYS)


@pytest.mark.parametrize("shared", [True, False])
def test_a_long_video_is_mapped_to_the_same_bits(tmp_path, monkeypatch, shared, threaded_cluster):
    frames = write_zarr(tmp_path / "frames", drawn(), (2, 14, 17))
    poses = np.tile(POSES, (2, 1)) if shared else POSES.reshape(5, 140, 24)
    monkeypatch.setattr(tiling, "_FRAMES_PER_DRAWING", 1)
    reduced = run(frames, tmp_path / "reduced", poses=poses, table=True)
    monkeypatch.setattr(tiling, "_MANY_FRAME_RUNS", 3)
    plan = score_poses(frames, tmp_path / "plan", rig=RIG, poses=poses, pixel_size=7, **PLANNED)
    assert (reduced.tasks, plan.n_tasks) == (3, 1)

    monkeypatch.setattr(ArraySource, "__getstate__", None)  # Workers must read a shared copy.
    with threaded_cluster(2) as client:
        spread = run(frames, tmp_path / "spread", poses=poses, table=True, client=client)
    assert all(np.array_equal(reduced[name], spread[name]) for name in ARRAYS)


@pytest.mark.parametrize(
    ("frames", "frames_per_chunk", "poses", "poses_per_chunk", "released"),
    [
        ((1, 64, 64), 1, (1, 1000000), 3000, (1, 60000, False)),
        ((50000, 64, 64), 48, (1, 2000), 2000, (240, 2000, True)),
        ((900, 480, 640), 300, (1, 5000), 100, (37, 300, False)),
        ((900, 64, 64), 3, (900, 5000), 700, (3, 700, True)),
        ((100000, 64, 64), 10, (1, 1000000), 10000, (390, 10000, False)),
    ],
)
def test_units_stay_as_released_so_that_unfinished_runs_resume(
    tmp_path, frames, frames_per_chunk, poses, poses_per_chunk, released
):
    zarr.create_array(
        tmp_path / "f", shape=frames, chunks=(frames_per_chunk, *frames[1:]), dtype="u2"
    )
    zarr.create_array(
        tmp_path / "p", shape=(*poses, 24), chunks=(1, poses_per_chunk, 24), dtype="f4"
    )
    sources = (gpuflow.open_frames(tmp_path / name) for name in "fp")
    cut = tiling.Tiling(*sources, RIG, top_k=10, keeps_costs=False)
    assert (cut.run_frames, cut.run_poses, cut.streams_frames) == released


def test_huge_inputs_are_planned_without_being_read(tmp_path):
    def blank(name, shape, chunks):
        return zarr.create_array(tmp_path / name, shape=shape, chunks=chunks, dtype="uint16")

    video, poses = (
        blank("video", (10**7, 480, 640), (1, 480, 640)),
        blank("poses", (10**10, 24), (10**5, 24)),
    )
    options = {"rig": RIG, "pixel_size": 2, **PLANNED}
    plans = [
        score_poses(video, tmp_path / "out", poses=POSES, **options),
        score_poses(drawn()[0], tmp_path / "out", poses=poses, **options),
        track_pose(video, tmp_path / "out", **options),
    ]
    assert [plan.n_tasks for plan in plans] == [1, 1, 8]  # One for each stage.
    assert all(sum(plan.host_memory.values()) < 1 << 30 for plan in plans)


def test_one_frame_keeps_every_worker_busy(tmp_path, threaded_cluster, watch):
    poses = np.tile(POSES, (6, 1))
    with threaded_cluster(2) as client:
        watcher = watch(client)
        result = run(drawn()[0], tmp_path / "out", poses=poses, client=client)
    assert len(watcher.workers_below(*watcher.named("store"))) == 2
    assert_ranks(result, score(RIG, poses, drawn()[:1], CAMERA).cost)
    assert "cost" not in result


def test_each_frame_has_its_own_candidates(tmp_path, device):
    poses = POSES[:15].reshape(5, 3, 24).copy()
    poses[1, 2, 7] = 0
    frames = write_zarr(tmp_path / "frames", drawn(), (3, 14, 17))
    with pytest.warns(GpuflowWarning, match="1 of 15 poses are invalid"):
        result = run(frames, tmp_path / "out", poses=poses, device=device)
    cost = score(RIG, poses, drawn(), CAMERA, device="cpu").cost
    np.testing.assert_array_equal(result.best_cost, np.sort(cost))
    assert (result.best_index[1, 2], result.n_invalid.values.tolist()) == (-1, [0, 1, 0, 0, 0])


@pytest.mark.parametrize("floor", ["auto", 500, "image"])
def test_raw_depth_with_a_floor_a_unit_and_a_mask(tmp_path, floor):
    depth = np.rint(10 * (500 - drawn())).astype(np.uint16)
    depth[:, 7, 8] = 0
    mask = np.arange(14 * 17).reshape(14, 17) > 2
    np.save(tmp_path / "floor.npy", np.full((14, 17), 500))
    floor = tmp_path / "floor.npy" if floor == "image" else floor
    result = run(depth, tmp_path / "out", floor=floor, unit=0.1, mask=mask)
    assert result.best_index[:, 0].values.tolist() == [5, 300, 699, 20, 21]
    assert result.best_cost[:, 0].max() < 3
    assert (result.n_valid == 14 * 17 - 4).all()


def test_the_command_with_a_pinhole_camera_and_its_picture(tmp_path, command):
    camera = overhead_pinhole((24, 30))
    frames = np.rint(render(RIG, POSES[7:9], camera)).astype(np.uint16)
    frames[:, 12] = 0
    optics = {name: np.asarray(value).tolist() for name, value in vars(camera).items()}
    del optics["shape"], optics["background"]
    (tmp_path / "camera.json").write_text(json.dumps(optics))
    np.savez(tmp_path / "rig.npz", **RIG.arrays())
    np.savez(tmp_path / "in.npz", frames=frames, poses=POSES)
    arguments = [
        "score-poses",
        tmp_path / "in.npz",
        tmp_path / "out",
        "--rig",
        tmp_path / "rig.npz",
    ]
    arguments += ["--poses", f"{tmp_path}/in.npz::poses", "--camera", tmp_path / "camera.json"]
    assert command(*arguments, "--floor", 310, "--top-k", 2, "--tau", "inf", "--workers", 0)[0] == 0
    result = gpuflow.open_result(tmp_path / "out")
    assert_ranks(result, score(RIG, POSES, frames, camera, tau=np.inf).cost)
    images = [axes.images[0].get_array() for axes in gpuflow.plot(result).axes if axes.images]
    assert len(images) == 6
    assert all(np.abs(residual).max() <= 0.5 and residual.mask.any() for residual in images[4:])

    (tmp_path / "camera.json").write_text('{"fx": 70}')
    status, _, error = command(*arguments)
    assert (status, "is no camera" in error) == (2, True)


def test_tables_of_poses_and_exports_that_read_back(tmp_path):
    (tmp_path / "few.csv").write_text("TX;Head.Y;rz\n1,5;20;0\n-3;0;90\n")
    poses = np.tile(RIG.rest_pose(), (2, 1))
    poses[:, [0, 22, 5]] = (1.5, 20, 0), (-3, 0, 90)
    first = run(drawn(), tmp_path / "first", poses=tmp_path / "few.csv")
    assert_ranks(first, score(RIG, poses, drawn(), CAMERA).cost)
    table, joints = gpuflow.export(tmp_path / "first", tmp_path / "tables")
    assert list(pd.read_csv(joints).columns[:5]) == ["frame", "rank", "rump_x", "rump_y", "rump_z"]
    again = run(drawn(), tmp_path / "again", poses=table)
    np.testing.assert_array_equal(again.best_cost, first.best_cost)
    assert (again.best_index == [0, 1]).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tx,j9.y\n1,2\n", "column 'j9.y'"),
        ("frame,tx\n0,1\n1,1\n", "equally many rows"),
        ("1,2\n", "needs 24"),
    ],
)
def test_a_bad_table_is_named(tmp_path, text, message):
    (tmp_path / "poses.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        run(drawn(), tmp_path / "out", poses=tmp_path / "poses.csv")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"poses": POSES[:, :20]}, "have 20 numbers each, but this rig needs 24"),
        ({"poses": POSES[:6].reshape(2, 3, 24)}, "2 lists of poses for 5 frames"),
        ({"poses": POSES[:0]}, "no poses"),
        ({"pixel_size": None}, "either a pixel size or a camera"),
        ({"pixel_size": -1}, "pixel_size must be"),
        ({"top_k": 0}, "top_k must be"),
        ({"floor": np.ones((3, 3))}, "The floor has shape"),
        ({"rig": 3}, "rig must be"),
    ],
)
def test_bad_options_write_nothing(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        run(drawn(), tmp_path / "out", **change)
    assert not any(tmp_path.iterdir())


def test_a_changed_rig_or_candidate_is_never_reused(tmp_path):
    poses = write_zarr(tmp_path / "poses", POSES, (300, 24))
    run(drawn(), tmp_path / "out", poses=poses)
    with pytest.raises(ResultConflictError):
        run(drawn(), tmp_path / "out", poses=poses, rig=make_rodent(rings=4, sides=6))
    (poses / "c/2/0").write_bytes((poses / "c/1/0").read_bytes())
    with pytest.raises(ResultConflictError):
        run(drawn(), tmp_path / "out", poses=poses)
