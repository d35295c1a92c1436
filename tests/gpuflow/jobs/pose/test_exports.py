"""A track's exports and pictures, from results that are put together here with known poses."""

import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import ndimage

import gpuflow
from gpuflow import InputError
from gpuflow.io.result import flag_attributes
from gpukernels.pose import (
    HeightCamera,
    PinholeCamera,
    TrackStatus,
    forward_kinematics,
    make_rodent,
    render,
    skin,
)
from gpukernels.pose.projection import to_floor, to_pixels

RIG = make_rodent(rings=8, sides=8)
SHAPE, FLOOR = (70, 101), 500.0
LENS = {"fx": 170.0, "fy": 160.0, "cx": 44.0, "cy": 37.0, "near": 1.0}
ABOVE = np.array([[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, -1, FLOOR], [0, 0, 0, 1]])
CAMERAS = {
    "height": HeightCamera(SHAPE, 3.0),
    "pinhole": PinholeCamera(SHAPE, **LENS, world_to_camera=ABOVE, background=FLOOR),
}
KEYPOINTS = ["nose", "left_ear", "right_ear", "neck", "spine", "tail_base"]
VERTICES = [65, 49, 51, 42, 26, 64]
TRACKED = np.array([1, 1, 0, 1, 0, 1], bool)
TIMES = 100 + np.array([0, 1, 2, 3, 5, 6]) / 25


def made_up(folder, view="height"):
    """Six frames, of which one is lost and one is empty, but which all hold numbers."""
    poses = np.tile(RIG.rest_pose(), (6, 1))
    poses[:, 0], poses[:, 1], poses[:, 5] = np.linspace(-50, 70, 6), 30, np.linspace(-40, 200, 6)
    drawn = render(RIG, poses, CAMERAS[view], device="cpu")
    np.save(
        folder / "depth.npy", np.rint(drawn if view == "pinhole" else FLOOR - drawn).astype("u2")
    )
    camera = {**LENS, "world_to_camera": ABOVE} if view == "pinhole" else {"pixel_size": 3.0}
    arena = np.zeros(SHAPE, bool)
    arena[5:60, 4:95] = True
    rig = {
        f"rig_{name}": ([f"{name}_{at}" for at in range(np.ndim(values))], values)
        for name, values in RIG.arrays().items()
        if name != "joint_names"
    }
    measures = ["cost", "misfit", "speed", "length", "width", "height", "area"]
    joints = forward_kinematics(RIG, poses, device="cpu").joints
    vertices = skin(RIG, poses, device="cpu")
    return xr.Dataset(
        {
            **rig,
            **{name: ("frame", np.arange(6.0) + 10 * n) for n, name in enumerate(measures)},
            "pose": (("frame", "parameter"), poses),
            "joints": (("frame", "joint", "axis"), joints),
            "keypoints": (("frame", "keypoint", "axis"), vertices[:, VERTICES]),
            "centre": (("frame", "xy"), poses[:, :2]),
            "heading": ("frame", poses[:, 5]),
            "rearing": ("frame", np.arange(6) > 3),
            "iou": ("frame", np.full(6, 0.875)),
            "confidence": ("frame", [1, 0.5, 1, 1, 1, 1]),
            "status": ("frame", [0, 0, 1, 0, 2, 0], flag_attributes(TrackStatus)),
            "floor": (("row", "col"), np.full(SHAPE, FLOOR, "f4")),
            "arena": (("row", "col"), arena),
        },
        {
            "frame": np.arange(6),
            "time": ("frame", TIMES),
            "parameter": list(RIG.parameter_names),
            "joint": list(RIG.joint_names),
            "keypoint": KEYPOINTS,
        },
        {
            "workflow": "track-pose",
            "parameters": {**camera, "unit": 1.0, "cull": False, "tau": 10.0},
            "input": {"location": str(folder / "depth.npy"), "shape": [6, *SHAPE]},
            "description": {"facts": {"subject": "m1", "start_time": "2018-05-03T13:10:52-04:00"}},
        },
    )


