"""Numba kernels: a file for each step of the method, and `graphs` for both back ends."""
