"""Whole lines, at two bytes a step."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpukernels.streamlines.layout import ONE, PATH_SHIFT

UNITS_PER_PIXEL = ONE >> PATH_SHIFT
#: Of `Paths.deltas`, in host memory and, while they are traced there, on the GPU.
BYTES_PER_STEP = 2


@dataclass(frozen=True, eq=False)
class Paths:
    """Lines kept in full, in host memory. ``paths[i]`` decodes one to (col, row) points.

    Every point is within 1/256 pixel of where the line was, however long it is.

    Attributes
    ----------
    seed
        int64: the index of each line's seed.
    start
        ``(n, 2)`` float64: the first point, as column and row.
    offsets
        ``(n + 1,)`` int64: line i has ``deltas[offsets[i] : offsets[i + 1]]``.
    deltas
        ``(steps, 2)`` int8: each step, in 1/128 pixel.
    """

    seed: NDArray[np.int64]
    start: NDArray[np.float64]
    offsets: NDArray[np.int64]
    deltas: NDArray[np.int8]

    def __len__(self) -> int:
        return len(self.seed)

    def __getitem__(self, line: int) -> NDArray[np.float64]:
        line = range(len(self))[line]
        steps = self.deltas[self.offsets[line] : self.offsets[line + 1]]
        points = np.zeros((len(steps) + 1, 2))
        np.cumsum(steps, axis=0, dtype=np.float64, out=points[1:])
        decoded: NDArray[np.float64] = self.start[line] + points / UNITS_PER_PIXEL
        return decoded

    def __iter__(self) -> Iterator[NDArray[np.float64]]:
        return map(self.__getitem__, range(len(self)))
