"""The GPU's engine against the CPU's: step by step, however frames are batched, with few waits."""

import numpy as np
import pytest

from gpukernels.correlation import Correlator, geometry
from gpukernels.correlation.cuda_correlating import CORRELATING
from gpukernels.correlation.cuda_planes import over_items
from gpukernels.correlation.engine import LIKENESS, LOPSIDED, RIVAL, engine_for
from gpukernels.correlation.geometry import DIRECTIONS, Geometry
from gpukernels.device.arrays import load_cupy, take_frames, to_host
from gpukernels.device.transfers import to_device
from gpukernels.sift import AlignStatus
from tests.gpukernels.correlation.scenes import errors, photons, seen, texture
from tests.gpukernels.sift.scenes import motion

pytestmark = pytest.mark.cuda

# Tiles and cells are ragged both ways.
SHAPE = (35, 42)
SCENE = texture((90, 90), 1.3)
TRUTH = np.array([np.eye(3), motion(SHAPE, 3, (3.4, -2.2)), motion(SHAPE, -1, (-1.7, 4.1))])
FRAMES = photons(300 + 60 * seen(SCENE, TRUTH, SHAPE))
# Both work in float32, and add in different orders.
CLOSE = {"rtol": 1e-3, "atol": 1e-4}
CLOSE_PIXELS = 2e-4


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    """So that three frames fill more than one."""
    monkeypatch.setattr("gpukernels.correlation.cuda_correlating._MOST_IN_A_GROUP", 2)


@pytest.fixture
def two_levels(monkeypatch):
    """As large frames have."""
    monkeypatch.setattr(geometry, "_SEARCHED_PIXELS", 500)
    monkeypatch.setattr(geometry, "_SMALLEST_SIDE", 16)


def on_both(layout, references, frames, step, *arguments, ground=None):
    """What a step gives on the GPU and on the CPU."""
    found = []
    for backend in ("gpu", "cpu"):
        engine = engine_for(backend, layout, 1)
        planes = engine.prepare(references, None), engine.prepare(frames, ground)
        found.append(to_host(getattr(engine, step)(*planes, *arguments)))
    return found


def flawed_frames():
    frames = np.stack([FRAMES[0]] * 5).astype(np.float32)
    frames[0, 3, 4:6], frames[0, 31, 32], frames[0, 32, 31] = 9000, -9000, np.inf
    frames[0, 10:19, 20:33], frames[0, 0, 0], frames[0, 25, 5:7] = np.nan, np.nan, (1e30, 1e4)
    frames[1], frames[2] = 7, np.nan
    frames[3] = frames[3] > 430  # Nearly all equal.
    frames[3, 5, 5] = 9
    frames[4] = np.exp(frames[4] / 7)  # Its tails set its spread.
    return frames


def long_frame():
    """Only some pixels set its scale, and not the huge ones."""
    frames = texture((34, 1090))[None]
    frames[0, 1:3, 1:3] = 1e30
    return frames


