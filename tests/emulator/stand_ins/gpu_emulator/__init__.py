"""Runs CUDA source on the CPU, more strictly than a GPU would. See docs/testing.md.

The `cupy` and `pynvml` beside this package are thin fronts for it. These variables configure
it, and so reach worker processes:

GPU_EMULATOR_MEMORY   bytes on each of the two pretend GPUs
GPU_EMULATOR_SPEED    memory accesses in a pretend millisecond; the default is about a real card's
GPU_EMULATOR_ORDER    "descending" runs threads and blocks backwards
GPU_EMULATOR_BROKEN   indices of GPUs on which every launch fails
GPU_EMULATOR_PINNABLE the most bytes that may be pinned
GPU_EMULATOR_SLICES   the number of MIG slices on each GPU, as in "2,0"
GPU_EMULATOR_SOCKETS  the cores near each GPU, as in "0-7,8-15"
GPU_EMULATOR_DRIVER   "stale" is a driver that was updated without a restart
GPU_EMULATOR_CACHE    where compiled kernels are kept

In a test, ``timeline.inject_error()`` makes later CUDA calls fail as after a real fault, and
``memory.traffic`` counts the bytes that cross the link or are pinned.
"""
