"""What a sample of a stack tells."""

import tracemalloc

import numpy as np
import pytest

from gpukernels.correlation import Correlator
from gpukernels.correlation.correlator import correlator_memory
from gpukernels.correlation.sampling import frames_surveyed
from gpukernels.correlation.survey import Scene, survey, survey_bytes
from tests.gpukernels.correlation.scenes import errors, jitter, photons, seen, steady_drift, texture

SHAPE = (96, 112)
SCENE = 2000 + 300 * texture((180, 220))


def surveyed(frames, reference=0, method="intensity"):
    def read(frame):
        assert frame in frames_surveyed(len(frames), reference)
        return frames[frame]

    correlator = Correlator(frames.shape[1:], method=method, device="cpu", threads=1)
    return survey(correlator, read, len(frames), reference)


def test_a_noisy_movie_gets_a_template_that_beats_any_one_frame():
    truth = jitter(SHAPE, 20, degrees=0)
    expected = seen(np.exp(0.6 * texture((140, 150), 2.5)), truth, SHAPE)
    frames = photons(expected)
    templates = surveyed(frames, reference=3).templates
    assert (templates.origin, templates.links["status"].any()) == (3, False)
    relative = (truth @ np.linalg.inv(truth[3]))[templates.samples]
    assert errors(templates.links["matrix"], relative, SHAPE).mean() < 0.4
    inner = np.s_[12:-12, 12:-12]
    assert (templates.image - expected[3])[inner].std() < (frames[3] - expected[3]).std() / 3


def test_clean_frames_need_few_samples_and_flicker_leaves_no_seams():
    expected = seen(SCENE, jitter(SHAPE, 6, pixels=12), SHAPE)
    frames = (expected * np.linspace(1, 0.3, 6)[:, None, None])[np.arange(300) % 6]
    templates = surveyed(frames).templates
    assert len(templates.samples) == 8
    assert abs(templates.image - expected[0])[2:-2, 2:-2].std() < 6  # of a contrast of 300


def test_the_outline_of_a_round_sample_does_not_hide_its_turn():
    y, x = np.indices(SCENE.shape)
    disc = np.where(np.hypot(x - 109.5, y - 89.5) < 42, 1000 + SCENE / 2, 100)
    truth = jitter(SHAPE, 3, pixels=2, degrees=180)
    found = surveyed(photons(seen(disc, truth, SHAPE)), method="auto")
    assert errors(found.templates.links["matrix"], truth, SHAPE).max() < 0.15
    assert found.clear_likeness > 0.99


def test_a_featureless_spot_is_not_turned_at_random():
    y, x = np.indices(SCENE.shape)
    truth = jitter(SHAPE, 4, degrees=0)
    spot = 100 + 2000 * np.exp(-((x - 100) ** 2 + (y - 95) ** 2) / 30)
    found = surveyed(photons(seen(spot, truth, SHAPE)))
    assert found.scene == Scene.ROUND
    assert errors(found.templates.links["matrix"], truth, SHAPE).max() < 0.15


def test_sections_that_are_like_their_neighbours_only_form_a_chain():
    layers = np.array([texture(SHAPE, seed=k) for k in range(11)])
    assert surveyed(np.array([layers[k : k + 4].sum(axis=0) for k in range(8)])).is_chain
    assert not surveyed(layers[:4]).is_chain  # Nor would a chain help strangers.


@pytest.mark.parametrize(("contrast", "sigma", "step"), [(0.1, 4, (6, 4)), (0.3, 2, (-4, 3))])
def test_a_sample_is_followed_under_a_fixed_pattern(contrast, sigma, step):
    truth = steady_drift((128, 128), 6, step)
    sample = seen(2000 + 300 * texture((200, 200), sigma), truth, (128, 128))
    found = surveyed(photons(sample * (1 + contrast * texture((128, 128), 1, seed=1))))
    assert (found.scene, found.templates.links["status"].any()) == (Scene.PATTERNED, False)
    assert errors(found.templates.links["matrix"], truth, (128, 128)).max() < 0.4


def test_a_dish_that_trembles_or_has_a_crawling_cell_is_still():
    truth = jitter(SHAPE, 6, pixels=1, degrees=0)
    frames, (y, x) = seen(SCENE, truth, SHAPE), np.indices(SHAPE)
    cell = [4000 * np.exp(-((x - 30 - 6 * k) ** 2 + (y - 50) ** 2) / 60) for k in range(6)]
    for stack in (frames, frames + cell):
        found = surveyed(photons(stack))
        assert (found.scene, found.templates.links["status"].any()) == (Scene.STILL, False)
        assert errors(found.templates.links["matrix"], truth, SHAPE).max() < 0.1


def test_the_estimate_covers_what_a_survey_allocates():
    frames = photons(np.tile(np.exp(0.6 * texture((200, 200))), (5, 1, 1)))
    surveyed(frames[:2])  # Compiling allocates too.
    tracemalloc.start()
    try:
        surveyed(frames)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    geometry = Correlator((200, 200)).geometry
    estimate = correlator_memory(geometry, 2, 1)
    estimate += survey_bytes(geometry, len(frames), 1)
    assert estimate / 3 < peak <= estimate
