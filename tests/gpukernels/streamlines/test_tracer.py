"""Back ends, tiles, batches and threads change no bit; and what `trace` refuses."""

import re

import numpy as np
import pytest

from gpukernels.device import GpuMemoryError
from gpukernels.streamlines import (
    FlowField,
    LazyField,
    LineStatus,
    Tracer,
    TraceSettings,
    cuda,
    grid_seeds,
    layout,
    trace,
)
from tests.gpukernels.streamlines.reference import assert_same, hills

DEM = hills((15, 21), holes=True)
OPTIONS = [
    {},
    {"direction": "up", "jitter": 0.7, "step": 0.37},
    {"max_length": 9.1, "stop_mask": DEM < 0, "jitter": 0.1, "rng_seed": 5},
]
each_option = pytest.mark.parametrize("options", OPTIONS, ids=["plain", "up", "limits"])


@pytest.fixture(scope="module")
def field():
    return FlowField.from_dem(
        np.where(DEM < 3, np.rint(DEM), DEM), np.linspace((1.5, 1), (1, 1.1), 15)
    )


@each_option
def test_the_gpu_gives_the_cpus_bits_over_many_batches_and_launches(
    gpu, field, options, monkeypatch
):
    monkeypatch.setattr(cuda, "TURNS_PER_LAUNCH", 7)
    monkeypatch.setattr(cuda, "MOST_SEEDS_PER_BATCH", 130)
    monkeypatch.setattr(cuda, "_BLOCK", 32)
    monkeypatch.setattr(cuda, "_BLOCKS_PER_MULTIPROCESSOR", 1)
    ended = []
    on_gpu = trace(field, n_paths=30, progress=ended.append, device=gpu, **options)
    assert_same(on_gpu, trace(field, n_paths=30, device="cpu", **options))
    assert sum(ended) == len(on_gpu)
    assert len(ended) > 3


@each_option
def test_tiles_change_no_bit(device, field, options):
    whole = trace(field, n_paths=10, device="cpu", **options)
    for tile_size in (2, 5, 9, 16) if device == "cpu" else (9,):
        ended = []
        extra = {"tile_size": tile_size, "progress": ended.append, "device": device}
        assert_same(trace(field, n_paths=10, **extra, **options), whole)
        assert sum(ended) == len(whole)


def test_thinned_lines_are_the_same_on_any_device_and_in_tiles(device, field, monkeypatch):
    monkeypatch.setattr(cuda, "TURNS_PER_LAUNCH", 7)
    sums = []
    for how in ({"device": "cpu"}, {"device": device, "tile_size": 12}):
        with Tracer(field, TraceSettings(max_length=0.3, thin=True), **how) as tracer:
            lines = tracer.trace(grid_seeds(field.inside))
            sums.append(tracer.sums().copy())
    np.testing.assert_array_equal(*sums)
    assert lines.steps.max() > 8


def test_a_tile_is_cut_down_to_what_its_lines_can_reach():
    dem, read = hills((200, 300)), []
    lazy = LazyField(dem.shape, (1, 2), lambda *cut: read.append(dem[cut]) or dem[cut])
    with Tracer(lazy, TraceSettings(max_length=10), sums=False, tile_size=256) as tracer:
        line = tracer.trace([(100, 100)])
    halo = 1 + layout.HALO + layout.REACH
    assert [block.shape for block in read] == [(2 * (5 + halo) + 1, 2 * (10 + halo) + 1)]
    expected = trace(FlowField.from_dem(dem, (1, 2), fill=False), [(100, 100)], max_length=10)
    np.testing.assert_array_equal(line.end, expected.end)


def test_threads_and_batches_change_no_bit(field):
    seeds = grid_seeds(field.inside, 4)
    whole = trace(field, seeds, jitter=0.5, threads=1)
    assert_same(trace(field, seeds, jitter=0.5, threads=3), whole)
    with Tracer(field, TraceSettings(jitter=0.5), threads=2) as tracer:
        for start in range(0, len(seeds), 1001):
            lines = tracer.trace(seeds[start : start + 1001], start)
            np.testing.assert_array_equal(lines.end, whole.end[start : start + 1001])
            tracer.sums()
        np.testing.assert_array_equal(tracer.rasters(whole.area_per_seed)[0], whole.sca)
        counted = tracer.paths(seeds[7:9], [7, 8])
    assert np.diff(counted.offsets).tolist() == whole.steps[7:9].tolist()
    with pytest.raises(ValueError, match="closed"):
        tracer.trace(seeds)


