"""Frames of a real CCD (EMVA 1288 reference set 001), against the answers that come with them."""

import numpy as np
import pytest
import xarray as xr

from gpukernels.device import find_gpus
from tests.gpuflow.helpers import python


def moments(result):
    """Each pixel's mean and variance, which bins one count wide give exactly."""
    counts, values = result.counts.values.astype(float), result.bin.values
    mean = (counts * values).sum(axis=2) / 50
    return mean, (counts * (values - mean[..., None]) ** 2).sum(axis=2) / 49


@pytest.fixture
def ccd(sample_data):
    return sample_data("histogram/ccd_dark_bright.npz")


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_dark_frames_on_two_workers(ccd, tmp_path, command, device):
    workers = 2 if device == "cpu" else min(2, len(find_gpus()))
    assert command("ingest", f"{ccd}::dark", tmp_path / "dark.zarr", "--chunks", 3)[0] == 0
    options = ("--bins", 8, "--range", 0, 32, "--device", device, "--workers", workers)

    done = python("-m", "gpuflow", "histogram", "dark.zarr", "out.zarr", *options, cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    result = xr.open_zarr(tmp_path / "out.zarr")
    assert result.counts[0, 0].values.tolist() == [0, 1, 4, 28, 16, 1, 0, 0]
    everywhere = result.counts.sum(("row", "col")).values.tolist()
    assert everywhere == [64, 5689, 79655, 275762, 214404, 37461, 1355, 10]
    assert (result.backend, len(result.devices), result.merge_levels) == (device, workers, workers)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_photon_transfer_gain(ccd, tmp_path, command, device):
    known = {"dark": (1, 29, 9066799, 9.5259), "bright": (1870, 2087, 1214010846, 553.4710)}
    means, variances = {}, {}
    for name, (low, high, total, variance) in known.items():
        bins = ("--bins", high - low + 1, "--range", low - 0.5, high + 0.5, "--device", device)
        assert command("histogram", f"{ccd}::{name}", tmp_path / name, *bins)[0] == 0
        result = xr.open_zarr(tmp_path / name)
        spectrum = result.counts.sum(("row", "col")).values
        means[name], variances[name] = moments(result)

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
