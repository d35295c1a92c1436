"""A frame's key, such as its storage cell, chooses the sums or the maps that it belongs to."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Keys: TypeAlias = NDArray[np.int32]


def checked_keys(keys: ArrayLike | None, n_frames: int, n_keys: int | None, least: int = 0) -> Keys:
    """A key for each frame, from `least` to below `n_keys`. Without `n_keys`, all are 0."""
    if n_keys is None:
        if keys is not None:
            raise ValueError("keys were given, but nothing here is kept by key; leave them out.")
        return np.zeros(n_frames, np.int32)
    given = np.atleast_1d(np.asarray(keys))
    is_whole = given.shape == (n_frames,) and (given.dtype.kind in "iu" or not n_frames)
    if not is_whole or ((given < least) | (given >= n_keys)).any():
        raise ValueError(
            f"keys must be {n_frames} whole numbers, one a frame, from {least} to {n_keys - 1}."
        )
    return given.astype(np.int32)


def frames_by_key(keys: Keys) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Each key from 0 that occurs, with its frames in order."""
    order = np.argsort(keys, kind="stable")
    for frames in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        if len(frames) and keys[frames[0]] >= 0:
            yield int(keys[frames[0]]), frames


def even_runs(keys: Keys) -> Iterator[tuple[int, range]]:
    """Each key's frames as evenly spaced runs, which a kernel can walk without a list of them.

    Cells that take turns, and steps of a scan, make one run each.
    """
    for key, frames in frames_by_key(keys):
        gaps = np.diff(frames)
        ends = np.append(np.flatnonzero(np.diff(gaps)) + 1, len(gaps))
        first = 0
        while first < len(gaps):
            last = ends[np.searchsorted(ends, first, "right")]
            yield key, range(frames[first], frames[last] + 1, gaps[first])
            first = last + 1
        if first < len(frames):
            yield key, range(frames[first], frames[first] + 1)


class KeyQueue:
    """The keys of frames that an uploader has taken and not yet handed to a kernel."""

    def __init__(self) -> None:
        self._waiting: Keys = np.empty(0, np.int32)

    def put(self, keys: Keys) -> None:
        """Add those of the next frames."""
        self._waiting = np.concatenate([self._waiting, keys])

    def take(self, n_frames: int) -> Keys:
        """Remove those of the earliest frames."""
        taken, self._waiting = self._waiting[:n_frames], self._waiting[n_frames:]
        return taken
