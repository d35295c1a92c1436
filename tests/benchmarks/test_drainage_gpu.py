import json

import drainage_gpu
import pytest


@pytest.mark.cuda
def test_gpu_check_passes_and_gives_no_rates(tmp_path):
    drainage_gpu.main(["--check", "--json", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert [list(row) for row in report["tables"]["draining"]] == [["contender", "cells"]] * 5
    assert {"work": "fill"} in report["tables"]["passes"]
    assert report["targets"] == []