def blanked(values):
    values = np.array(values, float)
    values[~TRACKED] = np.nan
    return values


def read_dlc(path):
    return pd.read_csv(path, header=[0, 1, 2], index_col=0)


def read_movie_of(result, folder):
    av = pytest.importorskip("av")
    (path,) = gpuflow.export(result, folder / "track.mp4")
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.array(frames, int), container.streams.video[0].average_rate


@pytest.mark.parametrize("view", CAMERAS)
def test_points_fall_where_the_renderer_draws_them(view):
    pose, camera = RIG.rest_pose(), CAMERAS[view]
    pose[:3], pose[6:9] = (80, 40, 30), (0.3, 0.6, 0.1)
    rows, cols = np.nonzero(render(RIG, pose, camera, device="cpu") != (view == "pinhole") * FLOOR)
    pixels = to_pixels(skin(RIG, pose, device="cpu"), camera)
    assert np.allclose(pixels.min(axis=0), (cols.min() - 0.5, rows.min() - 0.5), atol=0.75)
    assert np.allclose(pixels.max(axis=0), (cols.max() + 0.5, rows.max() + 0.5), atol=0.75)
    assert np.allclose(to_floor(to_pixels([80, 40, 0], camera), camera), (80, 40))


@pytest.mark.parametrize("view", CAMERAS)
def test_deeplabcuts_table_is_in_pixels_and_has_gaps(tmp_path, view):
    result = made_up(tmp_path, view)
    table = read_dlc(*gpuflow.export(result, tmp_path / "mouse1DLC.csv"))
    assert table.columns.names == ["scorer", "bodyparts", "coords"]
    assert list(table.columns) == [
        ("gpuflow", name, axis) for name in KEYPOINTS for axis in ("x", "y", "likelihood")
    ]
    assert list(table.index) == list(range(6))
    x, y, z = blanked(result.keypoints.sel(keypoint="nose")).T
    expected = (50 + x / 3, 34.5 - y / 3)
    if view == "pinhole":
        expected = (44 + 170 * x / (FLOOR - z), 37 - 160 * y / (FLOOR - z))
    likelihood = blanked([0.875, 0.5, 0, 0.875, 0, 0.875])
    np.testing.assert_allclose(table["gpuflow"]["nose"].T, [*expected, likelihood], atol=1e-4)


def test_the_table_of_measures(tmp_path):
    result = made_up(tmp_path)
    files = gpuflow.export(result, tmp_path / "tables")
    assert [file.stem for file in files] == ["poses", "joints", "measures", "dlc"]
    table = pd.read_csv(files[2])
    assert list(table.status) == ["tracked", "tracked", "lost", "tracked", "empty", "tracked"]
    np.testing.assert_allclose(table.time_s, TIMES)
    np.testing.assert_allclose(table[["x_mm", "y_mm"]], blanked(result.centre))
    for column in table.columns[5:]:
        np.testing.assert_allclose(table[column], blanked(result[column.split("_")[0]]))
    assert len(table.columns) == 14


@pytest.mark.parametrize(
    ("name", "format", "start"),
    [
        ("measurements.csv", None, "frame,tx"),
        ("m1_Measures.CSV", None, "frame,time_s"),
        ("joints_dlc.csv", None, "frame,rump_x"),
        ("a.csv", "DeepLabCut", "scorer"),
        ("folder", "dlc", "scorer"),
    ],
)
def test_a_table_is_chosen_by_its_name_or_format(tmp_path, name, format, start):
    (file,) = gpuflow.export(made_up(tmp_path), tmp_path / name, format=format)
    assert file.read_text().startswith(start)


def test_a_format_that_does_not_suit_is_refused(tmp_path):
    result = made_up(tmp_path)
    for name, format, message in (
        ("a.csv", "nwb", r"end it with \.nwb"),
        ("a.nwb", "csv", r"end it with \.csv"),
        ("a.csv", "sleap", "choose from poses"),
        ("a.h5", None, r"\.csv, \.nwb, \.mp4"),
    ):
        with pytest.raises(InputError, match=message):
            gpuflow.export(result, tmp_path / name, format=format)


