import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skimage.measure
import tifffile
import xarray as xr
from scipy import ndimage

import gpuflow
from gpuflow import label_regions
from gpuflow.cli import main
from gpuflow.jobs.paint import labels as labelling
from gpukernels.regions import cuda_labelling
from tests.gpuflow.helpers import python, write_zarr
from tests.gpukernels.regions.peaks import host_peak

IMAGES = np.random.default_rng(0).integers(0, 10, (7, 9, 20), np.uint8)
PLACES = ["frame", "label", "area", "x0", "y0", "x1", "y1"]
MEASURES = ["centroid_x", "centroid_y", "intensity"]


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


@pytest.mark.cuda
def test_every_option_reaches_the_table_on_any_device_in_any_chunks(tmp_path):
    images = np.float32(IMAGES[:3] // 3) / 10
    images[IMAGES[:3] == 9] = np.nan
    options = ["--threshold", "0", "--connectivity", "8", "--by-value", "--min-area", "3"]
    for chunk, where in ((1, "gpu"), (2, "cpu")):
        store, out = write_zarr(tmp_path / f"in{chunk}", images, (chunk, 9, 20)), tmp_path / "out"
        running = ["--device", where, "--workers", "0", "--quiet", "--overwrite"]
        assert main(["label", str(store), str(out), *options, *running]) == 0
        gpuflow.export(out, tmp_path / f"{chunk}.csv")
    assert (tmp_path / "1.csv").read_bytes() == (tmp_path / "2.csv").read_bytes()

    rows = []
    for frame, image in enumerate(images.astype(float)):
        labels = skimage.measure.label(IMAGES[frame] // 3 % 3, connectivity=2)
        found = [each for each in skimage.measure.regionprops(labels, image) if each.area >= 3]
        for number, each in enumerate(found, start=1):
            (y0, x0, y1, x1), (y, x) = each.bbox, each.centroid
            total = each.image_intensity[each.image].sum()  # exact, for so few float32
            rows.append([frame, number, each.area, x0, y0, x1, y1, x, y, total])
    table = pd.read_csv(tmp_path / "1.csv", dtype=str).map(float)
    assert list(table) == PLACES + MEASURES
    assert table.to_numpy().tolist() == rows


@pytest.mark.parametrize("option", [{"connectivity": 8}, {"by_value": True}, {"min_area": 2}])
def test_a_result_is_not_reused_for_other_options(tmp_path, option):
    labelled(IMAGES, tmp_path / "out")
    with pytest.raises(gpuflow.ResultConflictError, match=f"{next(iter(option))} unset"):
        labelled(IMAGES, tmp_path / "out", **option)


@pytest.mark.parametrize("option", [{"connectivity": 6}, {"min_area": -1}, {"threshold": "5"}])
def test_bad_options_are_refused_before_any_work(tmp_path, option):
    with pytest.raises(gpuflow.InputError, match=f"{next(iter(option))} must be"):
        labelled(IMAGES, tmp_path / "out", **option)
    assert not (tmp_path / "out").exists()


def test_a_colour_pixel_is_lost_with_any_of_its_samples(tmp_path):
    colours = np.moveaxis(IMAGES[:3], 0, -1)[None]
    marked = xr.DataArray(colours, dims=("frame", "row", "col", "rgb"), attrs={"invalid_value": 4})
    result = labelled(marked, tmp_path / "out", threshold=-1)
    assert_matches_scipy(result, (colours != 4).all(axis=-1))


def test_work_that_was_saved_without_measures_starts_again(tmp_path, monkeypatch):
    store, table = write_zarr(tmp_path / "in", IMAGES, (2, 9, 20)), labelling._table

    def as_released(first, index):
        if first == 4:
            raise OSError("the disk is full")
        return {name: rows for name, rows in table(first, index).items() if name not in MEASURES}

    with monkeypatch.context() as earlier:
        earlier.setattr(labelling, "_table", as_released)
        earlier.setattr(labelling.LabelJob, "stage_name", "label")
        with pytest.raises(OSError, match="full"):
            labelled(store, tmp_path / "out", threshold=4, checkpoint_every=0)
    result = labelled(store, tmp_path / "out", threshold=4)
    assert_matches_scipy(result, IMAGES > 4)
    assert result.intensity.sum() == IMAGES[IMAGES > 4].sum()


def test_a_released_result_exports_the_columns_that_it_has(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[3] / "stored/format-1.zip") as archive:
        archive.extractall(tmp_path, [n for n in archive.namelist() if n.startswith("label/")])
    gpuflow.export(tmp_path / "label", tmp_path / "regions.csv")
    assert list(pd.read_csv(tmp_path / "regions.csv")) == PLACES


@pytest.mark.parametrize(("channels", "by_value"), [((), False), ((4,), False), ((), True)])
def test_the_plan_covers_a_checkerboard(tmp_path, channels, by_value):
    board = np.indices((1 if by_value else 2, 700, 700)).sum(axis=0) % 2 * 254 + 1
    frames = np.uint8(np.multiply.outer(board, np.ones(channels)))
    rule = {"by_value": True} if by_value else {"threshold": 254.5}
    options = {"workers": 0, "quiet": True} | rule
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
    assert list(table) == PLACES + MEASURES
    assert table[PLACES].to_numpy().tolist() == rows
    np.testing.assert_array_equal(np.load(tmp_path / "files/labels.npy"), result.labels)
    (pages,) = gpuflow.export(out, tmp_path / "labels.tif")
    np.testing.assert_array_equal(tifffile.imread(pages), result.labels)
    titles = [axes.get_title() for axes in gpuflow.plot(out, frames=[3]).axes]
    assert titles == [f"Frame 3: {int(result.n_regions[3])} regions"]
