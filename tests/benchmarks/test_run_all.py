import json
from importlib import import_module

import _workloads
import numpy as np
import pytest
import run_all
from _scaling import model

import workflows
from tests.gpuflow.cases import all_cases


def test_a_workflow_with_no_workload_is_timed_on_its_test_case(tmp_path):
    name, source, *options = _workloads.from_case(all_cases()["ingest"], tmp_path, 2)
    assert (name, np.load(source).shape[0], options) == ("ingest", 800, ["--chunks", "10"])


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


@pytest.mark.parametrize(
    "reason", ["with a working GPU", pytest.param("emulated", marks=pytest.mark.emulator)]
)
@pytest.mark.parametrize("name", [name for name in run_all.SCRIPTS if name.endswith("_gpu")])
def test_gpu_figures_need_a_real_card(name, reason, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        import_module(name).main(["--json", str(tmp_path / "report.json")])
    assert reason in capsys.readouterr().err
    assert not (tmp_path / "report.json").exists()


def test_a_script_that_fails_or_hangs_loses_no_other_figures(tmp_path, monkeypatch, capsys):
    report = {"benchmark": "Sound", "settings": {}, "tables": {}, "targets": []}
    scripts = {
        "fails": "import sys; open(sys.argv[2], 'w').write('{'); sys.exit(1)",
        "hangs": "import time; time.sleep(600)",
        "sound": f"import sys; open(sys.argv[2], 'w').write({json.dumps(report)!r})",
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(run_all, "SCRIPTS", {name: tmp_path / name for name in scripts})
    assert run_all.main(["--out", str(tmp_path), "--minutes", "0.04"]) == 1
    assert capsys.readouterr().out.endswith("fails FAILED. hangs FAILED.\n")
    assert "## Sound" in (tmp_path / "tables.md").read_text()


def test_the_model_of_scaling_by_hand():
    """10,000 s of decoding, 1,000 s of merges and 200 s of round trips; 2,000 tasks in 400 s."""
    tables = {
        "overheads": {
            "overheads, with TLS": [{"task_ms": 100, "partial_mb": 1562.5, "merge_s": 1}]
        },
        "feeding": {"2 threads": [{"mb_per_s": 5000}]},
        "scheduler": {"tasks that wait": [{"tasks_per_s": 5, "last_merges_s": 2}]},
    }
    rows = model({name: {"tables": each} for name, each in tables.items()})
    assert [row["seconds"] for row in rows] == [11_205, 1410, 413]
