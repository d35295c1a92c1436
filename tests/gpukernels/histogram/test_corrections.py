"""Pedestal, gain, gain stages, masks and drift, against plain NumPy."""

import numpy as np
import pytest

from gpukernels.device.arrays import load_cupy
from gpukernels.histogram import Corrections, Drift, PixelHistogram, SaturationWarning
from gpukernels.histogram.cuda import CudaCounter, LaunchShape
from tests.gpukernels.histogram.reference import (
    assert_counts,
    corrected,
    edges_of,
    filled,
    noise,
    on_and_beside,
    tracked,
)

SHAPE = (3, 45)  # more than one panel, and more than one tile


def one_pixel(*values, dtype="uint16"):
    return np.array(values, dtype).reshape(-1, 1, 1)


def maps(*planes, seed=1):
    rng = np.random.default_rng(seed)
    return rng.uniform(-3, 6, (*planes, *SHAPE)), rng.uniform(-2, 2, (*planes, *SHAPE))


def staged_frames(n_frames):
    bits = np.random.default_rng(2).choice(4, (n_frames, *SHAPE), p=[0.7, 0.1, 0.1, 0.1])
    bits[::2] = 0
    return noise(bits.shape) | (bits << 14).astype("uint16")


def test_worked_jungfrau_example(device):
    stages = Corrections(
        np.reshape([1000, 1000, 2000], (3, 1, 1)), np.reshape([40, -2, -0.125], (3, 1, 1))
    )
    frames = one_pixel(1400, 0x4000 + 900, 0xC000 + 1900, 0x8000 + 1400)
    histogram = filled(frames, 1000, 0, 1000, corrections=stages, device=device)
    assert histogram.values()[0, 0].nonzero()[0].tolist() == [10, 50, 800]
    assert histogram.invalid().item() == 1


def test_worked_drift_example(device):
    drift = Drift.from_darks(one_pixel(*[99, 101] * 500), n_sigma=2, device=device)
    frames = one_pixel(101, 110, 101, 99)
    histogram = filled(frames, 4, -2, 2, corrections=Corrections(drift=drift), device=device)
    assert histogram.values().ravel().tolist() == [1, 0, 1, 1]
    assert histogram.overflow().item() == 1
    assert histogram.pedestal_mean().item() == pytest.approx(100.001, abs=5e-6)


@pytest.mark.parametrize("dtype", ["uint16", "int8", "float32"])
@pytest.mark.parametrize("given", ["pedestal", "gain", "both"])
def test_pedestal_and_gain(device, dtype, given):
    frames, (pedestal, gain) = noise((21, *SHAPE), dtype, -10), maps()
    pedestal[0, :3], gain[1, :4] = (np.nan, np.inf, -np.inf), (0, np.nan, np.inf, -0.0)
    wanted = {"pedestal": pedestal, "gain": gain, "invalid_value": 7}
    wanted.pop({"pedestal": "gain", "gain": "pedestal"}.get(given), None)
    histogram = filled(frames, 13, -9, 20, corrections=Corrections(**wanted), device=device)
    assert_counts(histogram, corrected(frames, **wanted))


@pytest.mark.parametrize(
    ("n_bins", "xmin", "xmax"), [(10, 0.9, 1.1), (2, 0, 98), (6, 1, 1 + 2e-15)]
)
def test_a_corrected_value_on_an_edge_lands_exactly(device, n_bins, xmin, xmax):
    values = on_and_beside(edges_of(n_bins, xmin, xmax), "float64").reshape(1, 1, -1)
    zeros, corrections = np.zeros(values.shape, "uint16"), Corrections(-values[0])
    assert_counts(filled(zeros, n_bins, xmin, xmax, corrections=corrections, device=device), values)


def test_the_gain_divides(device):
    # 49 * (1 / 49) is below 1.
    histogram = filled(one_pixel(49), 2, 0, 2, corrections=Corrections(gain=[[49]]), device=device)
    assert histogram.values().ravel().tolist() == [0, 1]


