"""Sums and maps by a key of the frame, and GOTTHARD2's stage bits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpukernels.histogram import Corrections, Drift, Pedestal, PixelHistogram, dark_sums
from gpukernels.histogram.cuda import CudaCounter, LaunchShape
from gpukernels.histogram.keys import even_runs
from tests.gpukernels.histogram.reference import assert_counts

RNG = np.random.default_rng(0)
# Cells in turn, steps of a scan, and no order at all.
KEYS = np.concatenate([np.arange(60) % 3, np.repeat([2, 0], 5), RNG.integers(0, 3, 13)])
SHAPE = (len(KEYS), 3, 23)
CODES = RNG.choice([0, 0, 0, 1, 2, 3, 4, 15], SHAPE)
VALUES = RNG.integers(0, 50, SHAPE)
GOTTHARD2 = (CODES << 12 | VALUES).astype("u2")
STAGES = np.array([0, 1, 2, 2, -1])[CODES.clip(max=4)]


@given(st.lists(st.integers(-1, 3), max_size=30))
def test_runs_hold_each_keys_frames_in_order(keys):
    found = [(key, frame) for key, run in even_runs(np.int32(keys)) for frame in run]
    assert found == sorted((key, frame) for frame, key in enumerate(keys) if key >= 0)


def test_cells_in_turn_are_one_run_each():
    assert list(even_runs(np.int32([1, 0] * 4))) == [(0, range(1, 8, 2)), (1, range(0, 7, 2))]


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "float32"])
def test_sums_by_key(device, dtype):
    keys = np.where(np.arange(len(KEYS)) == 7, -1, KEYS)
    frames = (VALUES * 300 ** (keys[:, None, None] == 1)).astype(dtype)
    with Pedestal(*SHAPE[1:], n_keys=4, batch_size=32, device=device) as pedestal:
        for piece in (slice(5), slice(5, None)):
            pedestal.add(frames[piece], keys[piece])
        mean, noise, count = pedestal.mean(), pedestal.noise(), pedestal.count()
    for key in range(3):
        ours = frames[keys == key].astype(float)
        np.testing.assert_array_equal(mean[key], ours.mean(axis=0))
        np.testing.assert_allclose(noise[key], ours.std(axis=0), rtol=1e-13)
        assert (count[key] == len(ours)).all()
    assert np.isnan(mean[3]).all()


@pytest.mark.parametrize("first_only", [False, True])
def test_gotthard2_sums_by_key_and_stage(device, first_only):
    options = {"gain_stages": "gotthard2", "first_stage_only": first_only, "device": device}
    with Pedestal(*SHAPE[1:], n_keys=3, **options) as pedestal:
        pedestal.add(GOTTHARD2, KEYS)
        total = pedestal.sums().statistics().total
    assert len(total) == (1 if first_only else 3)
    for stage, key in np.ndindex(total.shape[:2]):
        expected = np.where(stage == STAGES, VALUES, 0)[key == KEYS].sum(axis=0)
        np.testing.assert_array_equal(total[stage, key], expected)


@pytest.mark.parametrize("batch_size", [16, 200])
def test_maps_by_key_and_stage(device, batch_size):
    pedestal, gain = RNG.uniform(0, 20, (3, 3, *SHAPE[1:])), RNG.uniform(1, 2, (3, *SHAPE[1:]))
    corrections = Corrections(pedestal, gain, gain_stages="gotthard2")
    histogram = PixelHistogram(
        *SHAPE[1:], 20, -5, 25, corrections=corrections, batch_size=batch_size, device=device
    )
    histogram.fill_histogram(GOTTHARD2[:3], [2, 2, 2])
    histogram.reset()
    for piece in (slice(5), slice(5, None)):
        histogram.fill_histogram(GOTTHARD2[piece], KEYS[piece])
    frame, row, col = np.indices(SHAPE)
    expected = (VALUES - pedestal[KEYS[frame], STAGES, row, col]) / gain[STAGES, row, col]
    assert_counts(histogram, np.where(STAGES < 0, np.nan, expected))


def test_stage_bits_alone_are_dropped(device):
    corrections = Corrections(gain_stages="gotthard2", invalid_value=7)
    histogram = PixelHistogram(*SHAPE[1:], 20, 3, 43, corrections=corrections, device=device)
    histogram.fill_histogram(GOTTHARD2)
    assert_counts(histogram, np.where((STAGES < 0) | (GOTTHARD2 == 7), np.nan, VALUES))


@pytest.mark.parametrize("dtype", ["uint32", "int32"])
def test_the_quick_statistics_of_32_bit_samples_equal_those_in_big_integers(dtype):
    limits = np.iinfo(dtype)
    spreads = 2.0 ** RNG.uniform(0, 32, 500)
    frames = RNG.uniform(limits.min, limits.max, 500) + spreads * RNG.normal(size=(40, 1, 500))
    with Pedestal(1, 500, device="cpu") as pedestal:
        pedestal.add(frames.clip(limits.min, limits.max).astype(dtype))
        terms = pedestal.sums().terms[0, :, 0]
    quick, is_left = dark_sums._of_two_digits(terms, terms[0])
    assert 100 < is_left.sum() < 400
    exact = dark_sums._in_big_integers(terms, terms[0])
    np.testing.assert_array_equal(quick[:, ~is_left], exact[:, ~is_left])


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [LaunchShape(True, 96), LaunchShape(False, 32)], ids=str)
def test_either_cuda_kernel_steps_through_a_keys_frames(monkeypatch, shape):
    monkeypatch.setattr(CudaCounter, "_launch_shapes", lambda *_: [shape])
    pedestal = np.arange(3.0)[:, None, None, None] * np.ones(SHAPE[1:])
    histogram = PixelHistogram(
        *SHAPE[1:], 9, 0, 45, corrections=Corrections(pedestal), device="gpu"
    )
    histogram.fill_histogram(VALUES.astype("u2"), KEYS)
    assert_counts(histogram, VALUES - pedestal[KEYS, 0])


def test_keys_are_checked():
    maps, frames = np.zeros((2, 1, 1, 1)), np.zeros((2, 1, 1), "u2")
    histogram = PixelHistogram(1, 1, 1, 0, 1, corrections=Corrections(maps))
    for keys in (None, [0], [0, 2], [0, -1], [0.0, 1.0]):
        with pytest.raises(ValueError, match="2 whole numbers"):
            histogram.fill_histogram(frames, keys)
    with pytest.raises(ValueError, match="leave them out"):
        Pedestal(1, 1).add(frames, [0, 0])
    for corrections, message in [
        (Corrections(maps, maps[:1]), "same keys"),
        (Corrections(gain=maps, drift=Drift([[0]], 2, [[1]])), "without keys"),
        (Corrections(gain_stages="eiger"), "'gotthard2'"),
    ]:
        with pytest.raises(ValueError, match=message):
            PixelHistogram(1, 1, 1, 0, 1, corrections=corrections)
