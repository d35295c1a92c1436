import json

import _workloads
import pytest
import run_all
from _scaling import model

import workflows
from gpuflow.jobs import families


def test_every_workflow_has_a_workload():
    assert {name for family in families() for name in family.workflows} <= set(_workloads.WORKLOADS)


def test_a_run_is_split_into_its_parts(tmp_path):
    (tmp_path / "frames.bin").write_bytes(bytes(2000))
    layout = ["--shape", "10", "10", "--dtype", "uint16", "--quiet"]
    out = tmp_path / "out"
    run = workflows.run_on(1, ["ingest", str(tmp_path / "frames.bin"), str(out), *layout], out)
    parts = [run[name] for name in ("start_up", "reading", "kernel", "writing")]
    assert min(parts) > 0
    assert run["planned_mb"] == pytest.approx(400 * 2**20 / 1e6, rel=0.01)


def test_the_page_opens_with_the_targets(tmp_path):
    target = {"name": "gain", "measured": 1.5, "bound": "at least", "target": 2, "met": False}
    report = {"benchmark": "B", "settings": {}, "tables": {"t": [{"a": 1}]}, "targets": [target]}
    (tmp_path / "b.json").write_text(json.dumps(report))
    assert run_all.main(["--out", str(tmp_path), "--only"]) == 0
    lines = (tmp_path / "tables.md").read_text().splitlines()
    assert lines[4] == "| `b` | gain | 1.5 | at least 2 | **no** |"


def test_the_model_of_scaling_by_hand():
    """1,000 tasks, 10,000 s of decoding, 1,000 s of merges and 200 s of round trips."""
    overheads = {"task_ms": 100, "partial_mb": 1562.5, "merge_s": 1}
    job = {"tables": {"overheads, with TLS": [overheads]}}
    rows = list(model(job, {"tables": {"2 threads": [{"mb_per_s": 5000}]}}))
    assert [row["seconds if round trips overlap"] for row in rows] == [11_205, 1408, 35.875]
    assert rows[-1]["seconds if the scheduler takes them in turn"] == 214
