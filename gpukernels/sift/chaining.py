"""Register each frame to the last good one before it, without working through them in turn.

Neighbours are registered in parallel first. Where a frame has failed, the next must be registered
to an earlier one instead. Such bridges are asked for in rounds, each of them parallel, and each
trying twice as far as the last. The outcome is that of a plain loop over the frames.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from gpukernels.sift import AlignStatus, Registration

Pair: TypeAlias = tuple[int, int]

_ORIGIN = Registration(np.eye(3), AlignStatus.OK, matches=0, inliers=0, rms=0.0, polished=False)


def follow_chain(
    neighbours: Sequence[Registration], register: Callable[[list[Pair]], Sequence[Registration]]
) -> tuple[list[Registration], list[int]]:
    """Each frame's registration to the first good frame, and the frame that it was matched with.

    Parameters
    ----------
    neighbours
        Of each frame to the one before, and of the first to itself.
    register
        Gives the registrations of (reference, frame) pairs.
    """
    found, references = list(neighbours), [max(frame - 1, 0) for frame in range(len(neighbours))]
    frames = [k for k, link in enumerate(neighbours) if link.status != AlignStatus.NO_FEATURES]
    if not frames:
        return found, references
    links = {(k - 1, k): link for k, link in enumerate(neighbours) if k}
    # A stack may open with noise, so the chain grows both ways from the first pair that agrees.
    joined = (at for at, frame in enumerate(frames) if _holds(links, frame, frame + 1))
    anchor = next(joined, 0)
    walks = frames[anchor:], frames[anchor::-1]
    while wanted := [pair for walk in walks for pair in _missing(walk, links)]:
        links.update(zip(wanted, register(wanted), strict=True))

    found[frames[anchor]], references[frames[anchor]] = _ORIGIN, frames[anchor]
    for good, *others in walks:
        for frame in others:
            link, references[frame] = links[good, frame], good
            found[frame] = link._replace(matrix=link.matrix @ found[good].matrix)
            good = frame if link.status == AlignStatus.OK else good
    first = next(frame for frame in frames if found[frame].status == AlignStatus.OK)
    to_first = np.linalg.inv(found[first].matrix)
    found = [link._replace(matrix=link.matrix @ to_first) for link in found]
    found[first] = found[first]._replace(matrix=np.eye(3))
    return found, references


def _holds(links: dict[Pair, Registration], reference: int, frame: int) -> bool:
    return (reference, frame) in links and links[reference, frame].status == AlignStatus.OK


def _missing(walk: Sequence[int], links: dict[Pair, Registration]) -> list[Pair]:
    """The pairs that the first gap needs, and those that later gaps will probably need."""
    wanted: list[Pair] = []
    good, at = 0, 1
    while at < len(walk):
        if (walk[good], walk[at]) in links:
            good = at if _holds(links, walk[good], walk[at]) else good
            at += 1
            continue
        tries = walk[at : at + max(1, at - good - 1)]
        wanted += [(walk[good], frame) for frame in tries if (walk[good], frame) not in links]
        # Look on from the next frames that agree, supposing that the chain will reach them.
        at += len(tries)
        while at < len(walk) and not _holds(links, walk[at - 1], walk[at]):
            at += 1
        good = at - 1
    return wanted
