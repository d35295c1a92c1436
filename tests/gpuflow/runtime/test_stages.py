"""Workflows of several jobs."""

import numpy as np
import pytest

import gpuflow
from gpuflow.runtime import Concatenation, FrameMap, Memory, Output, Workflow, run
from tests.gpuflow.helpers import flip_a_bit, random_frames, write_zarr

FRAMES = random_frames()


class Search(FrameMap):
    name = "search"

    def parameters(self):
        return {}

    def outputs(self):
        return [Output("found", ("step",), (self.units().n_steps,), "int64", (1,))]

    def memory(self, parts, setting):
        return Memory()

    def mapper(self, parts, context):
        def search(steps, frames):
            bright = frames[frames > 17]
            context.result.pieces.save(str(steps.start), {"bright": bright})
            context.result.write("found", (slice(steps.start, steps.stop),), [len(bright)])

        return search


class Copy(Search):
    name = "copy"

    def outputs(self):
        chunks = (self.step_frames, *self.source.shape[1:])
        return [Output("copy", ("frame", "row", "col"), self.source.shape, "uint16", chunks)]

    def mapper(self, parts, context):
        return lambda steps, frames: context.result.write("copy", self.region(parts, steps), frames)


class Bright(Workflow):
    name = "bright"

    def __init__(self, source, *, fail=False, other=None, copy_frames=5):
        self.source, self.fail, self.copy_frames = gpuflow.open_frames(source), fail, copy_frames
        self.other = other and gpuflow.open_frames(other)

    def parameters(self):
        return {"limit": float("inf")}

    def other_sources(self):
        return {"other": self.other} if self.other else {}

    def outline(self, fits):
        return [Search(self.source), Copy(self.source, step_frames=self.copy_frames)]

    def conduct(self, stages):
        search, copy = self.outline(stages.fits)
        scratch = stages.scratch(search)
        stages.compute(copy)
        if self.fail:
            raise OSError("the disk hiccupped")
        lengths = {str(step): n for step, n in enumerate(scratch.read("found"))}
        column = Output("bright", ("hit",), (sum(lengths.values()),), "uint16", (7,))
        stages.compute(Concatenation(self.source, scratch.pieces, lengths, [column]))
        stages.store(Output.of("names", ("name",), np.array(["=1+1", "été"])))
        stages.summarise(hits=column.shape[0], table=[{"mean": np.float32("nan")}])


@pytest.fixture
def store(tmp_path):
    return write_zarr(tmp_path / "frames.zarr", FRAMES, (4, 6, 10))


def interrupted(source, out, **options):
    with pytest.raises(OSError, match="hiccupped"):
        run(Bright(source, fail=True, **options), out, quiet=True)


def assert_right(result, frames=FRAMES):
    np.testing.assert_array_equal(result.bright.compute(scheduler="sync"), frames[frames > 17])
    np.testing.assert_array_equal(result["copy"].compute(scheduler="sync"), frames)


@pytest.mark.parametrize("frames", [FRAMES, FRAMES // 2, FRAMES[:0]], ids=["some", "none", "empty"])
def test_stages_share_a_cluster_and_an_array_in_memory(frames, tmp_path, threaded_cluster):
    with threaded_cluster(2) as client:
        result = run(Bright(frames), tmp_path / "out.zarr", client=client, quiet=True)
    assert_right(result, frames)
    assert result.names.values.tolist() == ["=1+1", "été"]
    assert result.attrs["summary"] == {"hits": (frames > 17).sum(), "table": [{"mean": "nan"}]}
    assert not (tmp_path / "out.zarr/_progress").exists()


def test_finished_stages_are_not_redone(store, tmp_path):
    interrupted(store, tmp_path / "out.zarr")
    plan = run(Bright(store), tmp_path / "out.zarr", dry_run=True)
    assert (plan.n_units_done, plan.stages) == (18, ["search", "copy"])
    result = run(Bright(store), tmp_path / "out.zarr", quiet=True)
    assert_right(result)
    assert result.attrs["units_reused"] == 18


def test_an_array_laid_out_by_another_stage_meanwhile_is_filled_again(store, tmp_path):
    interrupted(store, tmp_path / "out.zarr")
    interrupted(store, tmp_path / "out.zarr", copy_frames=8)
    result = run(Bright(store), tmp_path / "out.zarr", quiet=True)
    assert_right(result)
    assert result.attrs["units_reused"] == 10


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.unlink()], ids=["flip", "lose"])
@pytest.mark.parametrize("file", ["pieces/3.npz", "store/found/c/3"])
def test_harm_to_an_earlier_stage_costs_one_step(store, tmp_path, harm, file):
    interrupted(store, tmp_path / "out.zarr")
    harm(*tmp_path.glob(f"out.zarr/_progress/*/{file}"))
    result = run(Bright(store), tmp_path / "out.zarr", quiet=True)
    assert_right(result)
    # The join keeps the chunks that it had filled when it came to the harmed piece.
    joined = np.count_nonzero(FRAMES[:12] > 17) // 7 if file.startswith("pieces") else 0
    assert result.attrs["units_reused"] == 17 + joined


@pytest.mark.parametrize("changed", ["frames.zarr", "other.zarr"])
def test_a_changed_input_is_refused_between_stages(store, tmp_path, changed):
    other = write_zarr(tmp_path / "other.zarr", FRAMES, (4, 6, 10))
    interrupted(store, tmp_path / "out.zarr", other=other)
    chunks = tmp_path / changed / "c"
    (chunks / "1/0/0").write_bytes((chunks / "2/0/0").read_bytes())
    with pytest.raises(gpuflow.ResultConflictError, match="changed"):
        run(Bright(store, other=other), tmp_path / "out.zarr", quiet=True)


def test_another_input_is_never_replaced(store, tmp_path):
    other = gpuflow.ingest(FRAMES, tmp_path / "other.zarr", quiet=True).encoding["source"]
    with pytest.raises(gpuflow.InputError, match="holds the input"):
        run(Bright(store, other=other), other, overwrite=True, quiet=True)
