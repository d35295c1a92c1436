"""The default method of `align`, on the kinds of stack that keypoints fail on."""

import numpy as np
import pytest
import xarray as xr
import zarr
from scipy import ndimage

import gpuflow
from gpuflow import align_stack
from gpuflow.errors import GpuflowWarning, ResultConflictError
from gpuflow.jobs.alignment import reporting, settling
from gpukernels.correlation.geometry import drift
from tests.gpukernels.correlation.scenes import errors, jitter, photons, seen, steady_drift, texture

HERE = {"workers": 0, "quiet": True, "device": "cpu"}
SHAPE = (72, 88)
SCENE = 2000 + 300 * texture((140, 160))
TRUTH = jitter(SHAPE, 5)
FRAMES = photons(seen(SCENE, TRUTH, SHAPE))


def found(frames, out, **options):
    return align_stack(frames, out, warp=False, **HERE, **options)


def steps(matrices):
    return matrices[1:] @ np.linalg.inv(matrices[:-1])


@pytest.mark.parametrize(
    ("name", "border", "pixels", "most"),
    [("pc12", 10, 4, 0.03), ("two_photon", 8, 3, 0.1), ("vnc_sections", 24, 8, 3)],
)
def test_real_stacks_follow_a_planted_motion(name, border, pixels, most, sample_data, tmp_path):
    """The sections come in register, to about 1.6 pixels. The movies have motion of their own."""
    frames = np.load(sample_data(f"align/{name}.npz"))["frames"][:6].astype(float)
    still = frames[:, border:-border, border:-border]
    shape = still.shape[1:]
    planted = jitter(shape, len(frames), pixels)
    moved = np.concatenate([seen(f, [m], shape) for f, m in zip(frames, planted, strict=True)])
    result = found(moved, tmp_path / "moved", method="intensity")
    assert not result["status"].any()
    ours = result["matrix"].values
    if name == "vnc_sections":
        assert result.summary["compared_with"] == "neighbours"
        assert errors(steps(ours), steps(planted), shape).mean() < most
    else:
        own = found(still, tmp_path / "still", method="intensity")["matrix"].values
        assert errors(ours, planted @ own, shape).mean() < most


def growing(count, change):
    """Frames that jitter, and whose linear part changes steadily up to 1 + `change`."""
    centre, truth = np.divide(SHAPE[::-1], 2), np.tile(np.eye(3), (count, 1, 1))
    truth[:, :2, :2] += np.multiply.outer(np.linspace(0, 1, count), change)
    truth[:, :2, 2] = centre - truth[:, :2, :2] @ centre
    truth = jitter(SHAPE, count, 3, 1) @ truth
    return photons(seen(SCENE, truth, SHAPE)), truth


@pytest.mark.parametrize(
    ("count", "change", "remedy", "options"),
    [
        (8, [[0.03, 0], [0, 0.03]], "similarity", {}),
        (12, [[0.05, 0], [0, 0.05]], "similarity", {"reference": "previous"}),
        (4, [[0, 0.08], [0, 0]], "affine", {}),
    ],
)
def test_a_motion_beyond_the_model_is_flagged_with_one_that_fits(
    count, change, remedy, options, tmp_path
):
    frames, truth = growing(count, change)
    with pytest.warns(GpuflowWarning, match=f"cannot express.*give --model {remedy}"):
        rigid = found(frames, tmp_path / "rigid", **options)
    off, status = errors(rigid["matrix"].values, truth, SHAPE), rigid["status"].values
    assert set(status) == {0, 6}
    assert off[status == 0].max() < 0.6 < 1.5 < off.max()
    assert abs(rigid["shift_x"] - drift(truth, SHAPE)[0]).max() < 0.3  # Each keeps its own motion.
    freer = found(frames, tmp_path / "freer", model=remedy, **options)
    assert not freer["status"].any()
    assert errors(freer["matrix"].values, truth, SHAPE).max() < 0.2


