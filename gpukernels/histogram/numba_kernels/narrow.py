"""Counting without a store for each sample, for pixels that stay within 32 slots.

Dark runs, photon counts and coarse histograms are often that narrow. A sample becomes a word with
one bit set, and a pixel's words are added as 32 binary numbers at once: *plane* k of the sum holds
bit k of every slot's count. Such adders are plain logic, with a pixel in each lane.
"""

import numpy as np
from numpy import uint64

from gpukernels._jit import inline, kernel, lean_inline
from gpukernels._simd import WIDTH, Lanes, convert, load, spread, store
from gpukernels.device.arrays import HostArray

#: The most slots that a pixel may span.
WINDOW = 32
#: Enough for the frames of a pass, and a last row to work in.
PLANES_SHAPE = (17, WIDTH)
_FRAMES_PER_ROUND = 16


@kernel
def count_narrow(
    panel: HostArray,
    group: int,
    lowest: HostArray,
    span: int,
    planes: HostArray,
    scratch: HostArray,
) -> None:
    """Count eight columns from `group` on into the rows of an empty `scratch`.

    Each must lie within `span` slots from its `lowest`. `planes` is int32 room to work in.
    """
    n_frames = len(panel)
    whole = n_frames - n_frames % _FRAMES_PER_ROUND
    planes[:] = 0
    ones = twos = fours = eights = spread(np.int32(0))
    for frame in range(0, whole, _FRAMES_PER_ROUND):
        ones, twos, fours, first = _add_eight(panel, frame, group, ones, twos, fours)
        ones, twos, fours, second = _add_eight(panel, frame + 8, group, ones, twos, fours)
        eights, carry = _add(eights, first, second)
        _carry_up(planes, 4, carry, frame + _FRAMES_PER_ROUND)
    for plane, bits in enumerate((ones, twos, fours, eights)):
        store(planes, plane, bits)
    for frame in range(whole, n_frames):
        _carry_up(planes, 0, _word(panel, frame, group), n_frames)

    first_slots, spare = convert(load(lowest, group), np.int32), len(planes) - 1
    for offset in range(span):
        places, totals, plane = first_slots + offset & WINDOW - 1, spread(np.int32(0)), 0
        while n_frames >> plane:
            totals |= (load(planes, plane) >> places & 1) << plane
            plane += 1
        store(planes, spare, totals)
        for lane in range(uint64(WIDTH)):
            slot = uint64(lowest[uint64(group) + lane] + offset)
            scratch[lane, slot] = planes[uint64(spare), lane]


@inline
def _word(panel: HostArray, frame: int, group: int) -> Lanes:
    return 1 << (convert(load(panel, (frame, group)), np.int32) & WINDOW - 1)


@lean_inline
def _add(a: Lanes, b: Lanes, c: Lanes) -> tuple[Lanes, Lanes]:
    """The sum bits and the carry bits of three words."""
    odd = a ^ b
    return odd ^ c, a & b | odd & c


@inline
def _add_four(
    panel: HostArray, frame: int, group: int, ones: Lanes, twos: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    ones, first = _add(ones, _word(panel, frame, group), _word(panel, frame + 1, group))
    ones, second = _add(ones, _word(panel, frame + 2, group), _word(panel, frame + 3, group))
    twos, carry = _add(twos, first, second)
    return ones, twos, carry


@inline
def _add_eight(
    panel: HostArray, frame: int, group: int, ones: Lanes, twos: Lanes, fours: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    ones, twos, first = _add_four(panel, frame, group, ones, twos)
    ones, twos, second = _add_four(panel, frame + 4, group, ones, twos)
    fours, carry = _add(fours, first, second)
    return ones, twos, fours, carry


@inline
def _carry_up(planes: HostArray, plane: int, carry: Lanes, most: int) -> None:
    """Add `carry` from `plane` up. No count will exceed `most`."""
    while most >> plane:
        bits = load(planes, plane)
        store(planes, plane, bits ^ carry)
        carry &= bits
        plane += 1
