"""Energy, photon counts and their sums."""

import numpy as np
import pytest

from gpukernels.device.arrays import is_device_array, to_host
from gpukernels.device.transfers import to_device
from gpukernels.histogram import Corrections, Drift
from gpukernels.photons import INVALID_COUNT, Calibrator, calibrate, frame_status, share_below
from tests.gpukernels.photons import reference
from tests.gpukernels.photons.reference import assert_same_bits


def test_energy_and_photons_of_known_samples(device):
    raw = np.uint16([[756, 920, 1076, 1080, 1400, 0xFFFF]])
    options = {"invalid_value": 0xFFFF, "device": device}
    energy = np.float32([[-12.2, -4, 3.8, 4, 20, np.nan]])
    assert_same_bits(calibrate(raw, 1000, 20, **options), energy)
    counts = np.int32([[-2, 0, 0, 1, 3, -2147483648]])
    assert_same_bits(calibrate(raw, 1000, 20, photon_energy=8, **options), counts)


def test_each_gain_stage_has_its_own_maps(device):
    raw = np.uint16([[1400, 0x4000 + 900, 0xC000 + 1900, 0x8000]])
    pedestal, gain = np.reshape([[1000, 1000, 2000], [40, -2, -0.125]], (2, 3, 1, 1)) * np.ones(4)
    energy = calibrate(raw, pedestal, gain, device=device)
    assert_same_bits(energy, np.float32([[10, 50, 800, np.nan]]))


@pytest.mark.parametrize(
    ("seed", "kind", "n_summed", "photon_energy"),
    [
        (0, {}, 1, None),
        (1, {"gain": False}, 4, None),
        (3, {"stages": True, "n_keys": 3}, 3, 2.3),
        (2, {"stages": "gotthard2"}, 1, 4),
        (5, {"stages": True, "drift": True}, 50, None),
        (7, {"dtype": "f4", "drift": True}, 1, None),
        (9, {"dtype": "f4", "n_keys": 2}, 2, None),
    ],
)
def test_any_batching_gives_the_reference(device, seed, kind, n_summed, photon_energy):
    case = reference.random_case(seed, (43, 3, 13), **kind)
    signal, total = reference.signals(case.frames, case.corrections, case.keys)
    options = {"photon_energy": photon_energy, "n_summed": n_summed, "device": device}
    values, signs, invalid = [], [], 0
    with Calibrator(3, 13, case.frames.dtype, case.corrections, batch_size=34, **options) as stream:
        for frames, keys in reference.batches(case, [1, 1, 38, 41], device):
            result = stream.convert(frames, keys)
            assert is_device_array(result.values) == is_device_array(frames)
            values.append(to_host(result.values))
            signs.append(result.signs)
            invalid += stream.take_invalid()
        assert stream.n_pending == 43 % n_summed
        values.append(to_host(stream.finish()))
        assert len(stream.finish()) == 0
        if total is not None:
            known = ~np.isnan(signal).all(axis=0) & ~np.isnan(stream.drift().total)
            assert known.mean() > 0.8
            assert_same_bits(stream.drift().total[known], total[known])
    assert_same_bits(np.concatenate(values), reference.sums(signal, n_summed, photon_energy))
    assert_same_bits(np.concatenate(signs), reference.signs(signal))
    assert_same_bits(invalid, np.isnan(signal).sum(axis=0, dtype=np.uint64))


def test_threads_tiles_and_layout_change_nothing():
    case = reference.random_case(1, (64, 130, 131), stages=True)
    signal, _ = reference.signals(case.frames, case.corrections)
    for frames, threads in (case.frames, 2), (np.asfortranarray(case.frames.astype(">u2")), 1):
        options = {"n_summed": 4, "batch_size": 7, "device": "cpu", "threads": threads}
        result = Calibrator(130, 131, "u2", case.corrections, **options).convert(frames)
        assert_same_bits(result.values, reference.sums(signal, 4, None))
        assert_same_bits(result.signs, reference.signs(signal))


def test_counts_stop_short_of_the_invalid_value(device):
    frames = np.float32([[[np.inf, -np.inf, -2e9, np.inf]], [[0, 0, -2e9, -np.inf]]])
    with Calibrator(
        1, 4, "f4", Corrections(), photon_energy=1, n_summed=2, device=device
    ) as stream:
        counts = stream.convert(frames).values
    assert counts.tolist() == [[[2**31 - 1, INVALID_COUNT + 1, INVALID_COUNT + 1, 0]]]


