"""CUDA gives the CPU's bits. The other files hold those against the textbook."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from gpukernels.device.arrays import is_device_array, to_host
from gpukernels.device.transfers import to_device
from gpukernels.drainage import drain, fill, flat_distances
from gpukernels.drainage.board import MemoryShelf
from gpukernels.drainage.codes import BEYOND, LEAVES
from gpukernels.drainage.cuda_jumping import jump_to_labels, lengths_downstream
from gpukernels.drainage.cuda_launches import JUMP
from gpukernels.drainage.engine import engine_for
from gpukernels.drainage.flats import FlatDistances, settle_rims
from gpukernels.drainage.ground import Ground
from gpukernels.drainage.method import Marked, Request, run_drainage
from gpukernels.drainage.tiling import Tiling
from tests.gpukernels.drainage import reference
from tests.gpukernels.drainage.reference import random_dem

pytestmark = pytest.mark.cuda

CPU = engine_for("cpu")
NOISE = np.random.default_rng(0).random((40, 44), np.float32)


def assert_same_bits(found, expected, name=""):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same_bits(found[key], expected[key], key)
    elif isinstance(expected, tuple):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_bits(ours, theirs, name)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(to_host(found), expected, name, strict=True)
        assert to_host(found).tobytes() == expected.tobytes(), f"{name} differs in NaN or zero"
    else:
        assert found == expected, name


def assert_drains_alike(dem, *arguments, tile_size=None, **options):
    expected = drain(dem, *arguments, **options, device="cpu")
    found = drain(dem, *arguments, **options, tile_size=tile_size, device="gpu")
    assert_same_bits(vars(found), vars(expected))
    return expected


def sides_by_row(n_rows):
    return np.column_stack([np.linspace(0.4, 1.7, n_rows), np.linspace(1.1, 1.2, n_rows)])


def maze(n_rows, n_cols):
    """One level corridor that winds from the top left to the only outlet."""
    dem = np.pad(np.ones((n_rows - 2, n_cols - 2), np.float32), 1, constant_values=2)
    dem[4:-2:8, :-3] = dem[8:-2:8, 3:] = 2
    dem[-1, n_cols // 2] = 1
    return dem


@pytest.mark.parametrize(("seed", "tile_size"), [(0, None), (1, None), (2, 17), (3, 15), (5, 20)])
def test_the_back_ends_agree(seed, tile_size, gpu):
    dem = random_dem(seed, (27, 30))
    # Heights of both signs, a sea level that some cells have, and voids of both kinds.
    dem = dem - np.rint(np.nanmedian(dem))
    options = {"channel_area": 6, "max_void": 3, "tile_size": tile_size}
    if seed > 1:
        options |= {"outlets": [(5, 6), (20, 18), (14, 25)]}
    if seed in (1, 2):
        options |= {"breach": 2}
    found = assert_drains_alike(dem, sides_by_row(27) if seed % 3 != 0 else 1, **options)
    assert found.fill.cells_raised
    assert found.order.max() > 1


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 2), (3, 3)], ids=str)
def test_the_smallest_dems(shape):
    assert_drains_alike(NOISE[: shape[0], : shape[1]], channel_area=2, breach=1, tile_size=5)


def test_a_dem_without_ground():
    assert_drains_alike(np.full((3, 4), np.nan))


def test_heights_at_the_ends_of_float32():
    heights = [np.inf, -np.inf, -np.nan, 3e38, -3e38, 1e-39, -1e-21, -0.0, 2e-20, 3e-20, 1, 1, 1]
    dem = np.random.default_rng(1).choice(np.float32(heights), (14, 15))
    assert_drains_alike(dem, channel_area=3, breach=2)
    assert_same_bits(fill(dem, device="gpu"), fill(dem, device="cpu"))


def test_on_slivers_nearly_all_flow_goes_aside():
    rows, cols = np.indices((5, 6))
    assert_drains_alike(480 * rows + cols, (1, 400), distances=False)


def test_flats_without_a_rim_and_without_an_outlet():
    for dem in (np.ones((6, 7)), np.pad(np.ones((4, 5)), 1, constant_values=2)):
        assert_same_bits(flat_distances(dem, device="gpu"), flat_distances(dem, device="cpu"))


def test_a_sea_is_outside():
    dem = np.where(np.arange(44) < 25, 0, 1 + NOISE)
    assert assert_drains_alike(dem, sca=False, distances=False).gaps.sea_cells == 1000


def test_a_river_as_long_as_the_raster(gpu):
    """It takes every jump and doubling, and its lists come from three warps."""
    dem = np.linspace(90, 1, 8300)[None]
    assert assert_drains_alike(dem, channel_area=5000).area.max() == dem.size


def test_the_longest_way_for_its_number_of_jumps(gpu):
    """A whole run has a halo, and so jumps to spare."""
    n = JUMP**3
    links = to_device(np.int32([*range(1, n), ~7]))
    jump_to_labels(links)
    assert to_host(links).tolist() == [~7] * n
    direction, end = to_device(np.uint8([[0] * (n - 1) + [LEAVES]])), np.array([n - 1])
    totals = lengths_downstream(direction, np.array([[2, 3, 4]]), end, np.array([1]))
    assert to_host(totals).tolist() == [list(range(2 * n - 1, 0, -2))]


def test_rises_in_rows_of_several_runs():
    heights = np.random.default_rng(2).integers(0, 9, (2, 8300)).astype(np.float32)
    filled, engine = np.maximum(heights, 5), engine_for("gpu")
    heights[0, [4200, 4201, 8250]], heights[1, 8299] = -3e6, -np.inf
    found = engine.rises(to_device(filled), to_device(heights))
    assert_same_bits(found, CPU.rises(filled, heights))


@pytest.mark.parametrize("turn", [np.asarray, lambda dem: dem.T[::-1, ::-1]], ids=["down", "left"])
def test_a_winding_path_across_a_flat(turn, gpu, monkeypatch):
    # Fewer blocks than patches, as on a large DEM.
    monkeypatch.setattr("gpukernels.drainage.cuda_routing._BLOCKS_PER_MULTIPROCESSOR", 1)
    monkeypatch.setattr("gpukernels.drainage.cuda_routing.multiprocessors", lambda: 2)
    dem = turn(maze(36, 70))
    expected = flat_distances(dem, device="cpu")
    assert expected[0].max() > 250
    assert_same_bits(flat_distances(dem, device="gpu"), expected)


@pytest.mark.parametrize("flip", [1, -1])
def test_a_flat_that_joins_patches_only_at_their_corners(flip, gpu):
    dem = (2 - np.eye(96, dtype=np.float32))[:, ::flip]
    dem[dem == 2] += np.abs(np.subtract(*np.indices(dem.shape)))[:, ::flip][dem == 2]
    dem[-1] += 1
    expected = flat_distances(dem, device="cpu")
    assert expected[0].max() == 94
    assert_same_bits(flat_distances(dem, device="gpu"), expected)


def test_the_fill_is_the_priority_floods(gpu):
    """Noise has most pits, and whole numbers most ties between their passes."""
    for dem, tile_size in ((NOISE - 0.5, None), (np.rint(NOISE * 6) - 3, None), (NOISE - 0.5, 24)):
        expected = reference.priority_flood(dem)
        np.testing.assert_array_equal(fill(dem, tile_size=tile_size, device="gpu"), expected)


@pytest.mark.parametrize("in_whole_numbers", [True, False])
def test_each_cut_is_the_cpus(in_whole_numbers, gpu):
    """The fill would hide a cut that differs below a spill height. Whole numbers make ties."""
    dem = 3 * NOISE[:32, :34] ** 0.3 - 2.5 + np.arange(34, dtype=np.float32) / 20
    dem = np.rint(2 * dem) + 0 if in_whole_numbers else dem
    dem[::5, ::7], dem[2::6, 3::5] = np.nan, -np.inf
    given = Ground(1 if in_whole_numbers else sides_by_row(32), 32).steps, 2.5, 4
    expected = CPU.breach(dem, *given)
    assert (expected < dem).any()
    assert_same_bits(engine_for("gpu").breach(to_device(dem), *given), expected)


@pytest.mark.parametrize(("reach", "cut"), [(2, [2, 1]), (1.99, [5, 5])])
def test_a_dam_as_long_as_the_reach_is_cut(reach, cut):
    dem = np.full((13, 13), 5, np.float32)
    dem[6, 6], dem[6, 9] = 3, 0
    given = Ground(1, 13).steps, reach, 4
    for found in CPU.breach(dem, *given), engine_for("gpu").breach(to_device(dem), *given):
        assert to_host(found)[6, 6:10].tolist() == [3, *cut, 0]


def test_flow_that_frees_more_cells_than_a_thread_does(gpu, monkeypatch):
    monkeypatch.setattr("gpukernels.drainage.cuda_accumulating._THREADS_PER_MULTIPROCESSOR", 1)
    rows, cols = np.mgrid[-20:20, -22:22]
    cone = -np.hypot(rows + 0.3, cols - 0.2)
    assert_drains_alike(cone, (1, 1.3), distances=False)


def test_inflow_may_fill_all_bits_of_a_sum():
    direction = np.pad(np.uint8([[0, 0, 0, LEAVES]]), 1, constant_values=BEYOND)
    given = np.full(3, 1 << 24), np.array([7]), np.array([(1 << 62) + 1])
    found = engine_for("gpu").accumulate(to_device(direction), *given)
    assert_same_bits(found, CPU.accumulate(direction, *given))


@pytest.mark.parametrize("tile_size", [None, 12])
def test_cupy_in_and_out(tile_size):
    dem = random_dem(3, (14, 17))
    given = to_device(dem)
    found = vars(drain(given, channel_area=5, tile_size=tile_size))
    expected = vars(drain(dem, channel_area=5, device="cpu"))
    rasters = [name for name, values in expected.items() if isinstance(values, np.ndarray)]
    assert [name for name in found if is_device_array(found[name])] == rasters
    assert_same_bits(found, expected)
    assert_same_bits(given, dem)


@pytest.mark.emulator
def test_only_lists_cross_the_link_and_waits_are_few(monkeypatch):
    from cupy import ndarray
    from gpu_emulator import memory

    waits, get = [], ndarray.get
    monkeypatch.setattr(ndarray, "get", lambda array: waits.append(array.size) or get(array))
    dem = maze(28, 300) + 1
    dem[0, 0] = 0  # too little for a sea
    given = to_device(dem)
    memory.traffic.clear()
    found = drain(given, channel_area=4000)
    traffic, n_waits = memory.traffic.copy(), len(waits)
    assert to_host(found.distance_to_outlet).max() > 500
    assert n_waits < 50
    assert max(waits[:n_waits]) < given.size / 10
    assert traffic["to host"] + traffic["to device"] < given.nbytes


@dataclass
class MeasuringBoard:
    """Keeps rasters on the host, as a job does, and notes each pass's share of its estimate."""

    peaks: list
    shares: dict = field(default_factory=dict)

    def run(self, work):
        shelf, engine = HostShelf(CPU), engine_for("gpu" if work.gpu_bytes() else "cpu")
        del self.peaks[1:]
        for step in work.steps():
            work(step, shelf, engine)
        if work.gpu_bytes():
            share = (max(self.peaks) - self.peaks[0]) / work.gpu_bytes()
            self.shares[work.name] = max(share, self.shares.get(work.name, 0))
        return shelf


