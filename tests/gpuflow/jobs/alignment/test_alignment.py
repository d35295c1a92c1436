import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import gpuflow
from gpuflow import align_stack, warp_stack
from gpuflow.errors import GpuflowWarning, ResultConflictError
from gpukernels.sift import warp_batch
from tests.gpuflow.cases import assert_same_bits
from tests.gpukernels.sift.scenes import corner_error, motion, texture

HERE = {"workers": 0, "quiet": True}


def errors(result, truth):
    shape = result.attrs["input"]["shape"][1:3]
    pairs = zip(result["matrix"].values, truth, strict=True)
    return np.array([corner_error(found, true, shape) for found, true in pairs])


@pytest.fixture(scope="module")
def aligned(drift, tmp_path_factory):
    out = tmp_path_factory.mktemp("aligned") / "out"
    return align_stack(drift[0], out, polish=True, margin=3, fill=7, device="cpu", **HERE)


def test_the_stack_is_aligned_to_its_first_frame(drift, aligned):
    frames, truth = drift
    # Shot noise on sixty grains allows about 0.007 pixels at the corners.
    assert errors(aligned, truth).max() < 0.02
    np.testing.assert_array_equal(aligned["matrix"][0], np.eye(3))
    assert aligned["aligned"].dtype == frames.dtype
    # The coordinates are the reference's, whatever the margin.
    inside = aligned["aligned"].sel(row=slice(0, 95), col=slice(0, 111)).values
    np.testing.assert_array_equal(inside[0], frames[0])
    assert (aligned["aligned"][0, :3] == 7).all()
    residual = (inside[-1] - 1.0 * frames[0])[20:-20, 20:-20]
    assert np.median(abs(residual)) < 1.2 * np.sqrt(np.median(frames[0]))  # shot noise

    assert not aligned["status"].any()
    assert aligned["polished"].all()
    assert (aligned["matches"] >= aligned["inliers"]).all()
    centre = np.array([55.5, 47.5, 1])
    np.testing.assert_allclose(aligned["shift_y"], (truth @ centre)[:, 1] - 47.5, atol=0.01)
    np.testing.assert_allclose(
        np.radians(aligned["rotation"]), np.arcsin(truth[:, 1, 0]), atol=2e-4
    )


def test_the_reference_may_be_any_frame_or_an_image_of_another_dtype(drift, tmp_path):
    frames, truth = drift
    truth = truth @ np.linalg.inv(truth[-2])
    for name, reference, number in [("frame", -2, 6), ("image", frames[-2] / 3e4, -1)]:
        result = align_stack(frames, tmp_path / name, reference=reference, warp=False, **HERE)
        assert errors(result, truth).max() < 0.1
        assert "aligned" not in result
        assert (result["reference"] == number).all()
    with pytest.raises(ResultConflictError):
        align_stack(frames, tmp_path / "image", reference=frames[0] / 3e4, warp=False, **HERE)
    with pytest.raises(gpuflow.InputError, match="transforms only"):
        gpuflow.export(result, tmp_path / "stack.tif")
    assert "not found" in gpuflow.plot(result).axes[0].texts[0].get_text()


@pytest.mark.parametrize(("reference", "method"), [(0, "auto"), ("previous", "features")])
def test_bad_frames_are_flagged_and_spoil_nothing(
    drift, reference, method, tmp_path, threaded_cluster
):
    frames, truth = drift[0].copy(), drift[1]
    frames[2], frames[3], frames[6] = 9, texture((96, 112), 1), texture((96, 112), 2)
    good = [0, 1, 4, 5, 7]

    def align(name, stack, chunk, **where):
        stored = zarr.create_array(tmp_path / f"{name}.in", data=stack, chunks=(chunk, 96, 112))
        how = {"reference": reference, "method": method, "quiet": True}
        return align_stack(stored, tmp_path / name, **how, **where)

    with pytest.warns(GpuflowWarning, match=r"3 of 8 frames \(2, 3, 6\)"):
        result = align("one", frames, 8, workers=0)
    with pytest.warns(GpuflowWarning), threaded_cluster(2) as client:
        other = align("many", frames, 1, client=client)

    stranger = 2 if method == "features" else 3
    assert result["status"].values.tolist() == [0, 0, 1, stranger, 0, 0, stranger, 0]
    assert errors(result, truth)[good].max() < 0.15
    matrices = result["matrix"].values
    np.testing.assert_array_equal(matrices[[2, 3, 6]], matrices[[1, 1, 5]])
    np.testing.assert_array_equal(
        matrices[good], align("good", frames[good], 2, workers=0, warp=False)["matrix"]
    )
    for name in result.data_vars:
        assert result[name].values.tobytes() == other[name].values.tobytes(), name


