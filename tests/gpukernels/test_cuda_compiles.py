"""Compile every kernel instance that a user can reach with the real NVRTC."""

import importlib
import importlib.util
import pkgutil
import re
from pathlib import Path

import pytest

import gpukernels
from gpukernels.device.modules import CudaModule
from tests.emulator.setup import STAND_INS

REGISTERS_PER_BLOCK = 65_536
LARGEST_BLOCK = 1024
# CuPy adds this to every compilation. The helper adds its other flag, -ftz=true.
CUPY_OPTIONS = ("--device-as-default-execution-space",)


def find_cuda_modules():
    found = {}
    for entry in pkgutil.walk_packages(gpukernels.__path__, "gpukernels."):
        members = vars(importlib.import_module(entry.name)).values()
        found |= {id(member): member for member in members if isinstance(member, CudaModule)}
    return list(found.values())


MODULES = find_cuda_modules()
each_module = pytest.mark.parametrize("module", MODULES, ids=lambda module: module.path.name)


@pytest.fixture(scope="module")
def nvrtc():
    """Loaded by its path, since the stand-ins are not importable on a real GPU."""
    pytest.importorskip("cuda.bindings.nvrtc")
    spec = importlib.util.spec_from_file_location("nvrtc", STAND_INS / "gpu_emulator/nvrtc.py")
    helper = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(helper)
    return helper


def complaints(nvrtc, module, architecture):
    source, names = module.source, module.expressions
    build = importlib.util.find_spec("gpu_emulator") and importlib.import_module(
        "gpu_emulator.build"
    )
    if build and architecture == build.ARCHITECTURE:  # The emulator needs the same, and keeps it.
        usages, found = build.compiled_for_the_card(source, module.options, names)
    else:
        options = (*module.options, *CUPY_OPTIONS)
        usages, found = nvrtc.compile_kernels(source, options, names, architecture)
    for name in module.expressions:
        usage = usages[name]
        if usage.spilled_bytes:
            found.append(f"{name} spills {usage.spilled_bytes} bytes")
        if usage.registers * (usage.launch_bound or LARGEST_BLOCK) > REGISTERS_PER_BLOCK:
            found.append(f"{name} has too many registers for its block: {usage.registers}")
    return found


def test_every_source_file_belongs_to_a_module():
    files = set(Path(gpukernels.__file__).parent.rglob("*.cu"))
    assert files
    assert {module.path for module in MODULES} == files


@each_module
def test_every_kernel_is_declared(module):
    code = re.sub(r"//[^\n]*|/\*.*?\*/", "", module.source, flags=re.DOTALL)
    code = re.sub(r"__launch_bounds__\s*\([^()]*\)", "", code)
    written = re.findall(r"__global__[^(]*?(\w+)\s*\(", code)
    siblings = [other for other in MODULES if other.path == module.path]
    declared = {name.partition("<")[0] for other in siblings for name in other.expressions}
    assert set(written) == declared


@pytest.mark.cuda
@each_module
@pytest.mark.parametrize(
    "architecture",
    [80, *(pytest.param(other, marks=pytest.mark.deploy) for other in (75, 90, "newest"))],
)
def test_compiles_cleanly(nvrtc, module, architecture):
    if architecture == "newest":
        architecture = nvrtc.newest_architecture()
    assert complaints(nvrtc, module, architecture) == []


HUNGRY = """(float* x) {
    float kept[96];
    _Pragma("unroll") for (int k = 0; k < 96; ++k) kept[k] = ((volatile float*)x)[k];
    _Pragma("unroll") for (int k = 0; k < 96; ++k) ((volatile float*)x)[k] = kept[95 - k];
}"""


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("__global__ void bad() { int unused; }", "warning"),
        ("__global__ void __launch_bounds__(1024) bad" + HUNGRY, "spills"),
        ("__global__ void bad" + HUNGRY, "too many registers"),
    ],
    ids=["warning", "spill", "registers"],
)
def test_a_poor_kernel_is_caught(nvrtc, tmp_path, source, complaint):
    (tmp_path / "bad.cu").write_text(source)
    found = complaints(nvrtc, CudaModule(tmp_path / "bad.cu", {"bad": [()]}), 80)
    assert any(complaint in line for line in found)
