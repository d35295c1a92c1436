"""Whether samples hold a gain stage: as the user says, as the file says, or as the data shows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import GpuflowError, InputError, as_input_errors
from gpuflow.jobs.detector.selection import Selection
from gpukernels._arithmetic import ceil_div
from gpukernels.histogram.frames import N_STAGES, require_stage_bits
from gpukernels.histogram.stages import STAGE_BITS, GainStages, StageBits, stage_bits

_WITHOUT_STAGES = {"moench", "eiger", "eiger2", "mythen3", "pilatus", "pilatus3"}
_JUNGFRAU = STAGE_BITS["jungfrau"]

# A look at the data decodes about this much, and keeps this many frames and pixels of each.
_LOOK_BYTES, _FEWEST_LOOKS, _MOST_LOOKS = 64 << 20, 3, 32
_FRAMES_PER_LOOK, _PIXELS_PER_LOOK = 64, 1 << 12
# More than a real module's pixels that are stuck in another stage.
_FORCED_SHARE = 0.05
_FEWEST_WITNESSES, _MOST_STRAYS = 8, 0.002
# A camera's full scale, also of 12 bits that are shifted left.
_FULL_SCALE = 0xFFF0
# JUNGFRAU's lower gains are quieter than stage 0, whereas a camera's noise grows with the light.
_LOUDEST_STAGE, _QUIET_ADU = 2, 10


@dataclass(frozen=True)
class Staging:
    """How a job reads stage bits.

    Attributes
    ----------
    layout
        A key of `STAGE_BITS`, or False.
    is_implied
        Whether only the file's word stands behind it. Version 0.1 took no notice of that.
    """

    layout: GainStages = False
    is_implied: bool = False
    warning: str | None = None

    @property
    def bits(self) -> StageBits:
        """Those of `layout`."""
        return stage_bits(self.layout)

    @property
    def parameter(self) -> GainStages:
        """As version 0.1 recorded it."""
        return True if self.layout == "jungfrau" else self.layout


def named_layout(selection: Selection) -> GainStages | None:
    """That of the detector which the file names. None if it names none that is known."""
    words = set(re.findall(r"[a-z]+\d?", str(selection.detector).casefold()))
    if "jungfrau" in words:
        return "jungfrau"
    if "gotthard2" in words:
        return "gotthard2"
    return False if words & _WITHOUT_STAGES else None


def stated_staging(
    selection: Selection, option: GainStages | None, needed_by: str = ""
) -> Staging | None:
    """What the option, a map with stages or the file says. None if all are silent."""
    named, source = named_layout(selection), selection.source
    with as_input_errors():
        if stage_bits(option or False).adc_range or needed_by:
            require_stage_bits(source.dtype)
    if not option and not needed_by:
        if option is not None or named is False or source.dtype != np.uint16:
            return Staging()
        return None if named is None else Staging(named, is_implied=True)
    if named is False and not isinstance(option, str):
        cause = (
            f"{needed_by} has a plane for each gain stage"
            if needed_by
            else "--gain-stages was given"
        )
        remedy = "give this detector's map" if needed_by else "leave it out"
        raise InputError(
            f"{cause}, but {source.location} is from {selection.detector}, which has none; "
            f"{remedy}."
        )
    return Staging(option if isinstance(option, str) else named or "jungfrau")


def noticed_staging(selection: Selection) -> Staging:
    """JUNGFRAU's, with a warning, if a few of the frames show its stage bits."""
    ends = _look(selection, _FEWEST_LOOKS)
    may_switch = ((ends >= _JUNGFRAU.adc_range) & (ends < _FULL_SCALE)).any()
    is_small = selection.source.nbytes <= _LOOK_BYTES
    if not ((may_switch or is_small) and _shows_stage_bits(_look(selection), selection)):
        return Staging()
    return Staging(
        "jungfrau",
        warning=f"The top two bits of the samples of {selection.source.location} behave like "
        "JUNGFRAU's gain stage, and were read so; confirm it with --gain-stages, or give "
        "--no-gain-stages.",
    )


