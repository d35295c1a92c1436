"""Numba kernels for painting. Indices are unsigned, so Numba emits no check for negative ones."""
