"""The Numba kernels of the histogram family."""
