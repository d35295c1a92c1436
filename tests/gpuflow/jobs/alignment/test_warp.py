"""The warp job, its transforms, and what its exports keep."""

import numpy as np
import xarray as xr

import gpuflow
from gpuflow.jobs.alignment.warping import Bend, WarpJob
from gpuflow.runtime import Output, Workflow, run
from gpuflow.runtime.api.foresight import PENDING
from gpukernels.sift import warp_batch
from tests.gpukernels.sift.scenes import motion

HERE = {"workers": 0, "quiet": True, "device": "cpu"}
SHAPE = (20, 28)
RANDOM = np.random.default_rng(0)
MOVIE = RANDOM.integers(0, 999, (5, *SHAPE, 2), "u2")
MATRICES = np.array([motion(SHAPE, 3 * k, (k / 3, -k)) for k in range(5)])
FIELD = RANDOM.normal(size=(5, 4, 5, 2)).astype("f4")
FIELD_DIMS = ("frame", "node_row", "node_col", "xy")
CHANNELS = xr.DataArray(MOVIE, {"channel": ["dapi", "gfp"]}, ("frame", "row", "col", "channel"))


class FromAStore(Workflow):
    name = "from-a-store"

    def __init__(self):
        self.source = gpuflow.open_frames(CHANNELS)

    def parameters(self):
        return {}

    def outline(self, fits):
        return [self.job(PENDING)]

    def job(self, store):
        return WarpJob(self.source, store, 0, 2, "cubic", Bend((4, 5), 7.5))

    def conduct(self, stages):
        store = stages.scratch(WarpJob(self.source, MATRICES, 0, 0))
        store.add([Output.of("field", FIELD_DIMS, FIELD)])
        stages.compute(self.job(store))


def test_workers_read_the_transforms_of_an_earlier_stage_and_move_every_channel(tmp_path):
    result = run(FromAStore(), tmp_path / "out", **HERE)
    how = {"interpolation": "cubic", "field": FIELD, "node_spacing": 7.5, "margin": 2}
    np.testing.assert_array_equal(result.aligned, warp_batch(MOVIE, MATRICES, device="cpu", **how))
    assert result.aligned.dims == ("frame", "row", "col", "channel")
    assert result.channel.values.tolist() == ["dapi", "gfp"]
