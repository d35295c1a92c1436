"""Partial results and the tree in which they meet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import TypeVar

from gpuflow.runtime.api.job import Arrays, Job
from gpuflow.runtime.resume import stamps

Item = TypeVar("Item")
T = TypeVar("T")


@dataclass(eq=False)
class Partial:
    """The result of consecutive parts over consecutive steps.

    Attributes
    ----------
    stamp
        The state of the input when it was read; see `stamps`.
    reused_steps
        How many of the steps came from a checkpoint.
    levels
        How many levels of merges lie below.
    saved
        Whether checkpoints cover all of it.
    """

    parts: range
    steps: range
    arrays: Sequence[Arrays]
    stamp: int
    reused_steps: int = 0
    levels: int = 0
    saved: bool = False

    def __sizeof__(self) -> int:
        """Dask decides by this what to move and what to spill."""
        return sum(array.nbytes for part in self.arrays for array in part.values())


def merge(job: Job, partials: Sequence[Partial]) -> Partial:
    """A new partial from adjacent ones. These stay as they are, so a retry is harmless."""
    for earlier, later in pairwise(partials):
        if earlier.parts != later.parts or earlier.steps.stop != later.steps.start:
            raise RuntimeError(
                f"Steps {earlier.steps} of parts {earlier.parts} do not adjoin steps {later.steps} "
                f"of parts {later.parts}: merging them would lose or repeat input."
            )
    by_part = zip(*(partial.arrays for partial in partials), strict=True)
    return Partial(
        partials[0].parts,
        range(partials[0].steps.start, partials[-1].steps.stop),
        [reduce(job.merge, pieces) for pieces in by_part],
        stamp=stamps.joined(partial.stamp for partial in partials),
        reused_steps=sum(partial.reused_steps for partial in partials),
        levels=1 + max(partial.levels for partial in partials),
        saved=all(partial.saved for partial in partials),
    )


def continued(job: Job, saved: Partial, since: Partial) -> Partial:
    """A checkpoint with the work done since. A sequential job's snapshot holds both already."""
    if not job.sequential:
        return merge(job, [saved, since])
    steps = range(saved.steps.start, since.steps.stop)
    stamp = stamps.joined([saved.stamp, since.stamp])
    return Partial(since.parts, steps, since.arrays, stamp, saved.reused_steps)


def reduce_as_tree(
    items: Sequence[Item], leaf: Callable[[Item], T], combine: Callable[..., T], fan_in: int
) -> T:
    """Make a leaf of each item and combine them in order, up to `fan_in` at a time.

    The walk is depth first, so each merge comes as early as it can and few partials wait.

    Examples
    --------
    >>> reduce_as_tree("abcde", str.upper, lambda *nodes: f"({' '.join(nodes)})", fan_in=2)
    '(((A B) (C D)) E)'
    """
    if len(items) == 1:
        return leaf(items[0])
    size = 1
    while size * fan_in < len(items):
        size *= fan_in
    branches = (items[start : start + size] for start in range(0, len(items), size))
    return combine(*(reduce_as_tree(branch, leaf, combine, fan_in) for branch in branches))