@pytest.mark.parametrize(
    ("frames", "ground"),
    [
        (flawed_frames(), None),
        (FRAMES[:1].astype(">i4"), np.where(SCENE[:35, :42] > 1.5, np.nan, 9 * SCENE[:35, :42])),
        (np.stack([*FRAMES // 3, FRAMES[0]], axis=-1).astype(np.uint8)[None], None),
        (long_frame(), None),
    ],
    ids=["flaws", "ground", "RGBA", "sampled"],
)
def test_planes_are_the_cpus(frames, ground):
    layout, ground = Geometry(frames.shape[1:3]), None if ground is None else ground.astype("f4")
    gpu, cpu = (
        engine_for(backend, layout, 1).prepare(frames, ground) for backend in ("gpu", "cpu")
    )
    np.testing.assert_array_equal(to_host(gpu.blank), cpu.blank)
    expected = [pyramid.levels[0] for pyramid in cpu.pyramids if not pyramid.is_blank]
    np.testing.assert_allclose(to_host(gpu.level(0))[~cpu.blank], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "frames",
    [flawed_frames()[[0, 3]], np.where(np.arange(150) < 30, texture((1, 33, 150), 1), np.nan)],
    ids=["flaws", "mostly missing"],
)
def test_derived_planes_are_the_cpus(two_levels, frames):
    layout = Geometry(frames.shape[1:])
    gpu, cpu = (engine_for(b, layout, 1).prepare(frames, None) for b in ("gpu", "cpu"))
    for name in ("white", "moving", "fixed"):
        for level in (0, 1):
            expected = [getattr(pyramid, name)(level) for pyramid in cpu.pyramids]
            np.testing.assert_allclose(to_host(getattr(gpu, name)(level)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("n_references", "level", "max_shift"), [(1, 0, None), (3, 1, None), (1, 0, 6)]
)
def test_the_search_finds_the_cpus_turns_and_shifts(two_levels, n_references, level, max_shift):
    truth = [motion(SHAPE, 11, (4, -6)), motion(SHAPE, -9, (-9, 3)), np.eye(3)]
    frames, layout = seen(SCENE, truth, SHAPE), Geometry(SHAPE, "rigid", max_shift, 14)
    frames[2] = 0
    references = np.stack([FRAMES[0], FRAMES[2], FRAMES[1]])[:n_references]
    gpu, cpu = on_both(layout, references, frames, "search", level)
    np.testing.assert_allclose(gpu, cpu, atol=1e-12)
    assert errors(gpu[:1], truth[:1], SHAPE) < 3


def test_of_turns_with_equal_peaks_the_first_is_taken():
    turns = np.array([motion(SHAPE, degrees) for degrees in (0, 2, -2)])
    unshifted = np.uint64(~np.uint32(4))  # the middle of 3 x 3 shifts
    peaks = np.float32([1, 2, 2]).view(np.uint32).astype(np.uint64) << 32 | unshifted
    found = to_device(np.zeros((3, 3)))
    tried = to_device(peaks), to_device(turns), 3, 1, to_device(np.array([False])), 1
    over_items(CORRELATING.kernel("choose_starts"), 1, *tried, 1, 1, 0, found)()
    np.testing.assert_array_equal(to_host(found), turns[1])


@pytest.mark.parametrize("model", DIRECTIONS)
def test_every_model_is_refined_as_on_the_cpu(model):
    truth = motion(SHAPE, 0 if model == "translation" else 3, (3.4, -2.2))
    frames = photons(300 + 60 * seen(SCENE, [truth], SHAPE), 1)
    start = truth @ motion(SHAPE, shift=(0.9, -0.7))
    gpu, cpu = on_both(Geometry(SHAPE, model), FRAMES[:1], frames, "refine", start[None])
    assert errors(gpu, cpu, SHAPE) < CLOSE_PIXELS
    assert errors(gpu, [truth], SHAPE) < 0.6
    if model == "rigid":
        assert np.linalg.det(gpu[0]) == pytest.approx(1, abs=1e-12)


def test_a_perspective_is_carried_to_a_coarse_level(two_levels):
    truth = TRUTH[1] @ [[1, 0, 0], [0, 1, 0], [4e-3, -3e-3, 1]]
    frames = seen(SCENE, [np.eye(3), truth], SHAPE)
    gpu, cpu = on_both(Geometry(SHAPE), frames[:1], frames[1:], "score", truth[None])
    np.testing.assert_allclose(gpu, cpu, **CLOSE)
    assert gpu[0, 1, LIKENESS] > 0.8


def test_hard_pairs_descend_the_levels_as_on_the_cpu(two_levels):
    smooth, noise = texture((90, 90), 3), np.random.default_rng(0).normal(size=(2, *SHAPE))
    checks = np.where(np.indices(SHAPE).sum(axis=0) // 2 % 2, 1, -1)
    noisy = seen(smooth, TRUTH[:2], SHAPE) + [0 * checks, 3 * checks] + 0.02 * noise
    away = motion(SHAPE, shift=(50, 0))
    cases = [
        (FRAMES[0], FRAMES[1], TRUTH[1] @ motion(SHAPE, shift=(1.8, 1.5))),
        (*noisy, TRUTH[1]),  # The fine level would spoil it.
        (FRAMES[0], 900 - FRAMES[0], motion(SHAPE, shift=(0.3, 0))),  # They disagree.
        (FRAMES[0], FRAMES[1], away),
        (0 * FRAMES[0], FRAMES[1], TRUTH[1]),
        (
            FRAMES[0],
            np.roll(FRAMES[0], (24, 31), (0, 1)),
            motion(SHAPE, shift=(31.3, 24)),
        ),  # a corner
    ]
    references, frames, starts = map(np.stack, zip(*cases, strict=True))
    gpu, cpu = on_both(Geometry(SHAPE), references, frames, "refine", starts)
    assert errors(gpu, cpu, SHAPE).max() < CLOSE_PIXELS
    np.testing.assert_array_equal(gpu[3:], starts[3:])


def test_a_level_is_weighed_against_the_best_before_it_and_not_the_last(two_levels, monkeypatch):
    """The middle level's variance is 1.5 times the coarsest's, and the finest's 2.5 times."""
    monkeypatch.setattr(geometry, "_SEARCHED_PIXELS", 300)
    shape = (64, 68)
    truth, places = motion(shape, 1, (0.4, -0.3))[None], np.pi * np.indices(shape)
    frames = seen(SCENE, [np.eye(3), *truth], shape)
    frames[1] += 0.3 * np.sin(places / 8).prod(axis=0) + 2 * np.sin(places / 4).prod(axis=0)
    gpu, cpu = on_both(Geometry(shape), frames[:1], frames[1:], "refine", truth)
    assert errors(gpu, cpu, shape) < CLOSE_PIXELS


@pytest.mark.parametrize("max_shift", [None, 7])
def test_the_figures_are_the_cpus(two_levels, max_shift):
    shifted = seen(texture((90, 90), 0.3), [np.eye(3), motion(SHAPE, shift=(9, -5))], SHAPE)
    stripes = np.broadcast_to(np.sin(np.indices(SHAPE).sum(axis=0) ** 1.5 / 9), SHAPE)
    cases = [
        (FRAMES[0], FRAMES[1], TRUTH[1]),
        (shifted[0], shifted.sum(axis=0), np.eye(3)),  # two layers
        (shifted[0], shifted.sum(axis=0), motion(SHAPE, shift=(9, -5))),
        (
            *seen(texture((90, 90), 3), [np.eye(3)] * 2, SHAPE),
            motion(SHAPE, shift=(2, 0)),
        ),  # astray
        (stripes, stripes, np.eye(3)),  # a ridge
        (FRAMES[0], 0 * FRAMES[0], np.eye(3)),
    ]
    references, frames, matrices = map(np.stack, zip(*cases, strict=True))
    layout = Geometry(SHAPE, max_shift=max_shift)
    gpu, cpu = on_both(layout, references, frames, "score", matrices)
    np.testing.assert_allclose(gpu[:4], cpu[:4], **CLOSE)
    # A frame and itself have equal rivals on either side.
    np.testing.assert_allclose(gpu[4:, :, : RIVAL + 1], cpu[4:, :, : RIVAL + 1], **CLOSE)
    assert gpu[0, 0, LIKENESS] > 0.8
    assert gpu[2, 0, LOPSIDED] > 0.5


def test_many_shifts_are_sampled_as_on_the_cpu():
    frames = texture((12, 800), 1)[None] + 0.3 * texture((2, 12, 800), 0.1, 1)
    gpu, cpu = on_both(Geometry((12, 800)), frames[:1], frames[1:], "score", np.eye(3)[None])
    np.testing.assert_allclose(gpu, cpu, **CLOSE)
    assert gpu[0, 0, LIKENESS] > 0.8


def test_a_bend_is_the_cpus(two_levels):
    from scipy.ndimage import map_coordinates

    y, x = np.indices(SHAPE)
    bent = map_coordinates(SCENE, [y + 27 + 0.8 * np.sin(x / 14), x + 24 + 1.2 * np.cos(y / 12)])
    frames = photons(300 + 60 * np.stack([bent, seen(SCENE, TRUTH[1:2], SHAPE)[0]]))
    gpu, cpu = on_both(Geometry(SHAPE, patch=32), FRAMES[:1], frames, "bend", TRUTH[:2])
    np.testing.assert_allclose(gpu, cpu, atol=CLOSE_PIXELS)
    assert np.abs(gpu[0]).max() > 0.8


def test_a_noisy_frame_and_a_negative_are_bent_as_on_the_cpu():
    frames = np.stack([FRAMES[0] + 90 * texture(SHAPE, 1, 3), 900.0 - FRAMES[0]])
    gpu, cpu = on_both(Geometry(SHAPE, patch=32), FRAMES[:1], frames, "bend", TRUTH[[0, 0]])
    np.testing.assert_allclose(gpu, cpu, atol=CLOSE_PIXELS)
    assert gpu[0].any()
    assert not gpu[1].any()


def test_statuses_are_the_cpus_under_a_mask():
    grid = np.sin(np.indices(SHAPE) * 1.1).prod(axis=0)
    references = np.stack([FRAMES[0], FRAMES[0], FRAMES[0], grid])
    frames = np.stack([FRAMES[1], 0 * grid, texture(SHAPE, 1.3, 5), grid])
    mask = np.ones(SHAPE)
    mask[:8, :9], frames[:, :8, :9] = 0, 1e4 * grid[:8, :9]
    gpu, cpu = (
        Correlator(SHAPE, method="intensity", mask=mask, device=device).register(references, frames)
        for device in ("gpu", "cpu")
    )
    np.testing.assert_array_equal(gpu["status"], cpu["status"])
    assert list(gpu["status"][:3]) == [0, AlignStatus.NO_FEATURES, AlignStatus.NO_MATCH]
    assert gpu["status"][3] != AlignStatus.OK
    assert errors(gpu["matrix"][:1], cpu["matrix"][:1], SHAPE) < CLOSE_PIXELS
    np.testing.assert_allclose(gpu["score"][0], cpu["score"][0], **CLOSE)


@pytest.mark.parametrize("shape", [(1, 1), (2, 40), (40, 9)])
def test_tiny_frames_get_the_cpus_status(shape):
    frames = texture((1, *shape), 1) if shape != (1, 1) else np.ones((1, 1, 1))
    gpu, cpu = (
        Correlator(shape, "translation", method="intensity", device=device).register(frames, frames)
        for device in ("gpu", "cpu")
    )
    assert gpu["status"] == cpu["status"]


def test_no_bit_depends_on_the_batch(monkeypatch):
    cupy = load_cupy()
    shapes, forward = set(), cupy.fft.rfft2
    monkeypatch.setattr(
        cupy.fft, "rfft2", lambda planes: shapes.add(planes.shape) or forward(planes)
    )
    correlator = Correlator(SHAPE, method="intensity", patch=20, device="gpu")
    reference, frames = correlator.prepare(FRAMES[:1]), correlator.prepare(FRAMES[[1, 0, 2]])
    together = correlator.register(reference, frames)
    monkeypatch.setenv("GPU_EMULATOR_ORDER", "descending")
    apart = correlator.register(reference.joined(reference), frames.take([2, 0]))
    assert apart.tobytes() == together[[2, 0]].tobytes()
    assert not together["status"].any()
    assert len(shapes) == 1  # Another plan of cuFFT's might round otherwise.


def test_frames_are_taken_in_runs():
    frames, indices = np.arange(12).reshape(6, 2), [4, 5, 0, 2, 3, 3]
    np.testing.assert_array_equal(to_host(take_frames(to_device(frames), indices)), frames[indices])


@pytest.mark.emulator
def test_a_batch_crosses_the_link_once_and_is_waited_for_once(monkeypatch):
    from gpu_emulator import memory, timeline

    cupy = load_cupy()
    correlator = Correlator(
        SHAPE, "translation", method="intensity", mask=SCENE[:35, :42], device="gpu"
    )
    frames = seen(SCENE, [motion(SHAPE, shift=(k, 0.4 * k)) for k in range(3)], SHAPE)
    reference = correlator.prepare(frames[:1])
    correlator.register(reference, frames[:1])
    waits, transforms, run_until, forward = [], [], timeline.run_until, cupy.fft.rfft2

    def counting(*clock):
        waits.append(len(timeline._pending) > 2)  # More than a copy and the wait for it.
        run_until(*clock)

    monkeypatch.setattr(timeline, "run_until", counting)
    monkeypatch.setattr(cupy.fft, "rfft2", lambda planes: transforms.append(1) or forward(planes))
    before = memory.traffic.copy()
    assert not correlator.register(reference, frames[1:])["status"].any()
    traffic = memory.traffic - before
    assert sum(waits) == 1
    assert traffic["to device"] == frames[1:].nbytes
    assert traffic["to host"] < 2 * 120
    # The frames', for the search and the score. The reference has kept its own.
    assert len(transforms) == 3


@pytest.mark.emulator
@pytest.mark.parametrize("n_references", [1, 4])
def test_the_estimate_covers_the_peak(two_levels, held, n_references):
    from gpukernels.correlation.cuda import memory_needed

    correlator = Correlator(SHAPE, method="intensity", patch=32, device="gpu")
    frames = np.stack([FRAMES[1], *[0 * FRAMES[0]] * 3])
    ours, theirs = correlator.prepare(FRAMES[[0] * n_references]), correlator.prepare(frames)
    correlator.register(ours, theirs)
    doubtful = ours.take([1, 2, 3]) if n_references > 1 else ours, theirs.take([1, 2, 3])
    correlator.search(*doubtful, thorough=True)
    needs = memory_needed(correlator.geometry, 4, n_references)
    del needs["FFT plans"]  # The emulator has none.
    peak = max(held) - held[0] - (4 + n_references) * FRAMES[0].nbytes
    assert 1 <= sum(needs.values()) / peak < 1.3
