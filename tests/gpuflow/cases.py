"""A small command for every workflow, for the promises that the runtime makes for all of them.

The ``cases.py`` among each family's tests has ``CASES``: by name, a function
``build(folder, scale=1)`` that writes an input and returns the command's arguments, with
``"{out}"`` for the output.
"""

import pkgutil
from importlib import import_module

import numpy as np

from gpuflow.io.result import open_unchunked
from tests.gpuflow import jobs


def all_cases():
    modules = (
        import_module(f"{jobs.__name__}.{m.name}.cases")
        for m in pkgutil.iter_modules(jobs.__path__)
    )
    return {name: build for module in modules for name, build in module.CASES.items()}


def with_output(arguments, out, *more):
    return [str(out if argument == "{out}" else argument) for argument in (*arguments, *more)]


def assert_same_bits(path, expected_path):
    result, expected = map(open_unchunked, (path, expected_path))
    assert set(result.variables) == set(expected.variables)
    for name in expected.variables:
        ours, theirs = (r[name].values for r in (result, expected))
        np.testing.assert_array_equal(ours, theirs, name, strict=True)
        if theirs.dtype.kind == "f":
            assert ours.tobytes() == theirs.tobytes(), name
