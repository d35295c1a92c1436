"""Several files, joined into one stack."""

import hashlib
import json
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.description import Description
from gpuflow.io.paths import filesystem, is_local, version_of
from gpuflow.io.readers.layout import brief, shifted
from gpuflow.io.source import CHUNK_BYTES, PackedChunk, Region, Source, Stamp, whole_frame_chunks

# Up to this many files are all opened at the start.
_FEW_FILES = 100


def is_few(files: Sequence[str]) -> bool:
    """Whether all of them may be opened at the start."""
    return len(files) <= _FEW_FILES


class SequenceSource(Source):
    """The frames of each file in turn.

    A long sequence whose first, second and last files hold one frame each is taken to be all
    single frames. Each of its files is opened, and checked, only when it is read.
    """

    def __init__(
        self, location: str, files: Sequence[str], open_one: Callable[[str], Source]
    ) -> None:
        self.location = location
        self._open_one = open_one
        # Names are pickled into every task, so what they share is kept once.
        self._prefix = os.path.commonprefix([min(files), max(files)])  # noqa: RUF071
        self._names = [file[len(self._prefix) :] for file in files]
        self._first = first = open_one(files[0])
        self.shape, self.dtype = first.shape, first.dtype

        self._parts: list[Source] = []
        self._starts: Sequence[int] = range(len(files) + 1)
        # The stamp of a file would not cover the data files that it refers to.
        linked = len(first.local_paths()) > 1
        samples = [] if linked or is_few(files) else [first, self._open(1), self._open(-1)]
        if not samples or any(sample.shape[0] != 1 for sample in samples):
            self._parts = [first, *map(self._open, range(1, len(files)))]
            self._starts = [0, *accumulate(part.shape[0] for part in self._parts)]
        self.shape = (self._starts[-1], *first.shape[1:])
        self.chunks = whole_frame_chunks(self.shape, self.dtype)
        if prod(first.chunks) * self.dtype.itemsize > CHUNK_BYTES:
            self.chunks = (first.chunks[0], *self.shape[1:])
        parts = self._parts or [first]
        self.warnings = brief([warning for part in parts for warning in part.warnings])
        self.invalid_value, self.packing = first.invalid_value, first.packing
        described = [part.description for part in self._parts or samples]
        self.description = _joined(described, is_all=bool(self._parts))
        self.meaning = {k: v for part in reversed(parts) for k, v in part.meaning.items()}
        self._agrees_in_marks = len({_marks_of(part.with_stored_marks()) for part in parts}) == 1

    @property
    def files(self) -> list[str]:
        """In the order of their frames."""
        return [self._prefix + name for name in self._names]

    def _file(self, index: int) -> str:
        return self._prefix + self._names[index]

    def _open(self, index: int) -> Source:
        part = self._open_one(self._file(index))
        if (part.shape[1:], part.dtype) != (self.shape[1:], self.dtype):
            raise InputError(
                f"{self._file(index)} has {part.shape[1:]} {part.dtype} frames but {self._file(0)} "
                f"has {self.shape[1:]} {self.dtype}; convert it or leave it out."
            )
        ours, theirs = self._first.description, part.description
        for subject, first, other in (
            ("marks", self._first.invalid_value, part.invalid_value),
            ("channels", ours.channels, theirs.channels),
        ):
            if first != other:
                raise InputError(
                    f"{self._file(index)} has other {subject} ({other}) than {self._file(0)} "
                    f"({first}); convert it or leave it out."
                )
        return part

    def with_stored_marks(self) -> Source:
        """Those of the files, if one description covers them all."""
        if self._first.with_stored_marks() is self._first or not self._agrees_in_marks:
            return self
        open_one = partial(_with_stored_marks, self._open_one)
        return SequenceSource(self.location, self.files, open_one)

    def _single_frame(self, index: int) -> Source:
        part = self._open(index)
        if part.shape[0] != 1:
            raise InputError(
                f"{self._file(index)} holds {part.shape[0]} frames in a long sequence of single "
                "frames; split it into one file for each frame, or leave it out."
            )
        return part

    def _indices(self, frames: slice) -> range:
        if frames.stop <= frames.start:
            return range(0)
        return range(
            bisect_right(self._starts, frames.start) - 1,
            bisect_right(self._starts, frames.stop - 1),
        )

    def _parts_under(self, region: Region) -> Iterator[tuple[Source, Region, slice]]:
        """Each file with its share of `region`, and the frames of `region` that this fills."""
        frames = region[0]
        for index in self._indices(frames):
            part = self._parts[index] if self._parts else self._single_frame(index)
            start = self._starts[index]
            low, high = max(frames.start, start), min(frames.stop, self._starts[index + 1])
            share = (slice(low - start, high - start), *region[1:])
            yield part, share, slice(low - frames.start, high - frames.start)

    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Fill `out` with `region`."""
        for part, share, frames in self._parts_under(region):
            part.read(share, out[frames])

    def packed_chunks(self, region: Region) -> list[PackedChunk] | None:
        """Those of each file, if all are stored like the first."""
        found = []
        for part, share, frames in self._parts_under(region):
            chunks = part.packed_chunks(share) if part.packing == self.packing else None
            if chunks is None:
                return None
            by = (frames.start, *(0 for _ in share[1:]))
            found += [chunk._replace(placed=shifted(chunk.placed, by)) for chunk in chunks]
        return found

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of each file."""
        frames = region[0]
        for index in self._indices(frames):
            if self._parts:
                start, stop = self._starts[index : index + 2]
                within = slice(max(frames.start, start) - start, min(frames.stop, stop) - start)
                yield from self._parts[index].stamps((within, *region[1:]))
            else:
                yield Stamp(self._file(index), version_of(*filesystem(self._file(index))))

    def fingerprint(self) -> dict[str, Any]:
        """Adds a hash of the files' names and of how each is read."""
        parts = self._parts or [self._first]
        described = [self._prefix, self._names, [part.fingerprint() for part in parts]]
        digest = hashlib.sha256(json.dumps(described).encode()).hexdigest()
        return super().fingerprint() | {"files": len(self._names), "files_sha256": digest}

    def local_paths(self) -> list[str]:
        """The files that are local."""
        if self._parts:
            return [path for part in self._parts for path in part.local_paths()]
        return list(filter(is_local, self.files))


