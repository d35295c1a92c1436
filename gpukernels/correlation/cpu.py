"""The engine on the CPU: a frame at a time on each thread."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Self, TypeVar, cast

import numpy as np

from gpukernels.correlation import cpu_fitting
from gpukernels.correlation.cpu_planes import (
    LEAST_BLUR_WEIGHT,
    blurred,
    clean,
    halved,
    resampled,
    whitened,
)
from gpukernels.correlation.engine import N_FIGURES
from gpukernels.correlation.geometry import (
    B_SPLINE,
    CATMULL_ROM,
    KEPT_ANGLES,
    Floats,
    Geometry,
    drift,
    translation,
)
from gpukernels.correlation.numba_kernels.fourier import Plans, correlation, plan_for, spectrum
from gpukernels.correlation.numba_kernels.peaks import fill_figures, most_shared
from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.device.threads import for_each_span

T = TypeVar("T")

_SPLINE_TAPS = np.array([0, *B_SPLINE[0]], np.float32)


class _Pyramid:
    """One frame's levels, and what has been derived from them."""

    def __init__(self, frame: HostArray, ground: HostArray | None, n_levels: int) -> None:
        plane, _, spread = clean(frame, ground)
        self.is_blank = not spread
        self.levels = [plane]
        while len(self.levels) < n_levels:
            self.levels.append(halved(self.levels[-1]))
        self._kept: dict[Any, Any] = {}

    def kept(self, key: Any, make: Callable[[], T]) -> T:
        """Threads may each make it, and get the same."""
        if key not in self._kept:
            self._kept[key] = make()
        return cast(T, self._kept[key])

    def white(self, level: int) -> HostArray:
        """What the search and the score correlate."""
        return self.kept(("white", level), lambda: whitened(self.levels[level]))

    def moving(self, level: int) -> HostArray:
        """What the refinement resamples."""
        make = partial(blurred, self.levels[level], least=LEAST_BLUR_WEIGHT)
        return self.kept(("moving", level), make)

    def fixed(self, level: int) -> HostArray:
        """The same with the blur that resampling adds."""
        return self.kept(("fixed", level), lambda: blurred(self.moving(level), _SPLINE_TAPS, 0.99))


class CpuPlanes:
    """`Planes` on the host."""

    def __init__(self, pyramids: list[_Pyramid]) -> None:
        self.pyramids = pyramids

    @property
    def blank(self) -> HostArray:
        """See `Planes`."""
        return np.array([pyramid.is_blank for pyramid in self.pyramids], bool)

    def __len__(self) -> int:
        return len(self.pyramids)

    def take(self, indices: Sequence[int]) -> Self:
        """They share what has been derived from them."""
        return type(self)([self.pyramids[index] for index in indices])

    def joined(self, later: Self) -> Self:
        """Nothing is copied."""
        return type(self)(self.pyramids + later.pyramids)


