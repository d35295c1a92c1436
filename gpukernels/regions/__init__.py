"""Connected regions of masks, and what lies under them in a painted frame."""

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
