import numpy as np
import pytest
import tifffile
import xarray as xr
from matplotlib.image import imread

import gpuflow
from gpuflow.jobs.detector import demo
from gpukernels.device import find_gpus
from tests.emulator.setup import without_stand_ins
from tests.gpuflow.helpers import assert_histogram, files_under, flip_a_bit, python, random_frames

FRAMES = random_frames((12, 6, 10), "int16") - 3
HISTOGRAM = ("histogram", "in.zarr", "out.zarr", "--bins", 8, "--range", "-2e0", 14)


@pytest.fixture(autouse=True)
def _in_a_folder_with_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gpuflow.ingest(FRAMES, "in.zarr", chunks=4, quiet=True)


def test_from_a_binary_file_to_a_picture(command, tmp_path):
    (tmp_path / "frames.bin").write_bytes(b"head" + FRAMES.astype(">i2").tobytes())
    layout = ("--shape", 6, 10, "--dtype", ">i2", "--offset", 4, "--chunks", 5, 3, 10)

    assert command("ingest", "frames.bin", "in.zarr", *layout, "--overwrite", "--quiet") == (
        0,
        "",
        "",
    )
    assert command(*HISTOGRAM)[0] == 0
    assert_histogram(xr.open_zarr("out.zarr"), FRAMES, 8, -2, 14)

    status, info, _ = command("info", "out.zarr", "--verify")
    assert status == 0
    assert "complete, all checksums good" in info
    assert "counts (row: 6, col: 10, bin: 8) uint32" in info
    assert "n_bins 8, xmin -2.0, xmax 14.0" in info

    assert command("plot", "out.zarr", "--pixel", 0, 0, "--pixel", 5, 9)[0] == 0
    assert imread("out.png").std() > 0
    assert "out.png exists; use --overwrite" in command("plot", "out.zarr")[2]


def test_a_dry_run_itemises_and_writes_nothing(command, tmp_path):
    before = files_under(tmp_path)
    status, plan, _ = command(*HISTOGRAM, "--dry-run", "--workers", 2)
    assert status == 0
    for text in ("2 workers", "Tasks        3,", "Bytes read   1.41 kiB", "counts"):
        assert text in plan
    assert files_under(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("histogram", "inn.zarr", *HISTOGRAM[2:]), "inn.zarr"),
        (("histogram", "in.zarr", "in.zarr", *HISTOGRAM[3:], "--overwrite"), "holds the input"),
        (("histogram", "line.npy", *HISTOGRAM[2:]), "(5,)"),
        (("histogram", "in.zarr", "line.npy/out", *HISTOGRAM[3:]), "Cannot write in"),
        (HISTOGRAM[:5], "--range"),
        ((*HISTOGRAM[:-2], 3, 3), "xmin must be below xmax"),
        ((*HISTOGRAM[:-2], 0, "inf"), "must be finite"),
        ((*HISTOGRAM, "--memory-limit", "10MB"), "give --memory-limit"),
        ((*HISTOGRAM, "--device", "gpu"), "Cannot run on the GPU"),
        (("ingest", "in.zarr", "out.zarr", "--chunks", "1,x"), "not a whole number"),
        (("info", "nothing.zarr"), "was not found"),
        (("info", "line.npy"), "not a stack of frames"),
        (("plot", "in.zarr", "-o", "no/folder/a.png"), "no/folder"),
        (("histgram",), "invalid choice"),
        ((), "COMMAND"),
    ],
)
def test_bad_input_is_one_line_and_touches_nothing(command, tmp_path, arguments, message):
    np.save("line.npy", np.arange(5))
    before = files_under(tmp_path)

    status, output, error = command(*arguments)

    assert (status, output) == (2, "")
    assert error.startswith("gpuflow: error: ")
    assert error.count("\n") == 1
    assert message in error
    assert files_under(tmp_path) == before


def test_a_damaged_chunk_on_a_real_cluster_is_one_line(command, tmp_path):
    flip_a_bit(tmp_path / "in.zarr/frames/c/1/0/0")

    done = python("-m", "gpuflow", *HISTOGRAM, "--workers", 2, "--quiet")

    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert "c/1/0/0" in done.stderr
    assert "unfinished" in command("info", "out.zarr")[1]
    assert "unfinished" in command("plot", "out.zarr")[2]


def test_harm_to_a_result_is_found_and_repaired(command, tmp_path):
    command(*HISTOGRAM)
    chunk = tmp_path / "out.zarr/counts/c/0/0/0"
    flip_a_bit(chunk)
    assert "counts/c/0/0/0 of" in command("info", "out.zarr", "--verify")[2]
    assert "is damaged" in command("plot", "out.zarr")[2]
    chunk.unlink()
    assert "has lost chunk counts/c/0/0/0" in command("info", "out.zarr")[2]
    assert "Repaired 1 chunk" in command(*HISTOGRAM)[2]
    assert "all checksums good" in command("info", "out.zarr", "--verify")[1]


def test_devices_without_a_gpu(command):
    assert "Jobs will use the CPU: " in command("devices")[1]


@pytest.mark.cuda
def test_devices_with_gpus(command):
    listing = command("devices")[1]
    assert listing.count("compute capability") == len(find_gpus()) > 0
    assert "a test kernel ran on" in listing


def test_the_demo(command, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_SHAPE", (10_000, 20, 20))
    status, _, messages = command("demo")
    assert status == 0
    assert "Dashboard: http://127.0.0.1:" in messages
    frames = xr.open_zarr("gpuflow-demo/frames.zarr").frames
    histogram = xr.open_zarr("gpuflow-demo/histogram.zarr")
    counted = histogram.counts.sum("bin") + histogram.underflow + histogram.overflow
    assert ((counted + histogram.invalid).values == len(frames)).all()
    assert imread("gpuflow-demo/fit.png").std() > 0


def test_help_imports_nothing_heavy():
    code = "import sys, gpuflow.cli; gpuflow.cli._parser(); print(*sys.modules)"
    imported = set(python("-c", code, check=True).stdout.split())
    assert not imported & {"cupy", "dask", "numba", "xarray", "zarr"}


def test_the_base_install_runs_the_job_and_names_a_missing_extra(tmp_path):
    tifffile.imwrite("frames.tif", FRAMES)
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["cupy", "dask_cuda", "tifffile", "imagecodecs"]))
import gpuflow, gpuflow.cli
assert all(getattr(gpuflow, name) for name in gpuflow.__all__)
assert gpuflow.cli.main({list(map(str, HISTOGRAM))}) == 0
sys.exit(gpuflow.cli.main(["ingest", "frames.tif", "tiff.zarr"]))
"""
    done = python("-c", code, env=without_stand_ins())

    assert done.returncode == 2, done.stderr
    assert done.stderr.endswith('pip install "gpuflow[tiff]"\n')
    assert_histogram(xr.open_zarr("out.zarr"), FRAMES, 8, -2, 14)


@pytest.mark.cuda
def test_a_dry_run_for_a_gpu_itemises_its_memory(command):
    _, plan, _ = command(*HISTOGRAM, "--dry-run", "--device", "gpu")
    assert "two batches of frames" in plan.partition("GPU memory")[2]


def test_a_small_job_imports_neither_xarray_nor_the_dashboard():
    job = f"gpuflow.cli.main({list(map(str, HISTOGRAM))})"
    code = f"import sys, gpuflow.cli; {job}; print(*sys.modules)"
    imported = set(python("-c", code, check=True).stdout.split())
    assert "numba" in imported
    assert not imported & {"bokeh", "matplotlib", "pandas", "xarray"}
