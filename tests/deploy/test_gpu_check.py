"""The step runner, and the whole script on a made-up checkout whose GPUs and tools are fakes."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from tests.deploy.programs import DEPLOY, write_program

script = SimpleNamespace(**runpy.run_path(str(DEPLOY / "gpu-check")))
STEPS = ["devices", "tests", "memcheck", "racecheck", "cluster", "histogram_gpu"]
ECHO = "import sys; print(*sys.argv[1:])\n"
FAKES = {
    **{f"{name}.py": "" for name in script.NEEDED},
    "pytest.py": ECHO + "print('CUDA tests run on: real GPUs (Card 0, Card 1)')",
    "pynvml.py": "nvmlSystemGetDriverVersion = lambda: '581.2'\n"
    "nvmlSystemGetCudaDriverVersion = lambda: 13000",
    "gpukernels/__init__.py": "",
    "gpukernels/device.py": "import dataclasses\n"
    "Gpu = dataclasses.make_dataclass('Gpu', ['name'])\n"
    "find_gpus = lambda: [Gpu('Card 0'), Gpu('Card 1')]",
    "workflows/gpuflow/__init__.py": "",
    "workflows/gpuflow/__main__.py": ECHO,
    "benchmarks/histogram_gpu.py": "import sys; open(sys.argv[2], 'w').write('{\"rate\": 7}')",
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
        self.summary = process.communicate()[0]
        return process.returncode

    @property
    def report(self):
        return json.loads((self.out / "report.json").read_text())

    def named(self, status):
        return [step["name"] for step in self.report["steps"] if step["status"] == status]

    def log(self, name):
        return (self.out / f"{name}.log").read_text()


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path, tmp_path / "checkout")
    shutil.copytree(DEPLOY, host.root / "deploy")
    for name, text in FAKES.items():
        host.write(name, text)
    write_program(tmp_path / "cuda/bin/compute-sanitizer", 'echo "$@"; shift 6; exec "$@"')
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
    check = script.Check(tmp_path, seconds=8)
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
    assert report["gpus"]["cards"] == [{"name": "Card 0"}, {"name": "Card 1"}]
    assert report["steps"][-1]["result"] == {"rate": 7}
    assert "GPUs: Card 0, Card 1; driver 581.2\nPASSED" in host.summary
    assert "-m cuda and not emulator" in host.log("tests")
    assert "--tool racecheck" in host.log("racecheck")
    assert host.log("cluster").endswith("--device gpu --workers 2\n")


def test_without_a_sanitizer_its_steps_are_skipped(host, tmp_path):
    shutil.rmtree(tmp_path / "cuda")
    host.out = tmp_path / "elsewhere"
    assert host.run("--out", "elsewhere") == 0
    assert host.named("skipped") == ["memcheck", "racecheck"]
    assert "compute-sanitizer is not on PATH" in host.summary


def test_a_failed_step_fails_the_check_and_keeps_its_figures(host):
    benchmark = "benchmarks/histogram_gpu.py"
    host.write(benchmark, FAKES[benchmark] + "; sys.exit('target missed')")
    host.write("pytest.py", "print('CUDA tests run on: the emulator, not a GPU')")
    assert host.run() == 1
    assert not host.report["passed"]
    assert "FAILED (tests, memcheck, racecheck, histogram_gpu)" in host.summary
    assert host.report["steps"][-1]["result"] == {"rate": 7}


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
    benchmarks = sorted(script.stem for script in DEPLOY.parent.glob("benchmarks/*_gpu.py"))
    assert (host.named("failed"), host.named("skipped")) == (["gpus"], STEPS[:-1] + benchmarks)
    assert host.log("gpus").startswith("no real GPU")
    assert "No real GPU was found" in host.summary


def test_the_sanitizers_have_tests_to_run():
    options = ["--collect-only", "-q", "-m", "cuda and not emulator", *script.SANITIZED]
    command = [sys.executable, "-m", "pytest", *options]
    listing = subprocess.check_output(command, cwd=DEPLOY.parent, text=True)
    assert 10 <= listing.count("::") <= 60


def test_wheels_supply_what_python_lacks(host, tmp_path):
    host.write("zarr.py", "import from_a_wheel")
    with zipfile.ZipFile(tmp_path / "extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("from_a_wheel.py", "")
        wheel.writestr(
            "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1"
        )
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    assert host.run("--wheels", ".") == 0
    assert host.named("passed") == ["wheels", "imports", "gpus", *STEPS]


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
    process.communicate()
    assert process.returncode == 143
    assert has_ended(int(host.log("devices")))
    assert (host.report["passed"], host.report["finished"]) == (False, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--wheels", "nowhere"], "holds no .whl"), (["--out", "checkout/zarr.py"], "cannot write")],
)
def test_bad_options(host, arguments, message):
    assert host.run(*arguments) == 2
    assert message in host.summary
