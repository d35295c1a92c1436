"""The polish on the GPU, for many pairs at once: the host side of ``polishing.cu``."""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array, DeviceArray, HostArray, load_cupy, to_host
from gpukernels.device.launcher import LATER, BoundLaunch
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.sift.cuda_frames import as_bytes, kind_of
from gpukernels.sift.fitting import Floats
from gpukernels.sift.polish_tasks import MAX_STEPS, POLISH_TERMS, PolishTask

MODULE = CudaModule(
    Path(__file__).with_name("polishing.cu"),
    {name: [()] for name in ("measure_bulk", "despike", "resample", "sum_products", "advance")},
)

# Per row of a pair: the upper triangle of the products of the terms.
_PRODUCTS = POLISH_TERMS * (POLISH_TERMS + 1) // 2
_STATE = np.dtype(
    [
        *((name, "f8", (2, 3)) for name in ("matrix", "start")),
        *((name, "f8") for name in ("max_shift", "gain", "offset", "noise", "stride")),
        ("last_travel", "f8", (8,)),
        *((name, "u4") for name in ("reference", "outcome")),
    ]
)
_SETTLED = 1
_WARP, _PIXEL_BLOCK, _ROWS_PER_THREAD = 32, (32, 8), 4
_SAMPLES_PER_THREAD = 8
# The smoothed reference, the image in the batch, and that moved.
_PLANES_PER_PAIR = 3


class CudaPolisher:
    """Works on float32 planes, in which NaN marks the pixels that do not count.

    The rows of `basis` are the directions in the terms that a step may take.
    """

    def __init__(self, basis: Floats, is_rigid: bool, mask: Array | None) -> None:
        self._cupy = load_cupy()
        self._basis, self._is_rigid = basis, is_rigid
        usable = to_device(np.ones(1, bool) if mask is None else mask)
        self._mask = (as_bytes(usable), kind_of(usable.dtype), mask is not None)

    def prepare(self, image: Array, step: int) -> DeviceArray:
        """The plane of an image, scaled by the bulk of every `step`-th row and column."""
        image, levels = to_device(image), self._cupy.empty((2,), float)
        sample = self._cupy.empty((prod(ceil_div(side, step) for side in image.shape[:2]),), float)
        MODULE.kernel("measure_bulk").launch(
            *(*_pixels(image), step, sample, levels),
            blocks=1,
            block=min(ceil_div(len(sample), _SAMPLES_PER_THREAD * _WARP) * _WARP, 1024),
            stream=self._cupy.cuda.get_current_stream(),
        )
        return self.despike(image, levels)

    def despike(self, image: DeviceArray, levels: DeviceArray) -> DeviceArray:
        """The plane of ``(image - levels[0]) * levels[1]``, without hot pixels."""
        plane = self._cupy.empty(image.shape[:2], np.float32)
        MODULE.kernel("despike").launch(
            *(*_pixels(image), levels, *self._mask, plane),
            threads=plane.shape[::-1],
            block=_PIXEL_BLOCK,
            stream=self._cupy.cuda.get_current_stream(),
        )
        return plane

    def refine(self, tasks: Sequence[PolishTask]) -> list[Floats | None]:
        """The matrix that each pair settles on, if it does. All have the same two shapes.

        The host waits once, for the answers.
        """
        references = {id(task.reference): task.reference for task in tasks}
        first = first_states([task.start for task in tasks])
        first["max_shift"] = [task.max_shift for task in tasks]
        first["reference"] = [list(references).index(id(task.reference)) for task in tasks]
        states, basis = to_device(first.view(float)), to_device(self._basis)
        fixed = self._smoothed(list(references.values()))
        images = self._stacked([task.image for task in tasks])
        height, width = fixed.shape[1:]
        moved = self._cupy.empty((len(tasks), height, width), np.float32)
        row_sums = self._cupy.empty((len(tasks), height - 2, _PRODUCTS), np.float32)
        resample = bind_resampling(images, states, moved)
        sum_products = bind_summing(fixed, moved, states, row_sums)
        advance = MODULE.kernel("advance").bind(
            *(row_sums, height, width, basis, len(basis), self._is_rigid, LATER, states),
            blocks=len(tasks),
            block=2 * _WARP,
            stream=self._cupy.cuda.get_current_stream(),
        )
        for done in range(MAX_STEPS):
            resample()
            sum_products()
            advance(done=done)
        return [
            np.vstack([state["matrix"], (0, 0, 1)]) if state["outcome"] == _SETTLED else None
            for state in to_host(states).view(_STATE)
        ]

    def _smoothed(self, planes: Sequence[DeviceArray]) -> DeviceArray:
        stack, unmoved = self._stacked(planes), first_states([np.eye(3)] * len(planes))
        smooth = self._cupy.empty(stack.shape, np.float32)
        bind_resampling(stack, to_device(unmoved.view(float)), smooth)()
        return smooth

    def _stacked(self, planes: Sequence[DeviceArray]) -> DeviceArray:
        stack = self._cupy.empty((len(planes), *planes[0].shape), np.float32)
        for index, plane in enumerate(planes):
            self._cupy.copyto(stack[index], to_device(plane))
        return stack


def memory_needed(shape: tuple[int, ...], dtype: np.dtype[Any], n_pairs: int) -> int:
    """The most bytes that it takes to prepare one image more than `n_pairs`, and refine those."""
    pixels, word = prod(shape[:2]), np.dtype(np.float32).itemsize
    preparing = prod(shape) * dtype.itemsize + pixels * np.dtype(float).itemsize
    per_pair = word * (_PLANES_PER_PAIR * pixels + shape[0] * _PRODUCTS) + _STATE.itemsize
    return (n_pairs + 1) * word * pixels + max(preparing, n_pairs * per_pair)


def first_states(starts: Sequence[Floats]) -> HostArray:
    """The records of pairs that have yet to take a step."""
    states = np.zeros(len(starts), _STATE)
    states["matrix"] = states["start"] = np.array(starts)[:, :2]
    states["gain"] = states["noise"] = states["stride"] = 1
    return states


def bind_resampling(planes: DeviceArray, states: DeviceArray, out: DeviceArray) -> BoundLaunch:
    """``out(p) = plane(matrix @ p)``, smoothed, for each pair that is under way."""
    n_pairs, height, width = out.shape
    return MODULE.kernel("resample").bind(
        *(planes, *planes.shape[1:], states, out, height, width),
        threads=(width, ceil_div(height, _ROWS_PER_THREAD), n_pairs),
        block=_PIXEL_BLOCK,
        stream=load_cupy().cuda.get_current_stream(),
    )


def bind_summing(
    fixed: DeviceArray, moved: DeviceArray, states: DeviceArray, row_sums: DeviceArray
) -> BoundLaunch:
    """The products of the terms in each inner row, for each pair that is under way."""
    n_pairs, height, width = moved.shape
    return MODULE.kernel("sum_products").bind(
        *(fixed, moved, height, width, states, row_sums),
        threads=(_WARP * (height - 2), n_pairs),
        block=4 * _WARP,
        stream=load_cupy().cuda.get_current_stream(),
    )


def _pixels(image: DeviceArray) -> tuple[DeviceArray, int, int, int, int]:
    height, width = image.shape[:2]
    return as_bytes(image), kind_of(image.dtype), prod(image.shape[2:]), height, width
