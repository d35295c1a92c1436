"""A map's output is stored on threads, behind its kernel."""

import threading
import time

import numpy as np
import pytest

import gpuflow
from gpuflow.runtime import FrameMap, Memory, Output, ResultStore, run
from gpuflow.runtime.plan import make_plan
from gpuflow.runtime.resources import Resources
from gpuflow.runtime.writers import WriteBehind
from tests.gpuflow.helpers import random_frames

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
    monkeypatch.setattr("gpuflow.runtime.resources.default_threads", lambda: 3)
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
    with WriteBehind(store, writers=3, largest=8) as result:
        for place, value in ((0, 1), (0, 2), (1, 1)):
            result.write("a", (slice(place, place + 1),), np.array([value]))
        assert result.read("a").tolist() == [2, 1]


@pytest.mark.parametrize(
    ("threads", "spare_bytes", "writers"),
    [(1, 10**6, 0), (3, 10**6, 3), (64, 10**6, 4), (3, 1000, 2), (3, 100, 0)],
)
def test_writers_take_only_the_memory_that_is_spare(threads, spare_bytes, writers):
    resources = Resources("cpu", ["CPU"], threads, int(((400 << 20) + spare_bytes) / 0.8))
    plan = make_plan(Double(), resources, ())
    assert plan.bundles[0].setting.writers == writers
    assert plan.host_memory.get("chunks being written", 0) == writers * 4 * FRAMES[0].nbytes
