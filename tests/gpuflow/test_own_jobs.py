"""What users build on the job interface: rows of any number, and the default plot and export."""

import tracemalloc

import h5py
import numpy as np
import pytest

import gpuflow
from gpuflow.runtime import Memory, Output, RowMap, Workflow, run, step_length

HERE = {"workers": 0, "quiet": True, "device": "cpu"}
FRAMES = np.random.default_rng(0).poisson(2, (23, 12, 10)).astype("uint16")


class Rows(RowMap):
    name = "rows"
    uses_gpu = False

    def __init__(self, find, batch=1):
        super().__init__(gpuflow.open_frames(FRAMES), step_frames=4)
        self.find, self.batch = find, batch

    def parameters(self):
        return {}

    def memory(self, parts, setting):
        return Memory(self.reading_memory(parts, setting))

    def batch_steps(self, parts, backend):
        return self.batch

    def rows(self, parts, context):
        return lambda steps, frames: self.find(self.region(parts, steps)[0].start, frames)


def above(threshold):
    def find(first, frames):
        where = np.argwhere(frames > threshold)
        return {"where": where + np.array([first, 0, 0]), "value": frames[frames > threshold]}

    return find


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("threshold", [-1, 7, 99], ids=["all", "some steps empty", "none"])
def test_rows_are_joined_in_order(threshold, batch, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuflow.runtime.api.rows._MOST_ROWS_PER_CHUNK", 700)
    result = run(Rows(above(threshold), batch=batch), tmp_path / "out", **HERE)
    np.testing.assert_array_equal(result["where"], np.argwhere(threshold < FRAMES), strict=True)
    np.testing.assert_array_equal(result["value"], FRAMES[threshold < FRAMES], strict=True)


def test_rows_are_the_same_from_a_cluster(tmp_path, threaded_cluster):
    with threaded_cluster(2) as client:
        result = run(Rows(above(3)), tmp_path / "out", client=client, quiet=True)
    np.testing.assert_array_equal(result["where"], np.argwhere(FRAMES > 3))


def test_the_plan_covers_the_join_of_many_short_steps(tmp_path):
    job = Rows(lambda first, frames: {"wide": np.ones((50_000, 8))})
    planned = run(job, tmp_path / "out", dry_run=True, **HERE).host_memory
    tracemalloc.start()
    try:
        run(job, tmp_path / "out", **HERE)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 16 << 20 < peak <= sum(planned.values()) - planned["Python and libraries"]


def test_an_empty_list_takes_the_dtype_of_the_other_steps(tmp_path):
    job = Rows(lambda first, frames: {"first": [first] if first == 8 else []})
    np.testing.assert_array_equal(run(job, tmp_path / "out", **HERE)["first"], [8], strict=True)


@pytest.mark.parametrize(
    ("find", "message"),
    [
        (lambda first, frames: frames, "return a dict"),
        (lambda first, frames: {}, "same length"),
        (lambda first, frames: {"a": 1}, "same length"),
        (lambda first, frames: {"a": [1], "b": [1, 2]}, "same length"),
        (lambda first, frames: {"a": [first or 0.5]}, "the same for every step"),
        (lambda first, frames: {"a": [[0] * (1 + first)]}, "the same for every step"),
        (lambda first, frames: {f"a{first}": [0]}, "the same for every step"),
    ],
)
def test_rows_that_cannot_be_joined_are_refused(find, message, tmp_path):
    with pytest.raises(gpuflow.InputError, match=message):
        run(Rows(find), tmp_path / "out", **HERE)


class Staged(Workflow):
    name = "staged"
    uses_gpu = False

    def __init__(self):
        self.first, self.second = Rows(above(3)), Rows(above(4))
        self.source, self.second.name = self.first.source, "second"

    def parameters(self):
        return {}

    def conduct(self, stages):
        stages.store(Output.of("note", (), np.array(1)))
        found = stages.scratch(self.first)
        stages.scratch(self.second)
        self.first.join(stages, found)


def test_a_plan_foresees_the_stages_before_the_first_read(tmp_path):
    workflow = Staged()
    assert workflow.outline(lambda job: True) == [workflow.first, workflow.second]
    assert "second" in str(run(workflow, tmp_path / "out", dry_run=True, **HERE))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("most", "multiple_of", "length"), [(None, 1, 10), (10, 1, 10), (9, 1, 5), (0, 1, 1), (4, 3, 6)]
)
def test_steps_divide_a_chunk_evenly(most, multiple_of, length, tmp_path):
    gpuflow.ingest(FRAMES, tmp_path / "frames", chunks=10, **HERE)
    source = gpuflow.open_frames(tmp_path / "frames")
    assert step_length(source, most, multiple_of=multiple_of) == length


def test_a_mapped_stack_shows_its_first_frame_and_exports(tmp_path):
    result = gpuflow.map_frames(FRAMES, tmp_path / "out", lambda block: 2 * block, **HERE)
    np.testing.assert_array_equal(gpuflow.plot(result).axes[0].images[0].get_array(), 2 * FRAMES[0])
    (file,) = gpuflow.export(result, tmp_path / "doubled.npy")
    np.testing.assert_array_equal(np.load(file), 2 * FRAMES, strict=True)


def test_a_reduction_shows_its_image_and_exports(tmp_path):
    def sums(block):
        return {"count": len(block), "total": block.sum(axis=0, dtype="int64")}

    result = gpuflow.reduce_frames(FRAMES, tmp_path / "out", sums, **HERE)
    np.testing.assert_array_equal(gpuflow.plot(result).axes[0].images[0].get_array(), FRAMES.sum(0))
    with h5py.File(*gpuflow.export(result, tmp_path / "sums.h5")) as file:
        assert file["count"][()] == len(FRAMES)
        np.testing.assert_array_equal(file["total"], FRAMES.sum(0))


def test_a_number_for_each_frame_is_drawn_as_a_curve(tmp_path):
    result = gpuflow.map_frames(FRAMES, tmp_path / "out", lambda b: b.max(axis=(1, 2)), **HERE)
    (curve,) = gpuflow.plot(result).axes[0].lines
    np.testing.assert_array_equal(curve.get_ydata(), FRAMES.max(axis=(1, 2)))


def test_a_single_number_is_written_out(tmp_path):
    result = gpuflow.reduce_frames(FRAMES, tmp_path / "out", lambda b: b.sum(dtype="int64"), **HERE)
    assert gpuflow.plot(result).axes[0].texts[0].get_text() == f"result: {FRAMES.sum()}"


@pytest.mark.parametrize("threshold", [3, 99])
def test_a_job_of_ones_own_is_drawn_and_exported_by_the_commands(threshold, tmp_path, command):
    job = Rows(above(threshold))
    job.name = r"cost in $\of$"  # Matplotlib cannot parse this as mathematics.
    run(job, tmp_path / "out", **HERE)
    assert command("plot", tmp_path / "out", "-o", tmp_path / "picture.png")[0] == 0
    assert command("export", tmp_path / "out", tmp_path / "files")[0] == 0
    np.testing.assert_array_equal(np.load(tmp_path / "files/value.npy"), FRAMES[threshold < FRAMES])


def test_the_name_of_a_job_cannot_lead_an_export_out_of_its_folder(tmp_path):
    job = Rows(above(3))
    job.name = "../hits/2"
    result = run(job, tmp_path / "out", **HERE)
    with pytest.raises(gpuflow.InputError, match="cannot name a file"):
        gpuflow.export(result, tmp_path / "files", format="h5")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
