"""Numba kernels for alignment by intensity. Planes are float32, with NaN where there is no data."""