def test_a_reference_image_at_another_scale_is_flagged(tmp_path):
    frames, _ = growing(2, [[0.03, 0], [0, 0.03]])
    with pytest.warns(GpuflowWarning, match="give --model similarity"):
        assert found(frames, tmp_path / "out", reference=frames[1]).status.values.tolist() == [6, 0]


def test_a_bent_noisy_scan_is_straightened_alike_in_any_chunks(tmp_path):
    (y, x), scene = np.indices(SHAPE), 20 * np.exp(0.6 * texture((100, 120)))
    waves = np.random.default_rng(0).uniform(-1.5, 1.5, (18, 1, 1)) * np.sin(y / 20)
    waves[0] = 0
    frames = photons([ndimage.map_coordinates(scene, [y + 9, x + 9 - wave]) for wave in waves])

    def align(name, chunk):
        stored = zarr.create_array(tmp_path / f"{name}.in", data=frames, chunks=(chunk, *SHAPE))
        return align_stack(stored, tmp_path / name, patch=32, **HERE)

    result = align("one", 18)
    assert result["node_row"].values.tolist() == [0, 16, 32, 48, 64, 80]
    assert not result["field"][0].any()
    ramp = np.broadcast_to(x.astype(float), frames.shape)
    places = gpuflow.warp_stack(ramp, tmp_path / "x", transforms=result, **HERE)["aligned"].values
    assert abs(places - x - waves)[:, 8:-8, 8:-8].mean() < 0.08
    assert (result["template"].values - scene[9:81, 9:97])[8:-8, 8:-8].std() < np.sqrt(20) / 2
    other = align("many", 7)
    for name in result.data_vars:
        assert result[name].values.tobytes() == other[name].values.tobytes(), name


def test_one_channel_steers_all(tmp_path):
    both = np.stack([photons(np.full(FRAMES.shape, 50)), FRAMES], axis=-1)
    dims, names = ("time", "y", "x", "channel"), {"channel": ["noise", "cells"]}
    movie = xr.DataArray(both, dims=dims, coords=names)
    result = align_stack(movie, tmp_path / "out", channel="cells", **HERE)
    assert errors(result["matrix"].values, TRUTH, SHAPE).max() < 0.05
    noise = gpuflow.warp_stack(both[..., 0], tmp_path / "noise", transforms=result, **HERE)
    np.testing.assert_array_equal(result["aligned"][..., 0], noise["aligned"])
    with pytest.raises(ResultConflictError, match="channel"):
        align_stack(movie, tmp_path / "out", channel=0, **HERE)
    with pytest.raises(gpuflow.InputError, match="--channel"):
        align_stack(movie, tmp_path / "none", **HERE)


def test_a_blank_first_frame_gives_way_but_one_that_was_chosen_is_refused(tmp_path):
    frames = FRAMES.copy()
    frames[[0, 3]] = 0
    with pytest.warns(GpuflowWarning) as said:
        result = found(frames, tmp_path / "out")
    assert "frame 1 fixes the coordinates" in str(said[0].message)
    assert result["status"].values.tolist() == [1, 0, 0, 1, 0]
    truth = TRUTH @ np.linalg.inv(TRUTH[1])
    assert errors(result["matrix"].values, truth, SHAPE)[[1, 2, 4]].max() < 0.1  # shot noise: 0.03
    with pytest.raises(gpuflow.InputError, match="Frame 3 is blank"):
        found(frames, tmp_path / "chosen", reference=3)


