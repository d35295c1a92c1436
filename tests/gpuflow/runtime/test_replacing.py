"""What becomes of a folder, and of results that are open, when a run replaces it."""

import json
import os
import shutil
import stat
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import gpuflow
from gpuflow.runtime import run
from gpuflow.runtime.resume import replacing
from tests.gpuflow.helpers import files_under, random_frames, write_zarr
from tests.gpuflow.sum_job import SumJob, assert_total

FRAMES = random_frames((12, 4, 5)) + 1


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pedestal(frames=FRAMES, out="out", **options):
    return gpuflow.measure_pedestal(frames, out, quiet=True, **options)


def fail(**options):
    with pytest.raises(OSError, match="hiccupped"):
        run(SumJob(FRAMES, fail_at=(0, 6)), "out", **options)


@pytest.mark.parametrize("out", ["out", "memory://replaced/out"])
@pytest.mark.parametrize(
    "keep",
    [lambda r: r.pedestal, lambda r: r.pedestal.data[1:] * 2, lambda r: r.noise.isel(row=0)],
    ids=["variable", "dask", "selection"],
)
def test_an_array_that_was_kept_never_reads_the_successor(keep, out):
    result = pedestal(out=out, overwrite=True)
    kept, loaded = keep(result), result.pedestal.compute()
    pedestal(out=out)
    np.asarray(kept)  # A rerun that reuses the result replaces nothing.
    pedestal(FRAMES + 9, out, overwrite=True)
    with pytest.raises(gpuflow.ResultConflictError, match="has been replaced"):
        np.asarray(kept)
    np.testing.assert_allclose(loaded, FRAMES.mean(axis=0), rtol=1e-6)


def test_an_open_result_outlives_a_repair_and_a_note_in_its_attributes():
    result = pedestal()
    Path("out/pedestal/c/0/0").unlink()
    pedestal()
    zarr.open_group("out").attrs["sample"] = "Fe-55"
    np.testing.assert_allclose(result.pedestal, FRAMES.mean(axis=0), rtol=1e-6)


@pytest.mark.parametrize(
    "earlier", [pedestal, fail, Path("out").mkdir], ids=["done", "half", "new"]
)
def test_the_folder_keeps_its_permissions_and_group_throughout(earlier):
    earlier()
    group = 4242 if os.getuid() == 0 else max(os.getgroups())
    os.chown("out", -1, group)
    Path("out").chmod(0o2750)

    fail(overwrite=True)
    for folder in Path().glob("out*"):
        assert (stat.S_IMODE(folder.stat().st_mode), folder.stat().st_gid) == (0o2750, group)
    assert_total(run(SumJob(FRAMES), "out"), FRAMES)

    assert stat.S_IMODE(Path("out").stat().st_mode) == 0o2750
    assert {path.stat().st_gid for path in (Path("out"), *Path("out").rglob("*"))} == {group}


def test_arrays_that_the_user_added_stay():
    doubled = (pedestal().pedestal * 2).compute().assign_attrs(creator="gpuflow")
    zarr.create_array("out/doubled", data=doubled.values, attributes=doubled.attrs,
                      dimension_names=doubled.dims)  # fmt: skip
    zarr.create_array("out/empty", shape=(4,), dtype="u1", dimension_names=["row"])
    zarr.create_array("out/unnamed", data=np.arange(3))
    theirs = {name: files_under(f"out/{name}") for name in ("doubled", "empty", "unnamed")}

    result = pedestal(FRAMES + 1, overwrite=True)
    np.testing.assert_array_equal(result.doubled, doubled)
    np.testing.assert_array_equal(result.empty, 0)
    # They no longer fit the axes, and must not keep the result from opening.
    pedestal(FRAMES[:, :2], overwrite=True)
    assert "doubled" not in xr.open_zarr("out")
    assert {name: files_under(f"out/{name}") for name in theirs} == theirs


def test_an_array_of_the_users_is_not_replaced_by_one_of_its_name():
    pedestal()
    zarr.create_array("out/frames", data=np.arange(3))
    before = files_under("out")
    with pytest.raises(gpuflow.ResultConflictError, match="your own frames"):
        gpuflow.ingest(FRAMES, "out", overwrite=True)
    assert files_under("out") == before
    Path("out/frames").rename("out/mine")
    np.testing.assert_array_equal(gpuflow.ingest(FRAMES, "out").frames, FRAMES)


@pytest.mark.parametrize(
    "make",
    [
        Path.mkdir,
        lambda path: path.write_text("mine"),
        lambda path: write_zarr(path, FRAMES, FRAMES.shape),
        lambda path: run(SumJob(FRAMES), path),
        lambda path: pedestal(out=path),
    ],
    ids=["empty", "file", "zarr", "same work", "other result"],
)
def test_a_strangers_replacement_folder_is_left_alone(make):
    make(theirs := Path("out.replacement"))
    before = files_under(".")
    pedestal()
    fail(overwrite=True)
    assert run(SumJob(FRAMES), "out").units_reused == 6
    pedestal(overwrite=True)
    assert sorted(path.name for path in Path().iterdir()) == ["out", theirs.name]
    assert files_under(".").items() >= before.items()


def test_a_successor_that_the_release_left_is_resumed():
    pedestal()
    fail(overwrite=True)
    root = json.loads((file := Path("out.replacement/zarr.json")).read_text())
    for name in ("replaces", "arrays", "input_samples"):
        del root["attributes"][name]
    file.write_text(json.dumps(root))
    assert run(SumJob(FRAMES), "out").units_reused == 6
    assert [path.name for path in Path().iterdir()] == ["out"]


@pytest.mark.parametrize("out", ["out", "memory://interrupted/out"])
def test_a_replacement_may_be_interrupted_at_every_step(monkeypatch, out):
    class PowerCutError(BaseException):
        pass

    def cut_after(n_steps, patch):
        steps = count()
        for name in ("_delete", "write_root"):

            def step(*arguments, real=getattr(replacing, name)):  # noqa: B008
                if next(steps) == n_steps:
                    raise PowerCutError
                real(*arguments)

            patch.setattr(replacing, name, step)

    for n_steps in count():
        gpuflow.ingest(FRAMES, out, overwrite=True, quiet=True)
        with monkeypatch.context() as patch, suppress(PowerCutError):
            cut_after(n_steps, patch)
            pedestal(out=out, overwrite=True)
            break
        with suppress(gpuflow.InputError):  # It may be unfinished, but never a mixture.
            found = gpuflow.open_result(out, verify=True)
            assert ("frames" in found) != ("pedestal" in found)
        result = pedestal(out=out)
        np.testing.assert_allclose(result.pedestal, FRAMES.mean(axis=0), rtol=1e-6)
        assert "frames" not in result
    assert n_steps > 8


def test_a_group_that_could_write_the_arrays_still_can():
    pedestal()
    Path("out").chmod(0o770)
    pedestal(overwrite=True)
    assert all(path.stat().st_mode & 0o060 == 0o060 for path in Path("out/pedestal").rglob("*"))


def test_copies_that_the_user_made_in_a_released_result_stay():
    mine = pedestal().pedestal.compute().drop_encoding().to_dataset(name="mine")
    root = json.loads(Path("out/zarr.json").read_text())
    del root["attributes"]["arrays"]
    Path("out/zarr.json").write_text(json.dumps(root))
    mine.assign_attrs(root["attributes"]).drop_vars(["row", "col"]).to_zarr("out", mode="a")
    shutil.copytree("out/pedestal", "out/monday")
    assert {"mine", "monday"} <= set(pedestal(FRAMES + 1, overwrite=True))
