import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import gpuflow
from gpuflow import label_regions
from gpuflow.jobs.paint.labels import LabelJob
from gpukernels.regions import cuda_labelling
from tests.gpuflow.helpers import python, write_zarr
from tests.gpukernels.regions.peaks import host_peak

IMAGES = np.random.default_rng(0).integers(0, 10, (7, 9, 20), np.uint8)


def labelled(source, out, **options):
    result = label_regions(source, out, **{"workers": 0, "quiet": True} | options)
    return result.compute(scheduler="synchronous")


def assert_matches_scipy(result, masks):
    rows = []
    for frame, mask in enumerate(masks):
        labels, count = ndimage.label(mask)
        np.testing.assert_array_equal(result.labels[frame], labels)
        assert result.n_regions[frame] == count
        for region, (y, x) in enumerate(ndimage.find_objects(labels), start=1):
            rows.append([frame, region, (labels == region).sum(), x.start, y.start, x.stop, y.stop])
    columns = [result[name] for name in ("region_frame", "region_label", "area", "box")]
    assert np.column_stack(columns).tolist() == rows
    return rows


def test_masks_in_ragged_chunks(device, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuflow.jobs.paint.labels._PIXELS_PER_CHUNK", 2 * 9 * 20)
    masks = IMAGES > 4
    masks[2:4] = False
    store = write_zarr(tmp_path / "masks.zarr", masks, (3, 5, 20))
    result = labelled(store, tmp_path / "out.zarr", device=device)
    assert_matches_scipy(result, masks)
    routes = result.attrs["summary"]["routes"]
    assert [(row["work"], row["route"], row["count"]) for row in routes] == [("label", device, 4)]


@pytest.mark.parametrize("threshold", [-0.5, 4, 4.5, 300, float("inf")])
def test_integers_are_compared_exactly(threshold):
    job = LabelJob(gpuflow.open_frames(IMAGES), threshold, False)
    np.testing.assert_array_equal(job.mask(IMAGES), IMAGES.astype(float) > threshold)


@pytest.mark.parametrize("channels", [(), (4,)])
def test_the_plan_covers_a_checkerboard(tmp_path, channels):
    board = np.indices((2, 700, 700)).sum(axis=0) % 2 * 255
    frames = np.uint8(np.multiply.outer(board, np.ones(channels)))
    options = {"threshold": 128, "workers": 0, "quiet": True}
    planned = label_regions(frames, tmp_path / "out", dry_run=True, **options).host_memory
    label_regions(frames[:, :9, :9], tmp_path / "compiled", **options)
    peak = host_peak(lambda: label_regions(frames, tmp_path / "out", **options))
    assert peak <= sum(planned.values()) - planned["Python and libraries"]


def test_nan_is_in_no_region_even_when_inverted(tmp_path):
    images = np.where(IMAGES[:2] == 0, np.nan, IMAGES[:2])
    result = labelled(images, tmp_path / "out.zarr", threshold=5, invert=True)
    assert_matches_scipy(result, images <= 5)


def test_transparent_pixels_count_as_white(tmp_path):
    drawing = np.zeros((1, 9, 20, 4), np.uint8)
    drawing[..., 3] = 255 * (IMAGES[:1] > 5)
    assert_matches_scipy(labelled(drawing, tmp_path / "out.zarr", threshold=254), IMAGES[:1] <= 5)


def test_a_stack_of_no_frames(tmp_path):
    assert_matches_scipy(labelled(IMAGES[:0], tmp_path / "out.zarr"), [])


@pytest.mark.emulator
def test_a_failing_gpu_warns_once_and_the_cpu_finishes(tmp_path, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(cuda_labelling, "label_stack", fail)
    with pytest.warns(gpuflow.GpuflowWarning, match="finished on the CPU.*illegal") as caught:
        result = labelled(IMAGES > 4, tmp_path / "out.zarr")
    assert len(caught) == 1
    assert_matches_scipy(result, IMAGES > 4)


def test_the_command_needs_no_extra_and_its_result_exports(tmp_path):
    np.save(tmp_path / "in.npy", IMAGES)
    without_extras = "import sys; sys.modules['cv2'] = sys.modules['PIL'] = None; " + (
        "from gpuflow.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    out = tmp_path / "out.zarr"
    ran = python("-c", without_extras, "label", tmp_path / "in.npy", out, "--threshold", 4)
    assert ran.returncode == 0, ran.stderr
    result = gpuflow.open_result(out).compute(scheduler="synchronous")
    rows = assert_matches_scipy(result, IMAGES > 4)
    gpuflow.export(out, tmp_path / "files")
    table = pd.read_csv(tmp_path / "files/regions.csv")
    assert list(table) == ["frame", "label", "area", "x0", "y0", "x1", "y1"]
    assert table.to_numpy().tolist() == rows
    np.testing.assert_array_equal(np.load(tmp_path / "files/labels.npy"), result.labels)
    titles = [axes.get_title() for axes in gpuflow.plot(out, frames=[3]).axes]
    assert titles == [f"Frame 3: {int(result.n_regions[3])} regions"]
