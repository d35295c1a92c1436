"""The lanes against NumPy, and on other processors than this one."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from numba import njit

from gpukernels import _simd as simd
from gpukernels._simd import convert, gather, load, store


@njit
def compare_and_total(values, others):
    first, second = load(values, 0, 16), load(others, (1, 2), 16)
    return simd.bits(first != second), simd.bits(first >= second), simd.total(second * 2)


@njit
def gather_as_floats(table, places, out):
    left, right = gather(table, load(places, 0), 3, 2)
    store(out, 0, convert(left, np.float64))
    store(out, 1, convert(convert(right, np.int32), np.float64))


@njit
def pack(values, out):
    lanes = load(values, 0)
    kept = simd.bits(lanes > 0)
    store(out, 0, simd.permute(lanes, load(simd.PACKING_ORDER, kept)))
    return simd.count_bits(kept), simd.lowest_bit(kept)


def check_packing():
    values, out = np.float32([0, -1, 5, 0, 7, 2, -3, 1]), np.empty(8, np.float32)
    assert pack(values, out) == (4, 2)
    assert out[:4].tolist() == [5, 7, 2, 1]


def test_wide_lanes_compare_as_numpy_does():
    values, others = np.random.default_rng(0).integers(4, size=(2, 36)).astype(np.float32)
    values[3] = np.nan
    first, second, powers = values[:16], others[20:], 1 << np.arange(16)
    expected = (first != second) @ powers, (first >= second) @ powers, 2 * second.sum()
    assert compare_and_total(values, others.reshape(2, 18)) == expected


@pytest.mark.parametrize("dtype", ["u2", "i2", "i4"])
def test_gathered_integers_keep_their_sign(dtype):
    table, out = np.arange(-20, 20).astype(dtype), np.empty((2, 8))
    places = np.int32([5, 0, 35, 16, 16, 2, 30, 9])
    gather_as_floats(table, places, out)
    np.testing.assert_array_equal(out, [table[places + 3], table[places + 4]])


def test_packing():
    check_packing()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_packing_without_avx2():
    older = {**os.environ, "NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    code = "from tests.gpukernels.test_simd import check_packing; check_packing()"
    subprocess.run([sys.executable, "-c", code], env=older, check=True, timeout=120)
