"""The Numba kernel that corrects samples on their way into a panel (see `counting`).

One frame's row of a panel passes through a few short loops, each of which vectorises. Between
them the row rests in L1 as float64, with NaN for an invalid sample. There is no fastmath:
a fused multiply-add would round differently from the other back end.
"""

import numpy as np
from numpy import uint64

from gpukernels._jit import inline, kernel
from gpukernels.device.arrays import HostArray
from gpukernels.histogram.corrections import Maps
from gpukernels.histogram.numba_kernels.counting import (
    PANEL_PIXELS,
    count_panel,
    prefetch_ahead,
    slots_of_row,
)
from gpukernels.histogram.numba_kernels.samples import value_or_nan
from gpukernels.histogram.stages import StageBits


@kernel
def count_corrected(
    frames: HostArray,
    start: int,
    stop: int,
    keys: HostArray,
    maps: Maps,
    invalid: float,
    edges: HostArray,
    scale: float,
    panel: HostArray,
    counts: HostArray,
    outside: HostArray,
) -> None:
    """Count corrected samples of any dtype, and move a tracked pedestal on."""
    pedestal, gain, has_gain, gate, weight, bits, n_stages = maps
    raw, values = np.empty(PANEL_PIXELS), np.empty(PANEL_PIXELS)
    staged = n_stages > 1
    untracked_from = float(bits.adc_range) if staged else np.inf
    for first in range(start, stop, PANEL_PIXELS):
        at, width = uint64(first), uint64(min(PANEL_PIXELS, stop - first))
        for frame in range(uint64(len(frames))):
            prefetch_ahead(frames, frame, first)
            plane = uint64(keys[frame] * n_stages)
            for column in range(width):
                raw[column] = value_or_nan(frames[frame, at + column], invalid)
            if weight:
                _track(raw, at, width, pedestal, gate, weight, untracked_from, values)
            else:
                for column in range(width):
                    values[column] = raw[column] - pedestal[plane, at + column]
            if staged:
                _apply_stages(raw, at, width, pedestal, gain, plane, bits, values)
            elif has_gain:
                for column in range(width):
                    values[column] /= gain[plane, at + column]
            slots_of_row(values, width, edges, scale, panel, frame)
        count_panel(panel, first, int(width), counts, outside)


@inline
def _track(
    raw: HostArray,
    at: uint64,
    width: uint64,
    pedestal: HostArray,
    gate: HostArray,
    weight: float,
    untracked_from: float,
    values: HostArray,
) -> None:
    for column in range(width):
        sample, total = raw[column], pedestal[0, at + column]
        mean = total * weight
        residual = np.float64(np.float32(sample) - np.float32(mean))
        is_dark = (abs(residual) < gate[at + column]) & (sample < untracked_from)
        # Adding zero, because a store that may be skipped becomes a slow masked one.
        pedestal[0, at + column] = total + (sample - mean if is_dark else 0.0)
        values[column] = residual


@inline
def _apply_stages(
    raw: HostArray,
    at: uint64,
    width: uint64,
    pedestal: HostArray,
    gain: HostArray,
    plane: uint64,
    bits: StageBits,
    values: HostArray,
) -> None:
    """Given `values` less stage 0's pedestal, put in those of other stages, and divide."""
    adc_range, top_from = float(bits.adc_range), float(bits.adc_range * bits.top_code)
    second, third = plane + uint64(1), plane + uint64(2)
    switched = False
    for column in range(width):
        switched |= raw[column] >= adc_range
        values[column] /= gain[plane, at + column]
    if switched:
        for column in range(width):
            sample, pixel = raw[column], at + column
            top = (sample >= top_from) & (sample < 4 * adc_range)
            middle = (sample >= adc_range) & (sample < 2 * adc_range)
            in_middle = sample - adc_range - pedestal[second, pixel]
            in_top = (
                sample - (3 if sample >= 3 * adc_range else 2) * adc_range - pedestal[third, pixel]
            )
            middle_gain, top_gain = gain[second, pixel], gain[third, pixel]
            unswitched = values[column]
            signal = in_top if top else in_middle if middle else np.nan
            value = signal / (top_gain if top else middle_gain)
            values[column] = value if sample >= adc_range else unswitched
