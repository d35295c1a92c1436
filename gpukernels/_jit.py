"""How the Numba kernels are compiled. Each decorator also takes further options of ``njit``.

Numba's cache notices a change only in a kernel's own file. After editing a function that kernels
in other files call, delete their ``*.nbi`` files.

A helper with ``fastmath`` must be inlined. Otherwise Numba optimises it both alone and within its
caller, and the process that compiles runs one copy while those that load the cache run the other.
The two can round differently.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

#: Lets sums be reordered and fused. Unlike ``fastmath=True``, it keeps NaN and true division.
REORDER = {"contract", "reassoc", "nsz"}


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Loads compiled code without readying the compiler, which takes a third of a second.

    Numba readies it anyway when it has to compile. These names are not documented, so
    pyproject.toml bounds its version.
    """

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Called from Python, on plain threads."""
    if function is None:
        return partial(kernel, **options)
    usual = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = njit(function, **usual | options)
    compiled._cache = _QuickCache(function)
    return compiled


#: Pasted into its caller before types are inferred.
inline: Any = partial(njit, inline="always", error_model="numpy")

#: Called only from compiled code.
helper: Any = partial(njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

# Lean code cannot allocate. In return, passing it an array counts no references.
lean_kernel: Any = partial(kernel, _nrt=False)
lean_helper: Any = partial(helper, _nrt=False)
lean_inline: Any = partial(lean_helper, forceinline=True)
