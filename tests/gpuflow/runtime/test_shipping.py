"""Workers run the code and the values that the client has now. One worker sees every version."""

import importlib
import sys
from itertools import count
from textwrap import dedent

import numpy as np
import pytest

import gpuflow
from gpuflow.runtime import run
from gpuflow.runtime.cluster.clients import local_client
from gpuflow.runtime.planning.resources import local_resources

NUMBERS = count()
RUN = {"device": "cpu", "overwrite": True}
FRAMES = np.arange(1, 25).reshape(4, 2, 3)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Both are on the worker's path, and the second is that of installed packages."""
    own = tmp_path_factory.mktemp("modules")
    (installed := own / "site-packages").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        for folder in (own, installed):
            patch.syspath_prepend(folder)
        yield own, installed


@pytest.fixture(scope="module")
def client(folders):
    with local_client(local_resources("cpu", 1, None), tls=False, dashboard=False) as client:
        yield client


@pytest.fixture
def write(folders, client):
    """Writes and imports modules, in which ``lab`` stands for a name that is new to this test."""
    name = f"lab{next(NUMBERS)}"

    def write(text, file="lab.py", folder=folders[0]):
        path = folder / file.replace("lab", name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(dedent(text).replace("lab", name))
        importlib.invalidate_caches()
        client.run(importlib.invalidate_caches)
        module = file.replace("lab", name).removesuffix(".py").removesuffix("/__init__")
        return importlib.import_module(module.replace("/", "."))

    yield write
    for module in [module for module in sys.modules if module.startswith(name)]:
        del sys.modules[module]


@pytest.fixture
def gain_of(client, tmp_path):
    def on_the_worker(function):
        result = gpuflow.map_frames(FRAMES, tmp_path / "out", function, client=client, **RUN)
        (gain,) = np.unique(result.result.compute(scheduler="sync") / FRAMES)
        return gain

    return on_the_worker


USES_OF_A_SETTING = {
    "plain": "def correct(f): return f * GAIN",
    "by name": "def correct(f): return f * getattr(config, 'GA' + 'IN')",
    "other module": "def correct(f): return f * config.GAIN",
    "handed on": "def correct(f): return (lambda settings: f * settings.GAIN)(config)",
    "imported within": "def correct(f):\n    from labconfig import GAIN\n    return f * GAIN",
    "cached": "@functools.cache\ndef gain(): return GAIN\ndef correct(f): return f * gain()",
    "method": "class C:\n    def __call__(self, f): return f * GAIN\ncorrect = C()",
    "partial": "def g(f, k): return f * GAIN * k\ncorrect = functools.partial(g, k=1)",
}


@pytest.mark.parametrize("use", USES_OF_A_SETTING)
def test_a_setting_made_in_the_client_is_used(write, gain_of, use):
    config = write("import os\nGAIN = 2\nUNSENDABLE = open(os.devnull, 'w')", "labconfig.py")
    head = "import functools\nimport labconfig as config\nGAIN = 2\n"
    module = write(head + USES_OF_A_SETTING[use])
    with config.UNSENDABLE:
        assert gain_of(module.correct) == 2
        config.GAIN = module.GAIN = 5
        assert gain_of(module.correct) == 5
        assert gain_of(lambda f: module.correct(f)) == 5


def test_settings_on_a_class_and_on_a_function(write, gain_of):
    module = write(
        """
        class Detector:
            gain = 2
        def correct(f): return f * Detector.gain * correct.factor
        correct.factor = 1
        """
    )
    module.Detector.gain = 3
    assert gain_of(module.correct) == 3
    module.Detector.gain, module.correct.factor = 2, 7
    assert gain_of(module.correct) == 14


def test_a_package_whose_modules_import_each_other(write, gain_of):
    package = write("", "lab/__init__.py")
    config = write("import lab\nGAIN = 2", "lab/config.py")
    write("def correct(f):\n    from . import config\n    return f * config.GAIN", "lab/steps.py")
    assert gain_of(package.steps.correct) == 2
    config.GAIN = 4
    assert gain_of(package.steps.correct) == 4
    assert gain_of(lambda f: package.steps.correct(f)) == 4


def test_an_edit_counts_once_it_is_reloaded_and_not_before(write, gain_of):
    module = write("def correct(f): return f * 2")
    write("def correct(f): return f * 30")
    assert gain_of(module.correct) == 2  # The worker's first import finds the edit.
    write("def correct(f): return f * 400")
    assert gain_of(importlib.reload(module).correct) == 400


def test_a_module_that_only_the_client_has(write, gain_of, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert gain_of(write("def correct(f): return f * 6", folder=tmp_path).correct) == 6


JOB = """
import os, threading
from tests.gpuflow.sum_job import SumJob
FACTOR, LOCK, LOG = 1, threading.Lock(), open(os.devnull, "w")
class Scaled(SumJob):
    def write(self, part, arrays, result):
        with LOCK:
            super().write(part, {"total": arrays["total"] * FACTOR}, result)
class Logged(Scaled):
    def start(self, parts, context):
        LOG.write("started")
        return super().start(parts, context)
"""


def test_a_job_of_ones_own_gets_settings_too_or_a_refusal_that_names_the_module(
    write, client, tmp_path
):
    module = write(JOB)

    def factor_of(kind):
        total = run(kind(FRAMES), tmp_path / "out", client=client, **RUN).total
        return np.unique(total.compute(scheduler="sync") / FRAMES.sum(axis=0)).tolist()

    with module.LOG:
        assert factor_of(module.Logged) == [1]
        module.FACTOR = 3
        assert factor_of(module.Scaled) == [3]
        with pytest.raises(gpuflow.ClusterError, match=f"module {module.__name__} is not as"):
            factor_of(module.Logged)


def test_a_setting_in_an_installed_package_is_refused_by_name(write, gain_of, folders):
    module = write("GAIN = 2\ndef correct(f): return f * GAIN", folder=folders[1])
    assert gain_of(module.correct) == 2
    module.GAIN = 5
    for function in (module.correct, lambda f: f * module.GAIN):
        with pytest.raises(gpuflow.ClusterError, match=f"{module.__name__} has GAIN = 2"):
            gain_of(function)


def test_the_clients_folder_environment_and_files_count_and_not_the_workers_caches(
    write, gain_of, tmp_path, monkeypatch
):
    module = write(
        """
        import functools, os, pathlib
        @functools.cache
        def stored(): return int(pathlib.Path("gain").read_text())
        def correct(f): return f * stored() * int(os.environ.get("SHIPPED_GAIN", 1))
        """
    )
    monkeypatch.chdir(tmp_path)
    for gain in (2, 3):
        (tmp_path / "gain").write_text(str(gain))
        assert gain_of(module.correct) == gain
    monkeypatch.setenv("SHIPPED_GAIN", "5")
    assert gain_of(module.correct) == 15
    monkeypatch.delenv("SHIPPED_GAIN")
    assert gain_of(module.correct) == 3


def test_an_array_too_large_to_send_need_only_be_the_same(write, gain_of, monkeypatch):
    monkeypatch.setattr("gpuflow.runtime.cluster.shipping._LARGEST_COPY", 9 << 20)
    module = write(
        """
        import time, numpy
        STARTED, GAIN, FLAT = time.time(), 2, numpy.ones(2_000_000)
        def correct(f): return f * GAIN * FLAT[0]
        """
    )
    module.GAIN = 3
    assert gain_of(module.correct) == 3
    module.FLAT[0] = 2
    with pytest.raises(gpuflow.ClusterError, match=f"{module.__name__} .*FLAT is too large"):
        gain_of(module.correct)
