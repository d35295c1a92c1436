"""Checksums of a little of the input's content, for changes that its stamps cannot show.

Runs of one shape have one size, and an archive or a copy can give them one time as well.
"""

import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from gpuflow.io.paths import filesystem, is_local
from gpuflow.io.source import Source, Stamp

# A request to a server costs far more than a seek, and an object there mostly has an ETag.
_LOCAL_OBJECTS, _REMOTE_OBJECTS = 32, 3
_LOCAL_READS, _REMOTE_READS = 256, 6
_BYTES_PER_READ = 32 << 10


def of_source(source: Source) -> dict[str, str]:
    """A checksum for some of the stored objects, each under a hash of its name and its stamp."""
    local = is_local(source.location)
    most, reads = (_LOCAL_OBJECTS, _LOCAL_READS) if local else (_REMOTE_OBJECTS, _REMOTE_READS)
    frames = _spread(source.shape[0], most)
    stamps = list(dict.fromkeys(s for at in frames for s in source.frame_stamps(at) if s.version))
    chosen = [stamps[index] for index in _spread(len(stamps), most)]
    found = {}
    for stamp in chosen:
        # Reading it will say what is wrong. The stamp of a user's source may name no file at all.
        with suppress(OSError, ValueError):
            found[_key(stamp)] = f"{_checksum(stamp.name, reads // len(chosen)):08x}"
    return found


def differ(recorded: Mapping[str, str], present: Mapping[str, str]) -> bool:
    """Whether an object has other content under the same stamp. Stamps judge the others."""
    return any(recorded[key] != present[key] for key in recorded.keys() & present.keys())


def _spread(length: int, most: int) -> Sequence[int]:
    return [int(at) for at in np.linspace(0, length - 1, min(length, most)).round()]


def _key(stamp: Stamp) -> str:
    return hashlib.sha256(repr((stamp.name, stamp.version)).encode()).hexdigest()[:12]


def _checksum(location: str, n_reads: int) -> int:
    system, path = filesystem(location)
    size, checksum = system.size(path), 0
    starts: Iterable[int] = range(0, size, _BYTES_PER_READ)
    if size > n_reads * _BYTES_PER_READ:
        starts = _spread(size - _BYTES_PER_READ + 1, n_reads)
    for start in starts:
        end = min(size, start + _BYTES_PER_READ)
        checksum = zlib.crc32(system.cat_file(path, start=start, end=end), checksum)
    return checksum
