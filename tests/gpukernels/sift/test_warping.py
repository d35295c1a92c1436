"""Warping against SciPy."""

import numpy as np
import pytest
from scipy import ndimage

from gpukernels.device.arrays import is_device_array
from gpukernels.sift import warp, warp_batch
from gpukernels.sift.warping import warp_with_lost
from tests.gpukernels.sift.scenes import motion

SHAPE = (21, 35)
TURN = motion(SHAPE, 25, (1.3, -2.1), 1.1)
PERSPECTIVE = np.array([[1.01, 0.1, -2.3], [0.03, 0.9, 1.1], [0.004, -0.01, 1.2]])


def by_scipy(image, matrix, fill=0, margin=0):
    y, x = np.mgrid[-margin : image.shape[0] + margin, -margin : image.shape[1] + margin]
    x, y, w = np.tensordot(matrix, [x, y, np.ones_like(x)], 1)
    return ndimage.map_coordinates(image.astype(float), [y / w, x / w], order=1, cval=fill)


def noise(dtype, shape=SHAPE):
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "fb":
        values = random.normal(size=shape) * 10.0 ** random.integers(-6, 3, (shape[0], 1))
        return values > 0 if dtype.kind == "b" else values.astype(dtype)
    limits = np.iinfo(dtype)
    return random.integers(limits.min, limits.max, shape, dtype.newbyteorder("="), True).astype(
        dtype
    )


def check_dtype(dtype, device):
    image = noise(dtype)
    found, expected = warp(image, TURN, fill=1, device=device), by_scipy(image, TURN, fill=1)
    assert found.dtype == image.dtype.newbyteorder("=")
    if image.dtype.kind == "f":
        limits = np.finfo(image.dtype)
        np.testing.assert_allclose(
            found, expected, max(0.501 * limits.eps, 1e-9), limits.smallest_subnormal
        )
    else:
        assert abs(found - expected).max() <= 0.5 + 1e-12 * float(image.max())
    np.testing.assert_array_equal(warp(image, motion(SHAPE, 180), device=device), image[::-1, ::-1])


@pytest.mark.parametrize("dtype", ["?", "u1", ">u2", "i8", "f2", "f4", "f8"])
def test_the_cpu_keeps_the_dtype(dtype):
    check_dtype(dtype, "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", ">u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
)
def test_the_gpu_keeps_the_dtype(dtype):
    check_dtype(dtype, "gpu")


def test_a_batch_of_colour_frames_with_a_margin(device):
    frames = np.random.default_rng(1).random((2, *SHAPE, 3))
    found = warp_batch(frames, [TURN, PERSPECTIVE], fill=np.nan, margin=3, device=device)
    for frame, matrix, aligned in zip(frames, [TURN, PERSPECTIVE], found, strict=True):
        expected = [by_scipy(frame[..., k], matrix, np.nan, 3) for k in range(3)]
        np.testing.assert_allclose(aligned, np.stack(expected, axis=2), atol=1e-12)


def test_neighbours_of_no_weight_do_not_spread_and_the_largest_value_does_not_wrap(device):
    image, half_right = noise("f8"), motion(SHAPE, shift=(0.5, 0))
    image[5, 7] = np.nan
    assert np.argwhere(np.isnan(warp(image, half_right, device=device))).tolist() == [
        [5, 6],
        [5, 7],
    ]
    bright = warp(np.full(SHAPE, 2**63 - 1), half_right, shape=(4, 5), device=device)
    assert bright.shape == (4, 5)
    assert bright.min() >= 2**63 - 1024


