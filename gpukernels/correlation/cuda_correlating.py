"""The search and the score on the GPU, with CuPy's FFTs.

cuFFT repeats its bits only for the same plan, and the number of planes is part of a plan. So planes
are transformed in groups whose size depends on their shape alone, filled up with zeros.
"""

from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path

import numpy as np

from gpukernels.correlation import engine
from gpukernels.correlation.cuda_planes import (
    CudaPlanes,
    floats,
    over_frames,
    over_items,
    over_tiles,
)
from gpukernels.correlation.geometry import KEPT_ANGLES, Geometry
from gpukernels.device.arrays import DeviceArray, load_cupy
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device

_FIGURES = ("Z", "LIKENESS", "RIVAL", "RIVAL_Z", "LOPSIDED")
_BEFORE_THE_FFT = ("move_planes", "pad_planes", "multiply_spectra")
_AFTER_THE_FFT = ("find_peaks", "choose_starts", "crop_shifts", "judge_shifts")
CORRELATING = CudaModule(
    Path(__file__).with_name("correlating.cu"),
    {name: [()] for name in (*_BEFORE_THE_FFT, *_AFTER_THE_FFT)},
    [
        f"-DSIGNIFICANT={engine.SIGNIFICANT}",
        *(f"-DFIGURE_{name}={getattr(engine, name)}" for name in _FIGURES),
    ],
)

# Enough that a call takes the GPU about as long as it takes Python.
_SAMPLES_IN_A_GROUP, _MOST_IN_A_GROUP = 1 << 23, 64


