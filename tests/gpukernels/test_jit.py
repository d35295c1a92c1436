"""Freshly compiled kernels and cached ones give the same bits."""

import os
import pkgutil
import subprocess
import sys
from importlib import import_module

from numba.extending import is_jitted

import gpukernels

FIT = """
import hashlib
import numpy as np
from gpukernels.histogram.numba_kernels import fitting

x = np.arange(100)
counts = np.random.default_rng(0).poisson(2 + 50 * np.exp(-(x - 50) ** 2 / 100), (500, 100))
results, status = np.zeros((500, fitting.N_OUTPUTS)), np.zeros(500, np.uint8)
fitting.fit_pixels(counts.astype(float), fitting.N_PARAMETERS, 0.0, 1.0, results, status)
assert np.isfinite(results).all()
print(len(fitting.fit_pixels.stats.cache_hits), hashlib.sha256(results).hexdigest())
"""


def test_the_first_peak_fit_has_the_bits_of_later_ones(tmp_path):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    fresh, cached = (
        subprocess.check_output([sys.executable, "-c", FIT], env=environment, text=True).split()
        for _ in range(2)
    )
    assert (fresh[0], cached[0]) == ("0", "1")
    assert fresh[1] == cached[1]


def calls_between_compiled_functions():
    for found in pkgutil.walk_packages(gpukernels.__path__, "gpukernels."):
        if "numba_kernels" in found.name:
            for caller in filter(is_jitted, list(vars(import_module(found.name)).values())):
                named = map(caller.py_func.__globals__.get, caller.py_func.__code__.co_names)
                yield from ((caller, callee) for callee in filter(is_jitted, named))


def test_every_helper_with_fastmath_is_inlined():
    def has_fastmath(caller, callee):
        """Numba hands the caller's setting down to a function that has none."""
        return callee.targetoptions.get("fastmath", caller.targetoptions.get("fastmath"))

    def is_inlined(function):
        options = function.targetoptions
        return options.get("forceinline") or options.get("inline") == "always"

    helpers = {call[1] for call in calls_between_compiled_functions() if has_fastmath(*call)}
    assert helpers
    assert [helper.__name__ for helper in helpers if not is_inlined(helper)] == []