@pytest.mark.parametrize("tile_size", [None, 12])
def test_cupy_in_gives_cupy_out(gpu, field, tile_size):
    import cupy

    seeds = np.random.default_rng(0).uniform(-1, 21, (60, 2)).astype(np.float32)
    lines = trace(field, cupy.asarray(seeds)[::2], tile_size=tile_size)
    expected = trace(field, seeds[::2], device="cpu")
    for name in ("length", "steps", "end", "status", "sca", "mean_length"):
        assert isinstance(getattr(lines, name), cupy.ndarray)
        np.testing.assert_array_equal(getattr(lines, name).get(), getattr(expected, name))
    with pytest.raises(TypeError, match="CuPy"):
        trace(field, cupy.asarray(seeds), device="cpu")


def test_batches_keep_to_their_share_of_device_memory(gpu, field, monkeypatch):
    import cupy

    sizes, run = [], cuda.CudaEngine._run

    def watched(self, lines, *rest):
        sizes.append(lines.nbytes)
        run(self, lines, *rest)

    monkeypatch.setattr(cuda.CudaEngine, "_run", watched)
    share = 20_000 / cupy.cuda.Device().mem_info[0]
    trace(field, max_length=1, gpu_memory_share=share, device=gpu)
    assert len(sizes) > 2
    assert max(sizes) < 20_000


@pytest.mark.cuda
@pytest.mark.emulator
def test_a_field_that_does_not_fit_names_the_remedy(monkeypatch):
    monkeypatch.setenv("GPU_EMULATOR_MEMORY", str(4 << 20))
    with pytest.raises(GpuMemoryError, match="tile_size"):
        trace(FlowField.from_vectors(np.ones((600, 600, 2))), [(1, 1)], max_length=1, device="gpu")


def test_progress_can_cancel(device, field):
    def cancel(count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trace(field, max_length=1, progress=cancel, threads=2, device=device)


@pytest.mark.parametrize("wrong", [0, 1, 500])
def test_wrong_step_counts_write_nothing_out_of_bounds(device, field, wrong):
    tracer = Tracer(field, TraceSettings(), device=device)
    with tracer, pytest.raises(ValueError, match="not those of these seeds"):
        tracer.paths([(5, 12)], [0], [wrong])


def test_the_cuda_source_shares_the_layout():
    source = cuda.MODULE.source
    words = re.findall(r"\w+", re.search(r"enum Word \{(.*?)\}", source, re.DOTALL)[1])
    assert [getattr(layout, word) for word in words] == list(range(layout.LINE_WORDS + 1))
    statuses = re.findall(r"[A-Z_]+", re.search(r"enum LineStatus \{(.*?)\}", source)[1])
    assert statuses == ["RUNNING", *(status.name for status in LineStatus)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"direction": "both"}, "one of down, up, not 'both'"),
        ({"step": 0.6}, "0.001 to 0.5"),
        ({"step": 0}, "0.001 to 0.5"),
        ({"max_length": -1}, "above 0"),
        ({"max_length": np.nan}, "above 0"),
        ({"jitter": -1}, "jitter"),
        ({"rng_seed": 1.5}, "whole number"),
        ({"n_paths": -1}, "n_paths"),
        ({"seeds": [1, 2]}, r"\(n, 2\)"),
        ({"seeds": [["a", "b"]]}, "real numbers"),
        ({"stop_mask": np.ones((2, 2))}, "raster's shape"),
        ({"tile_size": 1}, "tile_size"),
        ({"gpu_memory_share": 2}, "at most 1"),
        ({"area_per_seed": 0}, "above 0"),
    ],
)
def test_bad_options_are_refused(field, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        trace(field, **options)


@pytest.mark.parametrize(("limit", "words"), [(None, "give max_length"), (1e12, "counted")])
def test_a_field_of_vectors_needs_a_limit(limit, words):
    with pytest.raises(ValueError, match=words):
        trace(FlowField.from_vectors(np.ones((3, 3, 2))), max_length=limit)
