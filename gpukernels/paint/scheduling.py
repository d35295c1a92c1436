"""Which drawings of a cut are compared, and in what order they are painted."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import NamedTuple

# A second neighbour on each side costs half as much time again, and paints no better.
_NEIGHBOURS = 1


class Schedule(NamedTuple):
    """The plan for one cut. Blank drawings take no part.

    Attributes
    ----------
    models
        For each drawing, the one whose colours it gets: itself, unless it is a repeat.
    keys, order
        The keys, and the other distinct drawings from the nearest to a key to the farthest.
    guides
        For each of `order`, the drawings that it is compared with, and how many steps away.
    """

    models: dict[int, int]
    keys: list[int]
    order: list[int]
    guides: dict[int, dict[int, int]]

    def pairs(self) -> dict[int, list[int]]:
        """Each comparison once, under its later drawing."""
        earlier = defaultdict(set)
        for target, guides in self.guides.items():
            for guide in guides:
                earlier[max(target, guide)].add(min(target, guide))
        return {frame: sorted(earlier[frame]) for frame in sorted(earlier)}


def schedule(digests: Mapping[int, str], keys: Collection[int]) -> Schedule:
    """Plan a cut, given a digest of the lines of each drawing that is not blank, in order.

    A drawing's guides are the next distinct drawing and the nearest key on either side.
    """
    keys = [frame for frame in digests if frame in keys]
    first: dict[str, int] = {}
    models = {}
    for frame, digest in digests.items():
        same_keys = [(abs(key - frame), key) for key in keys if digests[key] == digest]
        models[frame] = min(same_keys)[1] if same_keys else first.setdefault(digest, frame)

    sequence = [model for model, _ in groupby(models.values())]
    key_places = [place for place, model in enumerate(sequence) if model in keys]
    guides: dict[int, dict[int, int]] = defaultdict(dict)
    urgency = []
    for place, model in enumerate(sequence):
        if model in keys:
            continue
        flanking = [at for at in key_places if at < place][-1:]
        flanking += [at for at in key_places if at > place][:1]
        near = range(max(0, place - _NEIGHBOURS), min(len(sequence), place + _NEIGHBOURS + 1))
        for at in (*near, *flanking):
            if (guide := sequence[at]) != model:
                guides[model][guide] = min(abs(at - place), guides[model].get(guide, len(sequence)))
        urgency.append((*min((abs(at - place), at) for at in flanking), model))
    order = list(dict.fromkeys(model for *_, model in sorted(urgency)))
    return Schedule(models, keys, order, dict(guides))