@pytest.mark.parametrize("planes", [(3,), ()], ids=["all stages", "stage 0 only"])
def test_gain_stages(device, planes):
    frames, (pedestal, gain) = staged_frames(20), maps(*planes)
    frames[3] = 0xFFFF
    pedestal.reshape(-1, *SHAPE)[-1, 0] = np.nan  # spoils that stage and no other
    wanted = {"pedestal": pedestal, "gain": gain, "invalid_value": 0xFFFF, "gain_stages": True}
    histogram = filled(frames, 13, -9, 20, corrections=Corrections(**wanted), device=device)
    assert_counts(histogram, corrected(frames, **wanted))


def test_a_masked_pixel_is_all_invalid(device):
    frames, mask = noise((9, *SHAPE)), noise(SHAPE, high=3)
    histogram = filled(frames, 5, 2, 20, corrections=Corrections(mask=mask), device=device)
    assert_counts(histogram, np.where(mask != 0, np.nan, frames))


@pytest.mark.parametrize(
    ("dtype", "invalid", "n_bins"),
    [("uint16", 65535, 16), ("uint16", 5, 7), ("int8", -3, 16), ("float32", 0.1, 7)],
)
def test_an_invalid_value_alone(device, dtype, invalid, n_bins):
    frames = noise((20, *SHAPE), dtype, -5)
    frames[::3, 1] = invalid
    histogram = filled(
        frames, n_bins, -4, 12, corrections=Corrections(invalid_value=invalid), device=device
    )
    assert_counts(histogram, np.where(frames == np.dtype(dtype).type(invalid), np.nan, frames))


def drifting(n_frames, dtype="uint16"):
    rng = np.random.default_rng(3)
    level = 100 + 0.05 * np.arange(n_frames)[:, None, None] + rng.normal(0, 2, (n_frames, *SHAPE))
    frames = (level + 30 * (rng.random(level.shape) < 0.1)).astype(dtype)
    frames[5, 0] = 0
    return frames, Drift(rng.normal(700, 3, SHAPE), 7, rng.uniform(1, 3, SHAPE), 1.7)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_drift_is_tracked_in_order_however_frames_are_batched(device, dtype):
    (frames, drift), (_, gain) = drifting(60, dtype), maps()
    corrections = Corrections(gain=gain, invalid_value=0, drift=drift)
    histogram = PixelHistogram(
        *SHAPE, 50, -10, 40, corrections=corrections, batch_size=16, device=device
    )
    for attempt in range(2):
        histogram.reset()
        for piece in np.split(frames, [3, 40, 41]):
            on_gpu = device == "gpu" and attempt and len(piece) > 3
            histogram.fill_histogram(load_cupy().asarray(piece) if on_gpu else piece)
        residuals, total = tracked(np.where(frames == 0, np.nan, frames), drift)
        assert_counts(histogram, residuals / gain)
        np.testing.assert_array_equal(histogram.drift().total, total)
    assert np.median(total / 7) > 101.5


def test_tracking_carries_on_in_another_histogram(device):
    frames, drift = drifting(30)
    first = filled(frames[:11], 9, -5, 5, corrections=Corrections(drift=drift), device="cpu")
    later = Corrections(drift=first.drift())
    second = filled(frames[11:], 9, -5, 5, corrections=later, device=device).merge(first)
    residuals, total = tracked(frames, drift)
    assert_counts(second, residuals)
    np.testing.assert_array_equal(second.pedestal_mean(), total * (1 / 7))


def test_a_sample_on_the_gate_is_not_dark(device):
    drift = Corrections(drift=Drift(total=[[200]], n_darks=2, noise=[[3]]))
    histogram = filled(one_pixel(103, 97, 102), 4, -2, 2, corrections=drift, device=device)
    assert histogram.pedestal_mean().item() == 101


def test_n_sigma_zero_freezes_the_pedestal(device):
    frames, drift = drifting(10)
    frozen = Corrections(drift=Drift(np.full(SHAPE, 800), 8, drift.noise, n_sigma=0))
    histogram = filled(frames, 9, -5, 5, corrections=frozen, device=device)
    assert (histogram.pedestal_mean() == 100).all()


