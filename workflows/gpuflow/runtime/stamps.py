"""Digests of the input's state, so that a changed input never gives a stale result.

Each step's objects are hashed, and the hashes are combined by XOR. The digest of a range of
steps is thus the same however the range was divided among tasks.
"""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from gpuflow.errors import ResultConflictError
from gpuflow.runtime.job import Job


class Audit(NamedTuple):
    """The digest of some steps, and the objects among them that do not exist."""

    stamp: int = 0
    n_missing: int = 0
    first_missing: str | None = None


def audit(job: Job, group: range, steps: range) -> Audit:
    """Look at the stored objects behind `steps` of `group`, without reading them."""
    return combine(_audit_step(job, group, step) for step in steps)


def combine(audits: Iterable[Audit]) -> Audit:
    """One audit from those of disjoint units."""
    stamp, n_missing, first_missing = Audit()
    for other in audits:
        stamp ^= other.stamp
        n_missing += other.n_missing
        first_missing = first_missing or other.first_missing
    return Audit(stamp, n_missing, first_missing)


def require_unchanged(job: Job, recorded: int, present: int) -> None:
    """Refuse to go on with work done on an earlier state of the input."""
    if recorded != present:
        raise ResultConflictError(
            f"{job.source.location} has changed since it was read for this result; "
            "use --overwrite to start afresh, or choose another output."
        )


def _audit_step(job: Job, group: range, step: int) -> Audit:
    stamps = list(job.stamps(group, step))
    text = repr((group.start, step, [stamp.version for stamp in stamps]))
    digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
    missing = [stamp.name for stamp in stamps if stamp.version is None]
    return Audit(int.from_bytes(digest), len(missing), missing[0] if missing else None)
