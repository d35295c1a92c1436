"""Numba kernels for poses.

Faces are a few pixels each, too small to vectorise and too irregular to predict. So the SIMD
lanes are *poses*: eight go through kinematics, skinning and rasterising together, and arrays
that end in a lane axis hold one value for each.

The arithmetic follows the CUDA sources operation for operation.

Numba's cache notices a change only in a kernel's own file. After editing one that others call,
delete ``__pycache__`` here.
"""

from numba import njit

# Nothing here allocates, and counting references to the scratch arrays would cost a few percent.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

kernel = njit(nogil=True, cache=True, **_OPTIONS)
# These are called only from compiled code.
stage = njit(no_cpython_wrapper=True, **_OPTIONS)
inline = njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
