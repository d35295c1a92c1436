"""Load ``.cu`` files and keep their compiled kernels, per device."""

import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from gpukernels.device.arrays import load_cupy
from gpukernels.device.launcher import Kernel
from gpukernels.device.signature import parameters_of

_INCLUDE = re.compile(r'\s*#include "([^"]+)"')


class CudaModule:
    """One ``.cu`` file and the kernel instances that may be asked of it.

    Creating one reads and compiles nothing. Each instance is compiled when first used.

    Parameters
    ----------
    path
        The source file.
    instances
        For each kernel, its lists of template arguments; ``[()]`` for a plain kernel. Only
        these can be launched, so the compile checks cover all that a user can reach.
    options
        Extra NVRTC options.
    """

    def __init__(
        self,
        path: Path,
        instances: Mapping[str, Iterable[tuple[str, ...]]],
        options: Sequence[str] = (),
    ) -> None:
        self.path = path
        self.options = ("--std=c++17", *options)
        self.expressions = [
            _expression(name, arguments) for name in instances for arguments in instances[name]
        ]
        self._kernels: dict[tuple[int, str], Kernel] = {}
        self._lock = threading.Lock()

    @cached_property
    def source(self) -> str:
        """The text that is compiled."""
        return _with_headers(self.path)

    def kernel(self, name: str, *template_arguments: str) -> Kernel:
        """The kernel instance for the current device."""
        cupy = load_cupy()
        device_id = cupy.cuda.runtime.getDevice()
        expression = _expression(name, template_arguments)
        with self._lock:
            if (device_id, expression) not in self._kernels:
                if expression not in self.expressions:
                    raise KeyError(f"{expression} is not declared for {self.path.name}.")
                parameters = parameters_of(self.source, name, template_arguments)
                module = cupy.RawModule(
                    code=self.source, options=self.options, name_expressions=[expression]
                )
                self._kernels[device_id, expression] = Kernel(
                    expression, module.get_function(expression), parameters, device_id
                )
            return self._kernels[device_id, expression]


def _expression(name: str, template_arguments: Sequence[str]) -> str:
    return f"{name}<{', '.join(template_arguments)}>" if template_arguments else name


def _with_headers(path: Path) -> str:
    """Inline the includes: CuPy's cache is keyed on this text and would miss an edited header."""
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        if include := _INCLUDE.match(line):
            lines += [_with_headers(path.parent / include[1]), f'#line {number + 1} "{path.name}"']
        else:
            lines.append(line)
    return "\n".join(lines) + "\n"
