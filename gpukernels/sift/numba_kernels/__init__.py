"""Numba kernels for SIFT. They allocate nothing, and index with unsigned integers."""

from gpukernels._jit import REORDER, lean_inline, lean_kernel

fast_kernel = lean_kernel(fastmath=REORDER)
fast_inline = lean_inline(fastmath=REORDER)