def _with_stored_marks(open_one: Callable[[str], Source], file: str) -> Source:
    return open_one(file).with_stored_marks()


def _marks_of(source: Source) -> str:
    summary = source.description.summary()
    return repr([summary.get(key) for key in ("invalid", "mask")])


def _joined(parts: Sequence[Description], *, is_all: bool) -> Description:
    """What holds for every file. Unless `parts` is all of them, nothing is known of each frame."""
    if len(parts) == 1:
        return parts[0]
    first, summaries = parts[0], [part.summary() for part in parts]
    differing = {
        key: getattr(Description(), key)
        for key in ("mask", "saturation", "pixel_size", "place", "exposure")
        if any(each.get(key) != summaries[0].get(key) for each in summaries)
    }
    names = [name for name in first.per_frame if is_all and all(name in p.per_frame for p in parts)]
    per_frame = {name: np.concatenate([part.per_frame[name] for part in parts]) for name in names}
    # Files that each count their times from their own start say nothing of the whole.
    if "time" in per_frame:
        times = [part.per_frame["time"] for part in parts if len(part.per_frame["time"])]
        if any(later.min() <= earlier.max() for earlier, later in pairwise(times)):
            del per_frame["time"]
    facts = {k: v for k, v in first.facts.items() if all(p.facts.get(k) == v for p in parts)}
    scan: dict[str, int] = {}
    if first.scan and all(part.scan == first.scan for part in parts):
        scan = {"file": len(parts), **first.scan}
    return replace(first, scan=scan, per_frame=per_frame, facts=facts, **differing)
