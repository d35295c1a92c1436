"""Read kernel declarations from CUDA source and check launch arguments against them.

CuPy checks nothing: it sends a Python int as int64 whatever the kernel expects, and a strided
array as its bare pointer.
"""

import re
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpukernels.device.arrays import is_device_array

_DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    "float": np.dtype("float32"),
    "double": np.dtype("float64"),
    "bool": np.dtype("bool"),
}
_CUDA_TYPES = {dtype: name for name, dtype in _DTYPES.items()}

# The abstract types come last, since they are slow to test.
_INTEGERS = (int, np.integer, Integral)
_NUMBERS_BY_KIND: dict[str, tuple[type, ...]] = {
    "b": (bool, np.bool_),
    "i": _INTEGERS,
    "u": _INTEGERS,
    "f": (float, np.floating, int, Real),
}

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DECLARATION = re.compile(
    r"(?:template\s*<(?P<template>[^<>]*)>\s*)?__global__\s+void\s+"
    r"(?:__launch_bounds__\s*\([^()]*\)\s*)?(?P<name>\w+)\s*\((?P<parameters>[^()]*)\)"
)


def cuda_type(dtype: Any) -> str:
    """The name that ``types.cuh`` gives a NumPy dtype."""
    return _CUDA_TYPES[np.dtype(dtype)]


class Parameter:
    """One parameter of a kernel instance."""

    def __init__(self, name: str, dtype: np.dtype[Any], is_pointer: bool) -> None:
        self.name, self.dtype, self.is_pointer = name, dtype, is_pointer
        self._numbers = _NUMBERS_BY_KIND[dtype.kind]
        self._limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else None

    def accept(self, value: Any, device_id: int) -> Any:
        """Return `value` as the kernel must receive it, or raise."""
        return self._array(value, device_id) if self.is_pointer else self._scalar(value)

    def _array(self, value: Any, device_id: int) -> Any:
        if not is_device_array(value):
            raise TypeError(f"{self.name} must be a device array, not {type(value).__name__}")
        if value.dtype != self.dtype:
            raise TypeError(f"{self.name} must hold {self.dtype}, not {value.dtype}")
        if not value.flags.c_contiguous:
            raise ValueError(f"{self.name} must be C-contiguous")
        if value.data.ptr % self.dtype.itemsize:
            raise ValueError(f"{self.name} must be aligned to {self.dtype.itemsize} bytes")
        if value.device.id != device_id:
            raise ValueError(f"{self.name} is on GPU {value.device.id}, not GPU {device_id}")
        return value

    def _scalar(self, value: Any) -> Any:
        if not isinstance(value, self._numbers):
            raise TypeError(f"{self.name} must be {self.dtype}, not {type(value).__name__}")
        number: Any = value
        if self._limits and not self._limits[0] <= int(number) <= self._limits[1]:
            raise ValueError(f"{self.name} = {value} does not fit {self.dtype}")
        return self.dtype.type(value)


def declared_kernels(source: str) -> dict[str, re.Match[str]]:
    """The ``__global__`` declarations in `source`, by name."""
    return {found["name"]: found for found in _DECLARATION.finditer(_COMMENT.sub("", source))}


def parameters_of(source: str, name: str, template_arguments: Sequence[str]) -> list[Parameter]:
    """The parameters of one instance of kernel `name`."""
    declaration = declared_kernels(source)[name]
    placeholders = [words.split()[-1] for words in _items(declaration["template"])]
    bound = dict(zip(placeholders, template_arguments, strict=True))
    parameters = []
    for item in _items(declaration["parameters"]):
        words = [w for w in re.findall(r"\w+", item) if w not in ("const", "__restrict__")]
        type_name = " ".join(words[:-1])
        dtype = _DTYPES.get(bound.get(type_name, type_name))
        if dtype is None:
            raise TypeError(
                f"{name}: declare {words[-1]} with one of {', '.join(_DTYPES)}, not {type_name}."
            )
        parameters.append(Parameter(words[-1], dtype, "*" in item))
    return parameters


def _items(text: str | None) -> list[str]:
    return [item for item in (text or "").split(",") if item.strip()]
