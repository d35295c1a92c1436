"""Decide what runs the `cuda` tests, and put the stand-ins in place if it is the emulator."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

STAND_INS = Path(__file__).with_name("stand_ins")
ROOT = Path(__file__).parents[2]

_REPLACED = ("cupy", "cupyx", "pynvml")
_NAME_GPUS = "import gpukernels.device as d; print(*(g.name for g in d.find_gpus()), sep=', ')"


class CudaSetup(NamedTuple):
    description: str
    emulated: bool
    problem: str | None = None


def set_up_cuda():
    """Call before any test is imported. Child processes inherit the choice."""
    _put_on_path(ROOT, ROOT / "workflows")
    if not os.environ.get("GPU_EMULATOR"):
        command = [sys.executable, "-c", _NAME_GPUS]
        names = subprocess.check_output(command, text=True, env=without_stand_ins()).strip()
        if names:
            return CudaSetup(f"real GPUs ({names})", emulated=False)
    if not shutil.which("g++"):
        return CudaSetup("nothing", emulated=False, problem="the emulator needs g++")
    if not (find_spec("cupy") and find_spec("dask_cuda")):
        return CudaSetup("nothing", emulated=False, problem="the cuda12 or cuda13 extra is missing")
    _put_on_path(STAND_INS)
    # Zarr's pytest plugin has imported the real CuPy by now, and with it a lazy cupyx.
    for name in [name for name in sys.modules if name.split(".")[0] in _REPLACED]:
        del sys.modules[name]
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.setdefault("GPU_EMULATOR_CACHE", str(ROOT / ".pytest_cache" / "emulator"))
    return CudaSetup("the emulator, not a GPU", emulated=True)


def without_stand_ins():
    """An environment for a child process that sees the real CuPy and NVML."""
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    real = os.pathsep.join(folder for folder in folders if folder != str(STAND_INS))
    return {**os.environ, "PYTHONPATH": real}


def _put_on_path(*folders):
    names = [str(folder) for folder in folders]
    sys.path[:0] = names
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join([*names, inherited] if inherited else names)
