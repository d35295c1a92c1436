"""What `label` and `measure` return."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpukernels.device.arrays import Array, HostArray, to_host


@dataclass(frozen=True, eq=False)
class RegionIndex:
    """The regions of one frame. Arrays are on the device that the mask was on.

    Attributes
    ----------
    labels
        (rows, cols) int32: 0 where blocked, else 1 to `count` in the order of each region's first
        pixel. None if ``dense=False`` was asked for.
    areas
        (count + 1,) int64, indexed by label. ``areas[0]`` counts the blocked pixels.
    boxes
        (count + 1, 4) int32, indexed by label: half-open (x0, y0, x1, y1). ``boxes[0]`` is zero.
    runs, run_labels
        (n, 3) int32 runs (y, x0, x1) of the mask in raster order, and the label of each: 0 if its
        region was too small.
    centroids, intensities
        (count + 1, 2) mean (x, y) of each label's pixels and (count + 1,) sum of their values, in
        float64. Label 0 has zeros. None unless they come from `measure`.
    """

    labels: Array
    areas: Array
    boxes: Array
    runs: Array
    run_labels: Array
    centroids: Array = None
    intensities: Array = None

    @property
    def count(self) -> int:
        """The number of regions."""
        return len(self.areas) - 1

    def runs_of(self, label: int) -> HostArray:
        """The runs (y, x0, x1) of one region, on the host: a mask for `Request`."""
        if not 1 <= label <= self.count:
            raise ValueError(f"label must be 1 to {self.count}, not {label}.")
        runs, ends = self._runs_by_label
        return runs[ends[label - 1] : ends[label]]

    @cached_property
    def _runs_by_label(self) -> tuple[HostArray, HostArray]:
        labels = to_host(self.run_labels)
        runs = to_host(self.runs)[np.argsort(labels, kind="stable")]
        runs.flags.writeable = False
        return runs, np.cumsum(np.bincount(labels))


@dataclass(frozen=True, eq=False)
class StackIndex:
    """The regions of a stack: a sequence of `RegionIndex`. Each frame is numbered from 1.

    Attributes
    ----------
    labels
        (frames, rows, cols) int32, of which each frame's `labels` is a view; or None.
    frames
        One `RegionIndex` per frame.
    """

    labels: Array
    frames: tuple[RegionIndex, ...]

    @property
    def counts(self) -> HostArray:
        """The number of regions in each frame."""
        return np.array([frame.count for frame in self.frames], np.int64)

    @property
    def areas(self) -> list[Array]:
        """Each frame's areas: ``areas[frame][label]``."""
        return [frame.areas for frame in self.frames]

    @property
    def boxes(self) -> list[Array]:
        """Each frame's boxes: ``boxes[frame][label]``."""
        return [frame.boxes for frame in self.frames]

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, frame: int) -> RegionIndex:
        return self.frames[frame]

    def __iter__(self) -> Iterator[RegionIndex]:
        return iter(self.frames)
