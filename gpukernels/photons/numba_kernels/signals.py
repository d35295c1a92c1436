"""The Numba kernels that turn samples into signals, and signals into sums.

Narrow samples with a fixed pedestal take one pass, in lanes. Otherwise a tile of one frame passes
through a few short loops, each of which vectorises, and rests in L1 between them. There is no
fastmath, which would round differently from the other back end.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload
from numpy import float32, float64, int32, uint64

from gpukernels._jit import inline, lean_helper, lean_kernel
from gpukernels._simd import Lanes, absolute, aligned_zeros, convert, load, select, store, total
from gpukernels.device.arrays import HostArray
from gpukernels.histogram.numba_kernels.samples import value_or_nan
from gpukernels.photons.check import NEGATIVE, POSITIVE, VALID
from gpukernels.photons.signals import NEGLIGIBLE, SignalMaps
from gpukernels.photons.sums import INVALID_COUNT, MAX_COUNT, Summing

LANES = 16
TILE = 2048
#: The maps of this many pixels stay in L2 while the frames pass.
PANEL = 8 * TILE
_SCRATCH_ROWS = 3
_DIFFERENCES, _DIVISORS, _SIGNALS = range(_SCRATCH_ROWS)
SCRATCH_BYTES = 4 * _SCRATCH_ROWS * (TILE + 16)

_NAN, _ZERO = float32(np.nan), float32(0)
_NO_NARROW_SAMPLE = 1 << 16
_NO_COUNTS = np.zeros(LANES, np.int32)


def new_scratch() -> HostArray:
    """What one thread's kernels work in."""
    return aligned_zeros((_SCRATCH_ROWS, TILE), np.float32)


@lean_kernel
def calibrate_pixels(
    frames: HostArray,
    keys: HostArray,
    start: int,
    stop: int,
    maps: SignalMaps,
    summing: Summing,
    pending: int,
    scratch: HostArray,
    sums: HostArray,
    out: HostArray,
    n_invalid: HostArray,
    signs: HostArray,
) -> None:
    """Fill these pixels of `out`, which is float32 even if it is to hold counts."""
    is_direct = summing.n_summed == 1 and summing.photon_energy == 0
    for panel in range(start, stop, PANEL):
        for frame in range(len(frames)):
            group, place = divmod(pending + frame, summing.n_summed)
            for first in range(panel, min(stop, panel + PANEL), TILE):
                last = min(stop, first + TILE)
                signals = out[frame, first:last] if is_direct else scratch[_SIGNALS, : last - first]
                negative, positive, valid = _convert(
                    frames[frame, first:last], keys[frame], first, maps, _NAN, scratch, signals
                )
                signs[frame, NEGATIVE] += negative
                signs[frame, POSITIVE] += positive
                signs[frame, VALID] += valid
                if valid < len(signals):
                    _count_invalid(signals, n_invalid[first:last])
                if not is_direct:
                    _add(signals, float32(summing.photon_energy), place == 0, sums[first:last])
                    if place == summing.n_summed - 1:
                        hand_out(sums[first:last], summing.photon_energy, out[group, first:last])


@lean_kernel
def fill_planes(
    frames: HostArray,
    keys: HostArray,
    own_start: int,
    own_stop: int,
    maps: SignalMaps,
    scratch: HostArray,
    margin: int,
    planes: HostArray,
    signs: HostArray,
) -> None:
    """Put each frame's signals in its row of `planes`, from `margin` on. -0.0 marks the invalid."""
    bounds = (0, own_start, own_stop, frames.shape[1])
    for frame in range(len(frames)):
        for part in range(3):
            for first in range(bounds[part], bounds[part + 1], TILE):
                last = min(bounds[part + 1], first + TILE)
                signals = planes[frame, margin + first : margin + last]
                negative, positive, valid = _convert(
                    frames[frame, first:last], keys[frame], first, maps, -_ZERO, scratch, signals
                )
                if part == 1:
                    signs[frame, NEGATIVE] += negative
                    signs[frame, POSITIVE] += positive
                    signs[frame, VALID] += valid


@lean_kernel
def hand_out(sums: HostArray, photon_energy: float, out: HostArray) -> None:
    """Round sums to float32, or put them in its place as int32."""
    if photon_energy:
        counts = out.view(np.int32)
        for at in range(uint64(len(sums))):
            count = _bounded(sums[at])
            counts[at] = int32(count if count == count else float64(INVALID_COUNT))
    else:
        for at in range(uint64(len(sums))):
            out[at] = float32(sums[at]) if sums[at] == sums[at] else _NAN


