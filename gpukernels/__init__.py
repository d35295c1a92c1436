"""Imaging kernels for CUDA and the CPU: arrays in, arrays out.

Each family is a subpackage, such as `gpukernels.histogram`. Importing one needs no CuPy and
starts no CUDA.
"""

from gpukernels._caches import use_writable_caches

__version__ = "0.1.0"
__all__ = ["__version__"]

use_writable_caches()
