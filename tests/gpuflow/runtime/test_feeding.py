"""The host keeps its threads busy, and pins what the plan says, once."""

import logging
import threading

import numpy as np
import pytest

import gpuflow
from gpuflow.io.readers.zarr_store import ZarrSource
from gpuflow.runtime import run
from gpukernels.device import Workspace
from gpukernels.histogram import PixelHistogram
from tests.gpuflow.helpers import (
    assert_histogram,
    brute_force,
    ingested,
    random_frames,
    wait_for,
    write_zarr,
)
from tests.gpuflow.runtime.test_writers import Double

FRAMES = random_frames((48, 12, 20), high=4)
BINS = {"n_bins": 4, "xmin": 0, "xmax": 4}


@pytest.fixture
def six_threads(monkeypatch):
    monkeypatch.setattr("gpuflow.runtime.planning.resources.default_threads", lambda: 6)
    monkeypatch.setattr("gpuflow.runtime.api.feed._MIN_READ_BYTES", 1)


@pytest.mark.usefixtures("six_threads")
@pytest.mark.parametrize("block_frames", [2, 4, 12])
def test_each_thread_has_a_chunk_in_flight_however_short_the_batch(
    tmp_path, monkeypatch, block_frames
):
    source, read = ingested(tmp_path / "in.zarr", FRAMES, 2), ZarrSource._read_stored
    all_six, arrivals = threading.Barrier(6, timeout=60), []

    def together(self, selection, out):
        if selection[0].start < 12 and threading.current_thread().name.startswith("gpuflow-decode"):
            arrivals.append(all_six.wait())
        read(self, selection, out)

    monkeypatch.setattr(ZarrSource, "_read_stored", together)
    options = {"block_frames": block_frames, "workers": 0}
    result = gpuflow.map_frames(source, tmp_path / "out", np.negative, **options)
    np.testing.assert_array_equal(result.result, -FRAMES)
    assert sorted(arrivals) == list(range(6))


@pytest.mark.usefixtures("six_threads")
def test_a_jobs_own_reader_is_called_in_order_and_one_at_a_time(tmp_path):
    calls, alone = [], threading.Lock()

    class Noting(Double):
        def reader(self, parts, context):
            read = super().reader(parts, context)

            def noting(steps):
                assert alone.acquire(blocking=False)
                calls.append(steps.start)
                batch = read(steps)
                alone.release()
                return batch

            return noting

    assert run(Noting(), tmp_path / "out", dry_run=True).bundles[0].setting.readers == 1
    result = run(Noting(), tmp_path / "out")
    np.testing.assert_array_equal(result.twice, 2 * Noting().source.fetch(()))
    assert calls == list(range(16))


JOBS = {
    "histogram": lambda source, out, **how: gpuflow.pixel_histogram(source, out, **BINS, **how),
    "map": lambda source, out, **how: gpuflow.map_frames(source, out, lambda f: f, **how),
    "warp": lambda *paths, **how: gpuflow.warp_stack(*paths, transforms=[np.eye(3)] * 48, **how),
    "label": gpuflow.label_regions,
}


@pytest.mark.cuda
@pytest.mark.emulator
@pytest.mark.parametrize("write", [ingested, write_zarr], ids=["blosc", "zstd"])
@pytest.mark.parametrize("job", JOBS)
def test_a_worker_pins_once_and_no_more_than_planned(
    tmp_path, threaded_cluster, traffic, job, write
):
    from gpu_emulator import memory, pinned_pool

    source = write(tmp_path / "in.zarr", FRAMES, (2, 12, 20))
    pinned_pool.clear()
    with threaded_cluster(1) as client:
        how = {"device": "gpu", "client": client, "quiet": True}
        plan = JOBS[job](source, tmp_path / "out", dry_run=True, **how)
        assert JOBS[job](source, tmp_path / "out", **how).tasks >= 8
        wait_for(lambda: not memory.pinned, seconds=20)

    planned = max(
        sum(size for purpose, size in bundle.memory.host.items() if "(pinned)" in purpose)
        for bundle in plan.bundles
    )
    assert 0 < traffic["pinned"] <= planned
    assert pinned_pool.bytes_held() == 0


@pytest.mark.cuda
@pytest.mark.emulator
@pytest.mark.parametrize(
    ("job", "name"), [("map", "result"), ("warp", "aligned"), ("label", "labels")]
)
def test_a_maps_output_comes_down_into_pinned_memory(tmp_path, monkeypatch, traffic, job, name):
    monkeypatch.setattr("gpuflow.jobs.frames.mapping._SMALL_CHUNK_BYTES", 1)  # as for large frames
    source = write_zarr(tmp_path / "in.zarr", FRAMES, (2, 12, 20))
    result = JOBS[job](source, tmp_path / "out", device="gpu", workers=0)
    assert traffic["to pinned host"] == result[name].nbytes


@pytest.mark.cuda
@pytest.mark.emulator
@pytest.mark.parametrize("pinnable", [0, 30_000])
@pytest.mark.parametrize("write", [ingested, write_zarr], ids=["blosc", "zstd"])
def test_a_job_goes_on_where_pinning_is_refused(tmp_path, monkeypatch, write, pinnable):
    monkeypatch.setenv("GPU_EMULATOR_PINNABLE", str(pinnable))
    monkeypatch.setattr("gpuflow.jobs.detector.selection.SelectionJob.steps_within", lambda *_: 20)
    source = write(tmp_path / "in.zarr", FRAMES, (2, 12, 20))
    with pytest.warns(gpuflow.GpuflowWarning, match="could not pin .* copies .* are slower"):
        result = JOBS["histogram"](source, tmp_path / "out", device="gpu", workers=0)
    assert_histogram(result, FRAMES, **BINS)


@pytest.mark.cuda
@pytest.mark.emulator
def test_a_kernel_goes_on_too_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setenv("GPU_EMULATOR_PINNABLE", "0")
    monkeypatch.setattr(Workspace, "_has_told_of_refusal", False)
    with PixelHistogram(12, 20, **BINS, batch_size=5, device="gpu") as histogram:
        histogram.register_input_buffer(FRAMES)
        histogram.fill_histogram(FRAMES[::-1].astype(">u2"))
        np.testing.assert_array_equal(histogram.values(), brute_force(FRAMES, **BINS)["counts"])
    (record,) = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert "could not pin" in record.getMessage()