def _value(sample: Any, invalid: float) -> Any:
    """`sample` in the precision that it is subtracted in, or NaN. Only kernels can call it."""
    raise NotImplementedError


@overload(_value)
def _value_in_its_precision(sample: Any, invalid: Any) -> Callable[..., Any]:
    def narrow(sample: Any, invalid: Any) -> Any:
        return _NAN if float32(sample) == float32(invalid) else float32(sample)

    def wide(sample: Any, invalid: Any) -> Any:
        return value_or_nan(sample, invalid)

    return narrow if sample.bitwidth <= 16 else wide


@lean_helper
def _convert(
    samples: HostArray,
    key: int,
    first: int,
    maps: SignalMaps,
    mark: float32,
    scratch: HostArray,
    signals: HostArray,
) -> tuple[int, int, int]:
    """Fill `signals`, with `mark` for the invalid, and return their signs."""
    done = negative = positive = valid = 0
    # Numba settles this test when it compiles, and builds no lanes for wide samples.
    if isinstance(_value(samples[0], maps.invalid), float32):  # type: ignore[misc]  # noqa: SIM102
        if not maps.weight:
            done = len(samples) - len(samples) % LANES
            negative, positive, valid = _in_lanes(samples[:done], key, first, maps, mark, signals)
    if done == len(samples):
        return negative, positive, valid
    rest = _in_passes(samples[done:], key, first + done, maps, mark, scratch, signals[done:])
    return negative + rest[0], positive + rest[1], valid + rest[2]


@lean_helper
def _in_lanes(
    samples: HostArray, key: int, first: int, maps: SignalMaps, mark: float32, signals: HostArray
) -> tuple[int, int, int]:
    pedestals, gains, low = maps.pedestal, maps.gain, key * maps.n_stages
    step, has_gain, zero = maps.adc_range, maps.has_gain, _zero(maps.has_gain, mark)
    top_from = step * maps.top_code
    invalid = int(maps.invalid) if maps.invalid == maps.invalid else _NO_NARROW_SAMPLE
    negative = positive = valid = load(_NO_COUNTS, 0, LANES)
    for at in range(0, len(samples), LANES):
        pixel, raw = first + at, convert(load(samples, at, LANES), int32)
        pedestal, is_valid = load(pedestals, (low, pixel), LANES), raw != invalid
        is_low, is_below_top = raw < step, raw < 2 * step
        if step:
            pedestal = select(is_low, pedestal, load(pedestals, (low + 1, pixel), LANES))
            pedestal = select(is_below_top, pedestal, load(pedestals, (low + 2, pixel), LANES))
            is_valid &= is_below_top | (raw >= top_from) & (raw < 4 * step)
        # Without stages the mask is -1. The difference is 0 or significant, as the pedestal is.
        signal = select(is_valid, convert(raw & step - 1, float32) - pedestal, _NAN)
        if has_gain:
            gain = load(gains, (low, pixel), LANES)
            if step:
                gain = select(is_low, gain, load(gains, (low + 1, pixel), LANES))
                gain = select(is_below_top, gain, load(gains, (low + 2, pixel), LANES))
            signal /= gain
            signal = select(absolute(signal) < NEGLIGIBLE, signal * _ZERO + zero, signal)
        negative -= convert(signal < _ZERO, int32)
        positive -= convert(signal > _ZERO, int32)
        valid -= convert(signal == signal, int32)
        store(signals, at, select(signal == signal, signal, mark))
    return _sum_of(negative), _sum_of(positive), _sum_of(valid)


@inline
def _sum_of(counts: Lanes) -> int:
    return int(total(convert(counts, float32)))


