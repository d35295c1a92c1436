"""Numba kernels. They allocate nothing, release the GIL and index with unsigned integers."""

from collections.abc import Callable
from typing import Any

from numba import njit

# Without Numba's runtime, passing an array to a helper costs no reference counting.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# Leaves out the flags that assume finite numbers or let a compiler approximate divisions.
_REORDER = {"contract", "reassoc", "nsz"}

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

kernel: Decorator = njit(nogil=True, cache=True, fastmath=_REORDER, **_OPTIONS)
helper: Decorator = njit(forceinline=True, no_cpython_wrapper=True, fastmath=_REORDER, **_OPTIONS)
#: For arithmetic that must be done as written.
exact_kernel: Decorator = njit(nogil=True, cache=True, **_OPTIONS)