@pytest.mark.parametrize("shape", [(1, 19), (19, 1), (2, 8), (3, 17)], ids=str)
def test_the_last_row_and_column_are_reached_and_not_passed(device, shape):
    image, zoom = noise("f8", shape), np.diag([0.25, 0.25, 1])
    larger = tuple(4 * side for side in shape)
    expected = ndimage.affine_transform(image, zoom, output_shape=larger, order=1, cval=np.nan)
    found = warp(image, zoom, shape=larger, fill=np.nan, device=device)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_cupy_in_gives_cupy_out(gpu):
    import cupy

    image = noise("f8")
    found = warp(cupy.asarray(image)[::-1], TURN)
    assert is_device_array(found)
    np.testing.assert_allclose(found.get(), by_scipy(image[::-1], TURN), atol=1e-9)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"fill": fill}, "uint16 can hold") for fill in (-1, 0.5, np.nan, 65536, "0", 10**30)),
        ({"margin": -1}, "margin"),
        ({"interpolation": "lanczos"}, "nearest, linear, cubic"),
        ({"field": np.zeros((2, 2, 2))}, "node_spacing"),
        ({"field": np.zeros((2, 2, 3)), "node_spacing": 8}, "node_rows, node_cols, 2"),
        ({"field": np.full((1, 1, 2), np.nan), "node_spacing": 8}, "finite"),
        ({"matrix": np.eye(2)}, "3 x 3"),
        ({"matrix": np.full((3, 3), np.inf)}, "finite"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        warp(noise("u2"), **{"matrix": TURN, **options})


def test_an_absurd_margin_is_refused_before_allocating():
    with pytest.raises(MemoryError, match="smaller margin"):
        warp(noise("u2"), TURN, margin=10**7)


@pytest.mark.parametrize(("interpolation", "order"), [("nearest", 0), ("linear", 1), ("cubic", 3)])
def test_a_bend_and_a_matrix_move_all_channels_in_one_resampling(device, interpolation, order):
    random = np.random.default_rng(2)
    frames, spacing, margin = random.random((2, *SHAPE, 2)), 7.5, 2
    field = random.normal(size=(2, 3, 4, 2)).astype("f4")  # The last nodes lie inside the frame.
    how = {"field": field, "node_spacing": spacing, "margin": margin, "fill": np.nan}
    found = warp_batch(
        frames, [TURN, PERSPECTIVE], interpolation=interpolation, device=device, **how
    )
    y, x = np.mgrid[-margin : SHAPE[0] + margin, -margin : SHAPE[1] + margin]
    for frame, matrix, nodes, aligned in zip(
        frames, [TURN, PERSPECTIVE], field, found, strict=True
    ):
        dx, dy = (
            ndimage.map_coordinates(nodes[..., k], [y / spacing, x / spacing], float, 1, "nearest")
            for k in range(2)
        )
        u, v, w = np.tensordot(matrix, [x + dx, y + dy, np.ones_like(x)], 1)
        for k in range(2):
            expected = ndimage.map_coordinates(
                frame[..., k], [v / w, u / w], order=order, cval=np.nan
            )
            np.testing.assert_allclose(aligned[..., k], expected, atol=1e-8)  # The filter is cut.


@pytest.mark.parametrize("shape", [(1, 5), (2, 3), (37, 70)], ids=str)
def test_the_spline_is_scipys_at_any_size(device, shape):
    image, zoom = np.random.default_rng(0).random(shape), np.diag([0.75, 0.625, 1])
    expected = ndimage.affine_transform(image, [0.625, 0.75], order=3)
    found = warp(image, zoom, interpolation="cubic", device=device)
    np.testing.assert_allclose(found, expected, atol=1e-8)  # The filter is cut.


def test_splines_are_made_a_few_frames_at_a_time(gpu, monkeypatch):
    monkeypatch.setattr("gpukernels.sift.cuda_warping.SPLINE_BATCH_BYTES", 2 * 8 * 5 * 6)
    random = np.random.default_rng(0)
    frames, matrices = random.random((3, 5, 6)), [motion((5, 6), k) for k in (5, 10, 15)]
    how = {"interpolation": "cubic", "field": random.random((3, 2, 2, 2)), "node_spacing": 4}
    on_gpu, on_cpu = (warp_batch(frames, matrices, device=d, **how) for d in ("gpu", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-12)


def test_the_overshoot_of_a_spline_is_clipped(device):
    edge = np.tile(np.uint8([0] * 9 + [255] * 9), (3, 1))
    exact = ndimage.shift(edge.astype(float), (0, -0.4), order=3)
    assert exact.min() < -10 < 265 < exact.max()
    found = warp(edge, motion(edge.shape, shift=(0.4, 0)), interpolation="cubic", device=device)
    np.testing.assert_array_equal(found, exact.round().clip(0, 255))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gap_spreads_no_further_with_a_spline_and_does_not_ring(device, bad):
    y, x = np.indices(SHAPE)
    whole = 1000 + 10 * np.sin(x / 5) * np.cos(y / 4)
    image = whole.copy()
    image[5, 7] = image[10:15, 18:25] = bad
    cubic, linear = (warp(image, TURN, interpolation=i, device=device) for i in ("cubic", "linear"))
    known = np.isfinite(linear)
    np.testing.assert_array_equal(np.isfinite(cubic), known)
    expected = warp(whole, TURN, interpolation="cubic", device=device)
    assert abs(cubic - expected)[known].max() < 0.5  # Neighbours differ by up to 2.5.


def test_a_hot_pixel_has_a_limited_reach(device):
    image = np.ones((3, 64))
    image[1, 5] = 1e30
    found = warp(image, motion(image.shape, shift=(0.5, 0)), interpolation="cubic", device=device)
    np.testing.assert_allclose(found[:, 23:-1], 1, atol=1e-12)


@pytest.mark.parametrize("dtype", ["u8", "i8", ">i2", "?"])
def test_nearest_copies_samples_exactly(device, dtype):
    image = noise(dtype)
    found = warp(image, motion(SHAPE, shift=(2.5, -1.4)), interpolation="nearest", device=device)
    np.testing.assert_array_equal(found[2:, :-3], image[1:-1, 3:])


@pytest.mark.parametrize("interpolation", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("degrees", [0, 180])
def test_a_hair_outside_is_inside(device, interpolation, degrees):
    image = np.random.default_rng(0).integers(10, 100, SHAPE, "u1")
    how = {"interpolation": interpolation, "device": device}
    found = warp(image, motion(SHAPE, degrees, (1e-3, -1e-3)), **how)
    np.testing.assert_array_equal(found, np.rot90(image, degrees // 90))
    assert (warp(image, motion(SHAPE, degrees, (0.01, 0)), **how) == 0).sum() == SHAPE[0]


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_lost_samples_leave_no_trace_in_others(interpolation):
    frames = np.full((1, *SHAPE), 100, "u1")
    frames[0, 4, 5], frames[0, :, 28:] = 255, 254  # The step overshoots.
    half = motion(SHAPE, shift=(0.5, 0))[None]
    found = warp_with_lost(frames, half, 255, interpolation=interpolation, device="cpu")[0]
    assert np.argwhere(found == 255).tolist() == [[4, 4], [4, 5]]
    assert set(found[:, :16].flat) == {100, 255}


@pytest.mark.parametrize("dtype", ["u2", "f8"])
@pytest.mark.parametrize(
    ("degrees", "shift"),
    [
        (0, (3.3, -2.6)),
        (0, (-150.5, 1)),
        (0, (4, 0.25)),
        (0, (295.5, 0)),
        (0, (-1e30, 0)),
        (4, (1, 2)),
    ],
    ids=str,
)
def test_shifts_and_turns_over_several_tiles_and_threads(dtype, degrees, shift, monkeypatch):
    monkeypatch.setattr("gpukernels.sift.cpu_warping._PIXELS_WORTH_A_THREAD", 1)
    image = np.random.default_rng(0).integers(0, 65536, (70, 301)).astype(dtype)
    matrix = motion(image.shape, degrees, shift)
    alone, shared = (warp(image, matrix, fill=7, margin=2, device="cpu", threads=n) for n in (1, 3))
    expected = by_scipy(image, matrix, fill=7, margin=2)
    grazing = (expected == 7) & (alone != 7)
    assert grazing.sum() <= 3 * bool(degrees)
    assert abs(alone - expected)[~grazing].max() <= 0.5 * (dtype == "u2") + 1e-7
    np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize("spacing", [0.7, 33.5, 200])
def test_a_bend_is_followed_across_tiles(spacing):
    shape, random = (5, 270), np.random.default_rng(0)
    field = np.zeros((2, int(250 / spacing) + 1, 2), "f4")
    field[..., 0] = random.uniform(-3, 3, field.shape[1])
    ramp = np.tile(np.arange(300.0), (5, 1))
    how = {"field": field, "node_spacing": spacing, "shape": shape, "margin": 3, "device": "cpu"}
    found = warp(ramp, motion(shape, shift=(10, 0)), **how)[4]
    x = np.arange(-3, 273)
    bend = np.interp(x, spacing * np.arange(field.shape[1]), field[0, :, 0])
    np.testing.assert_allclose(found, x + 10 + bend, atol=1e-9)