@lean_helper
def _in_passes(
    samples: HostArray,
    key: int,
    first: int,
    maps: SignalMaps,
    mark: float32,
    scratch: HostArray,
    signals: HostArray,
) -> tuple[int, int, int]:
    plane, width = key * maps.n_stages, uint64(len(samples))
    differences, divisors = scratch[_DIFFERENCES], maps.gain[plane, first:]
    invalid, second_from = maps.invalid, float32(maps.adc_range if maps.adc_range else np.nan)
    switched = False
    if maps.weight:
        totals, gates, weight = maps.total[first:], maps.gate[first:], maps.weight
        for at in range(width):
            value, running = _value(samples[at], invalid), totals[at]
            mean = running * weight
            is_switched = value >= second_from
            switched |= is_switched
            is_dark = abs(_significant(float32(value) - float32(mean))) < gates[at]
            # Adding zero, because a store that may be skipped becomes a slow masked one.
            totals[at] = running + (value - mean if is_dark & (not is_switched) else 0.0)
            differences[at] = value - maps.pedestal.dtype.type(mean)
    else:
        pedestals = maps.pedestal[plane, first:]
        for at in range(width):
            value = _value(samples[at], invalid)
            switched |= value >= second_from
            differences[at] = value - pedestals[at]
    if switched:
        _switch_stages(samples, plane, first, maps, differences, scratch[_DIVISORS])
        divisors = scratch[_DIVISORS]
    return _divide(differences, divisors, maps.has_gain, mark, signals)  # type: ignore[no-any-return]


@inline
def _switch_stages(
    samples: HostArray,
    plane: int,
    first: int,
    maps: SignalMaps,
    differences: HostArray,
    divisors: HostArray,
) -> None:
    """Given the `differences` of stage 0, put in those of the others, and choose each gain."""
    step, top_from = float32(maps.adc_range), float32(maps.adc_range * maps.top_code)
    twice, thrice, beyond = float32(2) * step, float32(3) * step, float32(4) * step
    middles, tops = maps.pedestal[plane + 1, first:], maps.pedestal[plane + 2, first:]
    low_gains, middle_gains = maps.gain[plane, first:], maps.gain[plane + 1, first:]
    top_gains, invalid = maps.gain[plane + 2, first:], maps.invalid
    for at in range(uint64(len(samples))):
        value, unswitched = float32(_value(samples[at], invalid)), differences[at]
        in_middle = value - step - float32(middles[at])
        in_top = value - (thrice if value >= thrice else twice) - float32(tops[at])
        low_gain, middle_gain, top_gain = low_gains[at], middle_gains[at], top_gains[at]
        high = in_top if (value >= top_from) & (value < beyond) else _NAN
        switched = in_middle if value < twice else high
        switched_gain = middle_gain if value < twice else top_gain
        differences[at] = unswitched if value < step else switched
        divisors[at] = low_gain if value < step else switched_gain


@lean_helper
def _divide(
    differences: HostArray, divisors: HostArray, has_gain: bool, mark: float32, signals: HostArray
) -> tuple[int, int, int]:
    width = uint64(len(signals))
    if has_gain:
        for at in range(width):
            differences[at] = _significant(differences[at]) / divisors[at]
    zero = _zero(has_gain, mark)
    negative = positive = valid = int32(0)
    for at in range(width):
        signal = differences[at]
        negative = int32(negative + (signal <= -NEGLIGIBLE))
        positive = int32(positive + (signal >= NEGLIGIBLE))
        valid = int32(valid + (signal == signal))
        kept = signal * _ZERO + zero if abs(signal) < NEGLIGIBLE else signal
        signals[at] = kept if signal == signal else mark
    return negative, positive, valid  # type: ignore[return-value]


@inline
def _zero(has_gain: bool, mark: float32) -> float32:
    """Adding -0.0 leaves the sign that a negative gain gave a zero, unless that is the mark."""
    return -_ZERO if has_gain and mark != 0 else _ZERO


@inline
def _significant(number: float32) -> float32:
    return _ZERO if abs(number) < NEGLIGIBLE else number


@inline
def _bounded(count: Any) -> Any:
    """NaN stays."""
    most = float64(MAX_COUNT)
    return most if count > most else -most if count < -most else count


@lean_helper
def _count_invalid(signals: HostArray, n_invalid: HostArray) -> None:
    for at in range(uint64(len(signals))):
        n_invalid[at] += uint64(signals[at] != signals[at])


@lean_helper
def _add(signals: HostArray, photon_energy: float32, starts: bool, sums: HostArray) -> None:
    width = uint64(len(signals))
    if starts:
        for at in range(width):
            sums[at] = -0.0  # to which any number adds unchanged
    if photon_energy:
        for at in range(width):
            sums[at] += _bounded(float64(np.floor(signals[at] / photon_energy + float32(0.5))))
    else:
        for at in range(width):
            sums[at] += signals[at]
