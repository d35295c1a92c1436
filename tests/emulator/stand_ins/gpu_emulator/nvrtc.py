"""Compile with the real NVRTC, which needs no driver, and read what ptxas reports."""

import re
from typing import NamedTuple

from cuda.bindings import nvrtc


class CompileError(Exception):
    pass


class Usage(NamedTuple):
    registers: int
    stack_bytes: int
    spilled_bytes: int
    shared_bytes: int
    launch_bound: int | None


def version():
    return _checked(nvrtc.nvrtcVersion())


def newest_architecture():
    return max(_checked(nvrtc.nvrtcGetSupportedArchs())[0])


def compile_kernels(source, options, expressions, architecture):
    """Return each kernel's `Usage` and the compiler's warnings."""
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"module.cu", 0, [], []))
    for expression in expressions:
        _checked(nvrtc.nvrtcAddNameExpression(program, expression.encode()))
    # CuPy adds -ftz=true to every compilation.
    flags = [*options, "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    log = _text(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
    if status:
        raise CompileError(log)
    ptx = _text(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    usage = {}
    for expression in expressions:
        (name,) = _checked(nvrtc.nvrtcGetLoweredName(program, expression.encode()))
        usage[expression] = _usage(name.decode(), log, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return usage, [line for line in log.splitlines() if "warning" in line]


def _usage(name, log, ptx):
    report = log.split(f"Compiling entry function '{name}'")[1].split("Compiling entry")[0]
    heading = ptx.split(f".entry {name}(")[1].split("{")[0]
    shared = re.search(r"(\d+) bytes smem", report)
    bound = re.search(r"\.maxntid (\d+)", heading)
    return Usage(
        registers=int(re.search(r"Used (\d+) registers", report)[1]),
        stack_bytes=int(re.search(r"(\d+) bytes stack frame", report)[1]),
        spilled_bytes=int(re.search(r"(\d+) bytes spill stores", report)[1]),
        shared_bytes=int(shared[1]) if shared else 0,
        launch_bound=int(bound[1]) if bound else None,
    )


def _text(program, get_size, get_text):
    buffer = b" " * _checked(get_size(program))[0]
    _checked(get_text(program, buffer))
    return buffer.decode()


def _checked(result):
    if result[0]:
        raise CompileError(str(result[0]))
    return result[1:]
