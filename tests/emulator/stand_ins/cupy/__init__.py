"""Stands in for the part of CuPy that gpukernels uses. Public names must exist in the real one."""

from cupy import cuda, fft
from cupy._array import (
    asarray,
    ascontiguousarray,
    copyto,
    empty,
    get_default_memory_pool,
    ndarray,
    zeros,
)
from cupy._raw import RawKernel, RawModule

__all__ = [
    "RawKernel",
    "RawModule",
    "asarray",
    "ascontiguousarray",
    "copyto",
    "cuda",
    "empty",
    "fft",
    "get_default_memory_pool",
    "ndarray",
    "zeros",
]
