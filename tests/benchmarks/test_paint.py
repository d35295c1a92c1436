import json

import _painting
import paint_cpu
import paint_gpu
import pytest
from _harness import Report


def test_the_job_is_timed_with_its_kernels_and_a_rerun(tmp_path):
    paint_cpu.generate(tmp_path, 2, (120, 150))
    (run,) = _painting.measure(str(tmp_path / "line"), str(tmp_path / "painted/0001.png"), 1)
    assert 0 < run["kernels"] < run["all"]
    assert run["rerun"] > 0


def test_the_targets_are_ratios_of_one_run():
    report = Report("", {}, {})
    paint_cpu.add_cut(report, "cut", {"all": 2.0, "kernels": 1.0, "rerun": 0.25}, 5.0)
    found = [(target["measured"], target["met"]) for target in report.targets]
    assert found == [(0.4, True), (0.5, False), (0.125, True)]


def test_a_folder_without_cuts_or_a_baseline_without_code_gives_no_figures(tmp_path, capsys):
    for option, message in (("--data", "must hold cuts"), ("--baseline", "no checkout")):
        with pytest.raises(SystemExit, match="2"):
            paint_cpu.main([option, str(tmp_path)])
        assert message in capsys.readouterr().err


@pytest.mark.cuda
def test_the_gpu_check_passes_and_gives_no_times(tmp_path):
    paint_gpu.main(["--check", "--json", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert [list(row) for row in report["tables"]["the back ends agree"]] == [["step"]] * 6
    assert report["targets"] == []
