"""The S-curve benchmarks run, at tiny sizes."""

import json

import pytest
import scurves_aare
import scurves_gpu


def test_the_gpu_benchmark_agrees_with_the_cpu(gpu, tmp_path):
    scurves_gpu.main(["--check", "--json", str(tmp_path / "report.json")])
    assert "results agree" in json.loads((tmp_path / "report.json").read_text())["tables"]


def test_both_fits_find_the_thresholds(tmp_path):
    pytest.importorskip("aare")
    scurves_aare.main(["--pixels", "50", "--repeats", "1", "--json", str(tmp_path / "report.json")])
    tables = json.loads((tmp_path / "report.json").read_text())["tables"]
    biases = [row["threshold_bias_in_sigma"] for rows in tables.values() for row in rows]
    assert len(biases) == 9
    assert max(map(abs, biases)) < 0.5