def test_a_chain_is_chosen_and_broken_alike_in_runs_of_any_length(tmp_path, monkeypatch):
    truth = steady_drift(SHAPE, 4, (3, -2))
    scenes = (2000 + 300 * texture((140, 160), seed=seed) for seed in (0, 1))
    frames = photons(np.concatenate([seen(scene, truth, SHAPE) for scene in scenes]))
    frames[6] = 0

    def align(name):
        with pytest.warns(GpuflowWarning) as said:
            result = found(frames, tmp_path / name, reference=2, method="intensity")
        assert "A new chain begins at frame 4:" in str(said[-1].message)
        return result

    result = align("whole")
    assert result["status"].values.tolist() == [0, 0, 0, 0, 3, 0, 1, 0]
    assert result["reference"].values.tolist() == [0, 0, 1, 2, 4, 4, 5, 5]
    np.testing.assert_allclose(result["shift_x"], [-6, -3, 0, 3, 3, 6, 6, 12], atol=0.05)
    # No option shortens a run, which has thousands of frames.
    monkeypatch.setattr(settling, "_RUN_BYTES", 400)
    monkeypatch.setattr(reporting, "_FRAMES_AT_A_TIME", 3)
    in_runs = align("runs")
    assert in_runs["matrix"].encoding["chunks"][0] == 3
    assert in_runs.equals(result)
    assert in_runs.summary == result.summary


def test_a_fixed_pattern_is_taken_off_or_else_flagged(tmp_path):
    shape = (112, 112)
    truth = steady_drift(shape, 5, (6, 4))
    sample = seen(2000 + 300 * texture((180, 180), 3), truth, shape)
    frames = photons(sample * (1 + 0.15 * texture(shape, 1, seed=1)))
    with pytest.warns(GpuflowWarning, match="aligned to what moves"):
        result = found(frames, tmp_path / "out", method="intensity", reference="previous")
    assert errors(result["matrix"].values, truth, shape).max() < 0.4
    with pytest.warns(GpuflowWarning, match="Nothing was aligned.*5 with two motions"):
        assert (found(frames, tmp_path / "features", method="features")["status"] == 5).all()


def test_one_object_that_moves_over_a_still_ground_is_told_of(tmp_path):
    """It may be a crawling cell on a dish, or the whole sample under dust."""
    y, x = np.indices(SHAPE)
    cell = [3000 * np.exp(-((x - 30 - 2 * k) ** 2 + (y - 36) ** 2) / 60) for k in range(8)]
    frames = photons(2000 + 300 * texture(SHAPE, 1) + np.array(cell))
    with pytest.warns(GpuflowWarning, match="aligned to what stays. If that is dust"):
        result = found(frames, tmp_path / "out")
    assert not result["status"].values.any()
    assert errors(result["matrix"].values, [np.eye(3)] * 8, SHAPE).max() < 0.2


def test_keypoints_that_agree_by_chance_are_caught_by_the_score(tmp_path):
    fields = np.zeros((3, 128, 128))
    for field, random in zip(fields, map(np.random.default_rng, range(3)), strict=True):
        field[tuple(random.integers(4, 124, (2, 140)))] = 28_000
    frames = photons(100 + ndimage.gaussian_filter(fields, (0, 1.5, 1.5)))
    with pytest.warns(GpuflowWarning, match="Nothing was aligned"):
        result = found(frames, tmp_path / "out", method="features", model="homography")
    assert result["status"].values.tolist() == [0, 3, 3]
    assert (result["inliers"] >= 6).all()


@pytest.mark.parametrize(("kept", "status"), [([0], 0), ([0, 1], 0), ([0, 5], 1)])
def test_the_exit_status_is_1_if_nothing_aligned(kept, status, tmp_path, command):
    frames = np.concatenate([FRAMES, photons(np.full((1, *SHAPE), 100))])
    np.save(tmp_path / "in.npy", frames[kept])
    arguments = (tmp_path / "in.npy", tmp_path / "out", "--no-warp", "--workers", 0, "--quiet")
    outcome, _, message = command("align", *arguments)
    assert (outcome, "no frame was aligned" in message) == (status, bool(status))
    assert gpuflow.open_result(tmp_path / "out")["status"][0] == 0


def test_the_plan_counts_only_what_the_method_uses(tmp_path):
    def purposes(**options):
        return align_stack(FRAMES, tmp_path / "out", dry_run=True, **HERE, **options).host_memory

    assert "polishing" in purposes(method="features", polish=True)
    assert "polishing" not in purposes(method="features")
    assert "the detector" not in purposes(method="intensity")
