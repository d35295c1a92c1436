"""Numba kernels for poses.

Faces are a few pixels each, too small to vectorise and too irregular to predict. So the SIMD
lanes are *poses*: eight go through kinematics, skinning and rasterising together, and arrays
that end in a lane axis hold one value for each.

The arithmetic follows the CUDA sources operation for operation.
"""