def has_switched_frames(
    selection: Selection,
    bits: StageBits,
    *,
    share: float = _FORCED_SHARE,
    look_at_all: bool = False,
) -> bool:
    """Whether a frame has more than this `share` of its pixels in stage 1 or 2."""
    for samples in _looks(selection, None if look_at_all else _affordable_looks(selection)):
        stages = np.where(_is_valid(samples, selection), bits.stages(samples), -1)
        if ((stages > 0).sum(axis=1) > share * (stages >= 0).sum(axis=1)).any():
            return True
    return False


def _shows_stage_bits(samples: NDArray[Any], selection: Selection) -> bool:
    """A camera whose pixels roam over its range also visits the quarter that is no stage."""
    is_valid = _is_valid(samples, selection) & (samples < _FULL_SCALE)
    stages = _JUNGFRAU.stages(samples)
    within = [is_valid & (stages == stage) for stage in range(N_STAGES)]
    # A pixel that keeps to one stage may as well be a bright one.
    switches = np.sum([each.any(axis=0) for each in within], axis=0) > 1
    present = [each[:, switches].sum() >= _FEWEST_WITNESSES for each in within]
    n_strays = np.sum(is_valid & (stages < 0))
    if not present[0] or sum(present) < 2 or n_strays > _MOST_STRAYS * np.sum(within[1:]):
        return False
    shares = [each.sum(axis=1) / is_valid.sum(axis=1).clip(1) for each in within]
    forced = [share > 1 - _FORCED_SHARE for share in shares]
    if not (forced[1].any() or forced[2].any()):
        return all(present)
    values = (samples % _JUNGFRAU.adc_range).astype(np.float64)
    noise = [_noise(values[frames]) for frames in forced]
    if max(noise[1:]) > _LOUDEST_STAGE * max(noise[0], _QUIET_ADU):
        return False
    # The lower gains count down from a high pedestal.
    is_high = np.median(values[within[1] | within[2]]) > 0.75 * _JUNGFRAU.adc_range
    return all(present) or bool(is_high)


def _noise(frames: NDArray[np.float64]) -> float:
    return float(np.median(frames.std(axis=0))) if len(frames) > 1 else 0.0


def _is_valid(samples: NDArray[Any], selection: Selection) -> NDArray[np.bool_]:
    mark = selection.invalid_value
    return np.asarray(samples != (np.nan if mark is None else mark))


def _affordable_looks(selection: Selection) -> int:
    source = selection.source
    chunk_bytes = prod(source.chunks) * source.dtype.itemsize
    return min(max(_LOOK_BYTES // chunk_bytes, _FEWEST_LOOKS), _MOST_LOOKS)


def _look(selection: Selection, n_looks: int | None = None) -> NDArray[Any]:
    found = list(_looks(selection, n_looks or _MOST_LOOKS))
    return np.concatenate(found) if found else np.empty((0, 0), np.uint16)


def _looks(selection: Selection, n_looks: int | None) -> Iterator[NDArray[Any]]:
    """(frames, pixels) from `n_looks` places, the run's ends among them, or from all of it."""
    source, frames = selection.source, selection.frames
    # A few rows from the middle, within one chunk's width.
    cols = selection.cols[: min(source.chunks[2], _PIXELS_PER_LOOK)]
    n_rows = min(len(selection.rows), ceil_div(_PIXELS_PER_LOOK, len(cols)))
    rows = selection.rows[(len(selection.rows) - n_rows) // 2 :][:n_rows]
    pixels = (slice(rows.start, rows.stop), slice(cols.start, cols.stop))
    length = max(1, min(_FRAMES_PER_LOOK, _LOOK_BYTES // _MOST_LOOKS // source.frame_nbytes))
    starts = np.array(frames[::length])
    if n_looks is not None and len(starts) > n_looks:
        starts = np.linspace(frames.start, frames.stop - length, n_looks).round().astype(int)
    for start in starts.tolist():
        try:
            block = source.fetch((slice(start, min(start + length, frames.stop)), *pixels))
        except (GpuflowError, OSError):
            continue  # The job meets the same fault, and knows how to retry or report it.
        yield block.reshape(len(block), -1)
