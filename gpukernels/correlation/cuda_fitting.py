"""Gauss-Newton steps on the GPU, for a matrix and for a field. `cpu_fitting` has the method.

The most steps that a level may take are all queued, and a frame that has settled skips the rest.
"""

from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from gpukernels.correlation import steps as method
from gpukernels.correlation.cpu_planes import node_places
from gpukernels.correlation.cuda_planes import (
    CudaPlanes,
    cells_of,
    floats,
    over_frames,
    over_items,
    over_tiles,
)
from gpukernels.correlation.geometry import CELL, N_SUMS, Geometry
from gpukernels.device.arrays import DeviceArray, load_cupy
from gpukernels.device.launcher import BoundLaunch
from gpukernels.device.modules import CudaModule

# The sizes of Progress and of Nodes' scratch in stepping.cu, and of a background cell's sums.
_NUMBERS_OF_PROGRESS, _NUMBERS_PER_NODE, _BACKGROUND_SUMS = 11, 37, 4
_CONSTANTS = (
    *("BACKGROUND_CELL", "FEWEST_PIXELS", "FLOOR", "OUTLYING", "CONTRAST_FLOOR", "DAMPING"),
    *("MOST_STEPS", "SETTLED", "ROUGHLY_SETTLED", "FIRST_STRIDE", "LEAST_STRIDE", "MOST_STRIDE"),
    *("WORSE", "MOST_BENDING_STEPS", "CONJUGATE_STEPS", "BEND_SETTLED", "ANCHORING"),
    *("LEAST_STIFFNESS", "NOISE_STIFFNESS", "MOST_STIFFNESS"),
)
_DEFINES = [
    *(f"-DCELL={CELL}", f"-DNUMBERS_PER_NODE={_NUMBERS_PER_NODE}"),
    *(f"-D{name}={getattr(method, name)}" for name in _CONSTANTS),
]
COMPARING = CudaModule(
    Path(__file__).with_name("comparing.cu"),
    {"begin_fits": [()], "resample_frames": [()], "sum_products": [()]},
    _DEFINES,
)
STEPPING = CudaModule(
    Path(__file__).with_name("stepping.cu"), {"step_matrices": [()], "step_fields": [()]}, _DEFINES
)


@dataclass
class _Fits:
    """A batch on its way down the levels. `due` holds the level that each frame is at."""

    geometry: Geometry
    references: CudaPlanes
    frames: CudaPlanes
    matrices: DeviceArray
    fields: DeviceArray | None = None

    def begin(self, levels: range) -> range:
        """Returns the levels that can be fitted."""
        n, blank = len(self.frames), (self.references.blank, len(self.references))
        self.due = load_cupy().empty(n, np.int32)
        begin = COMPARING.kernel("begin_fits")
        over_items(begin, n, *blank, self.frames.blank, n, levels[0], self.due)()
        return levels if self.geometry.shape[1] >= CELL + 2 else range(0)

    def cells(self, level: int) -> tuple[DeviceArray, DeviceArray]:
        """Room for the sums and the weights."""
        grid = cells_of(self.geometry.level_shape(level), CELL)
        return floats(len(self.frames), N_SUMS, *grid), floats(len(self.frames), *grid)

    def run(self, level: int, sums: DeviceArray, step: BoundLaunch, count: int) -> None:
        """Queue so many times the filling of `sums`, and `step`."""
        fixed, moving = self.references.fixed(level), self.frames.moving(level)
        n, *shape = moving.shape
        moved = floats(n, *shape)
        backgrounds = floats(
            n, *cells_of(moving.shape[1:], method.BACKGROUND_CELL), _BACKGROUND_SUMS
        )
        bend = floats(1), 0, 0, 0.0, 0.0
        if self.fields is not None:
            places = node_places(level, self.geometry.node_spacing)
            bend = self.fields, self.fields.shape[1], self.fields.shape[2], *places
        ours = self.due, level, fixed, len(fixed)
        theirs = moving, *shape, self.matrices, *bend
        resample = over_tiles(
            COMPARING.kernel("resample_frames"), moved.shape, *ours, *theirs, moved, backgrounds
        )
        multiply = over_tiles(
            COMPARING.kernel("sum_products"), moved.shape, *ours, moved, backgrounds, *shape, sums
        )
        for _ in range(count):
            resample()
            multiply()
            step()


def refine(
    geometry: Geometry,
    directions: DeviceArray,
    references: CudaPlanes,
    frames: CudaPlanes,
    starts: DeviceArray,
) -> DeviceArray:
    """See `Engine.refine`. `directions` are those of the model."""
    n, matrices = len(frames), starts.copy()
    fits = _Fits(geometry, references, frames, starts.copy())
    model = directions, len(directions), geometry.model == "rigid"
    state = load_cupy().zeros((n, _NUMBERS_OF_PROGRESS), float), fits.matrices, matrices
    for level in fits.begin(geometry.refine_levels):
        sums, weights = fits.cells(level)
        arguments = fits.due, level, sums, weights, *geometry.shape, *model, *state
        step = over_frames(STEPPING.kernel("step_matrices"), n, prod(sums.shape[2:]), *arguments)
        fits.run(level, sums, step, method.MOST_STEPS)
    return matrices


def bend(
    geometry: Geometry, references: CudaPlanes, frames: CudaPlanes, matrices: DeviceArray
) -> DeviceArray:
    """See `Engine.bend`."""
    cupy, n, nodes = load_cupy(), len(frames), geometry.field_shape[:2]
    fields = cupy.zeros((n, *geometry.field_shape), np.float32)
    fits = _Fits(geometry, references, frames, matrices, fields)
    state = cupy.empty((n, _NUMBERS_PER_NODE, *nodes), float), cupy.zeros(n, np.int32), fields
    for level in fits.begin(geometry.bend_levels):
        sums, weights = fits.cells(level)
        cells, places = (sums, weights, *sums.shape[2:]), node_places(level, geometry.node_spacing)
        arguments = fits.due, level, *cells, *nodes, *places, *state
        step = over_frames(STEPPING.kernel("step_fields"), n, 9 * prod(nodes), *arguments)
        fits.run(level, sums, step, method.MOST_BENDING_STEPS)
    return fields


def bytes_per_frame(geometry: Geometry) -> int:
    """What `refine` or `bend` holds at level 0, besides what the planes keep."""
    planes = 2 * prod(geometry.shape) + (N_SUMS + 1) * prod(cells_of(geometry.shape, CELL))
    planes += _BACKGROUND_SUMS * prod(cells_of(geometry.shape, method.BACKGROUND_CELL))
    numbers = (
        _NUMBERS_OF_PROGRESS + 4 * 9 + (_NUMBERS_PER_NODE + 1) * prod(geometry.field_shape[:2])
    )
    return planes * np.float32().nbytes + numbers * np.float64().nbytes
