"""Numba kernels for poses.

Faces are a few pixels each, too small to vectorise and too irregular to predict. So the SIMD
lanes are *poses*: eight go through kinematics, skinning and rasterising together, and arrays
that end in a lane axis hold one value for each.

The arithmetic follows the CUDA sources operation for operation.
"""

from numba import njit

kernel = njit(nogil=True, cache=True, error_model="numpy")
# Called only from compiled code, so they need no Python wrapper.
stage = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
