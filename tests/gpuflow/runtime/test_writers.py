"""A map's output is stored on threads, behind its kernel."""

import threading
import time

import numpy as np
import pytest
import zarr

import gpuflow
from gpuflow.runtime import FrameMap, Memory, Output, ResultStore, run
from gpuflow.runtime.execution.writers import WriteBehind
from gpuflow.runtime.planning.plan import make_plan
from gpuflow.runtime.planning.resources import Resources
from gpukernels.device.host_buffers import HostBuffers
from tests.gpuflow.helpers import files_under, random_frames

FRAMES = random_frames((16, 6, 10)) + 1


class Double(FrameMap):
    name = "double"
    uses_gpu = False

    def __init__(self):
        super().__init__(gpuflow.open_frames(FRAMES), step_frames=1)

    def parameters(self):
        return {}

    def outputs(self):
        return [Output("twice", ("frame", "row", "col"), FRAMES.shape, "uint16", (1, 6, 10))]

    def memory(self, parts, setting):
        return Memory()

    def mapper(self, parts, context):
        reused = np.empty((1, 6, 10), "uint16")
        return lambda steps, frames: context.result.write(
            "twice", self.region(parts, steps), np.multiply(frames, 2, out=reused)
        )


@pytest.fixture
def storage(monkeypatch):
    """Slow storage, which notes who wrote and refuses the frames in ``full``."""
    write, state = ResultStore.write, {"threads": set(), "full": set()}

    def slowly(self, name, region, values):
        state["threads"].add(threading.current_thread().name.partition("_")[0])
        time.sleep(0.02)
        if region[0].start in state["full"]:
            raise OSError("the disk is full")
        write(self, name, region, values)

    monkeypatch.setattr(ResultStore, "write", slowly)
    monkeypatch.setattr("gpuflow.runtime.planning.resources.default_threads", lambda: 3)
    return state


def test_a_mapper_may_reuse_its_buffer(tmp_path, storage):
    np.testing.assert_array_equal(run(Double(), tmp_path / "out").twice, 2 * FRAMES)
    assert storage["threads"] == {"gpuflow-write"}


@pytest.mark.parametrize(("frame", "every"), [(5, 0), (5, 60), (15, 60)])
def test_a_failed_write_is_never_counted_as_done(tmp_path, storage, frame, every):
    storage["full"].add(frame)
    with pytest.raises(OSError, match="disk is full"):
        run(Double(), tmp_path / "out", checkpoint_every=every)
    storage["full"].clear()
    result = run(Double(), tmp_path / "out")
    np.testing.assert_array_equal(result.twice, 2 * FRAMES)
    assert result.units_reused == (0 if every else frame)


def test_writes_to_one_place_keep_their_order_and_can_be_read(tmp_path, monkeypatch):
    store, write = ResultStore(tmp_path / "out"), ResultStore.write
    store.create({})
    store.add([Output("a", ("x",), (2,), "int64", (1,))])

    def the_first_is_slow(self, name, region, values):
        time.sleep(0.2 if values[0] == 1 else 0)
        write(self, name, region, values)

    monkeypatch.setattr(ResultStore, "write", the_first_is_slow)
    with WriteBehind(store, writers=3, largest=8, buffers=HostBuffers()) as result:
        for place, value in ((0, 1), (0, 2), (1, 1)):
            result.write("a", (slice(place, place + 1),), np.array([value]))
        assert result.read("a").tolist() == [2, 1]


@pytest.mark.parametrize(
    ("threads", "spare_bytes", "writers"),
    [(1, 10**6, 0), (3, 10**6, 3), (64, 10**6, 64), (3, 1000, 2), (3, 100, 0)],
)
def test_writers_take_only_the_memory_that_is_spare(threads, spare_bytes, writers):
    job = Double()
    job.source.parallel = False  # so that no memory goes to reading ahead
    resources = Resources("cpu", ["CPU"], threads, int(((400 << 20) + spare_bytes) / 0.8))
    plan = make_plan(job, resources, ())
    assert plan.bundles[0].setting.writers == writers
    writing = sum(size for purpose, size in plan.host_memory.items() if "chunks" in purpose)
    assert writing == (3 * writers + 1 if writers else 0) * FRAMES[0].nbytes


def test_only_a_single_chunk_that_is_handed_over_is_not_copied(tmp_path, monkeypatch):
    store, values, shared = ResultStore(tmp_path / "out"), np.arange(2), []
    store.create({})
    store.add([Output("a", ("x",), (2,), "int64", (1,))])
    monkeypatch.setattr(
        ResultStore, "write", lambda *a: shared.append(np.shares_memory(a[3], values))
    )
    with WriteBehind(store, writers=1, largest=8, buffers=HostBuffers()) as result:
        result.write("a", (slice(0, 1),), values[:1])
        result.write("a", (slice(0, 1),), values[:1], copy=False)
        result.write("a", (slice(0, 2),), values, copy=False)
    assert shared == [False, True, False, False]


def test_the_chunks_of_one_write_go_to_all_threads(tmp_path, monkeypatch):
    store, write = ResultStore(tmp_path / "out"), ResultStore.write
    store.create({})
    store.add([Output("a", ("x",), (6,), "int64", (1,))])
    all_six = threading.Barrier(6, timeout=60)
    monkeypatch.setattr(ResultStore, "write", lambda *given: (all_six.wait(), write(*given)))
    with WriteBehind(store, writers=6, largest=8, buffers=HostBuffers()) as result:
        result.write("a", (), np.arange(6))
        assert result.read("a").tolist() == list(range(6))


@pytest.mark.parametrize("writers", [0, 2])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float32", "uint64", "complex128"])
def test_the_files_are_those_that_zarr_would_write(tmp_path, dtype, writers):
    values = random_frames((7, 50, 33), dtype)
    writes = [
        ("a", np.s_[:4,], values[:4]),
        ("a", np.s_[4:7, 0:40], np.asfortranarray(values[4:, :40])),
        ("a", np.s_[4:, 40:99, :], values[4:, 40:].astype(values.dtype.newbyteorder())),
        ("a", np.s_[1:2, 3:9], values[:1, :6]),  # part of a chunk
        ("a", np.s_[2:4,], 1),  # broadcast
        ("a", np.s_[0:2,], np.zeros((2, 50, 33), "int8")),
        ("scalar", (), values[0, 0, 0]),
    ]
    outputs = [
        Output("a", ("z", "y", "x"), values.shape, dtype, (2, 20, 33)),
        Output("scalar", (), (), dtype, ()),
    ]
    ours, theirs = ResultStore(tmp_path / "ours"), ResultStore(tmp_path / "theirs")
    for store in (ours, theirs):
        store.create({})
        store.add(outputs)
    with WriteBehind(ours, writers, 10**6, HostBuffers()) as result:
        for name, region, given in writes:
            result.write(name, region, given)
            array = zarr.open_array(tmp_path / "theirs" / name)
            array.with_config({"write_empty_chunks": True})[region] = given
        result.flush()

    def contents(folder):
        return {path.relative_to(folder): file[0] for path, file in files_under(folder).items()}

    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")