def test_numbers_that_a_gpu_would_flush_are_zero_on_both(device):
    zeros, maps = np.zeros((1, 18), np.uint16), [[[1e-40, 1e-20, 0] * 6], [[1e-20, 1e20, -1] * 6]]
    assert_same_bits(calibrate(zeros, *maps, device=device), np.float32([[0, -0.0, -0.0] * 6]))
    frames = np.float32([[1e-40, -1e-31, -1e-20, 1e-20, 1, 1]])
    energy = calibrate(frames, 0, [[1e-20, 1, 1e20, 1, 1e-40, 1e40]], device=device)
    assert_same_bits(energy, np.float32([[0, 0, -0.0, 1e-20, np.nan, np.nan]]))
    least = np.float32(2**-99)
    energy = calibrate(np.float32([[least, np.nextafter(least, -least)]]), 0, 1, device=device)
    assert_same_bits(energy, np.float32([[least, 0]]))


def test_drift_follows_the_rule_of_histograms(device):
    drift = Drift([[100_000]], 1000, [[1]], n_sigma=2)
    with Calibrator(1, 1, "u2", Corrections(drift=drift), device=device) as stream:
        energy = stream.convert(np.uint16([101, 110, 101, 99]).reshape(4, 1, 1)).values
        assert stream.drift().total / 1000 == pytest.approx(100.001, abs=1e-5)
    assert energy.ravel() == pytest.approx([1, 9.999, 0.999, -1.002], abs=1e-4)


def test_a_sample_right_at_the_gate_does_not_move_the_pedestal(device):
    drift = Drift([[400] * 3], 4, [[1] * 3], n_sigma=2)
    with Calibrator(1, 3, "u2", Corrections(drift=drift), device=device) as stream:
        stream.convert(np.uint16([[[98, 101, 102]]]))
        assert stream.drift().total.tolist() == [[400, 401, 400]]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["i1", "i4"])
def test_other_integers_on_the_gpu(dtype):
    case = reference.random_case(1, (2, 3, 5), dtype)
    case.frames[0] *= -1
    with Calibrator(3, 5, dtype, case.corrections, batch_size=2, device="gpu") as stream:
        energy = stream.convert(case.frames).values
    assert_same_bits(energy, reference.signals(case.frames, case.corrections)[0])


def test_a_result_on_the_gpu_outlives_its_calibrator(gpu):
    frames = to_device(np.uint16([[[3, 5]], [[7, 9]]]))
    assert to_host(calibrate(frames, 1, 2)).tolist() == [[[1, 2]], [[3, 4]]]


@pytest.mark.parametrize(
    ("signs", "below", "bright", "sparse"),
    [
        ((500, 500, 1000), 0.5, 0, 0),
        ((700, 300, 1000), 0.7, 0, 0),
        ((701, 299, 2000), 0.701, 1, 1),
        ((300, 700, 1000), 0.3, 0, 0),
        ((299, 701, 1000), 0.299, 0, 1),
        ((25, 0, 1000), 1, 0, 0),
        ((26, 0, 26), 1, 1, 1),
        ((0, 0, 1000), np.nan, 0, 0),
        ((0, 0, 0), np.nan, 2, 2),
    ],
)
def test_the_check_of_the_pedestal(signs, below, bright, sparse):
    signs = np.array([signs])
    np.testing.assert_array_equal(share_below(signs), [below])
    assert [frame_status(signs, sparse=rule)[0] for rule in (False, True)] == [bright, sparse]


def test_wrong_arguments_are_refused():
    frames = np.zeros((2, 3, 4), np.uint16)
    for error, message, arguments, options in [
        (ValueError, "Frames must have shape", (frames[0, 0], 0), {}),
        (ValueError, "pedestal must have shape", (frames, np.zeros((4, 3))), {}),
        (ValueError, "photon_energy must be", (frames, 0), {"photon_energy": 0}),
        (ValueError, "keys must be", (frames, np.zeros((2, 1, 3, 4))), {"keys": [0, 2]}),
        (TypeError, "raw uint16", (frames.astype("i4"), np.zeros((3, 3, 4))), {}),
        (TypeError, "mask would be ignored", (np.ma.array(frames), 0), {}),
    ]:
        with pytest.raises(error, match=message):
            calibrate(*arguments, **options, device="cpu")
    with Calibrator(3, 4, "u1", Corrections(), device="cpu") as stream:
        with pytest.raises(TypeError, match="takes uint8 frames"):
            stream.convert(frames)
        with pytest.raises(ValueError, match="No pedestal is tracked"):
            stream.drift()
    with pytest.raises(ValueError, match="closed"):
        stream.finish()
