"""A job in its own process imports no more than it needs: imports are most of a small job."""

import numpy as np
import pytest

from tests.gpuflow.helpers import python

RUN = """
import sys
from gpuflow.cli import main
assert main(sys.argv[1:]) == 0
print(*sys.modules)
"""
SLOW = {"dask", "distributed", "matplotlib", "pandas", "xarray"}
NUMBAS_COMPILER = "numba.cpython.heapq"


@pytest.mark.parametrize(
    "command",
    [
        "histogram --bins 9 --range 0 9",
        "calibrate --pedestal 5 --gain 1",
        "label",
        "drainage --channel-area 2",
    ],
)
def test_a_warm_command_needs_neither_dask_nor_a_compiler(tmp_path, command):
    name, *options = command.split()
    frames = np.random.default_rng(0).integers(1, 10, (1, 20, 20), np.uint16)
    np.save(tmp_path / "in.npy", frames)
    arguments = [name, tmp_path / "in.npy", tmp_path / "out", *options, "--overwrite", "--quiet"]
    for _ in range(2):  # The first may compile.
        done = python("-c", RUN, *map(str, arguments), "--device", "cpu")
        assert done.returncode == 0, done.stderr
        if NUMBAS_COMPILER not in (imported := set(done.stdout.split())):
            break
    assert sorted(imported & {*SLOW, NUMBAS_COMPILER}) == []
