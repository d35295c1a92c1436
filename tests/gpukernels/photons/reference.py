"""The rules in plain NumPy, a pixel at a time, and frames that test them."""

from types import SimpleNamespace

import numpy as np

from gpukernels.device.arrays import to_host
from gpukernels.histogram import Corrections, Drift

F32 = np.float32
NAMES = ["cluster_frame", "y", "x", "patch", "total", "corner", "eta_x", "eta_y", "incomplete"]


def assert_same_bits(found, expected):
    found, expected = to_host(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(found, expected)
    assert found.tobytes() == expected.tobytes()


def by_key_and_stage(maps, neutral, shape):
    """(keys, 3, rows, cols), with NaN for the stages that a map lacks."""
    if maps is None:
        return np.full((1, 3, *shape), neutral)
    maps = np.asarray(maps, float)
    maps = maps.reshape((1,) * (4 - maps.ndim) + maps.shape)
    lacking = np.full((len(maps), 3 - maps.shape[1], *shape), np.nan)
    return np.concatenate([maps, lacking], axis=1)


def signals(frames, corrections, keys=None):
    """The signals, and the total of a tracked pedestal afterwards."""
    shape, drift = frames.shape[1:], corrections.drift
    pedestals = by_key_and_stage(corrections.pedestal, 0.0, shape)
    gains = by_key_and_stage(corrections.gain, 1.0, shape)
    total = np.array(drift.total, float) if drift else None
    out = np.empty(frames.shape, F32)
    for at, raw in enumerate(frames):
        key = 0 if keys is None else keys[at]
        value, stage = raw.astype(float), np.zeros(shape, int)
        if corrections.gain_stages:
            n_bits, of_code = 14, [0, 1, -1, 2]
            if corrections.gain_stages == "gotthard2":
                n_bits, of_code = 12, [0, 1, 2, 2] + [-1] * 12
            value, stage = value % 2**n_bits, np.array(of_code)[raw >> n_bits]
        pedestal = np.choose(stage.clip(0), pedestals[key % len(pedestals)])
        gain = np.choose(stage.clip(0), gains[key % len(gains)])
        if drift:
            pedestal = np.where(stage == 0, total * (1 / drift.n_darks), pedestal)
        valid = (stage >= 0) & np.isfinite(pedestal) & np.isfinite(gain) & (gain != 0)
        valid &= raw != corrections.invalid_value
        if corrections.mask is not None:
            valid &= corrections.mask == 0
        with np.errstate(all="ignore"):
            narrow = value.astype(F32) - pedestal.astype(F32)
            difference = narrow if raw.itemsize <= 2 else (value - pedestal).astype(F32)
            signal = difference / gain.astype(F32)
        out[at] = np.where(valid & ~np.isnan(signal), signal, np.nan)
        if drift:
            gate = F32(drift.n_sigma) * drift.noise.astype(F32)
            is_dark = valid & (stage == 0) & (abs(narrow) < gate)
            total[is_dark] += (value - pedestal)[is_dark]
    return out, total


def signs(signal):
    return np.stack([signal < 0, signal > 0, ~np.isnan(signal)], axis=-1).sum(axis=(1, 2))


def sums(signal, n_summed, photon_energy):
    terms = np.floor(signal / F32(photon_energy) + F32(0.5)) if photon_energy else signal
    groups = np.split(terms.astype(float), range(n_summed, len(terms), n_summed))
    added = np.array([np.cumsum(group, axis=0)[-1] for group in groups])
    if photon_energy:
        return np.nan_to_num(added, nan=-(2**31)).astype(np.int32)
    return np.where(np.isnan(added), np.nan, added).astype(F32)


def thresholds(case, n_sigma):
    shape = case.frames.shape[1:]
    noise = by_key_and_stage(case.noise, 0, shape)[:, 0]
    gain = by_key_and_stage(case.corrections.gain, 1.0, shape)[:, 0]
    with np.errstate(all="ignore"):
        limits = (n_sigma * noise / abs(gain)).astype(F32)
    keys = np.zeros(len(case.frames), int) if case.keys is None else case.keys
    return limits[keys % len(limits)]


def added(window):
    """Each column downwards, and then the columns from the left."""
    return np.cumsum(np.cumsum(window, axis=0)[-1])[-1]


def clusters(signal, limits, size):
    half, rows = size // 2, []
    padded = np.pad(signal, ((0, 0), (half, half), (half, half)), constant_values=np.nan)
    for frame, y, x in np.argwhere(~np.isnan(signal) & (limits > 0)):
        window = padded[frame, y : y + size, x : x + size]
        patch, limit = np.where(np.isnan(window), 0, window) + F32(0), limits[frame, y, x]
        if patch.argmax() != size * size // 2:
            continue
        if not (patch[half, half] > limit or added(patch) > F32(size) * limit):
            continue
        starts = [(half - 1 + down, half - 1 + across) for down in (0, 1) for across in (0, 1)]
        corner = np.argmax([added(patch[r : r + 2, c : c + 2]) for r, c in starts])
        top, left = starts[corner]
        pairs = patch[half, left : left + 2], patch[top : top + 2, half]
        etas = [b / (a + b) + F32(0) if a + b else 0 for a, b in pairs]
        rows.append((frame, y, x, patch, added(patch), corner, *etas, np.isnan(window).any()))
    dtypes = ["i8", "i4", "i4", "f4", "f4", "u1", "f4", "f4", "?"]
    found = {name: np.array([row[at] for row in rows], dtypes[at]) for at, name in enumerate(NAMES)}
    return found | {"patch": found["patch"].reshape(-1, size, size)}


def random_case(seed, shape, dtype="u2", *, stages=False, n_keys=0, gain=True, drift=False):
    """Frames with every kind of invalid sample. Even seeds have few levels, and so many ties."""
    rng, frame, coarse = np.random.default_rng(seed), shape[1:], seed % 2 == 0
    planes = ((n_keys, 3 if stages else 1) if n_keys else (3,) if stages else ()) + frame
    base = 2**25 if np.dtype(dtype).kind in "iu" and np.dtype(dtype).itemsize > 2 else 40
    pedestal = np.full(planes, float(base)) if coarse else rng.normal(base, 1, planes)
    gains = rng.choice([2.0, 2, 2, -2], planes) if coarse else rng.normal(1, 1, planes)
    noise = rng.choice([1, 2, 2, 2, 4, 0, np.nan, -1], planes) * (1 if coarse else 1.1)
    pedestal[rng.random(planes) < 0.02] = np.nan
    gains[rng.random(planes) < 0.02] = 0
    frames = base + rng.choice([-4, -2, 0, 0, 0, 2, 4, 6, 10, 10, 20], shape)
    if not coarse:
        frames = frames + rng.normal(0, 2, shape)
    frames = frames.astype(dtype)
    if stages:
        codes = rng.choice([0] * 12 + [1, 2, 3, 1, 3], shape)
        if stages == "gotthard2":
            codes[rng.random(shape) < 0.03] = 4
        frames += (codes << (12 if stages == "gotthard2" else 14)).astype(dtype)
    frames[rng.random(shape) < 0.02] = 7
    if frames.dtype.kind == "f":
        frames[rng.random(shape) < 0.02] = -np.nan
    tracked = None
    if drift:
        total = 3 * (pedestal[0] if stages else pedestal)
        tracked, pedestal = Drift(total, 3, np.full(frame, 2.0), 2), pedestal if stages else None
    mask = rng.random(frame) < 0.02
    return SimpleNamespace(
        frames=frames,
        corrections=Corrections(pedestal, gains if gain else None, mask, 7, stages, tracked),
        noise=noise,
        keys=np.cumsum(rng.integers(1, n_keys, len(frames))) % n_keys if n_keys else None,
    )


def batches(case, cuts, device):
    """The frames with their keys, in pieces. On a GPU every second piece is already there."""
    from gpukernels.device.transfers import to_device

    for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, None], strict=True)):
        frames = case.frames[start:stop]
        keys = None if case.keys is None else case.keys[start:stop]
        yield to_device(frames) if device == "gpu" and number % 2 else frames, keys


def clouds(y, x, shape, width):
    """The share of each Gaussian cloud's charge that each pixel collects."""
    from scipy.special import ndtr

    def along(centres, n):
        return np.diff(ndtr((np.arange(n + 1) - 0.5 - centres[..., None]) / width))

    return np.einsum("...pr,...pc->...rc", along(y, shape[0]), along(x, shape[1]), optimize=True)
