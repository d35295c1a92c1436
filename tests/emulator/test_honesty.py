"""The stand-ins offer nothing that the real CuPy and NVML lack."""

import json
import subprocess
import sys

import pytest

from tests.emulator import surface
from tests.emulator.setup import STAND_INS, without_stand_ins

pytestmark = [pytest.mark.cuda, pytest.mark.emulator]


def lacking_in_the_real_packages(names):
    command = [sys.executable, "-m", surface.__name__]
    answer = subprocess.check_output(
        command, input=json.dumps(names), text=True, env=without_stand_ins()
    )
    return json.loads(answer)


def public(names):
    return [name for name in names if not name.startswith("_")]


def test_tests_get_the_stand_ins_though_a_plugin_imported_cupy_first(cupy):
    import pynvml

    assert cupy.__file__.startswith(str(STAND_INS))
    assert pynvml.__file__.startswith(str(STAND_INS))


def test_every_name_and_keyword_is_real(cupy):
    import pynvml

    names = surface.offered()
    assert names["cupy:RawKernel.__call__"] == [["grid", "block", "args"], ["shared_mem"]]
    assert names["pynvml:nvmlDeviceGetName"] == [["handle"], []]
    # CuPy makes `attributes` from these constants.
    names |= {f"cupy.cuda.runtime:cudaDevAttr{key}": None for key in cupy.cuda.Device().attributes}
    for structure, value in [
        ("c_nvmlMemory_t", pynvml.nvmlDeviceGetMemoryInfo(0)),
        ("c_nvmlUtilization_t", pynvml.nvmlDeviceGetUtilizationRates(0)),
    ]:
        names |= {f"pynvml:{structure}.{field}": None for field in vars(value)}
    cuda = cupy.cuda
    for value in (cupy.empty(1), cupy.RawModule(""), cuda.Device(), cuda.Stream(), cuda.Event()):
        module = "cupy.cuda" if type(value).__name__ in cuda.__all__ else "cupy"
        names |= {f"{module}:{type(value).__name__}.{name}": None for name in public(vars(value))}
    names |= {f"cupy.cuda:Memory.{name}": None for name in public(vars(cuda.Memory(1)))}

    assert lacking_in_the_real_packages(names) == []


def test_the_comparison_notices_what_is_made_up():
    made_up = {
        "cupy:ndarray.upload": None,
        "cupy:zeros": [["dtype", "shape"], []],
        "cupy:RawModule.__init__": [["code"], ["flags"]],
        "cupy.cuda:MemoryPointer.memset_async": [["value", "size", "queue"], []],
    }
    assert len(lacking_in_the_real_packages(made_up)) == len(made_up)
