"""The runtime's promises, held against each workflow."""

import shutil
import signal
import sys
import tracemalloc
from contextlib import redirect_stderr
from io import StringIO
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gpuflow
from gpuflow.cli import main
from gpuflow.io.result import open_unchunked
from gpuflow.jobs import families
from gpuflow.runtime import runner
from tests.gpuflow.cases import all_cases, assert_same_bits, with_output
from tests.gpuflow.helpers import flip_a_bit
from tests.gpuflow.killing import killed_midway

CASES = all_cases()


def count(array, value=0):
    return f"{np.count_nonzero(array.values == value):,}"


# Every workflow that judges or finds things ends by counting them.
CLOSING_LINES = {
    "fit-peaks": lambda result: f"Pixels: {count(result.bad_pixels)} good",
    "fit-scurves": lambda result: f"Pixels: {count(result.bad_pixels)} good",
    "calibrate": lambda result: f": {count(result.status)} sound",
    "clusters": lambda result: f"Frames: {count(result.status)} sound",
    "track-pose": lambda result: f"Frames: {count(result.status)} tracked",
    "streamlines": lambda result: f"lines down: {count(result.status[0])} edge",
    "hillslopes": lambda result: f"Cells: {count(result.status)} complete",
    "align": lambda result: f"Frames: {count(result.status)} aligned",
    "keypoints": lambda result: f"Keypoints: {result.sizes['keypoint']:,},",
    "label": lambda result: f"Regions: {result.sizes['region']:,},",
    "paint": lambda result: f"Doubtful regions: {result.sizes['doubt']:,}.",
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    arguments, out = [*CASES[request.param](folder), "--device", "cpu"], folder / "undisturbed"
    with redirect_stderr(StringIO()) as said:
        assert main(with_output(arguments, out, "--workers", 0)) == 0
    return SimpleNamespace(
        name=request.param, arguments=arguments, undisturbed=out, said=said.getvalue()
    )


def test_every_workflow_has_a_case():
    assert {workflow for family in families() for workflow in family.workflows} <= set(CASES)
    assert set(CLOSING_LINES) <= set(CASES)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_resumes_on_other_workers_with_the_same_bits(case, tmp_path, threaded_cluster):
    arguments = with_output(case.arguments, tmp_path / "out")
    status = killed_midway([*arguments, "--workers", "0", "--checkpoint-every", "0"])
    assert status == -signal.SIGKILL
    with pytest.raises(gpuflow.InputError, match="unfinished"):
        gpuflow.open_result(tmp_path / "out")

    with threaded_cluster(2) as client:
        assert main([*arguments, "--scheduler", client.scheduler.address]) == 0

    assert_same_bits(tmp_path / "out", case.undisturbed)
    assert gpuflow.open_result(tmp_path / "out").attrs["units_reused"] > 0


def test_any_array_of_a_result_is_repaired_by_its_command(case, tmp_path, command):
    out = Path(shutil.copytree(case.undisturbed, tmp_path / "out"))
    arguments = with_output(case.arguments, out)
    attributes = gpuflow.open_result(out).attrs
    for harm, array in zip(cycle([flip_a_bit, Path.unlink]), attributes["arrays"]):
        if chunks := sorted(
            f for f in (out / array).rglob("*") if f.name.isdigit() and f.is_file()
        ):
            harm(chunks[len(chunks) // 2])
    shutil.rmtree(out / attributes["arrays"][-1])

    status, _, said = command(*arguments, "--workers", 0)

    assert (status, "Repaired" in said) == (0, True), said
    assert_same_bits(out, case.undisturbed)
    assert gpuflow.open_result(out).attrs == attributes
    assert not (out / "_progress").exists()


def test_the_plan_covers_what_a_run_allocates(case, tmp_path, monkeypatch):
    plans, make = [], runner._plan
    monkeypatch.setattr(runner, "_plan", lambda *given: plans.append(make(*given)))
    tracemalloc.start()
    try:
        assert main(with_output(case.arguments, tmp_path / "out", "--workers", 0)) == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    planned = {**plans[0].host_memory, "Python and libraries": 4 << 20}  # for objects, not arrays
    assert peak <= sum(planned.values())


def test_a_result_is_counted_described_drawn_and_exported(case, tmp_path, command):
    if closing_line := CLOSING_LINES.get(case.name):
        assert closing_line(open_unchunked(case.undisturbed)) in case.said
    status, text, _ = command("info", case.undisturbed)
    assert (status, "result, complete" in text) == (0, True)
    assert command("plot", case.undisturbed, "-o", tmp_path / "picture.png")[0] == 0
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")

    assert command("export", case.undisturbed, tmp_path / "files")[0] == 0
    files = {path: path.stat().st_mtime_ns for path in (tmp_path / "files").iterdir()}
    status, _, message = command("export", case.undisturbed, tmp_path / "files")
    assert (status, "--overwrite" in message) == (2, True)
    assert files == {path: path.stat().st_mtime_ns for path in (tmp_path / "files").iterdir()} != {}
