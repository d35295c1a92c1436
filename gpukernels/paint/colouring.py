"""The colours of a whole cut, from its keys."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.finishes import NO_FINISHES
from gpukernels.paint.handover import FREE, Verdict, hand_over
from gpukernels.paint.keys import Key, common_palette
from gpukernels.paint.pairing import Candidates
from gpukernels.paint.scheduling import Schedule
from gpukernels.paint.sheet import Graph, Indices
from gpukernels.paint.traces import between_colours


class Style(NamedTuple):
    """What the cels of a cut share: the RGBA of paper, and what becomes of each kind of line."""

    paper: NDArray[np.uint8]
    traces: Indices
    finishes: Indices = NO_FINISHES


def colour_cut(
    plan: Schedule,
    graphs: Mapping[int, Graph],
    keys: Mapping[int, Key],
    candidates: Callable[[int, int], Candidates],
    corrections: Mapping[int, Indices] | None = None,
) -> tuple[dict[int, Verdict], Style]:
    """A verdict in packed colours for each key and each of ``plan.order``, and the cut's style.

    `corrections` has, for some of ``plan.order``, a packed colour or `FREE` for each region.
    """
    palette, entries = common_palette(list(keys.values()), [graphs[n].areas for n in keys])
    corrections = corrections or {}
    wider = np.unique(np.concatenate([palette, *(c[c != FREE] for c in corrections.values())]))
    key_colours = {
        n: np.searchsorted(wider, palette[each]) for n, each in zip(keys, entries, strict=True)
    }
    fixed = {
        n: np.where(c == FREE, FREE, np.searchsorted(wider, c)) for n, c in corrections.items()
    }
    verdicts = hand_over(plan, graphs, key_colours, len(wider), candidates, fixed)
    for frame, colours in key_colours.items():
        verdicts[frame] = Verdict(colours, np.ones(len(colours)), np.zeros_like(colours), colours)
    palette = wider.astype(np.uint32)
    packed = {
        n: each._replace(colours=palette[each.colours], seconds=palette[each.seconds])
        for n, each in verdicts.items()
    }
    traces = [between_colours(key.traces, packed[n].colours) for n, key in keys.items()]
    finishes = [between_colours(key.finishes, packed[n].colours) for n, key in keys.items()]
    return packed, Style(keys[plan.keys[0]].paper, np.vstack(traces), np.vstack(finishes))
