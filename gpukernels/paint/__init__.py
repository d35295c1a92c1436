"""Painting line art from painted keys.

Each drawing is cut into regions (`read_ink`, `cut_into_regions`), and some pairs of drawings are
compared (`schedule`, `pair_up`). The keys' colours are then handed through the cut (`read_key`,
`colour_cut`), and each cel is drawn (`render`).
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
