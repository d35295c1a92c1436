"""The colours of a whole cut, from its keys."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.handover import Verdict, hand_over
from gpukernels.paint.keys import Key, common_palette
from gpukernels.paint.pairing import Candidates
from gpukernels.paint.scheduling import Schedule
from gpukernels.paint.sheet import Graph, Indices
from gpukernels.paint.traces import between_colours


class Style(NamedTuple):
    """What the cels of a cut share: the RGBA of paper, and what becomes of trace lines."""

    paper: NDArray[np.uint8]
    traces: Indices


def colour_cut(
    plan: Schedule,
    graphs: Mapping[int, Graph],
    keys: Mapping[int, Key],
    candidates: Callable[[int, int], Candidates],
) -> tuple[dict[int, Verdict], Style]:
    """A verdict in packed colours for each key and each of ``plan.order``, and the cut's style."""
    palette, entries = common_palette(list(keys.values()), [graphs[n].areas for n in keys])
    key_colours = dict(zip(keys, entries, strict=True))
    verdicts = hand_over(plan, graphs, key_colours, len(palette), candidates)
    for frame, colours in key_colours.items():
        verdicts[frame] = Verdict(colours, np.ones(len(colours)), np.zeros_like(colours), colours)
    packed = {
        n: each._replace(colours=palette[each.colours], seconds=palette[each.seconds])
        for n, each in verdicts.items()
    }
    traces = [between_colours(key.traces, packed[n].colours) for n, key in keys.items()]
    return packed, Style(keys[plan.keys[0]].paper, np.vstack(traces))
