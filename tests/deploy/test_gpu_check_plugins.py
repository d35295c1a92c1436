"""gpu-check's runs of the real pytest: on this suite, and on a made-up one that goes wrong."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from deploy.gpu_check.summary import summary
from tests.deploy.gpu_check_script import script

# Of the extras and the development tools, a file of CUDA tests may import only these at its top.
ON_A_BARE_HOST = {
    *("h5py", "hypothesis", "opencv-python-headless", "pillow", "pytest", "pytest-xdist"),
    *("scikit-image", "tifffile", "gpuflow"),
}
KERNEL_PACKAGES = {source.parent.name for source in script.ROOT.glob("gpukernels/*/*.cu")}
FEW_PLUGINS = ["--disable-plugin-autoload", "-p", "xdist.plugin"]
COLLECT = """
import sys, pytest
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
sys.exit(pytest.main(["-p", "deploy.gpu_check.selection", "--collect-only", "-q", *sys.argv[2:]]))
"""


def modules_that_a_bare_host_lacks():
    project = tomllib.loads((script.ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    groups = [lines for name, lines in extras.items() if not name.startswith("cuda")]
    groups += project["dependency-groups"].values()
    lacking = {Requirement(line).name for lines in groups for line in lines} - ON_A_BARE_HOST
    return [
        module
        for module, packages in packages_distributions().items()
        if lacking.issuperset(map(canonicalize_name, packages))
    ]


def collect(*arguments, hidden=()):
    command = [sys.executable, "-c", COLLECT, " ".join(hidden), *arguments]
    done = subprocess.run(command, cwd=script.ROOT, capture_output=True, text=True)
    assert done.returncode in (0, pytest.ExitCode.NO_TESTS_COLLECTED), done.stdout + done.stderr
    return re.findall(r"^tests/\S+::.*", done.stdout, re.MULTILINE), done.stdout


@pytest.fixture(scope="module")
def on_a_bare_host():
    return collect("tests", "--no-fold-skipped", hidden=modules_that_a_bare_host_lacks())


def packages_of(tests):
    return {test.split("/")[2] for test in tests if re.match(r"tests/gpukernels/\w+/", test)}


def test_a_bare_host_collects_every_test_that_needs_a_card(on_a_bare_host):
    tests, output = on_a_bare_host

    skipped_files = re.findall(r"^SKIPPED (\S+\.py) - .*needs", output, re.MULTILINE)
    assert "tests/gpuflow/io/test_s3.py" in skipped_files
    lost, _ = collect(*skipped_files)
    assert lost == [], "Import optional packages inside the tests of these files, not at the top."

    assert not [test for test in tests if "test_cuda_compiles" in test or "descending" in test]


def test_every_kernel_package_is_tried_before_the_rest_of_the_main_job(on_a_bare_host):
    tests, _ = on_a_bare_host
    firsts, rest = tests[: len(KERNEL_PACKAGES)], tests[len(KERNEL_PACKAGES) :]
    assert packages_of(firsts) == KERNEL_PACKAGES
    histogram, pose = (
        [place for place, test in enumerate(rest) if test.startswith(f"tests/gpukernels/{name}/")]
        for name in ("histogram", "pose")
    )
    assert max(histogram) < min(pose)


def test_the_sanitizers_see_a_few_tests_of_every_kernel_package(on_a_bare_host):
    tests = [test for test in on_a_bare_host[0] if test.startswith("tests/gpukernels/")]
    by_name = {name: [test for test in tests if name in test] for name in script.SANITIZED_TESTS}
    assert [name for name, found in by_name.items() if not found] == []
    sanitized = set().union(*by_name.values())
    assert packages_of(sanitized) == KERNEL_PACKAGES
    assert len(sanitized) <= 100


def test_each_process_starts_on_packages_of_its_own(tmp_path):
    code = "import pytest\n@pytest.mark.cuda\n@pytest.mark.parametrize('n', range(7))\n"
    for package in "abcde":
        (tmp_path / "gpukernels" / package).mkdir(parents=True)
        path = tmp_path / "gpukernels" / package / f"test_{package}.py"
        path.write_text(code + "def test_it(n): pass")
    command = [sys.executable, "-m", "pytest", str(tmp_path), *FEW_PLUGINS]
    check = script.Check(tmp_path, seconds=120)

    check.run(script.pytest_step("tests", command, 3, 120, tmp_path))

    log = (tmp_path / "tests.log").read_text()
    run = [re.findall(rf"\[gw{n}\].* PASSED .*test_(\w)\.py::test_it.(\d)", log) for n in range(3)]
    assert sum(map(len, run)) == 35
    run.sort()  # xdist hands out the stretches in the order in which the processes come up.
    assert run[0][:2] + run[1][:2] + run[2][:1] == [(package, "0") for package in "adbec"]


# Stands in for CuPy after a fault, which makes every later call in that process fail.
SPOILT_CUPY = """
class cuda:
    class Device:
        def synchronize(self):
            raise RuntimeError("cudaErrorIllegalAddress")
