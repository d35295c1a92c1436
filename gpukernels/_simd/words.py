"""Single instructions on plain integers, which keep their type."""

from typing import Any

from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def count_bits(typing_context: Any, word: Any) -> Any:
    """The number of set bits."""
    return word(word), lambda context, builder, _, arguments: builder.ctpop(*arguments)


@intrinsic
def lowest_bit(typing_context: Any, word: Any) -> Any:
    """The position of the lowest set bit of a word that is not zero."""
    return word(word), lambda context, builder, _, values: builder.cttz(*values, cgutils.true_bit)


@intrinsic
def shift_right(typing_context: Any, word: Any, bits: Any) -> Any:
    """``word >> bits`` in their own unsigned type. Numba's operator widens both to 64 bits."""
    return word(word, word), lambda context, builder, _, arguments: builder.lshr(*arguments)
