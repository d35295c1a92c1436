"""Now in `gpukernels._simd`."""

from gpukernels._simd import prefetch, shift_right

__all__ = ["prefetch", "shift_right"]