def test_nwb_has_the_keypoints_times_and_measures(tmp_path):
    pynwb = pytest.importorskip("pynwb")
    result = made_up(tmp_path)
    (path,) = gpuflow.export(result, tmp_path / "track.nwb")
    with pynwb.NWBHDF5IO(path) as reader:
        assert not pynwb.validate(io=reader)
        file = reader.read()
        assert (file.subject.subject_id, file.session_start_time.timestamp()) == ("m1", 1525367452)
        module = file.processing["behavior"]
        for name in KEYPOINTS:
            series = module["PoseEstimation"].pose_estimation_series[name]
            metres = blanked(result.keypoints.sel(keypoint=name)) / 1000
            np.testing.assert_allclose(series.get_data_in_units(), metres, rtol=1e-6)
            np.testing.assert_allclose(series.timestamps[:], TIMES - 100)
        skeleton = module["PoseEstimation"].skeleton
        assert ["neck", "nose"] in skeleton.nodes[:][skeleton.edges[:]].tolist()
        np.testing.assert_allclose(module["Measures"]["speed"].data[:], blanked(result.speed))
        assert list(module["status"].data) == [0, 0, 1, 0, 2, 0]


def test_a_given_frame_rate_overrules_the_times(tmp_path):
    result = made_up(tmp_path)
    result.attrs["parameters"]["frame_rate"] = 60.0
    table = pd.read_csv(*gpuflow.export(result, tmp_path / "measures.csv"))
    np.testing.assert_allclose(table.time_s, np.arange(6) / 60)
    assert read_movie_of(result.isel(frame=[3]), tmp_path)[1] == 60


def test_a_rig_without_keypoints_gives_its_joints_whatever_their_names(tmp_path):
    names = ["=1+1", "rig:hips", 'a,"b"', "épaule/L", "head"]
    result = made_up(tmp_path).drop_vars(["keypoints", "keypoint", "time"])
    result = result.assign_coords(joint=names)
    (path,) = gpuflow.export(result, tmp_path / "dlc.csv")
    assert path.read_bytes().startswith(b"scorer,")
    assert list(read_dlc(path).columns.unique("bodyparts")) == ["'=1+1", *names[1:]]
    pynwb = pytest.importorskip("pynwb")
    with pynwb.NWBHDF5IO(*gpuflow.export(result, tmp_path / "a.nwb")) as reader:
        series = reader.read().processing["behavior"]["PoseEstimation"]["rig_hips"]
        np.testing.assert_allclose(series.data[:], blanked(result.joints[:, 1]))
        assert (series.rate, "assumed" in series.comments) == (30, True)


def test_both_exports_load_in_movement(tmp_path):
    load_poses = pytest.importorskip("movement.io.load_poses")
    result = made_up(tmp_path)
    nose = blanked(result.keypoints.sel(keypoint="nose"))
    table = load_poses.from_dlc_file(*gpuflow.export(result, tmp_path / "dlc.csv"))
    nwb = load_poses.from_nwb_file(*gpuflow.export(result, tmp_path / "a.nwb"))
    for loaded, expected in ((table, nose[:, :2] / (3, -3) + (50, 34.5)), (nwb, nose)):
        found = loaded.position.sel(keypoints="nose").squeeze()
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert nwb.fps == pytest.approx(25)