def test_a_chain_follows_a_scene_that_changes_entirely(tmp_path):
    strip = texture((70, 260), sigma=2.5)
    frames = np.stack([strip[:, left : left + 80] for left in range(0, 181, 30)])
    result = align_stack(
        frames, tmp_path / "out", model="translation", reference="previous", **HERE
    )
    np.testing.assert_allclose(result["shift_x"], -np.arange(0, 181, 30), atol=0.05)
    assert result["reference"].values.tolist() == [0, 0, 1, 2, 3, 4, 5]


def test_a_mask_hides_what_does_not_move(drift, tmp_path):
    frames, mask = drift[0][[0, -1]], np.zeros((96, 112), bool)
    frames[:, :, :60], mask[:, 66:] = 80 * texture((96, 60)).astype("u2"), True
    options = {"polish": True, "warp": False, **HERE}
    assert errors(align_stack(frames, tmp_path / "all", **options), drift[1][[0, -1]])[1] > 5
    masked = align_stack(frames, tmp_path / "masked", mask=mask, **options)
    assert errors(masked, drift[1][[0, -1]])[1] < 0.02


@pytest.mark.cuda
def test_the_gpu_aligns_as_the_cpu_does(drift, tmp_path):
    frames = drift[0][:3, :64, :64]
    options = {"reference": "previous", "upsample": False, "polish": True, **HERE}
    options["method"] = "features"
    cpu, gpu = (align_stack(frames, tmp_path / d, device=d, **options) for d in ("cpu", "gpu"))
    assert errors(gpu, cpu["matrix"].values).max() < 0.001
    np.testing.assert_array_equal(gpu["inliers"], cpu["inliers"])
    expected = warp_batch(frames, gpu["matrix"].values, device="cpu")
    np.testing.assert_allclose(gpu["aligned"], expected, atol=1)


def test_transforms_apply_to_a_second_channel_from_a_result_or_its_csv(aligned, tmp_path, command):
    colour = np.random.default_rng(0).random((8, 96, 112, 3))
    np.save(tmp_path / "colour.npy", colour)
    gpuflow.export(aligned, tmp_path / "motion.csv")
    common = ("warp", tmp_path / "colour.npy", "--fill", "nan", "--workers", 0, "--quiet")
    assert command(*common, tmp_path / "a", "--transforms", aligned.encoding["source"])[0] == 0
    assert (
        command(*common, tmp_path / "b", "--transforms", tmp_path / "motion.csv", "--margin", 3)[0]
        == 0
    )

    expected = warp_batch(colour, aligned["matrix"].values, fill=np.nan, margin=3, device="cpu")
    np.testing.assert_array_equal(gpuflow.open_result(tmp_path / "a")["aligned"], expected)
    assert_same_bits(tmp_path / "a", tmp_path / "b")
    assert (
        pd.read_csv(tmp_path / "motion.csv").inliers.tolist() == aligned["inliers"].values.tolist()
    )


def test_attributes_are_kept_and_lost_pixels_stay_lost(tmp_path):
    attrs = {"units": "counts", "energies": [7.1, 7.2], "invalid_value": 65535}
    frames = np.full((2, 4, 5), 10, np.uint16)
    frames[1, 2, 2] = 65535
    zarr.create_array(tmp_path / "in", data=frames, attributes=attrs)
    shifts = [motion((4, 5), shift=(0.25, 0))] * 2
    for name, stack in {"a": tmp_path / "in", "b": xr.DataArray(frames, attrs=attrs)}.items():
        result = warp_stack(stack, tmp_path / name, transforms=shifts, **HERE)["aligned"]
        assert result.values[1, 2].tolist() == [10, 65535, 65535, 10, 0]
        assert (result.attrs["units"], result.attrs["energies"]) == ("counts", [7.1, 7.2])


