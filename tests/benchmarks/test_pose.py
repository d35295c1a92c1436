import json

import _pose
import numpy as np
import pose_cpu
import pose_gpu
import pytest

from tests.gpuflow.helpers import python


def test_opengl_gives_the_same_costs(tmp_path):
    """In a process of its own: Mesa brings another LLVM than Numba's, and sets the environment."""
    pytest.importorskip("moderngl", reason="the OpenGL peer, moderngl, is not installed")
    sizes = ["--poses", 40, "--repeats", 1, "--videos", 1, "--frames", 2]
    done = python(pose_cpu.__file__, *sizes, "--json", tmp_path / "report.json")
    if "The peer needs" in done.stderr:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["targets"]


def test_different_costs_do_not_pass():
    costs = np.linspace(500, 5000, 100)
    assert _pose.costs_agree(costs, costs + 10 * (np.arange(100) == 50))
    assert not _pose.costs_agree(costs, costs + 1)
    assert not _pose.costs_agree(costs, costs[[1, 0, *range(2, 100)]])


@pytest.mark.cuda
def test_gpu_check_passes_and_gives_no_rates(tmp_path):
    pose_gpu.main(["--check", "--json", str(tmp_path / "report.json")])
    text = (tmp_path / "report.json").read_text()
    assert [row["same_bits_as_cpu"] for row in json.loads(text)["tables"]["scoring"]] == [True] * 4
    assert "per_s" not in text
