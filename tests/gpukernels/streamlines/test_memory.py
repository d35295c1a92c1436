"""What the kernels say that they need, against what they allocate."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

from gpukernels.drainage.board import MemoryBoard, MemoryShelf
from gpukernels.drainage.engine import engine_for
from gpukernels.drainage.tiling import Tiling
from gpukernels.streamlines import LazyField, Tracer, TraceSettings, trace
from gpukernels.streamlines.flats import CountAcrossFlats
from gpukernels.streamlines.lakes import MarkLakes
from gpukernels.streamlines.lines import RASTERS_BYTES_PER_CELL, rasters_from_sums
from gpukernels.streamlines.seeds import bytes_to_choose, choose
from gpukernels.streamlines.tracer import memory_needed
from tests.gpukernels.streamlines.reference import hills

DEM = hills((300, 400)).astype(np.float32)
FIELD = LazyField(DEM.shape, 1, lambda rows, cols: DEM[rows, cols])
SHORT = TraceSettings(max_length=2)
# Python's own objects are in no estimate.
OBJECTS = 16 << 10


@pytest.fixture(scope="module", autouse=True)
def _compiled():
    trace(FIELD.load(), [(1, 1)], device="cpu")


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] - OBJECTS
    finally:
        tracemalloc.stop()


def random_seeds(count):
    return np.random.default_rng(0).uniform(0, DEM.shape[::-1], (count, 2)) - 0.5


def test_the_passes_on_a_dem_that_is_all_flats():
    board, tiling = MemoryBoard(engine_for("cpu")), Tiling(DEM.shape, 400)
    terraces = np.repeat(np.arange(100, dtype=np.float32), 4) + np.zeros_like(DEM)
    source = MemoryShelf(board.engine, {"elevation": terraces})
    counting = CountAcrossFlats(tiling, source, True, {})
    for work in (counting, MarkLakes(tiling, source, board.run(counting), None)):
        board.run(work)  # for its imports
        assert 1 <= work.host_bytes() / peak_of(partial(board.run, work)) < 2


@pytest.mark.parametrize("count", [20_000, 20_001, 900_000], ids=["few", "shuffled", "most"])
def test_choosing(count):
    assert peak_of(lambda: choose(10**6, count, 1)) <= bytes_to_choose(10**6, count)


def test_making_rasters():
    sums, inside = np.ones((*DEM.shape, 2), np.uint64), np.ones(DEM.shape, bool)
    peak = peak_of(lambda: rasters_from_sums(sums, inside, np.ones(len(DEM)), 1))
    assert 1 <= RASTERS_BYTES_PER_CELL * DEM.size / peak < 1.5


@pytest.mark.parametrize("n_seeds", [100, 50_000])
@pytest.mark.parametrize("tile_size", [None, 280])
def test_tracing_on_the_cpu(tile_size, n_seeds):
    seeds, how = random_seeds(n_seeds), {"tile_size": tile_size, "threads": 1}

    def work():
        sums = (lambda row, col, sums: None) if tile_size else True
        with Tracer(FIELD, SHORT, sums=sums, device="cpu", **how) as tracer:
            tracer.trace(seeds)

    needed = memory_needed(DEM.shape, n_seeds, sums=True, backend="cpu", **how)
    assert 1 <= sum(needed.host.values()) / peak_of(work) < 2.5
    assert not needed.gpu


@pytest.mark.cuda
@pytest.mark.emulator
def test_tracing_on_the_gpu():
    from gpu_emulator import memory

    before, held = memory.bytes_used[0], []
    with Tracer(FIELD, SHORT, device="gpu") as tracer:
        tracer.trace(random_seeds(1000), progress=lambda _: held.append(memory.bytes_used[0]))
    needed = memory_needed(DEM.shape, 1000, sums=True, tile_size=None, backend="gpu", threads=1)
    assert 1 <= sum(needed.gpu.values()) / (max(held) - before) < 1.1
