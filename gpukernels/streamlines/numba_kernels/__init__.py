"""Numba kernels: building the field (`flats`, `terrain`) and tracing (`advance`)."""
