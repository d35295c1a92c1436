"""Numba kernels for regions. Indices are unsigned, so Numba emits no check for negative ones."""
