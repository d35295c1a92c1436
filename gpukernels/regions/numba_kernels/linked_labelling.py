"""Labelling of one frame whose open pixels join only where they are linked, or at corners too.

`links` has four words for each word of the frame, as ``tables.py`` describes. A run may then end
where the next begins. The plain case has shorter kernels of its own, in ``labelling.py``.
"""

from numpy import uint64

from gpukernels._jit import kernel, lean_inline
from gpukernels._simd import count_bits, lowest_bit
from gpukernels.device.arrays import HostArray
from gpukernels.regions.numba_kernels.labelling import WORD, unite
from gpukernels.regions.tables import FALLING, LEFT, RISING, UP

_ZERO, _ONE = uint64(0), uint64(1)
_WORD, _TOP = uint64(WORD), uint64(WORD - 1)


@lean_inline
def _edges(word: uint64, word_before: uint64, to_left: uint64) -> tuple[uint64, uint64]:
    """The first pixels of runs, and the pixels just after their last."""
    shifted = word << _ONE | word_before >> _TOP
    continued = word & shifted & to_left
    return word ^ continued, shifted ^ continued


@kernel
def count_runs(words: HostArray, links: HostArray) -> int:
    """The number of runs."""
    n_runs = _ZERO
    for y in range(uint64(len(words))):
        before = _ZERO
        for column in range(uint64(words.shape[1])):
            n_runs += count_bits(_edges(words[y, column], before, links[y, column, LEFT])[0])
            before = words[y, column]
    return int(n_runs)


@kernel
def list_runs(words: HostArray, links: HostArray, runs: HostArray) -> None:
    """Fill `runs` with (y, x0, x1), in raster order."""
    started = ended = _ZERO
    for y in range(uint64(len(words))):
        before = _ZERO
        for column in range(uint64(words.shape[1])):
            starts, ends = _edges(words[y, column], before, links[y, column, LEFT])
            before = words[y, column]
            while starts:
                runs[started, 0], runs[started, 1] = y, column * _WORD + lowest_bit(starts)
                started += _ONE
                starts &= starts - _ONE
            while ends:
                runs[ended, 2] = column * _WORD + lowest_bit(ends)
                ended += _ONE
                ends &= ends - _ONE


@kernel
def join_runs(words: HostArray, links: HostArray, corners: bool, parents: HostArray) -> None:
    """Give each run a parent: an earlier run of its region, or itself if it is the first."""
    for run in range(uint64(len(parents))):
        parents[run] = run
    runs_above = runs_here = _ZERO
    for y in range(uint64(len(words))):
        here = above = starts_above = ends_above = _ZERO
        for column in range(uint64(words.shape[1])):
            starts_here, ends_here = _edges(words[y, column], here, links[y, column, LEFT])
            here = words[y, column]
            if y:
                word, to_left = words[y - _ONE, column], links[y - _ONE, column, LEFT]
                starts_above, ends_above = _edges(word, above, to_left)
                above = word
            # Each pair of runs that touch has one contact: where the later of the two starts.
            for way in range(UP, RISING + 1 if corners else UP + 1):
                if way == UP:
                    contacts = starts_here & above | starts_above & here
                elif way == FALLING:
                    contacts = starts_here & ends_above
                else:
                    contacts = starts_above & ends_here
                contacts &= links[y, column, way]
                # A run that ends at a contact has started before it.
                upper_back, lower_back = uint64(way == FALLING), uint64(way == RISING)
                while contacts:
                    so_far = contacts ^ (contacts - _ONE)
                    upper = runs_above + count_bits(starts_above & so_far >> upper_back) - _ONE
                    lower = runs_here + count_bits(starts_here & so_far >> lower_back) - _ONE
                    unite(parents, upper, lower)
                    contacts &= contacts - _ONE
            runs_here += count_bits(starts_here)
            runs_above += count_bits(starts_above)
