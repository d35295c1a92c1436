"""Tell head from tail over a whole recording.

Each frame's long axis has two ends. Evidence for one of them is in units of log odds, and so is
the price of a turn between frames. The cheapest path through the recording decides.
"""

from typing import NamedTuple

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.pose.clips import USUAL_RATE, Clip, on_floor, wrapped
from gpukernels.pose.priors import Body
from gpukernels.pose.tracker import LEAST_IOU, Tracker

#: The most that `decide` holds, with its arguments.
DECIDING_BYTES_PER_FRAME = 320
# A mouse that moves at over so many mm/s, and is this much longer than wide, goes head first.
# Slower, it may be recoiling. A larger animal's gaits change at the root of its size times that.
_WALKING_SPEED, _WALKING_ELONGATION = 100.0, 1.5
_VELOCITY_SECONDS = 0.2
_SUREST_WALK = 3.0
_TURN_PRICE, _LEAST_GRIP = 8.0, 0.02
# The fit is asked on every so many frames, and more often in a short recording.
_PROBE_STRIDE, _FEWEST_PROBES = 8, 16
# A vote of the fit counts up to the second of these. Beyond, it settles the matter, but only if
# the rig's mismatch is so small that it is the animal.
_CLEAR_VOTE, _DECISIVE_VOTE, _FIT_ODDS, _EXACT = 0.15, 0.6, 10.0, 0.1
# Even then, one frame does not pay for a swap and a swap back.
_CERTAIN, _DECISIVE_ODDS = 1000.0, 1500.0
# A tail is lower than this share of the body. A sure one shows this cross-section in squared
# lengths, summed over the pixels along it.
_TAIL_HEIGHT, _TAIL_SECTION, _TAIL_ODDS = 0.22, 0.008, 4.0
_LONGEST_SNOUT = 0.06  # lengths, that lie as low
# Lengths by which an outline's ends must move before its shape is fresh evidence.
_FRESH = 0.15
# Lengths by which the ends of an outline that lies straight move in a frame, at most.
_STEADY = 0.3
_BRIEFEST = 1e-3  # frames, where two have the same time
# Lengths in 1/30 s. A mouse sprints at a third of that.
_LONGEST_STEP = 1.0
_SHORTEST_BACKING_SECONDS, _CONFIDENCE_IF_BACKWARDS = 0.25, 0.5


class Outlines(NamedTuple):
    """A recording's outlines, by frame: in mm, degrees and seconds."""

    found: HostArray
    centre: HostArray
    axis: HostArray
    elongation: HostArray
    time: HostArray


class Votes(NamedTuple):
    """For the end that a frame's axis points to. They are NaN unless the frame was probed.

    Attributes
    ----------
    fit
        By what share of the better fit's cost that end makes the better head.
    tail
        From -1 to 1: whether something low and thin leaves the other end.
    """

    fit: HostArray
    tail: HostArray


class Decision(NamedTuple):
    """By frame. The numbers are NaN without an animal.

    Attributes
    ----------
    heading, confidence
        Degrees from +x to the head's end of the axis, and from 0 for a guess to 1.
    backwards
        Whether the frame is part of a stretch that walks tail first.
    """

    heading: HostArray
    confidence: HostArray
    backwards: HostArray


