"""Choose in each frame the shape that continues the track."""

from math import inf, log

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.pose.survey import Layout

# Relative to the usual area: the least of a further animal, the most of one in pieces, and the
# least of two that touch.
_ANOTHER, _SPLIT, _TWO = 0.45, 1.3, 1.55
# A shape that grows by this factor as its neighbour vanishes has swallowed it.
_SWELLING = 1.2
# Relative to the usual length: the farthest that a shape is from itself in the frame before.
_STEP = 0.6
# Where there is one animal, another shape is taken for it after it has been gone so many frames.
_PATIENCE = 15


class Follower:
    """Goes through a recording in order. How that is cut into calls changes nothing.

    Parameters
    ----------
    state
        What `state` gave, to carry on from there.
    """

    def __init__(self, layout: Layout, state: HostArray | None = None) -> None:
        self._area, self._step = layout.area, _STEP * layout.length
        self._is_alone = layout.is_alone
        self._gone, self._share = 0, 1.0
        self._last: complex | None = None
        self._others: list[complex] = []
        if state is not None and len(state):
            gone, share, self._last, *self._others = state.tolist()
            self._gone, self._share = int(gone.real), share.real

    def state(self) -> HostArray:
        """All that it remembers."""
        known = [] if self._last is None else [self._gone, self._share, self._last, *self._others]
        return np.array(known, np.complex128)

    def choose(
        self,
        n_frames: int,
        frame: HostArray,
        centre: HostArray,
        area: HostArray,
        on_floor: HostArray,
    ) -> tuple[HostArray, HostArray]:
        """For each of the next frames, the row of its candidate or -1, and the number of animals.

        Candidates are in the order of their `frame`.
        """
        places, shares = (centre[:, 0] + 1j * centre[:, 1]).tolist(), (area / self._area).tolist()
        starts = np.searchsorted(frame, np.arange(n_frames + 1)).tolist()
        choice, n_animals = np.full(n_frames, -1), np.zeros(n_frames, np.uint8)
        for index in range(n_frames):
            seen = range(starts[index], starts[index + 1])
            # A shape on a wall is a reflection, unless the animal has just left the floor for it.
            rows = [row for row in seen if on_floor[row]]
            rows += [row for row in seen if not on_floor[row] and self._climbs(places, row, rows)]
            chosen, n_animals[index] = self._next(
                [places[row] for row in rows], [shares[row] for row in rows]
            )
            if chosen is not None:
                choice[index] = rows[chosen]
        return choice, n_animals

    def _climbs(self, places: list[complex], row: int, standing: list[int]) -> bool:
        if self._last is None:
            return False
        nearest = min((abs(places[other] - self._last) for other in standing), default=inf)
        return abs(places[row] - self._last) < self._step < nearest

    def _next(self, places: list[complex], shares: list[float]) -> tuple[int | None, int]:
        free = sorted(set(range(len(places))) - self._claimed(places))
        if not free and self._is_alone and self._gone >= _PATIENCE:
            free = list(range(len(places)))
        chosen = min(free, key=lambda at: self._cost(places[at], shares[at]), default=None)
        others = [at for at in range(len(places)) if at != chosen]
        # One animal can fall into two shapes, as across the edge of an object.
        is_split = chosen is not None and sum(shares) < _SPLIT
        n_others = 0 if is_split else sum(self._count(shares[at]) for at in others)
        if chosen is not None and self._are_two(places, chosen, shares[chosen]):
            # The outline of two animals is neither's. Both are sought from where they met.
            return None, n_others + 2
        self._others = [places[at] for at in others]
        if chosen is None:
            self._gone += 1
            return None, n_others
        self._gone, self._share, self._last = 0, shares[chosen], places[chosen]
        return chosen, n_others + 1

    def _count(self, share: float) -> int:
        """The animals in a shape that is not followed."""
        return 2 if share > _TWO and not self._is_alone else int(share >= _ANOTHER)

    def _cost(self, place: complex, share: float) -> float:
        distance = 0.0 if self._last is None else abs(place - self._last)
        return distance / self._step + abs(log(share))

    def _claimed(self, places: list[complex]) -> set[int]:
        """The shapes that are too far to be the animal, and go on from others: one from each."""
        if self._last is None or not places:
            return set()
        own_reach = 2 * self._step if self._is_alone else self._step
        nearest = ((_nearest(places, other), other) for other in self._others)
        return {
            at
            for at, other in nearest
            if abs(places[at] - other) < self._step and abs(places[at] - self._last) > own_reach
        }

    def _are_two(self, places: list[complex], chosen: int, share: float) -> bool:
        """Whether another animal has no shape of its own but this one."""
        if not self._is_alone and len(places) == 1 and share > _TWO:
            return True
        return share > max(_SPLIT, _SWELLING * self._share) and any(
            _nearest(places, other) == chosen and abs(other - places[chosen]) < self._step
            for other in self._others
        )


def _nearest(places: list[complex], target: complex) -> int:
    return min(range(len(places)), key=lambda at: abs(places[at] - target))
