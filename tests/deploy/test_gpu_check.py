"""The step runner, and the whole script on a made-up checkout whose GPUs and tools are fakes."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from unittest.mock import patch

import psutil
import pytest

from deploy.gpu_check.summary import summary
from tests.deploy.gpu_check_script import script
from tests.deploy.programs import DEPLOY, write_program

STEPS = ["devices", "tests", "cluster", "other_jobs", "histogram_gpu", "memcheck", "racecheck"]
TARGET = {"name": "rate", "measured": 7, "bound": "at least", "target": 9, "met": False}
FIGURES = {"targets": [TARGET]}
ECHO = "import sys; print(*sys.argv[1:])\n"
SANITIZER = 'echo "$@"; while [ "${1#--}" != "$1" ]; do shift 2; done; '
PYTEST = """
import sys
if __name__ == "__main__":
    print(*sys.argv[1:], "\\nCUDA tests run on: real GPUs (Card 0, Card 1)")
    progress = next(word for word in sys.argv if word.startswith("--progress="))
    open(progress.partition("=")[2], "w").write('{"passed": 5}')
"""
BENCHMARK = f"import json, sys; json.dump({FIGURES}, open(sys.argv[2], 'w'))"
FAKES = {
    **{f"{name}.py": "" for name in script.NEEDED},
    "pytest.py": PYTEST,
    "pynvml.py": "nvmlSystemGetDriverVersion = lambda: '581.2'\n"
    "nvmlSystemGetCudaDriverVersion = lambda: 13000",
    "gpukernels/__init__.py": "",
    "gpukernels/device.py": "import dataclasses\n"
    "Gpu = dataclasses.make_dataclass('Gpu', ['name', 'free_memory'])\n"
    "find_gpus = lambda: [Gpu('Card 0', 3 << 30), Gpu('Card 1', None)]",
    "workflows/gpuflow/__init__.py": "",
    "workflows/gpuflow/__main__.py": ECHO,
    "deploy/gpu_check/other_jobs.py": ECHO,
    "benchmarks/histogram_gpu.py": BENCHMARK,
}


class Host:
    """Runs the script with only `bin` on PATH, so that it can never reach the real `make`."""

    def __init__(self, folder, root):
        self.root, self.bin, self.out = root, folder / "bin", folder / "gpu-check-report"
        self.environment = {**os.environ, "PATH": str(self.bin), "CUDA_HOME": str(folder / "cuda")}

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def start(self, *arguments):
        command = [sys.executable, self.root / "deploy" / "gpu-check", *arguments]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.out.parent, env=self.environment, **output)

    def run(self, *arguments):
        process = self.start(*arguments)
        self.summary = process.communicate()[0].rpartition("==== Summary ====")[2]
        return process.returncode

    @property
    def report(self):
        return json.loads((self.out / "report.json").read_text())

    def named(self, status):
        return [step["name"] for step in self.report["steps"] if step["status"] == status]

    def step(self, name):
        return next(step for step in self.report["steps"] if step["name"] == name)

    def log(self, name):
        return (self.out / f"{name}.log").read_text()


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path, tmp_path / "checkout")
    shutil.copytree(DEPLOY, host.root / "deploy")
    for name, text in FAKES.items():
        host.write(name, text)
    write_program(tmp_path / "cuda/bin/compute-sanitizer", SANITIZER + 'exec "$@"')
    return host


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_no_failure_time_out_or_skip_hides_a_later_step(tmp_path):
    def shell(name, code, **options):
        return script.Step(name, ["sh", "-c", code], 1, **options)

    (tmp_path / "old.json").write_text("{}")
    check = script.Check(tmp_path, seconds=5)
    check.run_all(
        [
            shell("hangs", "sleep 60 & echo $!; wait"),
            shell("fails", "echo first; echo the cause >&2; exit 3"),
            shell("crashes", "kill -KILL $$"),
            shell("skipped", "exit 1", skip="not here"),
            script.Step("absent", [str(tmp_path / "absent")], 1),
            shell("silent", "true", must_print="done"),
            shell("stale", "true", result=tmp_path / "old.json"),
            shell("litters", "sleep 60 & echo $!"),
            shell("passes", "echo done", must_print="done"),
        ]
    )
    steps = json.loads((tmp_path / "report.json").read_text())["steps"]
    assert [(step["status"], step["reason"]) for step in steps] == [
        ("failed", "timed out after 1 s"),
        ("failed", "the cause"),
        ("failed", "exit status -9"),
        ("skipped", "not here"),
        ("failed", f"cannot start {tmp_path}/absent: No such file or directory"),
        ("failed", "it did not print 'done'"),
        ("failed", "it left no JSON in old.json"),
        ("passed", None),
        ("passed", None),
    ]
    assert (tmp_path / steps[1]["log"]).read_text() == "first\nthe cause\n"
    children = [int((tmp_path / f"{name}.log").read_text()) for name in ("hangs", "litters")]
    wait_until(lambda: all(map(has_ended, children)))


def test_a_healthy_host_passes(host):
    assert host.run() == 0
    report = host.report
    assert (report["passed"], report["finished"], report["python"]) == (True, True, sys.executable)
    assert host.named("passed") == ["imports", "gpus", *STEPS]
    assert [card["name"] for card in report["gpus"]["cards"]] == ["Card 0", "Card 1"]
    assert host.step("histogram_gpu")["result"] == FIGURES
    assert "MISSED  histogram_gpu: rate: 7 (target: at least 9)" in host.summary
    assert "5 passed" in host.summary
    assert "GPUs: Card 0, Card 1; driver 581.2\nPASSED" in host.summary
    assert "--numprocesses 1 " in host.log("tests")  # Card 0 has room for no more.
    assert "--tool racecheck" in host.log("racecheck")
    assert re.fullmatch(r"demo all -o \S+ --device gpu --workers 2\n", host.log("cluster"))
    assert host.log("other_jobs").endswith(" gpu 2\n")


def test_without_a_sanitizer_its_steps_are_skipped(host, tmp_path):
    shutil.rmtree(tmp_path / "cuda")
    host.out = tmp_path / "elsewhere"
    assert host.run("--out", "elsewhere") == 0
    assert host.named("skipped") == ["memcheck", "racecheck"]
    assert "compute-sanitizer is not on PATH" in host.summary


def test_a_failed_step_fails_the_check_and_keeps_its_figures(host):
    host.write("benchmarks/histogram_gpu.py", BENCHMARK + "; sys.exit('target missed')")
    host.write("pytest.py", PYTEST.replace("real GPUs", "the emulator"))
    assert host.run() == 1
    assert not host.report["passed"]
    assert "FAILED (tests, histogram_gpu, memcheck, racecheck)" in host.summary
    assert "-- histogram_gpu: target missed" in host.summary
    assert host.step("histogram_gpu")["result"] == FIGURES


def test_only_the_named_steps_run_and_the_sanitizers_findings_are_shown(host, tmp_path):
    finding = "Invalid __global__ write of size 4 bytes"
    code = f'{SANITIZER} echo "========= {finding}"; "$@"; exit 1'
    write_program(tmp_path / "cuda/bin/compute-sanitizer", code)
    assert host.run("--only", "memcheck", "devices") == 1
    assert (host.named("passed"), host.named("failed")) == (
        ["imports", "gpus", "devices"],
        ["memcheck"],
    )
    assert f"-- memcheck: compute-sanitizer says\n{finding}\n" in host.summary


def test_the_main_jobs_benchmarks_come_first(host):
    for name in ("a_gpu", "codecs_gpu", "histogram_job_gpu"):
        host.write(f"benchmarks/{name}.py", "")
    with patch.dict(script.gpu_steps.__globals__, ROOT=host.root):
        steps = script.gpu_steps("python", [], host.out, host.out)
    claims = {step.name: step.seconds for step in steps if step.name.endswith("_gpu")}
    assert list(claims) == ["codecs_gpu", "histogram_job_gpu", "histogram_gpu", "a_gpu"]
    assert claims["histogram_job_gpu"] == 2 * claims["codecs_gpu"]


def test_time_that_a_step_leaves_goes_to_later_ones(tmp_path):
    check, given = script.Check(tmp_path, seconds=600), []
    check.run, check.record = lambda step, seconds: given.append(seconds), lambda entry: None
    check.run_all([script.Step(name, [], 10) for name in "abc"])
    assert given == pytest.approx([300, 400, 600], abs=10)


def test_the_summary_of_many_failures_fits_what_a_remote_host_returns(tmp_path):
    (tmp_path / "tests.log").write_text("")
    traceback = "the place\n" + "a frame\n" * 1000 + "E   the error"
    failed = {f"test_{n}[{case}]": traceback for n in range(200) for case in "abc"}
    tests = {"failed": failed, "skipped": {f"test_{n}": f"reason {n}" for n in range(200)}}
    step = {"name": "tests", "log": "tests.log", "status": "failed", "seconds": 1, "reason": "bad"}
    steps = [step | {"tests": tests, "result": {"targets": [TARGET] * 200}}]
    text = summary({"steps": steps, "gpus": None, "finished": True, "passed": False}, tmp_path)
    assert len(text) <= 11_000
    assert "-- tests: test_1[a] (and 2 more of its cases)\nthe place\n" in text
    shown = text.count("E   the error")
    assert shown >= 10
    assert f"\n{200 - shown} more are in the logs." in text
    assert "FAILED (tests)" in text.splitlines()[-1]


def test_an_emulator_that_slips_onto_the_path_is_no_gpu(host):
    host.write("gpu_emulator.py", "")
    host.write("pynvml.py", "import gpu_emulator\n" + FAKES["pynvml.py"])
    assert host.run() == 1
    assert (host.report["gpus"], host.named("skipped")) == (None, STEPS)


@pytest.mark.cuda
@pytest.mark.emulator
def test_this_checkout_fails_where_the_tests_use_the_emulator(tmp_path):
    host = Host(tmp_path, DEPLOY.parent)
    host.environment["CUDA_VISIBLE_DEVICES"] = "GPU-1eee0000"  # only the stand-in has this card
    assert host.run() == 1
    benchmarks = [script.stem for script in DEPLOY.parent.glob("benchmarks/*_gpu.py")]
    assert host.named("failed") == ["gpus"]
    assert sorted(host.named("skipped")) == sorted({*STEPS, *benchmarks})
    assert host.log("gpus").startswith("no real GPU")
    assert "No real GPU was found" in host.summary


def test_wheels_supply_what_python_lacks_and_nothing_else_is_installed(host, tmp_path):
    host.write("zarr.py", "import from_a_wheel")
    host.write("tqdm.py", "raise ImportError")
    with zipfile.ZipFile(tmp_path / "extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("from_a_wheel.py", "")
        wheel.writestr(
            "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1"
        )
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    assert host.run("--wheels", ".") == 1
    assert (host.named("passed"), host.named("failed")) == (["wheels", "gpus", *STEPS], ["imports"])
    assert host.step("imports")["reason"] == "cannot import tqdm"


def test_missing_packages_are_installed_with_make(host):
    host.write("zarr.py", "raise ImportError")
    python = host.root / ".venv/bin/python"
    write_program(python, f'echo in .venv; exec "{sys.executable}" "$@"')
    write_program(host.bin / "make", '[ "$1" = install ]')
    assert host.run() == 0
    assert host.report["python"] == str(python)
    assert host.log("devices") == "in .venv\ndevices\n"


def test_a_failed_install_hides_no_step(host):
    host.write("zarr.py", "raise ImportError")
    assert host.run() == 1
    assert (host.named("failed"), host.named("passed")) == (
        ["install", "imports"],
        ["gpus", *STEPS],
    )
    assert "cannot import zarr" in host.summary


def test_a_terminated_check_ends_its_step_and_leaves_a_report(host):
    code = "import os, time; print(os.getpid()); time.sleep(60)"
    host.write("workflows/gpuflow/__main__.py", code)
    process = host.start()
    wait_until(lambda: (host.out / "devices.log").exists() and host.log("devices"))
    process.terminate()
    output = process.communicate()[0].rpartition("==== Summary ====")[2]
    assert process.returncode == 143
    assert "-- devices: interrupted" in output
    assert output.splitlines()[-1].startswith("INTERRUPTED")
    assert has_ended(int(host.log("devices")))
    assert (host.report["passed"], host.report["finished"]) == (False, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--wheels", "nowhere"], "holds no .whl"),
        (["--out", "checkout/zarr.py"], "cannot write"),
        (["--only", "test"], "invalid choice"),
    ],
)
def test_bad_options(host, arguments, message):
    assert host.run(*arguments) == 2
    assert message in host.summary
