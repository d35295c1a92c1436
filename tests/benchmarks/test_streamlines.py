import json

import pytest
import streamlines_cpu
import streamlines_gpu


def test_cpu_benchmark_follows_the_same_lines_as_vtk(tmp_path):
    pytest.importorskip("vtkmodules")
    path = tmp_path / "report.json"
    streamlines_cpu.main(
        ["--side", "80", "--every-row", "1", "--repeats", "1", "--json", str(path)]
    )
    report = json.loads(path.read_text())
    assert report["settings"]["median_pixels_from_vtk"] < 0.02


@pytest.mark.cuda
def test_gpu_check_passes_and_gives_no_rates(tmp_path):
    streamlines_gpu.main(["--check", "--json", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert [list(row) for row in report["tables"]["tracing"]] == [["contender", "steps"]] * 4
    assert len({row["steps"] for row in report["tables"]["tracing"][:3]}) == 1
    assert report["targets"] == []
