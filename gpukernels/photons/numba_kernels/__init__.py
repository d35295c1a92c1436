"""The Numba kernels of the photon family."""
