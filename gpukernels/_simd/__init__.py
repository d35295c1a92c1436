"""Several numbers as one Numba value, for loops that the auto-vectoriser cannot handle.

*Lanes* take the arithmetic, bitwise and comparison operators. A plain number beside them is
converted to their type, so nothing widens. Integers wrap around, and shift and compare as signed.
Floats are never reordered, and are fused only by `fma` or under ``fastmath``.

LLVM splits lanes over as many registers as the CPU needs, so they compile for any. Nothing checks
bounds.
"""

from gpukernels._simd.lanes import WIDTH, Lanes
from gpukernels._simd.memory import (
    CACHE_LINE,
    aligned_zeros,
    gather,
    load,
    prefetch,
    store,
    transpose,
)
from gpukernels._simd.operations import (
    PACKING_ORDER,
    absolute,
    bits,
    convert,
    copysign,
    floor,
    fma,
    lane_numbers,
    largest,
    maximum,
    minimum,
    permute,
    round_to_even,
    select,
    spread,
    sqrt,
    total,
)
from gpukernels._simd.words import count_bits, lowest_bit, shift_right

__all__ = [
    "CACHE_LINE",
    "PACKING_ORDER",
    "WIDTH",
    "Lanes",
    "absolute",
    "aligned_zeros",
    "bits",
    "convert",
    "copysign",
    "count_bits",
    "floor",
    "fma",
    "gather",
    "lane_numbers",
    "largest",
    "load",
    "lowest_bit",
    "maximum",
    "minimum",
    "permute",
    "prefetch",
    "round_to_even",
    "select",
    "shift_right",
    "spread",
    "sqrt",
    "store",
    "total",
    "transpose",
]
