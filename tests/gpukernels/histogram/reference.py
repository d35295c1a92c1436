"""An independent answer, and the few dtype pairs that the tests compile."""

import numpy as np

from gpukernels.histogram import PixelHistogram

# Each pair costs a compilation on each back end. These cover every frame and counter dtype.
DTYPE_PAIRS = [
    ("uint8", "uint32"),
    ("int8", "uint32"),
    ("uint16", "uint32"),
    ("int16", "uint8"),
    ("uint32", "uint16"),
    ("int32", "uint64"),
    ("float32", "uint32"),
    ("float64", "uint32"),
]


def edges_of(n_bins, xmin, xmax):
    return np.array([xmin + (i * (xmax - xmin)) / n_bins for i in range(n_bins)] + [xmax], float)


def expected_slots(frames, n_bins, xmin, xmax):
    """(rows, cols, n_bins + 3): underflow, the bins, overflow, invalid."""
    values = np.asarray(frames).astype(np.float64)
    slots = np.searchsorted(edges_of(n_bins, xmin, xmax), values, side="right")
    slots[np.isnan(values)] = n_bins + 2
    counts = np.zeros((*values.shape[1:], n_bins + 3), np.uint64)
    _, rows, cols = np.indices(values.shape)
    np.add.at(counts, (rows, cols, slots), 1)
    return counts


def host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def assert_counts(histogram, frames):
    """Check every result of `histogram` against what `frames` should give."""
    axis, storage = histogram.axis, histogram.storage_dtype
    slots = expected_slots(frames, axis.n_bins, axis.xmin, axis.xmax)
    exact = slots[..., 1:-2]
    kept = np.minimum(exact, np.iinfo(storage).max) if storage.kind == "u" else exact
    assert histogram.n_frames == len(frames)
    for result, expected in [
        (histogram.values(), kept.astype(storage)),
        (histogram.underflow(), slots[..., 0]),
        (histogram.overflow(), slots[..., -2]),
        (histogram.invalid(), slots[..., -1]),
        (histogram.saturated(), (exact - kept).sum(axis=-1)),
    ]:
        np.testing.assert_array_equal(host(result), expected, strict=True)


def filled(frames, n_bins, xmin, xmax, **options):
    histogram = PixelHistogram(*frames.shape[-2:], n_bins, xmin, xmax, **options)
    histogram.fill_histogram(frames)
    return histogram


def noise(shape, dtype="uint16", low=0, high=24, seed=0):
    """Random frames. Float ones also hold NaN and both infinities."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind != "f":
        return rng.integers(max(low, np.iinfo(dtype).min), high, shape).astype(dtype)
    frames = rng.uniform(low, high, shape).astype(dtype)
    odd = rng.random(shape) < 0.1
    frames[odd] = rng.choice([np.nan, np.inf, -np.inf], odd.sum())
    return frames


def on_and_beside(edges, dtype):
    """Each edge in `dtype` with its two neighbours, as one-pixel frames."""
    with np.errstate(over="ignore"):
        on = edges.astype(dtype)
        beside = [np.nextafter(on, on.dtype.type(limit)) for limit in (-np.inf, np.inf)]
    return np.concatenate([on, *beside]).reshape(-1, 1, 1)


def counted_many_times(frame, times, **options):
    """A histogram of `frame`, `times` over, built by doubling."""
    histogram = PixelHistogram(*frame.shape, 2, 0, 2, **options)
    for digit in f"{times:b}":
        histogram.merge(histogram)
        if digit == "1":
            histogram.fill_histogram(frame)
    return histogram


def corrected(frames, pedestal=None, gain=None, invalid_value=None, gain_stages=False):
    """The float64 values that static corrections should bin."""
    stage = np.array([0, 1, 3, 2])[frames >> 14] if gain_stages else np.zeros(frames.shape, int)
    values = (frames & 0x3FFF if gain_stages else frames).astype(np.float64)

    def by_stage(planes, neutral):
        table = np.full((4, *frames.shape[1:]), np.nan)
        if planes is None:
            table[:3] = neutral
        else:
            planes = np.reshape(planes, (-1, *frames.shape[1:]))
            table[: len(planes)] = planes
        return np.take_along_axis(table, stage, axis=0)

    offset, divisor = by_stage(pedestal, 0), by_stage(gain, 1)
    valid = np.isfinite(offset) & np.isfinite(divisor) & (divisor != 0) & (frames != invalid_value)
    with np.errstate(all="ignore"):
        return np.where(valid, (values - offset) / divisor, np.nan)


def tracked(frames, drift):
    """The residuals, as float64, and the final total."""
    total, residuals = np.array(drift.total, np.float64), []
    gate = np.float32(drift.n_sigma) * np.float32(drift.noise)
    for frame in frames:
        mean = total * (1 / drift.n_darks)
        residuals.append(frame.astype(np.float32) - mean.astype(np.float32))
        total = np.where(np.abs(residuals[-1]) < gate, total + (frame - mean), total)
    return np.array(residuals, np.float64), total