class Transforms:
    """The FFTs that correlate planes of one level, for shifts of up to `bound` pixels."""

    def __init__(self, geometry: Geometry, level: int, bound: float | None = None) -> None:
        self.reach = geometry.reach(level, bound)
        self.shifts = 2 * self.reach[0] + 1, 2 * self.reach[1] + 1
        self.padded = tuple(max(side, 2) for side in geometry.padded_shape(level, bound))
        fitting = min(max(_SAMPLES_IN_A_GROUP // prod(self.padded), 1), _MOST_IN_A_GROUP)
        self.group = 1 << (fitting.bit_length() - 1)
        self._frequencies = self.padded[0], self.padded[1] // 2 + 1
        self.spectrum_bytes = prod(self._frequencies) * np.complex64().nbytes

    def groups(self, n_frames: int) -> Iterator[slice]:
        """The frames that are transformed together."""
        return (slice(at, min(at + self.group, n_frames)) for at in range(0, n_frames, self.group))

    def forward(self, planes: DeviceArray, squared: bool = False) -> DeviceArray:
        """The spectra of up to a group of planes, or of their squares, as pairs of floats."""
        cupy = load_cupy()
        padded = cupy.zeros((self.group, *self.padded), np.float32)
        layout = *planes.shape[1:], squared, *self.padded
        over_tiles(CORRELATING.kernel("pad_planes"), planes.shape, planes, *layout, padded)()
        return cupy.fft.rfft2(padded).view(np.float32)[: len(planes)]

    def single(self, plane: DeviceArray, squared: bool = False) -> DeviceArray:
        """The spectrum of a stack of one, which does not keep its group alive."""
        return self.forward(plane, squared).copy()

    def correlate(self, ours: DeviceArray, theirs: DeviceArray) -> DeviceArray:
        """From their spectra, with negative shifts wrapped around."""
        cupy, size = load_cupy(), prod(self._frequencies)
        products = cupy.zeros((self.group, *self._frequencies), np.complex64)
        factors = ours, len(ours), theirs, size, 1 / prod(self.padded)
        multiply = CORRELATING.kernel("multiply_spectra")
        over_items(multiply, (size, len(theirs)), *factors, products.view(np.float32))()
        return cupy.fft.irfft2(products, self.padded, norm="forward")


class Search:
    """The search at one level. The reference is turned, so that its spectra serve for all."""

    def __init__(self, geometry: Geometry, level: int) -> None:
        self._level, self._transforms = level, Transforms(geometry, level, geometry.max_shift)
        # Spectra for a wide turn or a thorough search would take much memory.
        self._n_kept = KEPT_ANGLES if level == geometry.search_level else 0
        turns = geometry.turns(level)
        self._turns, self._backs = to_device(turns), to_device(np.linalg.inv(turns))

    def __call__(self, references: CudaPlanes, frames: CudaPlanes) -> DeviceArray:
        """See `Engine.search`."""
        cupy, transforms, n = load_cupy(), self._transforms, len(frames)
        peaks = cupy.zeros((len(self._turns), n), np.uint64)
        for group in transforms.groups(n):
            theirs = transforms.forward(frames.white(self._level)[group])
            for turn in range(len(self._turns)):
                self._note_peaks(self._turned(references, group, turn), theirs, peaks[turn, group])
        matrices = cupy.empty((n, 3, 3), float)
        tried = peaks, self._turns, len(self._turns), n, references.blank, len(references)
        choose = CORRELATING.kernel("choose_starts")
        over_items(choose, n, *tried, *transforms.reach, self._level, matrices)()
        return matrices

    def _note_peaks(self, ours: DeviceArray, theirs: DeviceArray, peaks: DeviceArray) -> None:
        transforms = self._transforms
        wrapped = transforms.correlate(ours, theirs), *transforms.padded, *transforms.reach
        over_tiles(
            CORRELATING.kernel("find_peaks"), (len(peaks), *transforms.shifts), *wrapped, peaks
        )()

    def _turned(self, references: CudaPlanes, group: slice, turn: int) -> DeviceArray:
        white, back = references.white(self._level), self._backs[turn : turn + 1]
        if len(references) > 1:
            return self._transforms.forward(_moved(white[group], back, self._level))

        def make() -> DeviceArray:
            return self._transforms.single(_moved(white, back, self._level))

        return references.kept(("turned", turn), make) if turn < self._n_kept else make()


def score(
    geometry: Geometry, references: CudaPlanes, frames: CudaPlanes, matrices: DeviceArray
) -> DeviceArray:
    """See `Engine.score`."""
    n, stride = len(frames), len(geometry.score_levels) * engine.N_FIGURES
    figures = load_cupy().zeros((n, len(geometry.score_levels), engine.N_FIGURES), float)
    bound = -1.0 if geometry.max_shift is None else geometry.max_shift

    def judge(level: int, out: DeviceArray) -> None:
        transforms = Transforms(geometry, level)
        ours, theirs = references.white(level), _moved(frames.white(level), matrices, level)
        c, v = (_shifts(transforms, references, level, theirs, power) for power in (False, True))
        planes = c, v, ours, len(ours), theirs, *theirs.shape[1:]
        answers = matrices, *geometry.centre, bound, level
        kernel = CORRELATING.kernel("judge_shifts")
        over_frames(kernel, n, prod(transforms.shifts), *planes, *answers, stride, out)()

    for at, level in enumerate(geometry.score_levels):
        judge(level, figures.reshape(-1)[at * engine.N_FIGURES :])
    return figures


def _shifts(
    transforms: Transforms, references: CudaPlanes, level: int, theirs: DeviceArray, squared: bool
) -> DeviceArray:
    """The correlations within reach, with no shift in the middle."""
    out, white = floats(len(theirs), *transforms.shifts), references.white(level)

    def correlations(group: slice) -> DeviceArray:
        if len(references) > 1:
            ours = transforms.forward(white[group], squared)
        else:
            make = partial(transforms.single, white, squared)
            ours = references.kept(("scored", level, squared), make)
        return transforms.correlate(ours, transforms.forward(theirs[group], squared))

    crop, layout = CORRELATING.kernel("crop_shifts"), (*transforms.padded, *transforms.reach)
    for group in transforms.groups(len(theirs)):
        over_tiles(crop, out[group].shape, correlations(group), *layout, out[group])()
    return out


def _moved(planes: DeviceArray, matrices: DeviceArray, level: int) -> DeviceArray:
    out, motion = floats(*planes.shape), (matrices, len(matrices), level)
    over_tiles(CORRELATING.kernel("move_planes"), out.shape, planes, *out.shape[1:], *motion, out)()
    return out
