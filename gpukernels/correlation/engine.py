"""What a back end provides. Every method takes a whole batch and decides each frame by itself.

``references`` holds either one plane for all the frames, or one for each. What an engine derives
from a single reference, such as its spectra, it keeps with it. Matrices are (n, 3, 3) float64 and
map (x, y, 1) of the reference to the frame. They, the figures and the fields may stay on the
engine's side: callers pass them on, or fetch them with `to_host` once for the batch.

No bit of a frame's answer may depend on the other frames of its batch.
"""

from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeVar

from gpukernels.correlation.geometry import Geometry
from gpukernels.device import Backend
from gpukernels.device.arrays import Array, HostArray

#: The figures of one scored level. With c the correlation of the whitened images: z at the answer;
#: c there over its greatest possible value; the highest other peak's c over the answer's, and its
#: z; and the greatest (c(d) - c(-d)) / c(0) among the shifts d that are significant.
Z, LIKENESS, RIVAL, RIVAL_Z, LOPSIDED = range(5)
N_FIGURES = 5
#: Unrelated images stay below this z.
SIGNIFICANT = 6.0


class Planes(Protocol):
    """A batch of frames in the form that an engine works on. It does not refer to the frames."""

    @property
    def blank(self) -> Array:
        """For each, whether its usable pixels are all alike."""

    def __len__(self) -> int: ...

    def take(self, indices: Sequence[int]) -> Self:
        """Some of them, in this order."""

    def joined(self, later: Self) -> Self:
        """These, and then those."""


P = TypeVar("P", bound=Planes)


class Engine(Protocol[P]):
    """The steps of a registration. A blank plane leaves its matrix as it is, and scores 0."""

    def prepare(self, frames: Array, ground: HostArray | None) -> P:
        """Grey or RGB frames of any real dtype.

        `ground` is float32, is taken off each frame, and is NaN for the pixels to leave out. It
        never changes, and is the same object from batch to batch.
        """

    def search(self, references: P, frames: P, level: int) -> Array:
        """The matrix of the turn and whole shift at which the two correlate best at `level`."""

    def refine(self, references: P, frames: P, matrices: Array) -> Array:
        """Better matrices, from ones that are right to about a pixel of the search's level."""

    def score(self, references: P, frames: P, matrices: Array) -> Array:
        """(n, len(score_levels), N_FIGURES) float64."""

    def bend(self, references: P, frames: P, matrices: Array) -> Array:
        """(n, *field_shape) float32, such that reference(p) is like frame(M (p + field(p)))."""


def engine_for(backend: Backend, geometry: Geometry, threads: int) -> Engine[Any]:
    """The back end's engine."""
    if backend == "gpu":
        from gpukernels.correlation.cuda import CudaEngine

        return CudaEngine(geometry)
    from gpukernels.correlation.cpu import CpuEngine  # Numba takes a while to import.

    return CpuEngine(geometry, threads)