@pytest.mark.parametrize("view", CAMERAS)
def test_the_movie_draws_the_fit_on_the_animal(tmp_path, view):
    result = made_up(tmp_path, view)
    frames, rate = read_movie_of(result, tmp_path)
    assert (len(frames), rate) == (6, 25)
    for frame, is_tracked, heading in zip(frames, TRACKED, result.heading.values, strict=True):
        red, green, blue = frame[:, :-324].transpose(2, 0, 1)
        outline, nose = (green > red + 40) & (green > blue + 20), red > green + 120
        assert (outline.sum() > 100, nose.any()) == (is_tracked, is_tracked)
        if is_tracked:
            animal = ndimage.binary_opening(green + red > 150, iterations=2)
            middle = np.mean(np.nonzero(animal), axis=1)
            within = ndimage.binary_fill_holes(ndimage.binary_dilation(outline, iterations=4))
            within = ndimage.binary_erosion(within, iterations=4)
            assert (within & animal).sum() > 0.85 * (within | animal).sum()
            down, right = np.mean(np.nonzero(nose), axis=1) - middle
            assert np.cos(np.arctan2(-down, right) - np.radians(heading)) > 0.98


def test_the_movie_needs_its_frames_and_holds_few_of_them(tmp_path, monkeypatch):
    pytest.importorskip("av")
    result = made_up(tmp_path)
    np.load(tmp_path / "depth.npy").tofile(tmp_path / "moved.bin")
    (tmp_path / "depth.npy").unlink()
    with pytest.raises(InputError, match="give --source"):
        gpuflow.export(result, tmp_path / "a.mp4")
    result.attrs["input"] |= {"stored_dtype": "<u2", "offset": 0}
    gpuflow.export(result, tmp_path / "a.mp4", source=tmp_path / "moved.bin")

    def peak(n_frames):
        longer = result.isel(frame=np.arange(n_frames) % 6).assign_coords(frame=range(n_frames))
        longer.attrs = {**result.attrs, "input": {"shape": [n_frames, *SHAPE]}}
        frames = np.broadcast_to(np.float64(FLOOR), (n_frames, *SHAPE))
        tracemalloc.start()
        gpuflow.export(longer, tmp_path / f"{n_frames}.mp4", source=frames)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    monkeypatch.setattr("gpuflow.jobs.pose.movie._PIXELS_PER_READ", 2 * np.prod(SHAPE))
    assert peak(20) - peak(4) < 6 * 8 * np.prod(SHAPE)


@pytest.mark.parametrize("view", CAMERAS)
def test_the_plot_has_the_arena_the_path_and_the_measures(tmp_path, view):
    result = made_up(tmp_path, view)
    dip = np.uint16(7) * (np.arange(SHAPE[1]) > 50)
    result["floor"] += dip
    figure = gpuflow.plot(result, frames=[3], source=np.load(tmp_path / "depth.npy") + dip)
    by_label = {axes.get_ylabel(): axes for axes in figure.axes}
    assert np.abs(by_label["Residual"].images[0].get_array()).max() <= 0.501
    drawn = {each.get_gid(): each for each in by_label["y (mm)"].collections}
    corners = drawn["arena"].get_paths()[0].vertices
    right = 44.5 * 3 if view == "height" else 50.5 * FLOOR / 170
    assert corners[:, 0].max() == pytest.approx(right)
    steps = [step for step in drawn["path"].get_segments() if len(step) == 2]
    np.testing.assert_allclose(steps, [result.centre[:2]])
    np.testing.assert_allclose(by_label["Speed (mm/s)"].lines[0].get_ydata(), blanked(result.speed))
    assert by_label["Fit"].get_legend_handles_labels()[1][-2:] == ["lost", "empty"]


def test_a_released_track_exports_its_joints(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[3] / "stored/format-1.zip") as archive:
        archive.extractall(tmp_path, [n for n in archive.namelist() if n.startswith("track-pose")])
    result = gpuflow.open_result(tmp_path / "track-pose")
    table = read_dlc(*gpuflow.export(result, tmp_path / "dlc.csv"))["gpuflow"]["head"]
    size, cols = result.attrs["parameters"]["pixel_size"], result.attrs["input"]["shape"][2]
    x = result.joints.sel(joint="head", axis="x")
    np.testing.assert_allclose(table.x, x / size + (cols - 1) / 2, atol=1e-4)
    np.testing.assert_allclose(table.likelihood, 1 - result.misfit, atol=1e-6)
