"""Imaging kernels for CUDA and the CPU: arrays in, arrays out.

Each family is a subpackage, such as `gpukernels.histogram`. Importing one needs no CuPy and
starts no CUDA.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
