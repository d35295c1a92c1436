"""The bin edges, and the exact shortcuts that the kernels use to find a value's bin.

Kernels sort a sample into a *slot*: 0 is underflow, 1 to ``n_bins`` are the bins,
``n_bins + 1`` is overflow and ``n_bins + 2`` is invalid. For a value that is not NaN, the slot
is the number of edges at or below it.
"""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels._checks import whole_number

MAX_BINS = 1 << 24

# The most arrays of 8-byte numbers that are alive at once, while each is worked out.
_COPIES_OF_EDGES = 4
_COPIES_OF_TABLE = 4


@dataclass(frozen=True)
class Axis:
    """`n_bins` equal bins from `xmin` up to, but not including, `xmax`.

    Examples
    --------
    >>> Axis(4, 0, 2).edges()
    array([0. , 0.5, 1. , 1.5, 2. ])
    """

    n_bins: int
    xmin: float
    xmax: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_bins", whole_number("n_bins", self.n_bins, 1, MAX_BINS))
        for name in ("xmin", "xmax"):
            limit = getattr(self, name)
            if not isinstance(limit, Real):
                raise TypeError(f"{name} must be a number, not {limit!r}.")
            object.__setattr__(self, name, float(limit))
        limits = f"[{self.xmin}, {self.xmax})"
        if not math.isfinite((self.xmax - self.xmin) * self.n_bins):
            raise ValueError(f"The range {limits} must be finite, as must its width times n_bins.")
        if self.xmin >= self.xmax:
            raise ValueError(f"The range {limits} is empty; xmin must be below xmax.")
        if not (np.diff(self.edges()) > 0).all():
            raise ValueError(
                f"float64 cannot tell {self.n_bins} bins apart on {limits}; "
                "use fewer bins or a wider range."
            )

    def edges(self) -> NDArray[np.float64]:
        """The ``n_bins + 1`` edges. Bin i holds ``edges[i] <= value < edges[i + 1]``."""
        steps = np.arange(self.n_bins + 1, dtype=np.float64)
        edges = self.xmin + (steps * (self.xmax - self.xmin)) / self.n_bins
        edges[-1] = self.xmax
        return edges

    def centers(self) -> NDArray[np.float64]:
        """The midpoint of each bin."""
        halves = self.edges() / 2
        return halves[:-1] + halves[1:]


def binning_bytes(n_bins: int, table_entries: int) -> int:
    """The host memory that the shortcuts of this module take to make."""
    return 8 * (_COPIES_OF_EDGES * (n_bins + 1) + _COPIES_OF_TABLE * table_entries)


def table_length(dtype: np.dtype[Any]) -> int:
    """The entries of `slot_table`. Wider samples have none."""
    return 1 << 8 * dtype.itemsize if dtype.itemsize <= 2 else 0


def slot_table(axis: Axis, dtype: np.dtype[Any], invalid: float = math.nan) -> NDArray[np.uint32]:
    """The slot of every value of an 8- or 16-bit dtype, indexed by the value's bits."""
    bits = np.arange(table_length(dtype), dtype=f"u{dtype.itemsize}")
    table = np.searchsorted(axis.edges(), bits.view(dtype), side="right").astype(np.uint32)
    table[bits.view(dtype) == invalid] = axis.n_bins + 2
    return table


class ShiftRule(NamedTuple):
    """Slots by arithmetic, for bins that each hold a power of two of whole numbers.

    With ``value = bits ^ sign_bit``, the slot is 0 below `lowest`, and otherwise
    ``first_slot + min((value - lowest) >> shift, last_step)``.
    """

    sign_bit: int
    lowest: int
    shift: int
    first_slot: int
    last_step: int


def shift_rule(table: NDArray[np.uint32], dtype: np.dtype[Any]) -> ShiftRule | None:
    """The rule that gives every entry of `slot_table`, if there is one."""
    sign_bit = len(table) // 2 if dtype.kind == "i" else 0
    rising = np.roll(table, sign_bit)
    lowest = int(np.argmax(rising > 0))
    slots = rising[lowest:]
    first_slot, last_slot = int(slots[0]), int(slots[-1])
    shift = min(15, int(np.count_nonzero(slots == first_slot)).bit_length() - 1)
    by_rule = np.minimum(first_slot + (np.arange(len(slots)) >> shift), last_slot)
    if last_slot > np.iinfo(np.uint16).max or not np.array_equal(by_rule, slots):
        return None
    return ShiftRule(sign_bit, lowest, shift, first_slot, last_slot - first_slot)


def nearest_edge_scale(axis: Axis) -> float:
    """The factor that takes ``value - xmin`` to the index of a neighbouring edge, or 0.

    Rounding ``(value - xmin) * scale`` never decreases with the value. If it sends every edge to
    its own index, it sends a value to one of the two edges around it, and one comparison with
    that edge gives the exact slot. The check has a quarter of a bin to spare, so fused
    multiply-adds cannot upset it. It fails only for bins a few float64 steps wide; the scale is
    then 0 and kernels bisect.
    """
    scale = axis.n_bins / (axis.xmax - axis.xmin)
    if not math.isfinite(scale):
        return 0.0
    drift = (axis.edges() - axis.xmin) * scale - np.arange(axis.n_bins + 1)
    return scale if np.abs(drift).max() < 0.25 else 0.0
