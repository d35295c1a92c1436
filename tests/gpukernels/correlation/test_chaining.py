"""Chains of made-up links."""

from functools import cache

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpukernels.correlation.chaining import Chain
from gpukernels.correlation.geometry import Geometry
from gpukernels.correlation.links import unmoved
from gpukernels.sift import AlignStatus
from tests.gpukernels.sift.scenes import motion

GEOMETRY = Geometry((50, 50))


@cache
def pose(frame):
    return motion((50, 50), 7 * frame, (frame, frame**2 % 5))


def chain(kinds, restart_every=1000):
    """Frames are blank (-), noise (?), or of a scene that agrees with the next letter's too."""

    def link(reference, frame):
        ours, theirs, found = kinds[reference], kinds[frame], unmoved(GEOMETRY)
        alike = ours.isalpha() and theirs.isalpha() and abs(ord(ours) - ord(theirs)) <= 1
        if theirs == "-":
            found["status"] = AlignStatus.NO_FEATURES
        elif alike or reference == frame:
            found["matrix"] = pose(frame) @ np.linalg.inv(pose(reference))
        else:
            found["status"] = AlignStatus.NO_MATCH
        return found

    links, walk = [], Chain(GEOMETRY, len(kinds), link)
    for frame in range(len(kinds)):
        if frame % restart_every == 0:
            walk = Chain(GEOMETRY, len(kinds), link, walk.ends)
        links.append(walk.add(frame))
    return np.concatenate(links)


@given(st.text("aab-?", max_size=20), st.integers(1, 5))
def test_each_frame_hangs_on_the_last_good_one_wherever_the_work_is_cut(rest, restart_every):
    kinds = "aa" + rest
    links, good = chain(kinds, restart_every), 0
    for frame in range(1, len(kinds)):
        assert links["status"][frame] == {"-": 1, "?": 3}.get(kinds[frame], 0)
        if kinds[frame].isalpha():
            assert links["reference"][frame] == good
            good = frame
        np.testing.assert_allclose(links["matrix"][frame], pose(good), atol=1e-9)


def test_the_first_good_frame_is_the_origin_whatever_comes_before_it():
    links = chain("?-a?aa")
    assert links["status"].tolist() == [3, 1, 0, 3, 0, 0]
    np.testing.assert_array_equal(links["matrix"][2], np.eye(3))
    np.testing.assert_allclose(links["matrix"][5], pose(5) @ np.linalg.inv(pose(2)), atol=1e-9)
    for kinds, statuses in {"--": [1, 1], "-a-a": [1, 0, 1, 0], "??": [3, 3], "a": [0]}.items():
        assert chain(kinds)["status"].tolist() == statuses


def test_a_new_scene_begins_a_new_chain_and_the_old_one_can_be_taken_up_again():
    links = chain("aaxxxaa")
    assert links["status"].tolist() == [0, 0, 3, 0, 0, 0, 0]
    assert links["reference"].tolist() == [0, 0, 2, 2, 3, 1, 5]
    steps = pose(4) @ np.linalg.inv(pose(2))
    np.testing.assert_allclose(links["matrix"][4], steps @ pose(1), atol=1e-9)
    np.testing.assert_allclose(links["matrix"][6], pose(6), atol=1e-9)