def test_only_stage_0_is_tracked(device):
    frames, (pedestal, gain) = staged_frames(30), maps(3)
    drift = Drift(np.full(SHAPE, 50.0), 5, np.full(SHAPE, 1e5))
    corrections = Corrections(pedestal, gain, drift=drift)
    histogram = filled(frames, 13, -9, 20, corrections=corrections, device=device)
    residuals, total = tracked(np.where(frames < 0x4000, frames, np.nan), drift)
    static = corrected(frames, pedestal, gain, gain_stages=True)
    assert_counts(histogram, np.where(frames < 0x4000, residuals / gain[0], static))
    np.testing.assert_array_equal(histogram.drift().total, total)


def test_a_pedestal_that_decays_to_denormals(device):
    frames, drift = np.zeros((170, 1, 1), "uint16"), Drift([[1.0]], 2, [[1.0]])
    histogram = filled(frames, 2, -1, 1, corrections=Corrections(drift=drift), device=device)
    assert_counts(histogram, tracked(frames, drift)[0])
    assert histogram.values().ravel().tolist() == [149, 21]


@pytest.mark.parametrize("shape", [LaunchShape(True, 96), LaunchShape(False, 128)], ids=str)
@pytest.mark.parametrize("storage", ["uint8", "uint16", "uint32", "uint64"])
def test_each_cuda_kernel_with_each_counter(gpu, monkeypatch, shape, storage):
    monkeypatch.setattr(CudaCounter, "_launch_shapes", lambda counter, n_frames: [shape])
    frames, (pedestal, gain) = staged_frames(30), maps(3)
    corrections = Corrections(pedestal, gain)
    histogram = filled(
        frames, 13, -9, 20, corrections=corrections, storage_dtype=storage, device=gpu
    )
    assert_counts(histogram, corrected(frames, pedestal, gain, gain_stages=True))


@pytest.mark.parametrize("drift", [None, Drift([[2]], 2, [[0]])], ids=["tiles", "in place"])
def test_corrected_counts_saturate(gpu, drift):
    corrections = Corrections(gain=[[1]], drift=drift)
    frames = one_pixel(*[1] * 300)
    histogram = filled(frames, 1, 0, 2, corrections=corrections, storage_dtype="uint8", device=gpu)
    with pytest.warns(SaturationWarning, match="^45 samples"):
        assert histogram.values().item() == 255


ONES = np.ones((1, 2))


@pytest.mark.parametrize(
    ("wanted", "dtype", "error", "message"),
    [
        ({"pedestal": np.ones((2, 1))}, "uint16", ValueError, r"pedestal must have shape \(1, 2\)"),
        ({"gain": np.ones((4, 1, 2))}, "uint16", ValueError, r"or \(3, 1, 2\) for gain stages"),
        ({"mask": np.ones(2)}, "uint16", ValueError, "mask must have a frame's shape"),
        ({"gain": [["a", "b"]]}, "uint16", TypeError, "real numbers"),
        ({"gain_stages": True}, "int16", TypeError, "raw uint16 frames"),
        ({"invalid_value": 256}, "uint8", ValueError, "cannot hold the invalid_value 256"),
        ({"invalid_value": 0.5}, "int32", ValueError, "cannot hold"),
        ({"invalid_value": np.nan}, "int32", ValueError, "cannot hold"),
        ({"invalid_value": 1e39}, "float32", ValueError, "cannot hold"),
        ({"pedestal": ONES, "drift": Drift(ONES, 2, ONES)}, "uint16", ValueError, "one or the"),
    ],
)
def test_bad_corrections(wanted, dtype, error, message):
    with pytest.raises(error, match=message):
        PixelHistogram(1, 2, 4, 0, 4, dtype, corrections=Corrections(**wanted))
    with pytest.raises(error, match=message):
        filled(np.ones((1, 2), dtype), 4, 0, 4, corrections=Corrections(**wanted))


def test_bad_drift():
    with pytest.raises(ValueError, match="at least 2 dark frames"):
        Drift.from_darks(one_pixel(1))
    with pytest.raises(ValueError, match="n_sigma must be a finite number of 0 or more"):
        Drift(ONES, 2, ONES, -1)
    with pytest.raises(ValueError, match="No pedestal is tracked"):
        PixelHistogram(1, 2, 4, 0, 4).pedestal_mean()
