"""Frames of 64 bits give what the same values give in fewer."""

import numpy as np
import pytest

import gpuflow
from gpukernels.paint.simulation import cartoon
from tests.gpuflow.helpers import random_frames

HERE = {"workers": 0, "device": "cpu", "quiet": True}


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_detector_jobs(tmp_path, device, dtype):
    frames = random_frames((8, 6, 10)).astype(dtype) + 2**40
    frames[0] = np.iinfo(dtype).max
    options = HERE | {"device": device, "invalid_value": "max"}
    dark = gpuflow.measure_pedestal(frames, tmp_path / "dark", **options)
    np.testing.assert_array_equal(dark.pedestal, frames[1:].sum(axis=0) / 7)
    bins = {"n_bins": 4, "xmin": 2**40, "xmax": 2**40 + 4}
    counted = gpuflow.pixel_histogram(frames, tmp_path / "counts", **bins, **options)
    expected = [(frames == 2**40 + step).sum(axis=0) for step in range(4)]
    np.testing.assert_array_equal(counted.counts, np.stack(expected, axis=-1))
    assert (counted.invalid == 1).all()


def test_paint_takes_values_that_fit_8_or_16_bits(tmp_path):
    lines, painted = cartoon(2, (200, 240))

    def paint(name, convert):
        keys = {1: convert(painted[0])}
        return gpuflow.paint_frames(convert(lines), tmp_path / name, keys=keys, **HERE)

    expected = paint("bytes", np.uint8)
    assert paint("int", np.int64).equals(expected)
    assert paint("deep", lambda pixels: 257 * np.uint64(pixels)).equals(expected)
    assert paint("float", np.float64).equals(expected)
    for name, convert in {
        "fractions": lambda p: p / 255,
        "wide": lambda p: np.int64(p) << 9,
    }.items():
        with pytest.raises(gpuflow.InputError, match="whole numbers of 8 or 16 bits"):
            paint(name, convert)
