"""The rounds of bridges against a plain loop, on made-up registrations."""

from functools import cache

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpukernels.sift import AlignStatus, Registration
from gpukernels.sift.chaining import follow_chain
from tests.gpukernels.sift.scenes import motion


@cache
def pose(frame):
    return motion((50, 50), 7 * frame, (frame, frame**2 % 5))


def link(kinds, reference, frame):
    """Frames are blank (-), noise (?), or of a scene that agrees with the next letter's too."""
    ours, theirs = kinds[reference], kinds[frame]
    alike = ours.isalpha() and theirs.isalpha() and abs(ord(ours) - ord(theirs)) <= 1
    if reference == frame and theirs != "-":
        alike = True
    status = (
        AlignStatus.OK
        if alike
        else AlignStatus.NO_FEATURES
        if theirs == "-"
        else AlignStatus.TOO_FEW_INLIERS
    )
    matrix = pose(frame) @ np.linalg.inv(pose(reference)) if alike else np.eye(3)
    return Registration(matrix, status, 9, 9, 0.1, False)


def chain(kinds):
    rounds = []

    def register(pairs):
        rounds.append(pairs)
        return [link(kinds, *pair) for pair in pairs]

    neighbours = [link(kinds, max(frame - 1, 0), frame) for frame in range(len(kinds))]
    return (*follow_chain(neighbours, register), rounds)


@given(st.text("aabcd-?", max_size=30))
def test_each_frame_hangs_on_the_last_good_one(rest):
    kinds = "aa" + rest
    found, references, _ = chain(kinds)
    good = 0
    for frame in range(1, len(kinds)):
        assert found[frame].status == link(kinds, good, frame).status
        if found[frame].status == AlignStatus.OK:
            assert references[frame] == good
            np.testing.assert_allclose(found[frame].matrix, pose(frame), atol=1e-9)
            good = frame


def test_the_first_good_frame_is_the_origin_whatever_comes_before_it():
    found, _, _ = chain("?-a?aa")
    assert [each.status for each in found] == [2, 1, 0, 2, 0, 0]
    np.testing.assert_array_equal(found[2].matrix, np.eye(3))
    np.testing.assert_allclose(found[5].matrix, pose(5) @ np.linalg.inv(pose(2)), atol=1e-9)
    assert [each.status for each in chain("--")[0]] == [1, 1]
    assert [each.status for each in chain("-a-a")[0]] == [1, 0, 1, 0]


def test_many_gaps_and_long_ones_take_few_rounds_and_little_extra_work():
    assert [len(pairs) for pairs in chain("aaa?" * 50 + "a")[2]] == [50]
    assert chain("aa" + "-" * 500 + "aa")[2] == [[(1, 502)]]
    for kinds in ("aa" + "?" * 500 + "aa", "aa" + "d" * 500):
        rounds = chain(kinds)[2]
        assert len(rounds) <= 10
        assert sum(map(len, rounds)) <= len(kinds)
