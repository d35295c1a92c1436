"""Resuming, refusing and replacing."""

import json

import dask.array
import numpy as np
import pytest
import zarr

import gpuflow
from gpuflow.io.paths import filesystem
from gpuflow.runtime import run
from gpuflow.runtime.resume.claim import claimed
from gpuflow.runtime.resume.ledger import Ledger
from gpuflow.runtime.resume.partials import Partial
from tests.gpuflow.helpers import (
    assert_histogram,
    files_under,
    flip_a_bit,
    random_frames,
    write_zarr,
)
from tests.gpuflow.sum_job import SumJob, added, assert_total

FRAMES = random_frames((40, 6, 10)) + 1
BINS = {"n_bins": 5, "xmin": 0, "xmax": 20}


@pytest.fixture
def store(tmp_path):
    """Ten steps."""
    gpuflow.ingest(FRAMES, tmp_path / "in.zarr", chunks=4, quiet=True)
    return tmp_path / "in.zarr"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def fail(job, out, **options):
    with pytest.raises(OSError, match="hiccupped"):
        run(job, out, **options)


def rewrite_frame(store, frame):
    zarr.open_array(store / "frames", mode="r+")[frame] = 7
    return zarr.open_array(store / "frames", mode="r")[...]


def test_only_unfinished_units_are_redone(store, out, tmp_path):
    fail(SumJob(store, fail_at=(0, 6)), out)
    assert run(SumJob(store), out, dry_run=True).n_units_done == 6

    result = run(SumJob(store, log=tmp_path / "log"), out)

    assert [step for step, _ in added(tmp_path / "log")] == [6, 7, 8, 9]
    assert result.units_reused == 6
    assert_total(result, FRAMES)


def test_a_run_resumes_twice_and_on_other_workers(store, out, threaded_cluster):
    fail(SumJob(store, fail_at=(0, 2)), out)
    fail(SumJob(store, fail_at=(0, 5)), out)
    with threaded_cluster(3) as client:
        result = run(SumJob(store), out, client=client)
    assert result.units_reused == 5
    assert_total(result, FRAMES)


def test_a_failure_on_a_cluster_keeps_what_the_other_tasks_did(
    store, out, tmp_path, threaded_cluster
):
    with threaded_cluster(2) as client:
        fail(SumJob(store, log=tmp_path / "log", fail_at=(0, 9)), out, client=client)
    n_added = len(added(tmp_path / "log"))

    result = run(SumJob(store), out)

    assert result.units_reused == n_added >= 6
    assert_total(result, FRAMES)


def test_stored_tiles_are_not_redone(store, out, tmp_path):
    layout = {"tile": (2, 10), "band_rows": 1}
    fail(SumJob(store, fail_at=(4, 3), **layout), out)

    result = run(SumJob(store, log=tmp_path / "log", **layout), out)

    assert len(added(tmp_path / "log")) == 7
    assert (result.units, result.units_reused) == (60, 4 * 10 + 2 * 3)
    assert_total(result, FRAMES)


def test_checkpoints_serve_a_run_with_less_memory(store, out):
    class Hungry(SumJob):
        def memory(self, parts, setting):
            return gpuflow.runtime.Memory({"total": len(parts) << 30})

    fail(Hungry(store, fail_at=(0, 6), band_rows=1), out, memory_limit="10GiB")
    result = run(Hungry(store, band_rows=1), out, memory_limit="4GiB")

    assert (result.tasks, result.units_reused) == (6, 36)
    assert_total(result, FRAMES)


def test_work_divided_differently_is_not_mixed_in(store, out):
    fail(SumJob(store, fail_at=(0, 6)), out)
    result = run(SumJob(store, step_frames=8), out)
    assert result.units_reused == 0
    assert_total(result, FRAMES)


def test_a_short_job_writes_no_checkpoint(store, out, monkeypatch, threaded_cluster):
    monkeypatch.setattr(Ledger, "save", lambda *_: pytest.fail("a checkpoint was written"))
    with threaded_cluster(2) as client:
        assert_total(run(SumJob(store), out, client=client), FRAMES)


def test_a_damaged_checkpoint_is_redone(store, out):
    fail(SumJob(store, fail_at=(0, 6)), out)
    flip_a_bit(*out.glob("_progress/*/*.npz"))
    result = run(SumJob(store), out)
    assert result.units_reused == 0
    assert_total(result, FRAMES)


