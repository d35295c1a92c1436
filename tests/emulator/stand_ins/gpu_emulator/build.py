"""Turn CUDA source into a shared library with g++, and cache it."""

import ctypes
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from gpu_emulator import machine, nvrtc, shared_memory

ARCHITECTURE = int("".join(map(str, machine.CAPABILITY)))
_HERE = Path(__file__).parent
_COMPILER = ["g++", "-std=c++17", "-fPIC", "-w"]
_CHECKS = "alignment,bounds,float-cast-overflow,integer-divide-by-zero,shift-exponent"
_KERNEL_FLAGS = [
    *("-O1", "-g1", "-fno-strict-aliasing", "-fno-tree-sra", "-fno-threadsafe-statics"),
    # Most kernels take longer to build than to run.
    *("-fno-exceptions", "-fno-ivopts", "-fira-region=one"),
    "-fno-semantic-interposition",  # or g++ may not inline a plain __device__ function
    f"-fsanitize=thread,signed-integer-overflow,{_CHECKS}",
    *("--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"),
]
# x86 has one flush-to-zero switch for both precisions, and CUDA flushes only float32. So it is
# turned off around each float64 instruction and each call to a float64 function of libm.
_FLOAT64_STEP = re.compile(
    r"^\t(?:v?(?:add|sub|mul|div|sqrt|min|max|u?comi|cmp\w*|round|fn?m\w+)sd\t.*"
    r"|call\t(?:[a-z0-9]*[a-eg-z0-9]|erf|modf)@PLT)$",
    re.MULTILINE,
)
_UNFLUSHED = r"\tldmxcsr .Lkeep(%rip)\n\g<0>\n\tldmxcsr .Lflush(%rip)"
_FLOAT_MODES = "\t.section .rodata\n.Lkeep: .long 0x1f80\n.Lflush: .long 0x9fc0\n"
_ENTRY = """
#line 1 "entry"
extern "C" char __ehdr_start, _end;
extern "C" void emu_entry(void** arguments) {{ emu::call(&{0}, arguments); }}
extern "C" void emu_describe(char* text) {{ emu::describe_all(&{0}, text); }}
extern "C" char* emu_image(int end) {{ return end ? &_end : &__ehdr_start; }}
"""


@cache
def scheduler():
    source = (_HERE / "scheduler.cpp").read_text()
    # Pasted in, so that the cache notices when it changes.
    source = source.replace('#include "race_check.h"', (_HERE / "race_check.h").read_text())
    flags = ["-O2", "-fcf-protection=none"]  # A shadow stack would object to the fibres.
    if os.uname().machine != "x86_64":
        flags.pop()
    return ctypes.CDLL(_library(source, flags, is_kernel=False), mode=ctypes.RTLD_GLOBAL)


def build_kernel(source, options, expression):
    """The library that runs one kernel instance, and its resource use according to ptxas."""
    try:
        usages, _ = compiled_for_the_card(source, options, _siblings(source, options, expression))
    except nvrtc.CompileError:  # The fault may be a sibling's.
        usages, _ = compiled_for_the_card(source, options, [expression])
    text = shared_memory.rewrite(source) + _ENTRY.format(expression)
    defines = [option for option in options if option.startswith("-D")]
    scheduler()
    flags = [*_KERNEL_FLAGS, *_fusing_flags(options)]
    flags += [*defines, "-include", _precompiled_shim(flags)]
    return _library(text, flags, is_kernel=True), usages[expression]


def compiled_for_the_card(source, options, expressions):
    """What `nvrtc.compile_kernels` gives for the emulated card, with CuPy's options."""
    flags = (*options, "--device-as-default-execution-space")

    def measure(target):
        report = nvrtc.compile_kernels(source, flags, expressions, ARCHITECTURE)
        target.write_text(json.dumps(report))

    report = _cached((source, flags, list(expressions), nvrtc.version()), ".json", measure)
    usages, warnings = json.loads(report.read_text())
    return {name: nvrtc.Usage(*usage) for name, usage in usages.items()}, warnings


def _siblings(source, options, expression):
    """All instances of its `CudaModule`, which NVRTC compiles in little more time than one."""
    for name, module in list(sys.modules.items()):
        for member in list(vars(module).values()) if name.startswith("gpukernels.") else ():
            is_home = type(member).__name__ == "CudaModule" and expression in member.expressions
            if is_home and (member.source, member.options) == (source, tuple(options)):
                return member.expressions
    return [expression]


def source_line(library, offset):
    """The innermost line of CUDA source at an offset into `library`, or an empty string."""
    command = ["addr2line", "--inlines", "--basenames", "-e", library, hex(offset - 1)]
    found = re.search(r"\S+\.cuh?:\d+", subprocess.check_output(command, text=True))
    return f" at {found[0]}" if found else ""


def _fusing_flags(options):
    """NVRTC fuses multiplies and adds unless told not to, so do the same where the CPU can."""
    if any(option.endswith("-fmad=false") for option in options):
        return ["-ffp-contract=off"]
    has_fma = " fma " in Path("/proc/cpuinfo").read_text()
    return ["-ffp-contract=fast", "-fexpensive-optimizations", *(["-mfma"] if has_fma else [])]


def _precompiled_shim(flags):
    """Parsing the shim and the C++ headers would be half of every build."""
    text = (_HERE / "cuda_shim.h").read_text()
    header = _cached((text, flags), ".h", lambda target: target.write_text(text))
    command = [*_COMPILER, *flags, "-xc++-header", header, "-o"]
    _cached((text, flags), ".h.gch", lambda target: _run([*command, target]))
    return str(header)


def _library(text, flags, *, is_kernel):
    def compile_and_link(target):
        unit = target.with_suffix(".s")
        # Two steps, or g++ would link the sanitizers' own runtimes.
        _run([*_COMPILER, *flags, "-S", "-xc++", "-", "-o", unit], text)
        if is_kernel and os.uname().machine == "x86_64":
            unit.write_text(_FLOAT64_STEP.sub(_UNFLUSHED, unit.read_text()) + _FLOAT_MODES)
        _run(["g++", "-shared", "-Wl,-Bsymbolic,-z,now", unit, "-o", target])

    return str(_cached((text, flags, is_kernel and _FLOAT64_STEP.pattern), ".so", compile_and_link))


def _run(command, text=None):
    done = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
    if done.returncode:
        raise nvrtc.CompileError(done.stderr)


def _cached(key, suffix, make):
    folder = Path(os.environ.get("GPU_EMULATOR_CACHE") or Path.home() / ".cache" / "gpu-emulator")
    path = folder / (hashlib.sha256(repr(key).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # workers build side by side
            made = Path(scratch, path.name)
            make(made)
            made.replace(path)
    return path
