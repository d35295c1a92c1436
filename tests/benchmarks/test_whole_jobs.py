"""The benchmarks of whole jobs and of the scheduler run, at tiny sizes."""

import json
import sys
from dataclasses import replace

import _jobs
import pytest
import scheduler
import whole_jobs
from _harness import Report


def measured(job, folder):
    report = Report("", {}, {"repeats": 1})
    whole_jobs.measure(report, "histogram", job, folder, is_large=True)
    return report


def test_a_peer_is_timed_only_if_its_answer_agrees(tmp_path):
    (folder := tmp_path / "job").mkdir()
    job = _jobs.label(folder, 2, _jobs.Sources())
    idle = _jobs.Peer("numpy", [sys.executable, "-c", "pass"], lambda: 0)
    report = measured(replace(job, peers={"idle": idle}), folder)
    (row,) = report.tables["whole jobs"]
    assert row["speed_up"] == row["peer_seconds"] / row["seconds"] == report.targets[1]["measured"]
    (folder / "out").rename(folder / "earlier")
    with pytest.raises(SystemExit, match="differs from wrong by 1"):
        measured(replace(job, peers={"wrong": idle._replace(difference=lambda: 1)}), folder)


def test_every_waiting_step_reaches_the_result(tmp_path):
    sizes = ["--workers", "3", "--rounds", "8", "--wait-ms", "1"]
    scheduler.main([*sizes, "--json", str(tmp_path / "report.json")])
    rows = json.loads((tmp_path / "report.json").read_text())["tables"]["tasks that wait"]
    assert [row["tasks"] for row in rows] == [6 + 1, 24 + 4]
