"""An array that is put together from parts of HDF5 datasets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.readers.hdf5 import Dataset
from gpuflow.io.readers.hdf5_index import written_chunks
from gpuflow.io.source import Region

_Fill = Callable[[Region, NDArray[Any]], None]


class Run(NamedTuple):
    """`length` indexes of one axis: from `start` on, the first `block` of every `stride`."""

    start: int
    length: int
    stride: int = 1
    block: int = 1

    @property
    def is_solid(self) -> bool:
        """Whether it skips nothing."""
        return self.stride == self.block or self.length <= self.block

    def at(self, number: Any) -> Any:
        """The index of this number, or those of an array of numbers."""
        return self.start + number // self.block * self.stride + number % self.block

    def below(self, index: Any) -> Any:
        """How many of its indexes are less than `index`, which may be an array."""
        strides, rest = np.divmod(np.maximum(index - self.start, 0), self.stride)
        return np.minimum(strides * self.block + np.minimum(rest, self.block), self.length)


def whole(shape: Sequence[int]) -> tuple[Run, ...]:
    """All of an array."""
    return tuple(Run(0, length) for length in shape)


class Part(NamedTuple):
    """Samples that are `taken` from a dataset and `placed` in another array.

    The two have the same lengths, apart from those of 1.
    """

    dataset: Dataset
    taken: tuple[Run, ...]
    placed: tuple[Run, ...]

    @property
    def size(self) -> int:
        """The number of samples."""
        return prod(run.length for run in self.placed)

    def under(self, selection: Region) -> tuple[list[range], list[range]]:
        """The numbers within each run, taken and placed, of what lies in `selection`."""
        placed = [
            range(run.below(cut.start), run.below(cut.stop))
            for run, cut in zip(self.placed, selection, strict=True)
        ]
        return _matched(placed, self.placed, self.taken, range(1)), placed

    def boxes(self, selection: Region) -> tuple[Region, Region]:
        """The least boxes that hold those samples, in the dataset and in `selection`."""
        taken, placed = self.under(selection)
        return _box(self.taken, taken), _box(self._from(selection), placed)

    def copy(self, selection: Region, out: NDArray[Any], fill: _Fill) -> None:
        """Have `fill` put its share of `selection` in `out`."""
        taken, placed = self.under(selection)
        if not all(placed):
            return
        runs = self._from(selection)
        is_view = all(run.is_solid or run.block == 1 for run in runs)
        target = out[_box(runs, placed, steps=True)] if is_view else None
        if target is None:
            target = np.empty(list(map(len, placed)), out.dtype)
        # Only axes of length 1 come and go, so this is a view.
        _take(self.taken, taken, target.reshape(list(map(len, taken))), fill)
        if not is_view:
            out[_mesh(runs, placed)] = target

    def written(self) -> tuple[int, list[int]]:
        """How many of its samples were written, and where they end along each placed axis."""
        dataset = self.dataset
        count, ends = self.size, [run.length for run in self.placed]
        if isinstance(dataset, Joined):
            count = max(0, count - dataset.missing)  # At the least.
        elif dataset.has_gaps:
            if not dataset.chunks or not (corners := written_chunks(dataset.file, dataset.path)):
                return 0, [0] * len(ends)
            starts = np.array(list(corners)).T
            low = np.array(list(map(Run.below, self.taken, starts)))
            high = np.array(list(map(Run.below, self.taken, (starts.T + dataset.chunks).T)))
            shares = (high - low).prod(axis=0)
            if not (count := int(shares.sum())):
                return 0, [0] * len(ends)
            ends = _matched(high[:, shares > 0].max(axis=1).tolist(), self.taken, self.placed, 1)
        return count, [run.at(end - 1) + 1 for run, end in zip(self.placed, ends, strict=True)]

    def _from(self, selection: Region) -> list[Run]:
        pairs = zip(self.placed, selection, strict=True)
        return [run._replace(start=run.start - cut.start) for run, cut in pairs]


def _matched(values: list[Any], of: Sequence[Run], onto: Sequence[Run], lone: Any) -> list[Any]:
    """A value for each run of one side of a part, moved to the runs of the other."""
    long = (value for value, run in zip(values, of, strict=True) if run.length != 1)
    return [lone if run.length == 1 else next(long) for run in onto]


def _box(runs: Sequence[Run], numbers: Sequence[range], *, steps: bool = False) -> Region:
    return tuple(
        slice(run.at(at[0]), run.at(at[-1]) + 1, run.stride if steps and run.block == 1 else None)
        for run, at in zip(runs, numbers, strict=True)
    )


def _mesh(runs: Sequence[Run], numbers: Sequence[range]) -> tuple[NDArray[Any], ...]:
    return np.ix_(*(run.at(np.array(at)) for run, at in zip(runs, numbers, strict=True)))


def _take(runs: Sequence[Run], numbers: Sequence[range], out: NDArray[Any], fill: _Fill) -> None:
    box = _box(runs, numbers)
    shape = tuple(cut.stop - cut.start for cut in box)
    if shape == out.shape:
        fill(box, out)
    elif shape[0] > len(out):  # One by one, so that the frames between them are not read.
        for index in range(len(out)):
            part = slice(index, index + 1)
            _take(runs, [numbers[0][part], *numbers[1:]], out[part], fill)
    else:
        around = np.empty(shape, out.dtype)
        fill(box, around)
        moved = [r._replace(start=r.start - cut.start) for r, cut in zip(runs, box, strict=True)]
        out[...] = around[_mesh(moved, numbers)]


@dataclass(frozen=True)
class Joined(Dataset):
    """A series of datasets, or a virtual one. `read` leaves what has no source as it is."""

    parts: tuple[Part, ...] = ()
    #: The number of samples that no part covers.
    unmapped: int = 0
    #: Those, and the ones that were never written.
    missing: int = 0
    #: Whether HDF5 itself would not find one of its sources.
    is_moved: bool = False

    @cached_property
    def _bounds(self) -> NDArray[np.int64]:
        ends = [[(run.start, run.at(run.length - 1) + 1) for run in p.placed] for p in self.parts]
        return np.array(ends, np.int64).reshape(-1, len(self.shape), 2)

    def parts_under(self, selection: Region) -> Iterator[Part]:
        """Those whose bounds overlap `selection`."""
        low = np.maximum(self._bounds[..., 0], [cut.start for cut in selection])
        high = np.minimum(self._bounds[..., 1], [cut.stop for cut in selection])
        return (self.parts[index] for index in np.flatnonzero((low < high).all(axis=1)))

    def read(self, selection: Region, out: NDArray[Any]) -> None:
        """Fill `out` from each part."""
        for part in self.parts_under(selection):
            is_exact = np.can_cast(part.dataset.dtype, self.dtype) or self.dtype.kind not in "iu"
            part.copy(selection, out, part.dataset.read if is_exact else self._clipping(part))

    def find_gaps(self, selection: Region, out: NDArray[np.bool_]) -> None:
        """Also where no part lies."""
        out[...] = True
        for part in self.parts_under(selection):
            part.copy(selection, out, part.dataset.find_gaps)

    def _clipping(self, part: Part) -> _Fill:
        """HDF5 clips samples that do not fit a virtual dataset's type, where NumPy would wrap."""

        def read(selection: Region, out: NDArray[Any]) -> None:
            stored, limits = np.zeros(out.shape, part.dataset.dtype), np.iinfo(self.dtype)
            part.dataset.read(selection, stored)
            with np.errstate(invalid="ignore"):
                out[...] = stored
            out[stored <= limits.min], out[stored >= limits.max] = limits.min, limits.max

        return read


def first_stored(dataset: Dataset) -> Dataset:
    """The first dataset behind this one that holds its own samples."""
    while isinstance(dataset, Joined) and dataset.parts:
        dataset = dataset.parts[0].dataset
    return dataset
