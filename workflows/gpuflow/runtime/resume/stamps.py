"""Digests of the input's state, so that a changed input never gives a stale result.

Pieces of the input are hashed and the hashes combined by XOR, so a digest is the same however
the pieces were divided among tasks. Checkpoints are stamped by work unit. A finished result is
stamped by *slab*, which stays the same if a later version divides the work differently.
"""

import hashlib
from collections.abc import Iterable
from functools import reduce
from operator import xor
from typing import NamedTuple

from gpuflow.errors import ResultConflictError
from gpuflow.io.source import Source, Stamp
from gpuflow.runtime.api.job import Job

_SLAB_FRAMES = 1 << 16  # Part of the result format.


class Audit(NamedTuple):
    """The digest of some slabs, and one of their objects that does not exist, if any."""

    stamp: int
    missing: str | None


def of_units(job: Job, group: range, steps: range) -> int:
    """The digest of the stored objects behind `steps` of `group`."""
    return joined(_digest((group.start, step), job.stamps(group, step)) for step in steps)


def slabs(source: Source) -> range:
    """The first frame of each slab."""
    return range(0, source.shape[0], _SLAB_FRAMES)


def of_slab(source: Source, first_frame: int) -> Audit:
    """Look at the stored objects of one slab, without reading them."""
    stamps = list(
        source.frame_stamps(first_frame, min(first_frame + _SLAB_FRAMES, source.shape[0]))
    )
    missing = next((stamp.name for stamp in stamps if stamp.version is None), None)
    return Audit(_digest(first_frame, stamps), missing)


def of_source(source: Source) -> list[Audit]:
    """Look at every slab."""
    return [of_slab(source, first_frame) for first_frame in slabs(source)]


def summed_up(audits: Iterable[Audit]) -> int:
    """The digest of a whole source."""
    return joined(audit.stamp for audit in audits)


def joined(digests: Iterable[int]) -> int:
    """One digest from those of disjoint pieces."""
    return reduce(xor, digests, 0)


def require_unchanged(source: Source, recorded: int, present: int) -> None:
    """Refuse to go on with work done on an earlier state of the input."""
    if recorded != present:
        raise ResultConflictError(
            f"{source.location} has changed since it was read for this result; "
            "use --overwrite to start afresh, or choose another output."
        )


def _digest(place: object, stamps: Iterable[Stamp]) -> int:
    text = repr((place, [stamp.version for stamp in stamps]))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest())
