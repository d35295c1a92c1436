"""The photon benchmarks run, at tiny sizes."""

import json

import photons_aare
import photons_gpu
import pytest


@pytest.mark.cuda
def test_the_gpu_benchmark_agrees_with_the_cpu(tmp_path):
    photons_gpu.main(["--check", "--json", str(tmp_path / "report.json")])
    assert len(json.loads((tmp_path / "report.json").read_text())["tables"]["results agree"]) == 4


def test_aare_gives_the_same_energy_and_clusters(tmp_path):
    pytest.importorskip("aare")
    sizes = ["--frames", "2", "--side", "60", "--module-rows", "8", "--repeats", "1"]
    photons_aare.main([*sizes, "--json", str(tmp_path / "report.json")])
    rows = json.loads((tmp_path / "report.json").read_text())["tables"]["same clusters"]
    assert [row["clusters"] > 0 for row in rows] == [True] * 3
