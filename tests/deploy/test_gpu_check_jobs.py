"""Between them, the demos and other_jobs.py run every command."""

import argparse
import re
import subprocess
import sys

import pytest

import gpuflow
from gpuflow.cli import _parser
from gpuflow.jobs import families
from tests.deploy.gpu_check_script import script

OTHER_JOBS = script.ROOT / "deploy" / "gpu_check" / "other_jobs.py"


def called_in(*files):
    return {name for file in files for name in re.findall(r"gpuflow\.(\w+)\b", file.read_text())}


def job_commands():
    commands = argparse.ArgumentParser().add_subparsers()
    for family in families():
        family.add_commands(commands)
    return commands.choices


def test_the_other_jobs_are_exactly_those_that_no_demo_runs():
    in_demos = called_in(*script.ROOT.glob("workflows/gpuflow/jobs/*/*demo.py"))
    for name, parser in job_commands().items():
        used = parser.get_default("command").__code__.co_names
        (job,) = (word for word in used if word.islower() and word in gpuflow.__all__)
        assert (job in in_demos) != (job in called_in(OTHER_JOBS)), name


@pytest.mark.cuda
@pytest.mark.emulator
def test_the_other_jobs_pass_their_checks(tmp_path):
    command = [sys.executable, "-m", "deploy.gpu_check.other_jobs", tmp_path / "jobs", "gpu", "1"]
    done = subprocess.run(command, cwd=script.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = [gpuflow.open_result(store) for store in tmp_path.glob("jobs/*.zarr")]
    assert len(results) == OTHER_JOBS.read_text().count("**options: Any")
    every, jobs = _parser()._subparsers._group_actions[0].choices, job_commands()
    for name in every.keys() - jobs.keys() - {"demo", "devices"}:  # Those two are steps.
        assert f"gpuflow {name} succeeds." in done.stdout + done.stderr
    assert not any("CPU" in result.attrs["devices"] for result in results)
