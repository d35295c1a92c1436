"""Connected regions of masks, and what lies under them in a painted frame.

Examples
--------
Label a drawing, find where each region's lines were in a painted one, and take the colour there:

>>> from gpukernels.paint import cartoon
>>> lines, cels = cartoon(2, (300, 360))
>>> ink = lines[..., 3] > 0
>>> index = label(~ink[1], device="cpu")
>>> shifts, scores = find_shifts(ink[1], ink[0], index.boxes[1:], device="cpu")
>>> guide = Guide(cels[0].view("uint32")[..., 0], flags=ink[0] * LINE)
>>> requests = [Request(index.runs_of(n + 1), ignore=LINE) for n in range(index.count)]
>>> colours = [found.winner for found in sample(guide, requests, shifts=shifts, device="cpu")]
>>> with Session("cpu") as session:
...     [found.winner for found in session.sample(guide, requests, shifts=shifts)] == colours
True
"""

from gpukernels.regions.criteria import Criteria
from gpukernels.regions.guide import Guide
from gpukernels.regions.index import RegionIndex, StackIndex
from gpukernels.regions.labelling import label
from gpukernels.regions.measuring import measure
from gpukernels.regions.routing import GpuFallbackWarning
from gpukernels.regions.sampling import Request, Sample, sample
from gpukernels.regions.session import Session
from gpukernels.regions.shifts import Shifts, find_shifts
from gpukernels.regions.tables import CONFIRMED, LINE, ORIGINAL_LINE, UNDECIDED

__all__ = [
    "CONFIRMED",
    "LINE",
    "ORIGINAL_LINE",
    "UNDECIDED",
    "Criteria",
    "GpuFallbackWarning",
    "Guide",
    "RegionIndex",
    "Request",
    "Sample",
    "Session",
    "Shifts",
    "StackIndex",
    "find_shifts",
    "label",
    "measure",
    "sample",
]
