"""The lowest and highest distinct values of an array, in one pass."""

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels.device.arrays import HostArray


@lean_kernel
def extremes(values: HostArray, lowest: HostArray, negated_highest: HostArray) -> None:
    """Fill both lists, which start as infinity, in rising order. NaN is passed over."""
    low, high = lowest[-1], -negated_highest[-1]
    previous = low
    for at in range(len(values)):
        value = values[at]
        if (value < low or value > high) and value != previous:
            previous = value
            if value < low:
                _insert(lowest, value)
            if value > high:
                _insert(negated_highest, -value)
            low, high = lowest[-1], -negated_highest[-1]


@lean_inline
def _insert(kept: HostArray, value: float) -> None:
    place = 0
    while kept[place] < value:
        place += 1
    if kept[place] != value:
        for at in range(len(kept) - 1, place, -1):
            kept[at] = kept[at - 1]
        kept[place] = value
