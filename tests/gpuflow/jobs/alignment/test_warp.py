"""The warp job, its transforms, and what its exports keep."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr

import gpuflow
from gpuflow.jobs.alignment.sampling import curve_of, statuses_of
from gpuflow.jobs.alignment.transforms import Bend, read_transforms
from gpuflow.jobs.alignment.warping import WarpJob
from gpuflow.runtime import Output, Workflow, flag_attributes, run
from gpuflow.runtime.api.foresight import PENDING
from gpukernels.sift import AlignStatus, warp_batch
from tests.gpukernels.sift.scenes import motion

HERE = {"workers": 0, "quiet": True, "device": "cpu"}
SHAPE = (20, 28)
RANDOM = np.random.default_rng(0)
MOVIE = RANDOM.integers(0, 999, (5, *SHAPE, 2), "u2")
MATRICES = np.array([motion(SHAPE, 3 * k, (k / 3, -k)) for k in range(5)])
FIELD = RANDOM.normal(size=(5, 4, 5, 2)).astype("f4")
AS_TCYX = {"imagej": True, "metadata": {"axes": "TCYX"}}
FIELD_DIMS = ("frame", "node_row", "node_col", "xy")
CHANNELS = xr.DataArray(MOVIE, {"channel": ["dapi", "gfp"]}, ("frame", "row", "col", "channel"))


class FromAStore(Workflow):
    name = "from-a-store"

    def __init__(self):
        self.source = gpuflow.open_frames(CHANNELS)

    def parameters(self):
        return {}

    def outline(self, fits):
        return [self.job(PENDING)]

    def job(self, store):
        return WarpJob(self.source, store, 0, 2, "cubic", Bend((4, 5), 7.5))

    def conduct(self, stages):
        store = stages.scratch(WarpJob(self.source, MATRICES, 0, 0))
        store.add([Output.of("field", FIELD_DIMS, FIELD)])
        stages.compute(self.job(store))


def test_workers_read_the_transforms_of_an_earlier_stage_and_move_every_channel(tmp_path):
    result = run(FromAStore(), tmp_path / "out", **HERE)
    how = {"interpolation": "cubic", "field": FIELD, "node_spacing": 7.5, "margin": 2}
    np.testing.assert_array_equal(result.aligned, warp_batch(MOVIE, MATRICES, device="cpu", **how))
    assert result.aligned.dims == ("frame", "row", "col", "channel")
    assert result.channel.values.tolist() == ["dapi", "gfp"]


@pytest.fixture(scope="module")
def found():
    """A result of align as it is opened, of which frames 1 and 3 are flagged."""
    along = {
        "status": np.uint8([0, 3, 0, 4, 0]),
        "score": np.float32([30, 2, 20, 9, 25]),
        "reference": np.zeros(5, int),
        "shift_x": np.arange(5) / 3,
        "shift_y": -np.arange(5.0),
        "rotation": 3.0 * np.arange(5),
    }
    result = xr.Dataset(
        {name: ("frame", values) for name, values in along.items()},
        {"frame": np.arange(5), "node_row": 7.5 * np.arange(4), "node_col": 7.5 * np.arange(5)},
        {
            "workflow": "align",
            "input": {"location": "nowhere", "shape": list(MOVIE.shape)},
            "parameters": {"margin": 2, "channel": 1},
        },
    )
    result["status"].attrs = flag_attributes(AlignStatus)
    result["matrix"] = ("frame", "matrix_row", "matrix_col"), MATRICES
    return result.assign(field=(FIELD_DIMS, FIELD)).chunk(frame=2)


def test_a_bend_is_applied_kept_and_told_from_another(found, tmp_path, command):
    tifffile.imwrite(movie := tmp_path / "movie.tif", MOVIE.transpose(0, 3, 1, 2), **AS_TCYX)
    first = gpuflow.warp_stack(movie, tmp_path / "a", transforms=found, **HERE)
    how = {"field": FIELD, "node_spacing": 7.5, "margin": 2, "device": "cpu"}
    np.testing.assert_array_equal(first.aligned, warp_batch(MOVIE, MATRICES, **how))

    options = ("--interpolation", "nearest", "--workers", 0, "--quiet")
    assert command("warp", movie, tmp_path / "b", "--transforms", tmp_path / "a", *options)[0] == 0
    expected = warp_batch(MOVIE, MATRICES, interpolation="nearest", **how)
    np.testing.assert_array_equal(gpuflow.open_result(tmp_path / "b").aligned, expected)

    again = gpuflow.warp_stack(movie, tmp_path / "a", transforms=found.compute(), **HERE)
    assert again.finished == first.finished
    for other in (
        {"transforms": found.assign(field=-found.field)},
        {"transforms": found.drop_vars("field")},
        {"transforms": found, "interpolation": "cubic"},
    ):
        with pytest.raises(gpuflow.ResultConflictError):
            gpuflow.warp_stack(movie, tmp_path / "a", **other, **HERE)
    with pytest.raises(gpuflow.InputError, match="even steps from 0"):
        gpuflow.warp_stack(movie, tmp_path / "c", transforms=found.isel(node_row=[1, 2]), **HERE)


@pytest.mark.parametrize(
    ("matrix", "differs"),
    [
        (motion(SHAPE, shift=(0.3, 2)), False),
        (motion(SHAPE, shift=(1e-4, 0)), True),
        (MATRICES[1], True),
    ],
)
def test_transforms_that_the_edge_tolerance_can_change_are_told_apart(matrix, differs):
    job = WarpJob(gpuflow.open_frames(MOVIE[:1, ..., 0]), matrix[None], 0, 0)
    assert ("edge_tolerance" in job.parameters()) == differs


def test_a_csv_says_that_it_has_no_bend(found, tmp_path):
    with pytest.warns(gpuflow.GpuflowWarning, match="cannot hold the bend"):
        gpuflow.export(found, tmp_path / "a.csv")
    with pytest.raises(gpuflow.InputError, match="cannot hold its bend"):
        read_transforms(tmp_path / "a.csv", gpuflow.open_frames(CHANNELS))


def test_a_csv_keeps_its_frame_size_and_margin_through_a_spreadsheet(found, tmp_path):
    gpuflow.export(found.drop_vars("field"), path := tmp_path / "a.csv")
    table, stack = pd.read_csv(path), gpuflow.open_frames(CHANNELS)
    assert table.score.tolist() == [30, 2, 20, 9, 25]
    edited = table.sort_values("score").rename(columns={"frame_rows": "Frame Rows"})
    edited.to_csv(path, sep=";", decimal=",", index=False)
    read = read_transforms(path, stack)
    np.testing.assert_allclose(read.matrices, MATRICES, atol=1e-12)
    assert read.margin == 2
    with pytest.raises(gpuflow.InputError, match=r"for frames of \(20, 28\) pixels"):
        read_transforms(path, gpuflow.open_frames(CHANNELS[:, ::2, ::2]))
    table.assign(margin=[2, 2, 3, 2, 2]).to_csv(path, index=False)
    with pytest.raises(gpuflow.InputError, match=r"margin column .* has 2 and 3"):
        read_transforms(path, stack)
    table.drop(columns=["frame_rows", "frame_cols", "margin"]).to_csv(path, index=False)
    assert read_transforms(path, stack)[1:3] == (None, 0)


def test_transforms_of_files_that_were_read_in_another_order_draw_a_warning(found, tmp_path):
    for angle in range(-2, 3):
        tifffile.imwrite(tmp_path / f"tilt_{angle}.tif", MOVIE[0, ..., 0])
    of_files = found.drop_vars("field").assign_attrs(input=found.input | {"files": 5})
    assert not read_transforms(of_files, gpuflow.open_frames(tmp_path)).warnings
    with pytest.warns(gpuflow.GpuflowWarning, match="in another order"):
        gpuflow.warp_stack(
            tmp_path, tmp_path / "out", transforms=of_files.drop_vars("score"), **HERE
        )


@pytest.mark.parametrize(
    ("given", "imagej", "ome"),
    [
        (
            {"axes": "TCYX", "unit": "um", "finterval": 2.5},
            {"frames": 5, "channels": 2, "unit": "um", "finterval": 2.5},
            {"SizeT": 5, "SizeC": 2, "PhysicalSizeX": 0.5, "TimeIncrement": 2.5},
        ),
        ({"axes": "TYX"}, {"frames": 5}, {"SizeT": 5}),
        (
            {"axes": "ZYX", "unit": "um", "spacing": 0.04},
            {"slices": 5, "spacing": 0.04},
            {"SizeZ": 5, "SizeT": 1, "PhysicalSizeZ": 0.04},
        ),
    ],
    ids=["channels", "bare", "sections"],
)
def test_imagej_and_ome_readers_see_what_the_input_said(given, imagej, ome, tmp_path):
    pages = MOVIE.transpose(0, 3, 1, 2) if "C" in given["axes"] else MOVIE[..., 0]
    tifffile.imwrite(tmp_path / "in.tif", pages, imagej=True, resolution=(2, 2), metadata=given)
    still = np.tile(np.eye(3), (5, 1, 1))
    result = gpuflow.warp_stack(tmp_path / "in.tif", tmp_path / "out", transforms=still, **HERE)
    gpuflow.export(result, tmp_path / "out.tif")
    with tifffile.TiffFile(tmp_path / "out.tif") as tiff:
        assert tiff.imagej_metadata.items() >= imagej.items()
        pixels = ElementTree.fromstring(tiff.ome_metadata).find("{*}Image/{*}Pixels")
        assert {name: float(pixels.get(name)) for name in ome} == ome
        assert tiff.pages.first.description1.startswith("ImageJ=")
    for reader in ({}, {"is_ome": False}):
        with tifffile.TiffFile(tmp_path / "out.tif", **reader) as tiff:
            assert tiff.series[0].axes == given["axes"]
            np.testing.assert_array_equal(tiff.asarray(), pages)


def test_the_picture_shows_the_guiding_channel_the_bend_and_the_scores(found):
    before, after, bend, _, _, scores = gpuflow.plot(found, source=CHANNELS).axes
    good = [0, 2, 4]
    np.testing.assert_allclose(before.images[0].get_array(), MOVIE[good, ..., 1].mean(axis=0))
    how = {"field": FIELD[good], "node_spacing": 7.5, "margin": 2, "fill": np.nan, "device": "cpu"}
    expected = warp_batch(1.0 * MOVIE[good, ..., 1], MATRICES[good], **how).mean(axis=0)
    known = np.isfinite(expected)
    np.testing.assert_allclose(after.images[0].get_array()[known], expected[known])
    np.testing.assert_array_equal(bend.collections[0].U, FIELD[4, ..., 0].ravel())
    assert [list(line.get_ydata()) for line in scores.lines] == [[30, 2, 20, 9, 25], [6, 6]]
    legend = [text.get_text() for text in scores.get_legend().texts]
    assert legend == ["pass mark", "no match (1)", "ambiguous (1)"]

    overlay = gpuflow.plot(found.drop_vars("field"), source=CHANNELS, frames=[2]).axes[2]
    assert overlay.get_title() == "Frame 2 in green, frame 0 in magenta"


def test_the_curves_of_a_long_stack_keep_their_peaks_in_a_fixed_number_of_points():
    turns = 0.01 * np.arange(200_000)
    turns[123_456] += 100
    frames, values = curve_of(xr.DataArray((turns + 180) % 360 - 180), period=360)
    assert len(values) == 2000
    assert values[frames == 123_400].tolist() == pytest.approx([1234, 1334.56])
    assert values[-1] == pytest.approx(turns[-1])

    status = np.zeros(200_000, "u1")
    status[[7, 8, 150_001]] = 3
    statuses = statuses_of(xr.Dataset({"status": ("frame", status)}))
    assert statuses.counts == {0: 199_997, 3: 3}
    assert (len(statuses.frames[0]), statuses.frames[3].tolist()) == (1000, [7, 150_001])
