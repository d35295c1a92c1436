"""Numba kernels: filling (`flood`), building the field (`terrain`) and tracing (`advance`)."""