def test_no_damage_to_a_checkpoint_gives_wrong_data(tmp_path):
    ledger = Ledger(f"memory://{tmp_path.name}/stage")
    ledger.open()
    arrays = [{"a": np.arange(3), "b": np.ones(2)}, {"a": np.arange(2), "b": np.ones(1)}]
    ledger.save(Partial(range(2), range(4), arrays, stamp=1))
    (record,) = ledger.records()
    system, path = filesystem(f"{ledger.folder}/{record.name}")
    content = system.cat_file(path)

    refused = 0
    for at in range(len(content)):
        system.pipe_file(path, content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :])
        if loaded := ledger.load(record, range(2)):
            np.testing.assert_equal(loaded.arrays, arrays)
        refused += loaded is None
    assert 0 < refused < len(content)  # Time stamps in the archive do not matter.


@pytest.mark.parametrize("layout", [{}, {"tile": (3, 10)}], ids=["checkpoint", "stored tile"])
def test_a_change_to_input_already_used_is_refused(store, out, layout):
    fail(SumJob(store, fail_at=(1, 0) if layout else (0, 6), **layout), out)
    changed = rewrite_frame(store, 5)

    with pytest.raises(gpuflow.ResultConflictError, match=r"has changed .* --overwrite"):
        run(SumJob(store, **layout), out)
    assert_total(run(SumJob(store, **layout), out, overwrite=True), changed)


def test_a_change_during_the_run_is_caught(store, out):
    class Meddling(SumJob):
        def write(self, *arguments):
            rewrite_frame(store, 0)
            super().write(*arguments)

    with pytest.raises(gpuflow.ResultConflictError, match="has changed"):
        run(Meddling(store), out)
    with pytest.raises(gpuflow.InputError, match="unfinished"):
        gpuflow.open_result(out)


@pytest.mark.parametrize(
    "harm", [flip_a_bit, lambda chunk: chunk.unlink()], ids=["damaged", "lost"]
)
def test_a_bad_chunk_is_named_and_the_run_resumes_once_it_is_restored(store, out, harm):
    chunk = store / "frames/c/7/0/0"
    content = chunk.read_bytes()
    harm(chunk)
    with pytest.raises(gpuflow.DamagedDataError, match="c/7/0/0"):
        run(SumJob(store), out)

    chunk.write_bytes(content)
    result = run(SumJob(store), out)

    assert result.units_reused == 7
    assert_total(result, FRAMES)


def test_a_chunk_missing_from_a_foreign_store_is_a_recorded_warning(tmp_path, out):
    frames = FRAMES.copy()
    frames[8:12] = 0  # Zarr does not store such a chunk.
    with pytest.warns(gpuflow.GpuflowWarning, match="lacks chunks.*c/2/0/0"):
        result = run(SumJob(write_zarr(tmp_path / "in.zarr", frames, (4, 6, 10))), out)
    assert_total(result, frames)
    assert len(result.warnings) == 1


def test_a_finished_result_is_left_alone_or_refused(store, out, tmp_path):
    gpuflow.pixel_histogram(store, out, **BINS)
    before = files_under(out)

    assert_histogram(gpuflow.pixel_histogram(store, out, **BINS), FRAMES, **BINS)
    assert gpuflow.pixel_histogram(store, out, dry_run=True, **BINS).n_tasks == 0
    with pytest.raises(gpuflow.ResultConflictError, match=r"parameters \(n_bins 5, not 6\)"):
        gpuflow.pixel_histogram(store, out, **{**BINS, "n_bins": 6})
    with pytest.raises(gpuflow.ResultConflictError, match="the histogram workflow"):
        gpuflow.ingest(store, out)
    rewrite_frame(store, 39)
    with pytest.raises(gpuflow.ResultConflictError, match="has changed"):
        gpuflow.pixel_histogram(store, out, **BINS)

    assert files_under(out) == before


def test_overwrite_keeps_the_old_result_until_the_new_one_is_complete(store, out, tmp_path):
    gpuflow.pixel_histogram(store, out, **BINS)
    before = files_under(out)

    fail(SumJob(store, fail_at=(0, 6)), out, overwrite=True)
    assert files_under(out) == before

    result = run(SumJob(store), out)
    assert (result.units_reused, list(result.data_vars)) == (6, ["total"])
    assert_total(result, FRAMES)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.zarr", "out.zarr"]


def test_overwrite_starts_afresh(store, out):
    fail(SumJob(store, fail_at=(0, 6)), out)
    assert run(SumJob(store), out, overwrite=True).units_reused == 0


