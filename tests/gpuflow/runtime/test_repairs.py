"""A lost or damaged chunk costs only its own work."""

import re
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from gpuflow.jobs.frames import mapping
from gpuflow.runtime import run
from gpuflow.runtime.api.job import Share
from tests.gpuflow.helpers import files_under, flip_a_bit, random_frames, write_zarr
from tests.gpuflow.sum_job import SumJob, assert_total

FRAMES = random_frames((40, 6, 10)) + 1
HARMS = [flip_a_bit, Path.unlink, lambda path: path.write_bytes(b"")]


@pytest.fixture
def store(tmp_path):
    return write_zarr(tmp_path / "in.zarr", FRAMES, (4, 6, 10))


JOBS = {
    "ingest": (lambda s, o, **r: gpuflow.ingest(s, o, chunks=(4, 3, 10), **r), "frames/c/3/1/0", 1),
    "label": (lambda s, o, **r: gpuflow.label_regions(s, o, threshold=9, **r), "labels/c/3/0/0", 1),
    "map": (lambda s, o, **r: gpuflow.map_frames(s, o, np.negative, **r), "result/c/3/0/0", 2),
    "tiles": (lambda s, o, **r: run(SumJob(s, tile=(2, 5)), o, **r), "total/c/1/1", 10),
}


@pytest.mark.parametrize("harm", HARMS, ids=["flipped", "lost", "empty"])
@pytest.mark.parametrize("name", JOBS)
def test_only_the_chunk_is_made_again(store, tmp_path, monkeypatch, capsys, name, harm):
    monkeypatch.setattr(mapping, "_SMALL_CHUNK_BYTES", 1000)
    (job, chunk, n_units), out = JOBS[name], tmp_path / "out"
    job(store, out)
    before = files_under(out)
    harm(out / chunk)

    job(store, out)

    assert re.findall(r"Repairing \S+ (\d+) of", capsys.readouterr().err) == [str(n_units)]
    after = files_under(out)
    assert {file: after[file][0] for file in after} == {file: before[file][0] for file in before}
    rewritten = {str(file.relative_to(out)) for file in after if after[file] != before[file]}
    assert rewritten - {"n_regions/c/3"} == {chunk}  # A step of labelling writes both.


def test_a_cluster_repairs_too(store, tmp_path, threaded_cluster):
    gpuflow.ingest(FRAMES, tmp_path / "out", chunks=2)
    for number in (0, 1, 2, 9, 19):
        (tmp_path / f"out/frames/c/{number}/0/0").unlink()
    with threaded_cluster(2) as client:
        result = gpuflow.ingest(FRAMES, tmp_path / "out", chunks=2, client=client)
    np.testing.assert_array_equal(result.frames, FRAMES)


def test_a_chunk_that_went_bad_while_the_run_was_interrupted(store, tmp_path):
    with pytest.raises(OSError, match="hiccupped"):
        run(SumJob(store, tile=(2, 10), fail_at=(2, 0)), tmp_path / "out")
    flip_a_bit(tmp_path / "out/total/c/0/0")
    result = run(SumJob(store, tile=(2, 10)), tmp_path / "out")
    assert_total(result, FRAMES)
    assert result.units_reused == 10


def test_a_wrong_guess_at_the_units_costs_time_and_nothing_else(store, tmp_path):
    class Misleading(SumJob):
        def units_behind(self, output, chunk):
            return Share([0], range(10))

    run(Misleading(store, tile=(2, 10)), tmp_path / "out")
    (tmp_path / "out/total/c/2/0").unlink()
    assert_total(run(Misleading(store, tile=(2, 10)), tmp_path / "out"), FRAMES)


def test_a_result_is_not_repaired_from_a_changed_input(store, tmp_path):
    gpuflow.ingest(store, tmp_path / "out", chunks=4)
    (tmp_path / "out/frames/c/3/0/0").unlink()
    (store / "c/3/0/0").write_bytes((store / "c/2/0/0").read_bytes())
    with pytest.raises(gpuflow.ResultConflictError, match="has changed"):
        gpuflow.ingest(store, tmp_path / "out", chunks=4)


@pytest.mark.parametrize("harm", HARMS[1:], ids=["lost", "empty"])
def test_an_unfinished_array_that_lost_its_description_is_laid_out_again(store, tmp_path, harm):
    with pytest.raises(OSError, match="hiccupped"):
        run(SumJob(store, tile=(2, 10), fail_at=(2, 0)), tmp_path / "out")
    harm(tmp_path / "out/total/zarr.json")
    assert_total(run(SumJob(store, tile=(2, 10)), tmp_path / "out"), FRAMES)