def probe_stride(n_frames: int) -> int:
    """How many frames apart the regular votes of a recording are."""
    return int(np.clip(n_frames // _FEWEST_PROBES, 1, _PROBE_STRIDE))


def probed_frames(
    outlines: Outlines, numbers: HostArray, n_frames: int, length: float
) -> HostArray:
    """Which of these consecutive frames of a recording vote: some at intervals, the first, and
    those after a gap or a leap."""
    is_due = numbers % probe_stride(n_frames) == 0
    after_gap = ~np.append(False, outlines.found[:-1])
    leaps = np.abs(np.diff(on_floor(outlines.centre), prepend=np.nan)) > length / 2
    return np.asarray(outlines.found & (is_due | after_gap | leaps))


def vote(tracker: Tracker, frames: Clip, pixel_size: float, length: float) -> Votes:
    """The votes of unrelated frames, for their headings."""
    along, against = tracker.both_ways(frames)
    fits = np.maximum(along.iou, against.iou) > LEAST_IOU
    better = np.minimum(along.cost, against.cost)
    fit = np.where(fits, (against.cost - along.cost) / np.maximum(better, 1e-9), 0)
    return Votes(fit, np.where(fits, _tails(frames, pixel_size, length), 0))


def _tails(frames: Clip, pixel_size: float, length: float) -> HostArray:
    """Compare what lies low on the floor, beyond the two ends of the body."""
    steps = pixel_size * (np.arange(frames.window.shape[1]) - (frames.window.shape[1] - 1) / 2)
    places, votes = steps - 1j * steps[:, None], np.empty(len(frames.window))
    middles = on_floor(frames.centre) - on_floor(frames.offset)
    for at, window in enumerate(frames.window):
        low = _TAIL_HEIGHT * frames.height[at]
        heights = np.nan_to_num(window).clip(-low)
        lengths = (places - middles[at]) * np.exp(-1j * np.radians(frames.heading[at])) / length
        body = lengths.real[heights > low]
        rump, nose = body.min(initial=0) - _LONGEST_SNOUT, body.max(initial=0) + _LONGEST_SNOUT
        beyond = (lengths.real < rump) | (lengths.real > nose)
        behind = -(heights * np.sign(lengths.real))[beyond].sum()
        votes[at] = behind * pixel_size / (_TAIL_SECTION * length**2)
    return np.clip(votes, -1, 1)


def velocities(centre: HostArray, time: HostArray, is_known: HostArray) -> HostArray:
    """As x + iy in mm/s, over 0.2 s or the neighbouring frames. It is NaN in a frame that is not
    known or has no known neighbour, and never reaches across such a frame."""
    frames, n = np.arange(len(time)), len(time)
    reach = _VELOCITY_SECONDS / 2 + 0.25 / USUAL_RATE  # clocks jitter
    first = np.minimum(np.searchsorted(time, time - reach), frames - 1)
    last = np.maximum(np.searchsorted(time, time + reach, "right") - 1, frames + 1)
    first = np.maximum(first, np.maximum.accumulate(np.where(is_known, 0, frames + 1)))
    last = np.minimum(last, np.minimum.accumulate(np.where(is_known, n, frames)[::-1])[::-1] - 1)
    first, last = np.where(is_known, first, frames), np.where(is_known, last, frames)
    seconds, at = time[last] - time[first], on_floor(centre)
    return np.asarray((at[last] - at[first]) * (1 / np.where(seconds > 0, seconds, np.nan)))


def are_leaps(centre: HostArray, time: HostArray, length: float) -> HostArray:
    """For each of these frames, whether no animal could have got there from the one before."""
    frames = np.maximum(np.diff(time, prepend=time[:1]) * USUAL_RATE, 1)
    at = on_floor(centre)
    return np.asarray(np.abs(np.diff(at, prepend=at[:1])) > _LONGEST_STEP * length * frames)


def decide(outlines: Outlines, votes: Votes, length: float, body: Body) -> Decision:
    """Choose the head's end in every frame of a recording of an animal of this usual `length`."""
    heading, confidence = np.full((2, len(outlines.found)), np.nan)
    found = np.flatnonzero(outlines.found)
    if not len(found):
        return Decision(heading, confidence, np.zeros(len(heading), bool))
    seen = Outlines(*(column[found] for column in outlines))
    frames = np.diff(seen.time, prepend=seen.time[0] - 1 / USUAL_RATE) * USUAL_RATE
    frames = np.maximum(frames, _BRIEFEST)
    pace = np.clip(_paces(outlines, outlines.axis, body.size)[found], -_SUREST_WALK, _SUREST_WALK)
    odds = 2 * pace * np.clip(seen.elongation - 1, 0, 1) * np.minimum(frames, _SUREST_WALK)
    odds += _shape_odds(seen, Votes(*(column[found] for column in votes)), length, body)

    # Name the ends so that the axis turns least. A path then either keeps its end or swaps it.
    change = np.diff(seen.axis, prepend=seen.axis[0])
    turn = wrapped(change, 180)
    sign = 1 - 2 * (np.cumsum(np.rint((change - turn) / 180)) % 2)
    odds, price = sign * odds, _swap_prices(seen, turn, frames, length)
    margin = odds + _handed_on(odds, price) + _handed_on(odds[::-1], np.roll(price, -1)[::-1])[::-1]
    heading[found] = wrapped(seen.axis + 180 * ((margin < 0) != (sign < 0)))
    confidence[found] = np.tanh(np.abs(margin) / 2)

    backwards = _walks_backwards(outlines, votes, heading, body.size)
    confidence[backwards] = np.minimum(confidence[backwards], _CONFIDENCE_IF_BACKWARDS)
    return Decision(heading, confidence, backwards)


def _swap_prices(seen: Outlines, turn: HostArray, frames: HostArray, length: float) -> HostArray:
    """What it costs for the head to change ends on the way to each frame."""
    rounder = np.minimum(seen.elongation, np.roll(seen.elongation, 1))
    price = 2 * _TURN_PRICE * np.clip(rounder - 1, _LEAST_GRIP, 1) * np.cos(np.radians(turn))
    price *= ~are_leaps(seen.centre, seen.time, length) / frames
    # However long an animal then backs away, it has not turned round while it lay straight.
    at = on_floor(seen.centre)
    moved = np.abs(np.diff(at, prepend=at[0])) / length + np.abs(np.radians(turn)) / 2
    lies_straight = (rounder > _WALKING_ELONGATION) & (moved < _STEADY) & (frames < _SUREST_WALK)
    return np.where(lies_straight, _CERTAIN, price)


def _walks_backwards(
    outlines: Outlines, votes: Votes, heading: HostArray, size: float
) -> HostArray:
    """The stretches in which the end that leads is the tail, or looks like it."""
    pace, backwards = _paces(outlines, heading, size), np.zeros(len(heading), bool)
    fit = votes.fit * np.cos(np.radians(heading - outlines.axis))
    for is_forwards, walks in (False, pace < -1), (True, pace > 1):
        for start, stop in stretches(walks):
            if outlines.time[stop - 1] - outlines.time[start] >= _SHORTEST_BACKING_SECONDS:
                cast = fit[start:stop][np.isfinite(fit[start:stop])]
                looks_reversed = len(cast) > 1 and cast.max() < 0 and cast.mean() < -_CLEAR_VOTE
                backwards[start:stop] = looks_reversed or not is_forwards
    return backwards


def stretches(flags: HostArray) -> HostArray:
    """(n, 2): the start and stop of each run of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _paces(outlines: Outlines, direction: HostArray, size: float) -> HostArray:
    """The velocity along `direction` in walking speeds, or 0 where the animal does not walk."""
    velocity = velocities(outlines.centre, outlines.time, outlines.found)
    velocity /= _WALKING_SPEED * np.sqrt(size)
    walks = (np.abs(velocity) > 1) & (outlines.elongation > _WALKING_ELONGATION)
    return np.where(walks, (velocity * np.exp(-1j * np.radians(direction))).real, 0)


def _shape_odds(seen: Outlines, votes: Votes, length: float, body: Body) -> HostArray:
    """An animal that keeps still shows the same shape again and again. Those frames share one
    vote, or a slight error would add up over a long stop and turn the path round."""
    probed, odds = np.flatnonzero(np.isfinite(votes.fit)), np.zeros(len(votes.fit))
    places = on_floor(seen.centre[probed]) / length
    axes = np.exp(2j * np.radians(seen.axis[probed])) / 4  # how far the ends move
    stops, anchor = np.zeros(len(probed), int), 0
    for at in range(len(probed)):
        if abs(places[at] - places[anchor]) + abs(axes[at] - axes[anchor]) > _FRESH:
            anchor = at
        stops[at] = anchor
    slight = np.clip(votes.fit[probed], -_DECISIVE_VOTE, _DECISIVE_VOTE)
    beyond = np.clip((votes.fit[probed] - slight) / _CLEAR_VOTE, -1, 1) * (body.mismatch < _EXACT)
    shared = _FIT_ODDS * slight + _TAIL_ODDS * votes.tail[probed]
    odds[probed] = shared / np.bincount(stops)[stops] + _DECISIVE_ODDS * beyond
    return odds


def _handed_on(odds: HostArray, price: HostArray) -> HostArray:
    """The odds that earlier frames give each frame. No link carries more than a swap costs."""
    carried, so_far = np.zeros(len(odds)), 0.0
    for frame in range(1, len(odds)):
        so_far = min(max(so_far + odds.item(frame - 1), -price.item(frame)), price.item(frame))
        carried[frame] = so_far
    return carried