"""
MADE_UP_TESTS = """
import os, signal, sys, time
import pytest
from gpuflow.errors import import_extra

pytestmark = pytest.mark.cuda

@pytest.fixture
def extra():
    import_extra("absent_extra.part", "extra", "Testing")

def test_fails(): assert 1 + 1 == 3
def test_lacks_a_package(): import absent_package
def test_lacks_an_extra(extra): pass
def test_lacks_a_part_of_a_package(): import json.absent
def test_lacks_a_marker(): import gpu_emulator
def test_hangs(): time.sleep(60)
def test_faults(): import cupy; cupy.cuda.Device().synchronize()
def test_gets_a_fresh_process(): assert "cupy" not in sys.modules
def test_is_killed():
    while "test_is_killed" not in open(os.environ["PROGRESS"]).read():
        time.sleep(0.01)
    os.killpg(0, signal.SIGKILL)  # as at the step's time limit
def test_is_not_reached(): pass
def test_is_not_reached_either(): pass
"""


def test_a_killed_run_has_told_all_that_happened(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").write_text("[pytest]\nfaulthandler_exit_on_timeout = true\n")
    (tmp_path / "cupy.py").write_text(SPOILT_CUPY)
    (tmp_path / "test_made_up.py").write_text(MADE_UP_TESTS)
    (tmp_path / "test_broken.py").write_text("raise ValueError('cannot be imported')")
    monkeypatch.setenv("PROGRESS", str(tmp_path / "tests.json"))
    monkeypatch.setitem(script.pytest_step.__globals__, "HUNG_SECONDS", 2)
    command = [sys.executable, "-m", "pytest", str(tmp_path), *FEW_PLUGINS]
    check = script.Check(tmp_path, seconds=120)
    check.environment = script.environment_for_steps(tmp_path)

    entry = check.record(check.run(script.pytest_step("tests", command, 1, 120, tmp_path)))

    def short(names):
        return [name.rpartition("::test_")[2] for name in names]

    tests = entry["tests"]
    assert (entry["status"], entry["exit_code"]) == ("failed", -9)
    assert short(tests["failed"]) == [
        *("test_broken.py", "fails", "lacks_a_part_of_a_package", "lacks_a_marker"),
        *("hangs", "faults"),
    ]
    assert list(tests["skipped"].values()) == ["needs absent_package", "needs absent_extra"]
    assert short(tests["unfinished"]) == ["is_killed"]
    text = summary(check.report, tmp_path)
    assert "1 passed, 6 failed, 2 skipped, 1 unfinished, 2 not reached" in text
    assert "1 skipped: needs absent_package" in text
    for shown in (text, (tmp_path / "tests.log").read_text()):
        assert "E   assert (1 + 1) == 3" in shown
        assert "E   ValueError: cannot be imported" in shown
        assert "E   RuntimeError: cudaErrorIllegalAddress" in shown
        assert "test_hangs\nIt hung or crashed" in shown