@pytest.mark.parametrize("target", ["notes", "notes/a.txt", "foreign.zarr", "in.zarr", "."])
def test_overwrite_never_replaces_the_input_or_what_is_not_ours(store, tmp_path, target):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("keep")
    write_zarr(tmp_path / "foreign.zarr", FRAMES, FRAMES.shape)
    before = files_under(tmp_path)

    with pytest.raises(gpuflow.GpuflowError, match="choose another output"):
        run(SumJob(store), tmp_path / target, overwrite=True)
    assert files_under(tmp_path) == before


def test_two_runs_cannot_write_one_output(store, out):
    with (
        claimed(out, on_loss=print),
        pytest.raises(gpuflow.ResultConflictError, match="Another run is writing"),
    ):
        run(SumJob(store), out)
    assert_total(run(SumJob(store), out), FRAMES)


def test_a_newer_format_is_neither_read_nor_replaced(store, out):
    run(SumJob(store), out)
    metadata = json.loads((out / "zarr.json").read_text())
    metadata["attributes"]["format_version"] = 2
    (out / "zarr.json").write_text(json.dumps(metadata))

    with pytest.raises(gpuflow.InputError, match="upgrade gpuflow"):
        gpuflow.open_result(out)
    with pytest.raises(gpuflow.InputError, match="upgrade gpuflow"):
        run(SumJob(store), out, overwrite=True)


def test_a_result_at_a_url_resumes_and_is_replaced(store, tmp_path):
    out = f"memory://{tmp_path.name}/out.zarr"
    fail(SumJob(store, fail_at=(0, 6)), out)
    assert run(SumJob(store), out).units_reused == 6
    assert_histogram(gpuflow.pixel_histogram(store, out, overwrite=True, **BINS), FRAMES, **BINS)


@pytest.mark.parametrize("name", ["notes.txt", "inner.zarr"])
def test_overwrite_spares_what_the_user_keeps_inside_a_result(store, out, name):
    run(SumJob(store), out)
    if name == "notes.txt":
        (out / name).write_text("keep")
    else:
        run(SumJob(store), out / name)
    before = files_under(out.parent)

    with pytest.raises(gpuflow.ResultConflictError, match=f"holds {name}"):
        run(SumJob(store), out, overwrite=True)
    assert files_under(out.parent) == before


def test_an_array_of_an_opened_result_protects_its_store(store):
    with pytest.raises(gpuflow.InputError, match="holds the input"):
        run(SumJob(gpuflow.open_result(store).frames[::2]), store, overwrite=True)


def test_an_opened_result_never_reads_a_lost_chunk_as_zeros(store, tmp_path):
    opened = gpuflow.open_result(store)
    store.rename(tmp_path / "moved.zarr")
    with pytest.raises(gpuflow.DamagedDataError, match="no longer has chunk frames/c/"):
        opened.frames.compute(scheduler="sync")

    successor = gpuflow.ingest(FRAMES + 1, store, chunks=4)
    assert successor.frames.data.name != opened.frames.data.name


def test_a_successor_that_has_lost_a_chunk_is_repaired_before_it_replaces(store, out, tmp_path):
    gpuflow.pixel_histogram(store, out, **BINS)
    fail(SumJob(store, fail_at=(1, 0), tile=(3, 10)), out, overwrite=True)
    (tmp_path / "out.zarr.replacement/total/c/0/0").unlink()
    assert_total(run(SumJob(store, tile=(3, 10)), out), FRAMES)


def test_a_whole_reduction_that_was_not_stored_is_kept(store, out, threaded_cluster):
    class Unlucky(SumJob):
        def write(self, *arguments):
            raise OSError("the disk hiccupped")

    with threaded_cluster(2) as client:
        for name, options in {"alone": {}, "shared": {"client": client}}.items():
            fail(Unlucky(store), out / name, **options)
            result = run(SumJob(store), out / name)
            assert result.units_reused == 10
            assert_total(result, FRAMES)


def test_a_dry_run_computes_nothing_of_a_dask_array(out):
    frames = dask.array.from_array(FRAMES, chunks=(4, 6, 10))
    frames = frames.map_blocks(lambda block: 1 / 0, meta=FRAMES[:0])
    assert run(SumJob(frames), out, dry_run=True).n_units == 10


def test_an_output_that_zarr_would_misread_is_refused(store, tmp_path):
    with pytest.raises(gpuflow.InputError, match="without ::"):
        run(SumJob(store), tmp_path / "a::b.zarr")
