"""The drainage job on a GPU. Its other tests need rasterio, which a GPU host may lack."""

import numpy as np
import pytest

import gpuflow
from gpukernels.drainage import drain
from tests.gpuflow.jobs.terrain.terrain import QUIET
from tests.gpukernels.drainage.reference import random_dem


@pytest.mark.cuda
def test_the_gpu_changes_no_bit(tmp_path, monkeypatch):
    dem, options = random_dem(5, (20, 30)), {"channel_area": 8, "breach": 2}
    expected = drain(dem, **options, device="cpu")
    for name in ("breach", "fill", "route", "accumulate", "spread", "inherit", "measure"):
        monkeypatch.delattr(f"gpukernels.drainage.cpu.CpuEngine.{name}")
    result = gpuflow.measure_drainage(
        dem, tmp_path / "out", tile_size=20, device="gpu", **options, **QUIET
    )
    for name, values in (vars(expected) | expected.links).items():
        if isinstance(values, np.ndarray) and name != "link_cell":
            np.testing.assert_array_equal(result[name], values, name)
