import json
import sys

import histogram_aare
import histogram_calibration_gpu
import histogram_cpu
import histogram_gain
import histogram_gpu
import histogram_memory
import numpy as np
import pytest
import zarr
from _histogram import FrameMaker, peer_counts, scatter_add


def oracle(samples, n_bins):
    edges = np.arange(n_bins + 1) - 0.5
    bins = np.searchsorted(edges, samples, side="right") - 1
    return np.stack([np.bincount(pixel, minlength=n_bins + 1)[:n_bins] for pixel in bins.T])


@pytest.fixture
def samples():
    """Pixels that fill no whole number of tiles, and values beyond the bins and the spare slots."""
    return np.random.default_rng(0).integers(0, 1200, (50, 203), dtype=np.uint16)


@pytest.mark.parametrize("n_bins", [20, 1000])
def test_cpu_peers_give_the_oracles_counts_at_every_width(samples, n_bins):
    counts, expected = peer_counts(203, n_bins), oracle(samples, n_bins)
    for name, (peer, widths) in histogram_cpu.peers(counts.shape[1]).items():
        for width in widths:
            counts.fill(1)
            peer(samples, counts, width)
            assert np.array_equal(counts[:, :n_bins], expected + 1), (name, width)


def test_gpu_peer_gives_the_oracles_counts(samples):
    counts = np.zeros((203, 1001), np.uint32)
    scatter_add(np, samples, counts, batch_size=16)
    np.testing.assert_array_equal(counts[:, :-1], oracle(samples, 1000))
    np.testing.assert_array_equal(counts[:, -1], (samples >= 1000).sum(axis=0))


@pytest.mark.parametrize(("kind", "std"), [("narrow", 3), ("uniform", 1000 / 12**0.5)])
def test_frames_have_the_spread_that_their_kind_names(kind, std):
    frames = FrameMaker(kind, 8, 8, 1000).fill(np.empty((1000, 8, 8), np.uint16))
    assert frames.max() < 1000
    np.testing.assert_allclose(frames.std(axis=0), std, rtol=0.1)  # 4 standard errors


def test_peak_memory_is_the_commands_own():
    ballast = np.ones(150_000_000, np.uint8)
    idle = histogram_memory.usage_of([sys.executable, "-c", "pass"])
    busy = histogram_memory.usage_of([sys.executable, "-c", "b'x' * 60_000_000"])
    assert idle.peak_bytes < 60e6 < busy.peak_bytes < ballast.nbytes


def test_a_failed_command_gives_no_figures():
    with pytest.raises(SystemExit, match="failed with status 3"):
        histogram_memory.usage_of([sys.executable, "-c", "raise SystemExit(3)"])


def test_memory_benchmark_accepts_only_the_right_counts(tmp_path):
    last_row = histogram_memory.write_store(tmp_path / "frames", (11, 2, 3), 4, 20)
    counts = oracle(zarr.open_array(tmp_path / "frames")[...].reshape(11, 6), 20).reshape(2, 3, 20)
    stored = zarr.create_array(tmp_path / "counts", data=counts)
    histogram_memory.check_counts(tmp_path, 11, last_row)
    stored[...] = np.roll(counts, 1, axis=2)
    with pytest.raises(SystemExit, match="differ from NumPy's"):
        histogram_memory.check_counts(tmp_path, 11, last_row)


@pytest.mark.parametrize(
    ("gpu_gb", "host_gb", "frames", "rows"),
    [(80, 128, 8000, 400), (7, 128, 4000, 400), (80, 8, 2000, 400), (2, 128, 2000, 50)],
)
def test_gpu_sizes_shrink_to_fit(gpu_gb, host_gb, frames, rows):
    sizes = histogram_gpu.Sizes(8000, 400, 400, 1000).fitted(gpu_gb * 10**9, host_gb * 10**9)
    assert sizes == histogram_gpu.Sizes(frames, rows, 400, 1000)


@pytest.mark.cuda
def test_gpu_check_passes_and_gives_no_rates(tmp_path):
    histogram_gpu.main(["--check", "--json", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert list(report["tables"]) == ["counts agree"]
    assert [row["data"] for row in report["tables"]["counts agree"]] == ["narrow", "uniform"]
    assert report["targets"] == []


@pytest.mark.cuda
def test_calibration_check_passes_and_gives_no_rates(tmp_path):
    histogram_calibration_gpu.main(["--check", "--json", str(tmp_path / "report.json")])
    tables = json.loads((tmp_path / "report.json").read_text())["tables"]
    assert [(title, len(rows)) for title, rows in tables.items()] == [("results agree", 4)]


def test_the_gain_benchmark_reports_each_cloud(tmp_path):
    sizes = ["--pixels", "96", "--frames", "5000", "--timed-pixels", "100", "--repeats", "1"]
    histogram_gain.main([*sizes, "--json", str(tmp_path / "report.json")])
    rows = json.loads((tmp_path / "report.json").read_text())["tables"]["accuracy"]
    ours = {row["cloud"]: row["rms_percent"] for row in rows if row["contender"] == "gpukernels"}
    assert tuple(ours) == histogram_gain.CLOUDS
    assert max(ours.values()) < 2


def test_aare_gives_the_same_answers(tmp_path):
    pytest.importorskip("aare", reason="aare is not installed; it needs Python 3.12")
    sizes = ["--frames", "200", "--rows", "8", "--cols", "50", "--fit-pixels", "50"]
    sizes += ["--timed-pixels", "50"]
    histogram_aare.main([*sizes, "--repeats", "1", "--json", str(tmp_path / "report.json")])
    assert len(json.loads((tmp_path / "report.json").read_text())["targets"]) == 5
