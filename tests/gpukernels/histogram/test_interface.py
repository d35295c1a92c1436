"""What goes in, what comes out, what is refused, and use from several threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpukernels.histogram import PixelHistogram
from tests.gpukernels.histogram.reference import assert_counts, filled, noise

AXIS = (9, 2, 20)


def read_only(frames, folder):
    return np.frombuffer(frames.tobytes(), frames.dtype).reshape(frames.shape)


def memory_mapped(frames, folder):
    np.save(folder / "frames.npy", frames)
    return np.load(folder / "frames.npy", mmap_mode="r")


def strided(frames, folder):
    return np.repeat(frames[::-1], 2, axis=2)[::-1, :, ::2]


def fortran_ordered(frames, folder):
    return np.asfortranarray(frames)


def big_endian(frames, folder):
    return frames.astype(frames.dtype.newbyteorder(">"))


def unaligned(frames, folder):
    shifted = np.empty(frames.nbytes + 1, np.uint8)[1:].view(frames.dtype).reshape(frames.shape)
    shifted[...] = frames
    assert not shifted.flags.aligned
    return shifted


@pytest.mark.parametrize("dtype", ["uint16", "float64"])
@pytest.mark.parametrize(
    "lay_out", [read_only, memory_mapped, strided, fortran_ordered, big_endian, unaligned]
)
def test_any_memory_layout(device, tmp_path, lay_out, dtype):
    frames = noise((21, 3, 5), dtype)
    assert_counts(filled(lay_out(frames, tmp_path), *AXIS, batch_size=8, device=device), frames)


@pytest.mark.parametrize("length", [1, 3, 8, 20])
@pytest.mark.parametrize("register", [False, True])
def test_frames_may_be_overwritten_once_filled(device, length, register):
    frames = noise((3 * length, 3, 5))
    buffer = np.empty_like(frames[:length])
    with PixelHistogram(3, 5, *AXIS, batch_size=8, device=device) as histogram:
        if register:
            histogram.register_input_buffer(buffer)
        for piece in np.split(frames, 3):
            buffer[...] = piece
            histogram.fill_histogram(buffer)
            buffer[...] = 0
        assert_counts(histogram, frames)


def test_one_frame_needs_no_leading_axis(device):
    frames = noise((1, 3, 5))
    assert_counts(filled(frames[0], *AXIS, device=device), frames)


def test_no_frames_give_zeros(device):
    none = noise((0, 3, 5))
    histogram = PixelHistogram(3, 5, *AXIS, device=device)
    assert_counts(histogram, none)
    histogram.fill_histogram(none)
    assert_counts(histogram, none)


@pytest.mark.parametrize(("dtype", "storage"), [("uint16", "uint32"), ("int32", "float32")])
@pytest.mark.parametrize("order", "CF")
def test_values_fills_out(device, monkeypatch, dtype, storage, order):
    monkeypatch.setattr("gpukernels.histogram.cuda._BYTES_PER_TRANSFER", 400)
    frames = noise((20, 3, 5), dtype)
    histogram = filled(frames, *AXIS, storage_dtype=storage, device=device)
    out = np.full(histogram.shape, 77, storage, order)
    assert histogram.values(out=out) is out
    np.testing.assert_array_equal(out, histogram.values())
    assert_counts(histogram, frames)


def test_results_are_copies(device):
    frames = noise((20, 3, 5))
    histogram = filled(frames, *AXIS, device=device)
    histogram.values()[...] = histogram.overflow()[...] = 77
    assert_counts(histogram, frames)


def test_copy_false_is_a_read_only_view_on_the_cpu_alone(device):
    frames = noise((20, 3, 5))
    histogram = filled(frames[:10], *AXIS, device=device)
    view = histogram.values(copy=False)
    np.testing.assert_array_equal(view, histogram.values())
    assert np.shares_memory(view, histogram.values(copy=False)) == (device == "cpu")
    assert view.flags.writeable == (device == "gpu")
    histogram.fill_histogram(frames[10:])
    assert_counts(histogram, frames)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rows": 0}, ValueError, "rows must be a whole number of 1 or more"),
        ({"cols": 2.0}, ValueError, "cols must be a whole number"),
        ({"n_bins": 0}, ValueError, "n_bins must be a whole number from 1 to"),
        ({"n_bins": True}, ValueError, "n_bins must be a whole number"),
        ({"n_bins": 2**24 + 1}, ValueError, "n_bins must be .* to 16,777,216"),
        ({"xmin": np.nan}, ValueError, "must be finite"),
        ({"xmax": np.inf}, ValueError, "must be finite"),
        ({"xmin": -1e308, "xmax": 1e308}, ValueError, "must be finite"),
        ({"xmin": "0"}, TypeError, "xmin must be a number"),
        ({"xmin": 4}, ValueError, "xmin must be below xmax"),
        ({"xmin": 5}, ValueError, "xmin must be below xmax"),
        ({"xmin": 1, "xmax": 1 + 2**-52}, ValueError, "cannot tell 4 bins apart"),
        ({"dtype": "float16"}, TypeError, "dtype must be one of .* not float16"),
        ({"dtype": "pixels"}, TypeError, "not 'pixels'"),
        ({"storage_dtype": "int32"}, TypeError, "storage_dtype must be one of"),
        ({"storage_dtype": None}, TypeError, "storage_dtype must be one of .* not None"),
        ({"batch_size": 0}, ValueError, "batch_size must be a whole number of 1 or more"),
        ({"threads": -1}, ValueError, "threads must be a whole number of 1 or more"),
        ({"gpu_memory_limit": "1GB"}, ValueError, "gpu_memory_limit must be a whole number"),
        ({"device": "cuda"}, ValueError, "device must be"),
    ],
)
def test_bad_parameters(change, error, message):
    with pytest.raises(error, match=message):
        PixelHistogram(**{"rows": 2, "cols": 3, "n_bins": 4, "xmin": 0, "xmax": 4} | change)


def test_refused_frames_change_nothing(device):
    frames = noise((4, 3, 5))
    histogram = PixelHistogram(3, 5, *AXIS, device=device)
    with pytest.raises(TypeError, match=r"must be one of .* not float16"):
        histogram.fill_histogram(frames.astype("float16"))
    assert histogram.dtype is None
    histogram.fill_histogram(frames)
    for other in ("uint8", "int16", "float32", "bool"):
        with pytest.raises(TypeError, match=f"takes uint16 frames, not {other}"):
            histogram.fill_histogram(frames.astype(other))
    with pytest.raises(TypeError, match="mask would be ignored"):
        histogram.fill_histogram(np.ma.masked_less(frames, 3))
    for shape in [(), (15,), (5, 3), (4, 5, 3), (4, 15), (1, 4, 3, 5)]:
        with pytest.raises(ValueError, match=r"shape \(n, 3, 5\)"):
            histogram.fill_histogram(np.zeros(shape, np.uint16))
    assert_counts(histogram, frames)


def test_a_declared_dtype_binds_the_first_frames(device):
    with pytest.raises(TypeError, match="takes uint16 frames, not uint8"):
        filled(noise((1, 3, 5), "uint8"), *AXIS, dtype="uint16", device=device)


def test_bad_outputs_and_buffers(device):
    histogram = PixelHistogram(3, 5, *AXIS, dtype="uint16", device=device)
    good = np.zeros(histogram.shape, np.uint32)
    for take in (histogram.values, histogram.register_output_buffer):
        with pytest.raises(TypeError, match="not list"):
            take(good.tolist())
        with pytest.raises(TypeError, match="must hold uint32"):
            take(good.astype("int32"))
        with pytest.raises(ValueError, match="must have shape"):
            take(good[:2])
        with pytest.raises(ValueError, match="read-only"):
            take(read_only(good, None))
    with pytest.raises(ValueError, match="C-contiguous"):
        histogram.register_input_buffer(noise((4, 3, 5))[::2])
    with pytest.raises(TypeError, match="takes uint16"):
        histogram.register_input_buffer(noise((4, 3, 5), "uint8"))
    with pytest.raises(ValueError, match="must have shape"):
        histogram.register_input_buffer(noise((4, 5, 3)))


def test_a_closed_histogram_says_so(device):
    frames = noise((4, 3, 5))
    with filled(frames, *AXIS, device=device) as histogram:
        assert repr(histogram) == f"<PixelHistogram 3 x 5, 9 bins on [2, 20), 4 frames, {device}>"
    histogram.close()
    for use in (histogram.values, histogram.reset, lambda: histogram.fill_histogram(frames)):
        with pytest.raises(ValueError, match="closed"):
            use()


@pytest.fixture
def eager_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("eager_thread_switches")
def test_concurrent_fills_lose_nothing(device):
    frames = noise((120, 3, 5))
    histogram = PixelHistogram(3, 5, *AXIS, batch_size=16, device=device)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(histogram.fill_histogram, np.split(frames, 40)))
    assert_counts(histogram, frames)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_python_runs_while_the_cpu_counts(dtype):
    frames = np.zeros((64, 256, 256), dtype)
    histogram = PixelHistogram(256, 256, 1, 0, 1, batch_size=64, threads=1, device="cpu")
    ends = histogram.values(copy=False).reshape(-1)[:: 256 * 256 - 1]

    def caught_half_way(filling):
        # One kernel call counts both pixels, and `tolist` reads both without yielding the GIL.
        while not filling.done():
            first, last = ends.tolist()
            if first != last:
                return True
        return False

    with ThreadPoolExecutor(1) as pool:
        fills = (pool.submit(histogram.fill_histogram, frames) for _ in range(200))
        assert any(map(caught_half_way, fills))
