"""Dark runs, against exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from gpukernels.device.arrays import load_cupy
from gpukernels.histogram import Pedestal
from tests.gpukernels.histogram.reference import host, noise


def measured(*stacks, **options):
    pedestal = Pedestal(*stacks[0].shape[1:], **options)
    for stack in stacks:
        pedestal.add(stack)
    return pedestal


def exact(samples):
    """Count, mean and standard deviation of each pixel's finite samples."""

    def of_pixel(column):
        values = [Fraction(value) for value in column.tolist() if math.isfinite(value)]
        if not values:
            return 0, np.nan, np.nan
        mean = sum(values) / len(values)
        variance = sum((value - mean) ** 2 for value in values) / len(values)
        unit = Fraction(2) ** math.frexp(max(map(abs, values)))[1]  # or the variance may overflow
        return len(values), float(mean), math.sqrt(variance / unit**2) * float(unit)

    return np.apply_along_axis(lambda column: np.array(of_pixel(column), float), 0, samples)


@pytest.mark.parametrize("dtype", ["uint16", "int8", "int32"])
def test_integers_are_exact_up_to_their_limits(device, dtype):
    limits = np.iinfo(dtype)
    frames = noise((19, 3, 45), dtype, limits.min, limits.max)
    frames[:, 0] = limits.max - noise((19, 45), dtype, 0, 2)  # a large mean and a tiny spread
    frames[:, 1, :2] = limits.min, 5
    pedestal = measured(frames[:11], frames[11:][::-1], invalid_value=5, device=device)
    count, mean, spread = exact(np.where(frames == 5, np.nan, frames))
    np.testing.assert_array_equal(pedestal.count(), count)
    np.testing.assert_array_equal(pedestal.mean(), mean)
    np.testing.assert_allclose(pedestal.noise(), spread, rtol=4e-16)  # the root is rounded twice


def wild_floats(dtype):
    rng = np.random.default_rng(0)
    frames = noise((24, 3, 12), dtype, -5, 5)
    frames[:, 0] = 1e6 + rng.normal(0, 0.1, (24, 12))
    frames[:, 1] *= np.logspace(-12, 12, 24, dtype=dtype)[:, None]  # the level keeps rising
    frames[:, 2, :4] = rng.random((24, 4)) * [0, np.finfo(dtype).max / 4, 1e-40, np.nan]
    return frames


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 32), ("float64", 52)])
def test_floats_are_good_to_their_pixels_largest_sample(device, dtype, bits):
    frames = wild_floats(dtype)
    pedestal, (count, mean, spread) = measured(frames, device=device), exact(frames)
    largest = np.where(np.isfinite(frames), np.abs(frames), 0).max(axis=0).astype(float)
    np.testing.assert_array_equal(pedestal.count(), count)
    for ours, theirs in [(pedestal.mean(), mean), (pedestal.noise(), spread)]:
        assert np.array_equal(np.isnan(ours), count == 0)
        assert (np.abs(ours - theirs) <= largest * 2.0**-bits)[count > 0].all()
        np.testing.assert_allclose(ours[0], theirs[0], rtol=4e-16)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_order_batching_or_back_end_changes_a_bit(device, dtype):
    frames = wild_floats(dtype)
    whole, streamed = measured(frames, device="cpu").sums(), Pedestal(3, 12, device=device)
    for piece in np.split(frames, 8):
        streamed.add(piece)
        streamed.sums()  # so that each piece is a launch
    a, b, c = (measured(piece, device=device).sums() for piece in np.split(frames, [5, 15]))
    for sums in [streamed.sums(), a + b + c, c + (a + b), (c + a) + b]:
        np.testing.assert_array_equal(sums.terms, whole.terms)
        np.testing.assert_array_equal(sums.level, whole.level)


def test_each_gain_stage_has_its_own_pedestal(device):
    values, bits = noise((30, 2, 9), high=0x4000), noise((30, 2, 9), high=4, seed=1)
    bits[:, 0, 0], values[:2] = 0, [[[0]], [[0x3FFF]]]
    frames = values | bits << 14
    pedestal = measured(frames, gain_stages=True, invalid_value=0xFFFF, device=device)
    for stage, pattern in enumerate([0, 1, 3]):
        count, mean, spread = exact(
            np.where((bits == pattern) & (frames != 0xFFFF), values, np.nan)
        )
        np.testing.assert_array_equal(pedestal.count()[stage], count)
        np.testing.assert_array_equal(pedestal.mean()[stage], mean)
        np.testing.assert_allclose(pedestal.noise()[stage], spread, rtol=4e-16)


def test_device_frames_give_device_results(gpu):
    frames, cupy = noise((10, 4, 5)), load_cupy()
    pedestal = measured(frames[::2].astype(">u2"), cupy.asarray(frames)[1::2], device=gpu)
    assert isinstance(pedestal.mean(), cupy.ndarray)
    np.testing.assert_array_equal(host(pedestal.mean()), frames.mean(axis=0))


def test_threads_and_a_real_dark_run(sample_data):
    dark = np.load(sample_data("histogram/ccd_dark_bright.npz"))["dark"]
    pedestal = measured(np.tile(dark, (4, 1, 1)), threads=2, device="cpu")
    assert pedestal.mean()[0, 0] == 14.44
    assert pedestal.noise()[0, 0] == pytest.approx(2.67701, abs=5e-6)
    assert (pedestal.noise() ** 2).mean() * 50 / 49 == pytest.approx(9.5259, abs=5e-5)


def test_misuse():
    with pytest.raises(TypeError, match="takes uint16 frames, not int8"):
        measured(noise((1, 1, 1)), noise((1, 1, 1), "int8"))
    with pytest.raises(TypeError, match="raw uint16"):
        Pedestal(1, 1, "float32", gain_stages=True)
    with pytest.raises(ValueError, match="no frames"):
        Pedestal(1, 1).mean()
    with pytest.raises(ValueError, match="merge only"):
        Pedestal(1, 1, "uint16").sums() + Pedestal(1, 1, "int32").sums()
    with Pedestal(1, 1, "uint16") as pedestal:
        assert np.isnan(pedestal.mean()).all()
    with pytest.raises(ValueError, match="closed"):
        pedestal.mean()
