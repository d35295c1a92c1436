"""Head against tail, on outlines whose true heading is known."""

from itertools import product

import numpy as np
import pytest

from gpukernels.pose.heading import Outlines, Votes, _handed_on, decide, stretches, velocities
from gpukernels.pose.priors import Body

REAL = Body(*np.ones((3, 3)), size=1.0, mismatch=1.0)


def decided(heading, forwards, elongation=2.2, fit=0.0, rate=30, found=True, body=REAL):
    """For an animal that moves so many mm/s along its heading. Every eighth frame has a vote."""
    heading, forwards, elongation, fit, found = np.broadcast_arrays(
        np.float64(heading), forwards, elongation, fit, found
    )
    at = np.cumsum(forwards * np.exp(1j * np.radians(heading))) / rate
    axis, frames = (heading + 90) % 180 - 90, np.arange(len(at))
    outlines = Outlines(found, np.column_stack([at.real, at.imag]), axis, elongation, frames / rate)
    vote = np.where(frames % 8, np.nan, fit * np.cos(np.radians(heading - axis)))
    decision = decide(outlines, Votes(vote, 0 * vote), 90 * body.size, body)
    return np.cos(np.radians(decision.heading - heading)) > 0.99, decision


@pytest.mark.parametrize("rate", [10, 30, 120])
def test_a_walk_decides_the_turns_and_stops_before_and_after_it(rate):
    seconds = np.arange(20 * rate) / rate
    walks = (seconds > 9) & (seconds < 10)
    is_right, decision = decided(70 * seconds, 200 * walks, np.where(walks, 2.2, 1.4), rate=rate)
    assert is_right.all()
    assert decision.confidence.min() > 0.7
    assert not decision.backwards.any()


def test_neither_slow_recoils_nor_a_slightly_wrong_fit_add_up_over_a_long_stop():
    frames = np.arange(6000)
    walks = frames < 30
    recoils = np.where(frames % 60 < 2, -60, 2)
    is_right, _ = decided(160, np.where(walks, 200, recoils), 1.4, np.where(walks, 0.3, -0.2))
    assert is_right.all()


def test_an_animal_that_never_walks_goes_by_the_fit_and_is_a_guess_without_it():
    is_right, decision = decided(np.full(40, 200), 0, fit=0.3)
    assert is_right.all()
    assert decision.confidence.min() > 0.8
    assert decided(np.full(40, 200), 0)[1].confidence.max() == 0


def test_a_straight_body_that_backs_away_keeps_its_head_and_is_named():
    is_right, decision = decided(200, np.repeat([200, 0, -150], [60, 10, 40]))
    assert is_right.all()
    np.testing.assert_allclose(stretches(decision.backwards), [(70, 110)], atol=3)
    assert decision.confidence[80] < decision.confidence[20]


def test_a_walk_against_every_fit_is_named():
    assert decided(np.full(40, 10), -200, fit=0.4)[1].backwards.all()


def test_the_ends_are_decided_afresh_after_a_gap_or_a_round_outline():
    heading, middle = np.repeat([0, 180], 50), abs(np.arange(100) - 49.5) < 8
    assert decided(heading, 200 * ~middle, np.where(middle, 1.05, 2.2))[0][~middle].all()
    is_right, decision = decided(heading, 200, found=~middle)
    assert is_right[~middle].all()
    assert np.isnan(decision.confidence[middle]).all()


def test_a_pup_walks_more_slowly():
    assert decided(np.full(30, 200), 80)[1].confidence.max() == 0
    assert decided(np.full(30, 200), 80, body=REAL._replace(size=0.4))[0].all()


def test_the_odds_of_the_last_frame_are_those_of_a_brute_force():
    rng = np.random.default_rng(0)
    odds, price = rng.normal(0, 3, 9), rng.uniform(0, 4, 9)
    paths = np.array(list(product((1, -1), repeat=9)))
    cost = -paths @ odds / 2 + (np.diff(paths) != 0) @ price[1:]
    margin = cost[paths[:, -1] < 0].min() - cost[paths[:, -1] > 0].min()
    assert _handed_on(odds, price)[-1] + odds[-1] == pytest.approx(margin)


def test_velocities_use_the_times_and_never_cross_an_unknown_frame():
    time = np.delete(np.arange(24) / 30, [4, 5, 6, 7, 15])
    centre, is_known = np.outer(time, (120, -50)), ~np.isin(np.arange(19), (10, 12))
    centre[13:] += 500
    found = velocities(centre, time, is_known)
    assert np.flatnonzero(np.isnan(found)).tolist() == [10, 11, 12]
    np.testing.assert_allclose(np.delete(found, [10, 11, 12]), 120 - 50j)
