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
from gpukernels.histogram.frames import ADC_RANGE
from gpukernels.histogram.numba_kernels.counting import (
    PANEL_PIXELS,
    count_panel,
    prefetch_ahead,
    slots_of_row,
)
from gpukernels.histogram.numba_kernels.samples import value_or_nan


@kernel
def count_corrected(
    frames: HostArray,
    start: int,
    stop: int,
    maps: Maps,
    invalid: float,
    edges: HostArray,
    scale: float,
    panel: HostArray,
    counts: HostArray,
    outside: HostArray,
) -> None:
    """Count corrected samples of any dtype, and move a tracked pedestal on."""
    pedestal, gain, has_gain, gate, weight = maps
    raw, values = np.empty(PANEL_PIXELS), np.empty(PANEL_PIXELS)
    staged = len(pedestal) > 1
    untracked_from = float(ADC_RANGE) if staged else np.inf
    for first in range(start, stop, PANEL_PIXELS):
        at, width = uint64(first), uint64(min(PANEL_PIXELS, stop - first))
        for frame in range(uint64(len(frames))):
            prefetch_ahead(frames, frame, first)
            for column in range(width):
                raw[column] = value_or_nan(frames[frame, at + column], invalid)
            if weight:
                _track(raw, at, width, pedestal, gate, weight, untracked_from, values)
            else:
                for column in range(width):
                    values[column] = raw[column] - pedestal[0, at + column]
            if staged:
                _apply_stages(raw, at, width, pedestal, gain, values)
            elif has_gain:
                for column in range(width):
                    values[column] /= gain[0, at + column]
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
    values: HostArray,
) -> None:
    """Given `values` less stage 0's pedestal, put in those of other stages, and divide."""
    switched = False
    for column in range(width):
        switched |= raw[column] >= ADC_RANGE
        values[column] /= gain[0, at + column]
    if switched:
        for column in range(width):
            sample, pixel = raw[column], at + column
            top = sample >= 3 * ADC_RANGE
            middle = (sample >= ADC_RANGE) & (sample < 2 * ADC_RANGE)
            in_middle = sample - ADC_RANGE - pedestal[1, pixel]
            in_top = sample - 3 * ADC_RANGE - pedestal[2, pixel]
            middle_gain, top_gain, unswitched = gain[1, pixel], gain[2, pixel], values[column]
            signal = in_top if top else in_middle if middle else np.nan
            value = signal / (top_gain if top else middle_gain)
            values[column] = value if sample >= ADC_RANGE else unswitched
