"""Frames of a real CCD (EMVA 1288 reference set 001), against the answers that come with them."""

import numpy as np
import pytest
import xarray as xr

from gpukernels.device import find_gpus
from tests.gpuflow.helpers import python, write_bitshuffle

FRAME_BYTES = 50 * 96 * 128 * 2
DARK_BINS = ("--bins", 8, "--range", 0, 32)


def moments(result):
    """Each pixel's mean and variance, which bins one count wide give exactly."""
    counts, values = result.counts.values.astype(float), result.bin.values
    mean = (counts * values).sum(axis=2) / 50
    return mean, (counts * (values - mean[..., None]) ** 2).sum(axis=2) / 49


@pytest.fixture
def ccd(sample_data):
    return sample_data("histogram/ccd_dark_bright.npz")


@pytest.fixture(params=["ingest", "bitshuffle-lz4"])
def store(request, ccd, tmp_path, command):
    """Stores the dark or the bright frames. Returns their path, and their size as stored."""

    def write(name):
        if request.param == "ingest":
            path = tmp_path / f"{name}.zarr"
            assert command("ingest", f"{ccd}::{name}", path, "--chunks", 3)[0] == 0
            return path, sum(file.stat().st_size for file in path.glob("frames/c/*/*/*"))
        path = write_bitshuffle(tmp_path / f"{name}.h5", np.load(ccd)[name])
        return path, path.stat().st_size

    return write


def assert_dark_counts(result):
    assert result.counts[0, 0].values.tolist() == [0, 1, 4, 28, 16, 1, 0, 0]
    everywhere = result.counts.sum(("row", "col")).values.tolist()
    assert everywhere == [64, 5689, 79655, 275762, 214404, 37461, 1355, 10]


# Starting processes is slow, so the other two pairs run only in this one, below.
@pytest.mark.parametrize(
    ("store", "device"),
    [("bitshuffle-lz4", "cpu"), pytest.param("ingest", "gpu", marks=pytest.mark.cuda)],
    indirect=["store"],
)
def test_dark_frames_on_two_workers(store, tmp_path, device):
    workers = 2 if device == "cpu" else min(2, len(find_gpus()))
    options = (*DARK_BINS, "--device", device, "--workers", workers)

    done = python("-m", "gpuflow", "histogram", store("dark")[0], tmp_path / "out", *options)

    assert done.returncode == 0, done.stderr
    result = xr.open_zarr(tmp_path / "out")
    assert_dark_counts(result)
    assert (result.backend, len(result.devices), result.merge_levels) == (device, workers, workers)
    assert sum(each["workers"] for each in result.decoders) == (device == "gpu") * workers
    if result.devices[0] == "Emulated GPU":  # A card need not win on so few bytes.
        assert result.decoded_bytes == {"gpu": FRAME_BYTES}


@pytest.mark.cuda
@pytest.mark.emulator
def test_the_frames_cross_the_link_as_they_are_stored(
    store, tmp_path, command, traffic, monkeypatch
):
    monkeypatch.setattr("gpuflow.runtime.planning.resources.default_threads", lambda: 1)
    monkeypatch.setattr("gpuflow.runtime.api.feed._MIN_READ_BYTES", 1)  # for a trial of one chunk
    path, stored = store("dark")

    assert command("histogram", path, tmp_path / "out", *DARK_BINS, "--device", "gpu")[0] == 0

    assert_dark_counts(xr.open_zarr(tmp_path / "out"))
    trial_share, bin_table = 4 / 50, 4 << 16
    assert stored < 0.4 * FRAME_BYTES
    assert 0.95 * stored < traffic["to device"] - bin_table < stored * (1.02 + 2 * trial_share)
    answer = 96 * 128 * (8 * 4 + 3 * 8)
    assert answer < traffic["to host"] < answer + trial_share * FRAME_BYTES + 2000


@pytest.mark.usefixtures("gpu_wins")
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_photon_transfer_gain(store, tmp_path, command, device):
    known = {"dark": (1, 29, 9066799, 9.5259), "bright": (1870, 2087, 1214010846, 553.4710)}
    means, variances = {}, {}
    for name, (low, high, total, variance) in known.items():
        bins = ("--bins", high - low + 1, "--range", low - 0.5, high + 0.5, "--device", device)
        assert command("histogram", store(name)[0], tmp_path / name, *bins)[0] == 0
        result = xr.open_zarr(tmp_path / name)
        spectrum = result.counts.sum(("row", "col")).values
        means[name], variances[name] = moments(result)

        assert result.decoded_bytes == {"gpu" if device == "gpu" else "host": FRAME_BYTES}
        assert spectrum.sum() == 50 * 96 * 128
        assert min(spectrum[0], spectrum[-1]) > 0
        assert spectrum @ result.bin.values == total
        assert variances[name].mean() == pytest.approx(variance, abs=5e-5)  # as given, rounded

    assert means["dark"][0, 0] == pytest.approx(14.44)
    assert np.sqrt(variances["dark"][0, 0] * 49 / 50) == pytest.approx(2.67701, abs=5e-6)
    gain = (variances["bright"] - variances["dark"]).mean() / (
        means["bright"] - means["dark"]
    ).mean()
    assert gain == pytest.approx(0.27736, abs=5e-6)
