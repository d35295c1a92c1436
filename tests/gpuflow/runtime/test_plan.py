import re

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.codecs import BloscCodec

import gpuflow
from gpuflow.jobs.detector.counting import HistogramJob
from gpuflow.jobs.detector.selection import select
from gpuflow.runtime.planning.plan import make_plan
from gpuflow.runtime.planning.resources import Resources
from gpuflow.runtime.resume.ledger import Record
from gpuflow.runtime.resume.partials import Partial, merge, reduce_as_tree
from gpukernels.histogram import Axis
from tests.gpuflow.helpers import assert_histogram, random_frames
from tests.gpuflow.sum_job import SumJob

GIB = 2**30


def job_on_empty_store(folder, n_frames=2000, chunks=(50, 400, 400)):
    zarr.create_array(folder / "in.zarr", shape=(n_frames, 400, 400), dtype="u2", chunks=chunks)
    source = gpuflow.open_frames(folder / "in.zarr")
    return HistogramJob(select(source), Axis(1000, 0, 1000), np.dtype("uint32"))


def cpus(workers, memory=64 * GIB):
    return Resources("cpu", ["CPU"] * workers, threads=2, host_memory=memory)


def test_time_is_split_and_each_chunk_read_once(tmp_path):
    plan = make_plan(job_on_empty_store(tmp_path), cpus(4), [])
    assert (plan.n_tasks, plan.n_merges, plan.bytes_read) == (4, 3, 2000 * 400 * 400 * 2)
    assert plan.host_memory["counts"] == 400 * 400 * (1000 * 4 + 3 * 8)


def test_a_store_chunked_in_space_is_tiled_and_needs_no_merge(tmp_path):
    plan = make_plan(job_on_empty_store(tmp_path, chunks=(1024, 16, 400)), cpus(4), [])
    assert (plan.n_tasks, plan.n_merges, plan.bytes_read) == (25, 0, 2000 * 400 * 400 * 2)


def test_chunks_are_read_twice_only_when_the_counts_cannot_fit(tmp_path):
    job = job_on_empty_store(tmp_path)
    roomy, tight, tiny = (make_plan(job, cpus(2, int(n * GIB)), []) for n in (8, 3.2, 2))

    assert tight.bytes_read == roomy.bytes_read
    assert tight.host_memory["two batches of frames"] < roomy.host_memory["two batches of frames"]
    assert tiny.bytes_read == 2 * roomy.bytes_read
    assert sum(tiny.host_memory.values()) <= 0.8 * 2 * GIB
    assert roomy.n_units == tight.n_units == tiny.n_units


def test_a_small_gpu_gets_fewer_pixels(tmp_path):
    gpu = Resources("gpu", ["card"], threads=2, host_memory=64 * GIB, gpu_memory=GIB // 2)
    plan = make_plan(job_on_empty_store(tmp_path), gpu, [])
    assert len(plan.bundles) == 2
    assert 0 < sum(plan.gpu_memory.values()) <= 0.9 * gpu.gpu_memory


def test_a_gpu_that_decodes_gets_long_tasks_and_chunks_enough_for_its_kernels(tmp_path):
    shape, chunks = (2_000_000, 400, 400), (50, 400, 400)
    zarr.create_array(
        tmp_path / "lz4",
        shape=shape,
        dtype="u2",
        chunks=chunks,
        compressors=BloscCodec(cname="lz4"),
    )
    job = HistogramJob(select(tmp_path / "lz4"), Axis(1000, 0, 1000), np.dtype("uint32"))
    gpu = Resources("gpu", ["card"], threads=16, host_memory=128 * GIB, gpu_memory=78 * GIB)
    (bundle,) = make_plan(job, gpu, []).bundles
    setting = bundle.setting
    assert (setting.decodes_on_gpu, setting.batch_steps, setting.readers) == (True, 16, 3)
    assert (setting.writers, len(bundle.leaves)) == (16, 1)
    assert make_plan(job_on_empty_store(tmp_path, shape[0]), gpu, []).n_tasks == 16


def test_a_100_tb_store_plans_to_a_modest_graph(tmp_path):
    plan = make_plan(job_on_empty_store(tmp_path, n_frames=312_500_000), cpus(8), [])
    assert plan.bytes_read == 10**14
    assert 100 * 8 < plan.n_tasks < 5000


def test_a_refusal_itemises_and_names_a_limit_that_works(tmp_path):
    frames, bins = random_frames(), {"n_bins": 20, "xmin": 0, "xmax": 20}
    with pytest.raises(gpuflow.PlanError, match=r"counts .*Python and libraries") as refusal:
        gpuflow.pixel_histogram(frames, tmp_path / "out.zarr", memory_limit="100MB", **bins)
    assert not list(tmp_path.iterdir())

    limit = re.search(r"--memory-limit (\w+)", str(refusal.value))[1]
    result = gpuflow.pixel_histogram(frames, tmp_path / "out.zarr", memory_limit=limit, **bins)
    assert_histogram(result, frames, **bins)


def ranges(limit):
    ends = st.lists(st.integers(0, limit), min_size=2, max_size=2, unique=True)
    return ends.map(lambda pair: range(*sorted(pair)))


@given(
    checkpoints=st.lists(st.tuples(ranges(6), ranges(10)), max_size=5),
    stored=st.none() | ranges(6),
    workers=st.integers(1, 5),
)
def test_whatever_was_left_each_unit_is_planned_exactly_once(checkpoints, stored, workers):
    job = SumJob(random_frames((10, 6, 2)), step_frames=1, band_rows=1)
    records = [Record(parts, steps, 0) for parts, steps in checkpoints]
    times = np.zeros((6, 10), int)
    if stored:
        records.append(Record(stored, range(10), 0, stored=True))
        times[stored.start : stored.stop] += 1
    records.sort(key=lambda record: (record.steps.start, -record.steps.stop))

    for bundle in make_plan(job, cpus(workers), records).bundles:
        for steps in bundle.leaves:
            times[np.ix_(bundle.parts, steps)] += 1
        for steps in bundle.saved:
            assert any(r.steps == steps and r.covers(bundle.parts) for r in records)

    assert (times == 1).all()


@given(n_leaves=st.integers(1, 200), fan_in=st.sampled_from([2, 3, 8]))
def test_the_tree_keeps_the_order_and_is_shallow(n_leaves, fan_in):
    def combine(*nodes):
        assert 2 <= len(nodes) <= fan_in
        return [leaf for leaves, _ in nodes for leaf in leaves], 1 + max(n for _, n in nodes)

    leaves, levels = reduce_as_tree(range(n_leaves), lambda n: ([n], 0), combine, fan_in)

    assert leaves == list(range(n_leaves))
    assert fan_in ** (levels - 1) < n_leaves <= fan_in**levels


@pytest.mark.parametrize("later", [range(2, 5), range(4, 5)], ids=["overlap", "gap"])
def test_a_merge_refuses_to_repeat_or_lose_steps(later):
    partials = [Partial(range(1), steps, [{"total": np.ones(1)}], 0) for steps in (range(3), later)]
    with pytest.raises(RuntimeError, match="do not adjoin"):
        merge(SumJob(random_frames()), partials)
