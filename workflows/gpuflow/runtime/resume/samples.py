"""Checksums of a little of the input's content, for changes that its stamps cannot show.

Runs of one shape have one size, and an archive or a copy can give them one time as well.
"""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gpuflow.io.paths import filesystem, is_local
from gpuflow.io.source import Source, Stamp


class _Budget(NamedTuple):
    """Objects that fit `whole_bytes` together are read whole, and others in `reads` places."""

    objects: int
    reads: int
    whole_bytes: int


# A request to a server costs far more than a seek, and an object there mostly has an ETag.
_LOCAL = _Budget(objects=32, reads=64, whole_bytes=8 << 20)
_REMOTE = _Budget(objects=3, reads=6, whole_bytes=1 << 20)
_BYTES_PER_READ = 16 << 10


def of_source(source: Source) -> dict[str, str]:
    """A checksum for some of the stored objects, each under a hash of its name and its stamp."""
    budget = _LOCAL if is_local(source.location) else _REMOTE
    most = budget.objects
    frames = _spread(source.shape[0], most)
    stamps = list(dict.fromkeys(s for at in frames for s in source.frame_stamps(at) if s.version))
    chosen = [stamps[index] for index in _spread(len(stamps), most)]
    found = {}
    for stamp in chosen:
        # Reading it will say what is wrong. The stamp of a user's source may name no file at all.
        with suppress(OSError, ValueError):
            found[_key(stamp)] = f"{_checksum(stamp.name, budget, len(chosen)):08x}"
    return found


def differ(recorded: Mapping[str, str], present: Mapping[str, str]) -> bool:
    """Whether an object has other content under the same stamp. Stamps judge the others."""
    return any(recorded[key] != present[key] for key in recorded.keys() & present.keys())


def _spread(length: int, most: int) -> Sequence[int]:
    return [int(at) for at in np.linspace(0, length - 1, min(length, most)).round()]


def _key(stamp: Stamp) -> str:
    return hashlib.sha256(repr((stamp.name, stamp.version)).encode()).hexdigest()[:12]


def _checksum(location: str, budget: _Budget, n_objects: int) -> int:
    system, path = filesystem(location)
    size, checksum = system.size(path), 0
    if size <= budget.whole_bytes // n_objects:
        return zlib.crc32(system.cat_file(path))
    for start in _spread(size - _BYTES_PER_READ + 1, 1 + budget.reads // n_objects):
        content = system.cat_file(path, start=start, end=start + _BYTES_PER_READ)
        checksum = zlib.crc32(content, checksum)
    return checksum