class HostShelf(MemoryShelf):
    def write(self, name, tile, values):
        super().write(name, tile, to_host(values))


@pytest.mark.emulator
def test_each_pass_needs_nearly_its_estimate_and_no_more(monkeypatch):
    from gpu_emulator import memory

    board, allocate = MeasuringBoard([memory.bytes_used[0]]), memory.Allocation.__init__

    def noting(*arguments):
        allocate(*arguments)
        board.peaks.append(memory.bytes_used[0])

    monkeypatch.setattr(memory.Allocation, "__init__", noting)
    ground, tiling = Ground(1, 64), Tiling((64, 66), 64)
    noise = np.random.default_rng(3).random(tiling.shape, np.float32)
    slope = np.indices(tiling.shape, np.float32)[1] + noise / 2
    # With channels everywhere, most cells of noise are nodes. All of the slope awaits the next
    # tile, and all of the plain is flat.
    for dem, breach in ((noise, 5), (slope, 0), (np.ones_like(noise), 0)):
        source = MemoryShelf(CPU, {"heights": dem, "elevation": dem})
        run_drainage(board, tiling, ground, Marked(source), Request(1, None, 0, breach))
    board.run(FlatDistances(tiling, source, settle_rims(board, tiling, source)))
    assert len(board.shares) == 12
    assert {name: share for name, share in board.shares.items() if not 0.8 < share <= 1} == {}
