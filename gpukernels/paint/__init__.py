"""Painting line art from painted keys.

Each drawing is cut into regions (`read_ink`, `cut_into_regions`), and some pairs of drawings are
compared (`schedule`, `pair_up`). The keys' colours are then handed through the cut (`read_key`,
`colour_cut`), and each cel is drawn (`render`).

1. Each key is held against its drawing, to see which inks are kept, recoloured or painted over.
2. Paper is cut wherever a square of side ``2 * gap + 1`` cannot slide through, and a stroke that
   ends is continued (`leaks`). Holes of up to 4 pixels join a neighbour.
3. Each drawing is compared with the next distinct one and the nearest key on either side. Optical
   flow, a shift search on the lines, shape and kinds of line give each region 14 candidates.
4. Working outwards from the keys, candidates are scored again by their neighbours, their layout
   and their rivals (`matching`, `handover`). Two more passes look both ways.
5. Cels are drawn from the target's own lines.

Closing, graphs, flow, sampling and the shift search can run on a GPU, with the same bits.
Bridging, choosing and drawing run on the CPU.
"""

from gpukernels.paint.cel import render
from gpukernels.paint.closing import MOST_REGIONS, extend_lines, find_territories
from gpukernels.paint.colouring import Style, colour_cut
from gpukernels.paint.grading import Grade, accuracy, grade
from gpukernels.paint.handover import Doubt, Verdict
from gpukernels.paint.ink import read_ink, unpacked
from gpukernels.paint.keys import Key, read_key
from gpukernels.paint.leaks import cut_into_regions
from gpukernels.paint.memory import (
    memory_on_gpu,
    memory_to_colour,
    memory_to_pair,
    memory_to_read,
    memory_to_render,
)
from gpukernels.paint.pairing import Candidates, pair_up
from gpukernels.paint.scheduling import Schedule, schedule
from gpukernels.paint.sheet import Graph, Sheet
from gpukernels.paint.simulation import cartoon

__all__ = [
    "MOST_REGIONS",
    "Candidates",
    "Doubt",
    "Grade",
    "Graph",
    "Key",
    "Schedule",
    "Sheet",
    "Style",
    "Verdict",
    "accuracy",
    "cartoon",
    "colour_cut",
    "cut_into_regions",
    "extend_lines",
    "find_territories",
    "grade",
    "memory_on_gpu",
    "memory_to_colour",
    "memory_to_pair",
    "memory_to_read",
    "memory_to_render",
    "pair_up",
    "read_ink",
    "read_key",
    "render",
    "schedule",
    "unpacked",
]
