"""Numba kernels for painting."""