def test_the_tiff_holds_the_aligned_stack(aligned, tmp_path):
    import tifffile

    gpuflow.export(aligned, tmp_path / "stack.tiff")
    with tifffile.TiffFile(tmp_path / "stack.tiff") as tiff:
        assert len(tiff.pages) == 8
        np.testing.assert_array_equal(tiff.asarray(), aligned["aligned"], strict=True)
    with pytest.raises(gpuflow.InputError, match=r"\.csv, \.tif"):
        gpuflow.export(aligned, tmp_path / "stack.png")


def test_the_picture_shows_the_means_and_the_drift(drift, aligned):
    before, after, _, shifts, *_ = gpuflow.plot(aligned, source=drift[0]).axes
    np.testing.assert_allclose(before.images[0].get_array(), drift[0].mean(axis=0))
    middle = np.s_[20:-20, 20:-20]
    expected = aligned["aligned"].values.mean(axis=0)[middle]
    np.testing.assert_allclose(after.images[0].get_array()[middle], expected, atol=0.5)
    np.testing.assert_array_equal(shifts.lines[0].get_ydata(), aligned["shift_x"])

    recovered = gpuflow.plot(aligned).axes[0]
    assert "recovered" in recovered.get_title()
    ratio = recovered.images[0].get_array()[middle].data / drift[0].mean(axis=0)[middle]
    assert np.median(abs(ratio - 1)) < 0.01
    with pytest.raises(gpuflow.InputError, match="from 0 to 7"):
        gpuflow.plot(aligned, frames=[8])


def test_the_picture_of_a_keypoint_fit_shows_its_matches_and_needs_no_score(drift, tmp_path):
    result = align_stack(drift[0][:2], tmp_path / "out", method="features", warp=False, **HERE)
    axes = gpuflow.plot(result.drop_vars("score"), source=drift[0][:2]).axes
    assert axes[2].lines[0].get_label() == f"{int(result['inliers'][-1])} inliers"
    np.testing.assert_array_equal(axes[5].lines[0].get_ydata(), result["inliers"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reference": 8}, "from 0 to 7"),
        ({"reference": np.zeros((96, 112))}, "is blank"),
        ({"reference": np.eye(5)}, "one image of 96 x 112"),
        ({"mask": np.zeros((96, 112))}, "zero everywhere"),
        ({"model": "elastic"}, "translation, rigid"),
        ({"model": "homography", "polish": True}, "polish needs"),
        ({"fill": -1}, "uint16 can hold"),
        ({"margin": 10**6}, "smaller margin"),
        ({"method": "phase"}, "auto, features, intensity"),
        ({"patch": 8}, "patch must be"),
        ({"max_shift": -2}, "max_shift"),
        ({"ratio": 2}, "ratio"),
        ({"min_inliers": 1}, "min_inliers"),
        ({"value_range": (3, 3)}, "value_range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options_are_refused_before_anything_is_written(drift, options, words, tmp_path):
    with pytest.raises(gpuflow.InputError, match=words):
        align_stack(drift[0], tmp_path / "out", **options, **HERE)
    assert not list(tmp_path.iterdir())


def test_transforms_that_do_not_suit_are_refused(drift, aligned, tmp_path):
    for stack, out, words in [
        (drift[0][1:], tmp_path / "out", "8 transforms for the 7 frames"),
        (drift[0][:, 1:], tmp_path / "out", "the same size"),
        (drift[0], aligned.encoding["source"], "holds the input"),
    ]:
        with pytest.raises(gpuflow.InputError, match=words):
            warp_stack(stack, out, transforms=aligned, overwrite=True, **HERE)


@pytest.mark.parametrize("name", ["keypoints", "align"])
def test_a_huge_stack_is_planned_from_its_metadata(name, tmp_path, command):
    zarr.create_array(
        tmp_path / "in", shape=(10**8, 1024, 1024), chunks=(8, 1024, 1024), dtype="u2"
    )
    status, text, _ = command(name, tmp_path / "in", tmp_path / "out", "--dry-run")
    assert (status, "Host memory" in text) == (0, True)