class CpuEngine:
    """An `Engine`."""

    def __init__(self, geometry: Geometry, threads: int) -> None:
        self._geometry, self._threads = geometry, threads
        self._turns = cache(geometry.turns)

    def prepare(self, frames: Array, ground: HostArray | None) -> CpuPlanes:
        """Clean each frame, and bin it."""
        stack, n_levels = to_host(frames), self._geometry.n_levels
        return CpuPlanes(self._map(lambda k: _Pyramid(stack[k], ground, n_levels), len(stack)))

    def search(self, references: CpuPlanes, frames: CpuPlanes, level: int) -> HostArray:
        """The reference is turned rather than the frame, so that its spectra serve for all."""
        identities = np.tile(np.eye(3), (len(frames), 1, 1))
        work = partial(self._search, level=level, turns=self._turns(level))
        return self._each_pair(work, references, frames, identities, identities.copy())

    def refine(self, references: CpuPlanes, frames: CpuPlanes, matrices: HostArray) -> HostArray:
        """See `cpu_fitting`."""

        def work(reference: _Pyramid, frame: _Pyramid, matrix: Floats) -> Floats:
            return cpu_fitting.refine(self._geometry, reference.fixed, frame.moving, matrix)

        return self._each_pair(work, references, frames, matrices, matrices.copy())

    def score(self, references: CpuPlanes, frames: CpuPlanes, matrices: HostArray) -> HostArray:
        """Each level is whitened where it lies, and then resampled."""
        figures = np.zeros((len(frames), len(self._geometry.score_levels), N_FIGURES))
        return self._each_pair(self._score, references, frames, matrices, figures)

    def bend(self, references: CpuPlanes, frames: CpuPlanes, matrices: HostArray) -> HostArray:
        """See `cpu_fitting`."""

        def work(reference: _Pyramid, frame: _Pyramid, matrix: Floats) -> HostArray:
            return cpu_fitting.bend(self._geometry, reference.fixed, frame.moving, matrix)

        fields = np.zeros((len(frames), *self._geometry.field_shape), np.float32)
        return self._each_pair(work, references, frames, matrices, fields)

    def _map(self, work: Callable[[int], T], count: int) -> list[T]:
        found: dict[int, T] = {}

        def span(start: int, stop: int) -> None:
            found.update((k, work(k)) for k in range(start, stop))

        for_each_span(span, count, 1, self._threads)
        return [found[k] for k in range(count)]

    def _each_pair(
        self,
        work: Callable[[_Pyramid, _Pyramid, Floats], Any],
        references: CpuPlanes,
        frames: CpuPlanes,
        matrices: HostArray,
        out: HostArray,
    ) -> HostArray:
        """Blank pairs keep what `out` has."""

        def fill(k: int) -> None:
            reference, frame = references.pyramids[k % len(references)], frames.pyramids[k]
            if not (reference.is_blank or frame.is_blank):
                out[k] = work(reference, frame, matrices[k])

        self._map(fill, len(frames))
        return out

    def _search(
        self, reference: _Pyramid, frame: _Pyramid, _: Floats, level: int, turns: Floats
    ) -> Floats:
        geometry = self._geometry
        plans = _plans(geometry.padded_shape(level, geometry.max_shift))
        reach = geometry.reach(level, geometry.max_shift)
        theirs = spectrum(frame.white(level), False, plans)

        def turned(turn: Floats) -> HostArray:
            back = np.asarray(np.linalg.inv(turn), float)
            plane = resampled(reference.white(level), back, level, cubic=CATMULL_ROM)
            return np.asarray(spectrum(plane, False, plans))

        best, highest = np.eye(3), 0.0
        for index, turn in enumerate(turns):
            make = partial(turned, turn)
            # Spectra for a wide turn or a thorough search would take much memory.
            is_kept = level == geometry.search_level and index < KEPT_ANGLES
            ours = reference.kept(index, make) if is_kept else make()
            c = correlation(ours, theirs, plans, reach)
            row, col = divmod(int(c.argmax()), c.shape[1])
            if c[row, col] > highest:
                shift = (col - reach[1]) << level, (row - reach[0]) << level
                best, highest = translation(shift) @ turn, c[row, col]
        return best

    def _score(self, reference: _Pyramid, frame: _Pyramid, matrix: Floats) -> Floats:
        geometry = self._geometry
        figures = np.zeros((len(geometry.score_levels), N_FIGURES))
        for level, out in zip(geometry.score_levels, figures, strict=True):
            plans, reach = _plans(geometry.padded_shape(level)), geometry.reach(level)
            ours = reference.white(level)
            theirs = resampled(frame.white(level), matrix, level, cubic=CATMULL_ROM)
            sums = []
            for squared in (False, True):
                kept = reference.kept((level, squared), partial(spectrum, ours, squared, plans))
                sums.append(correlation(kept, spectrum(theirs, squared, plans), plans, reach))
            fill_figures(*sums, most_shared(ours, theirs), self._allowed(matrix, level), out)
        return figures

    def _allowed(self, matrix: Floats, level: int) -> tuple[int, int, int, int]:
        """The shifts from the answer that are no further out than the search might have gone."""
        (down, across), bound = self._geometry.reach(level), self._geometry.max_shift
        if bound is None:
            return 1, 2 * down, 1, 2 * across
        reach, (x, y, _) = np.array([down, across]), drift(matrix, self._geometry.shape)
        still = reach - np.array([y, x]) / 2**level
        first = np.clip(np.ceil(still - bound / 2**level), 1, 2 * reach)
        stop = np.clip(np.floor(still + bound / 2**level) + 1, first, 2 * reach)
        return int(first[0]), int(stop[0]), int(first[1]), int(stop[1])


def _plans(padded: tuple[int, int]) -> Plans:
    return plan_for(padded[0]), plan_for(padded[1])
