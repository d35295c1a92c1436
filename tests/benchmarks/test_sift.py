import json

import pytest


def report_of(name, tmp_path, *arguments):
    pytest.importorskip(name).main([*arguments, "--json", str(tmp_path / "report.json")])
    return json.loads((tmp_path / "report.json").read_text())


def test_cpu_contenders_agree(tmp_path):
    report = report_of("sift_cpu", tmp_path, "--rows", "128", "--cols", "256", "--repeats", "1")
    assert len(report["tables"]["keypoints"]) == 3


def test_warping_agrees_with_opencv(tmp_path):
    report = report_of("warp_cpu", tmp_path, "--small", "24", "--large", "40", "--repeats", "1")
    assert [len(rows) for rows in report["tables"].values()] == [9, 9]


def test_quality_is_measured_for_both(tmp_path):
    tables = report_of("sift_quality", tmp_path, "--pairs", "1")["tables"].values()
    assert [0 < row["median_px"] < 0.3 for rows in tables for row in rows] == [True] * 8


@pytest.mark.cuda
def test_gpu_check_passes_and_gives_no_times(tmp_path):
    report = report_of("sift_gpu", tmp_path, "--check")
    assert [list(row) for rows in report["tables"].values() for row in rows] == [["contender"]] * 5
    assert report["targets"] == []
