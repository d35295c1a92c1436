"""What a sample of a stack tells."""

import tracemalloc

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from gpukernels.correlation import Correlator
from gpukernels.correlation.correlator import correlator_memory
from gpukernels.correlation.cpu_planes import clean
from gpukernels.correlation.misfit import misfit_bytes, model_needed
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


def error_of(found, truth, frames, scene):
    """The root mean square at the corners, once the scene is as expected and no frame flagged."""
    links, samples = found.templates.links, found.templates.samples
    assert (found.scene, links["status"].any()) == (scene, False)
    return np.sqrt(np.mean(errors(links["matrix"], truth[samples], frames.shape[1:]) ** 2))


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


def under_white_noise(drift, sigma=2, grain=0, fading=1):
    shape = (128, 128)
    truth = steady_drift(shape, 20, np.multiply((0.8, 0.6), drift / 19))
    sample = seen(5 + texture((160, 160), sigma), truth, shape)
    return sample * np.linspace(1, fading, 20)[:, None, None] + texture(shape, grain, 7), truth


@pytest.mark.parametrize(("drift", "fading", "most"), [(2, 1, 0.1), (8, 1, 0.1), (8, 0.6, 0.2)])
def test_a_fixed_pattern_does_not_hold_a_small_drift_back(drift, fading, most):
    """Left on, it costs 0.3 pixels, or more where the sample fades."""
    frames, truth = under_white_noise(drift, fading=fading)
    found = surveyed(frames)
    links, samples = found.templates.links, found.templates.samples
    assert (found.scene, links["status"].any()) == (Scene.PATTERNED, False)
    assert errors(links["matrix"], truth[samples], (128, 128)).max() < most


def test_a_coarse_pattern_that_cannot_be_parted_from_a_small_drift_is_flagged():
    assert surveyed(under_white_noise(2, grain=1)[0]).scene == Scene.TWO_MOTIONS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("grain", "unit"), [(0, 1e-25), (0, 1e25), (0.5, 1e-25), (0.5, 1e25)])
def test_a_pattern_is_found_in_any_unit(grain, unit):
    frames, truth = under_white_noise(8, grain=grain)
    assert error_of(surveyed(frames * unit), truth, frames, Scene.PATTERNED) < 0.1


def test_a_strong_coarse_pattern_under_noise_does_not_pass_for_a_still_scene():
    shape = (128, 128)
    sample = seen(texture((192, 192)), steady_drift(shape, 40, (0.0615, 0.046)), shape)
    frames = sample + 2 * texture(shape, 1, 7) + np.random.default_rng(0).normal(size=sample.shape)
    assert surveyed(frames).scene == Scene.TWO_MOTIONS


def test_a_small_drift_of_a_smooth_sample_is_found_under_grain():
    frames, truth = under_white_noise(2, sigma=8)
    assert error_of(surveyed(frames), truth, frames, Scene.PATTERNED) < 0.1


@pytest.mark.parametrize(
    ("side", "sigma", "grain", "noise", "drift"),
    [(128, 4, 1, 2.5, 3), (128, 2, 2, 1, 3), (256, 8, 1, 1, 12), (256, 8, 0.3, 1, 3)],
)
def test_grain_under_noise_at_most_doubles_the_error(side, sigma, grain, noise, drift):
    """Left on, it costs 0.9 to 7 pixels, or every frame is flagged."""
    shape = (side, side)
    truth = steady_drift(shape, 24, np.multiply((0.8, 0.6), drift / 23))
    frames = seen(texture((side + 32,) * 2, sigma), truth, shape)
    frames += np.random.default_rng(1).normal(0, noise, frames.shape)
    alone = error_of(surveyed(frames), truth, frames, Scene.PLAIN)
    frames += grain * texture(shape, 0, 7)
    assert error_of(surveyed(frames), truth, frames, Scene.PATTERNED) < 2 * alone


def test_a_faint_photograph_whose_detail_lies_in_a_few_craters_is_followed_under_grain():
    from skimage.data import moon

    shape = (160, 160)
    truth = jitter(shape, 16, pixels=4, degrees=0.4)
    frames = photons(seen(moon() / 5.6, truth, shape) * (1 + 0.15 * texture(shape, 0, 3)))
    assert error_of(surveyed(frames), truth, frames, Scene.PATTERNED) < 0.5


def test_uneven_gains_of_pixels_are_allowed_for_beside_a_mask():
    truth = jitter(SHAPE, 24, pixels=3, degrees=1)
    frames = seen(np.exp(0.15 * texture((140, 150), 4)), truth, SHAPE)
    frames = photons(40 * frames * (1 + 0.15 * texture(SHAPE, 0, 7)))
    mask = np.ones(SHAPE)
    mask[20:40, 30:70] = 0
    frames[:, mask == 0] = 60_000
    found = survey(Correlator(SHAPE, mask=mask, device="cpu"), frames.__getitem__, len(frames))
    assert error_of(found, truth, frames, Scene.PATTERNED) < 0.35


@pytest.mark.parametrize("has_cell", [False, True])
def test_the_finest_detail_of_a_still_or_trembling_dish_is_not_taken_for_grain(has_cell):
    truth = jitter(SHAPE, 12, pixels=0 if has_cell else 0.3, degrees=0)
    frames = seen(2000 + 300 * texture((120, 130), 0), truth, SHAPE)
    y, x = np.indices(SHAPE)
    for k, frame in enumerate(frames):
        frame += has_cell * 2000 * np.exp(-((x - 30 - 3 * k) ** 2 + (y - 50) ** 2) / 60)
    scene = Scene.CRAWLING if has_cell else Scene.STILL
    assert error_of(surveyed(photons(frames)), truth, frames, scene) < 0.1


@pytest.mark.parametrize("side", [128, 256])
def test_a_smooth_sample_in_noise_is_fitted_where_it_has_detail(side):
    """Noise alone allows 0.3 and 0.15 pixels at the corners."""
    truth = jitter((side, side), 16, pixels=3, degrees=0)
    frames = seen(texture((side + 32,) * 2, 8), truth, (side, side))
    frames += np.random.default_rng(1).normal(size=frames.shape)
    assert error_of(surveyed(frames), truth, frames, Scene.PLAIN) < 60 / side


def dusty(sample, truth, shape, noise, sigma=1.2):
    """Specks that each take a third of the light. They are finer than the sample, but no grain."""
    specks = np.random.default_rng(7).random(shape) < 0.004
    frames = seen(sample, truth, shape) * (1 - 2 * sigma**2 * gaussian_filter(1.0 * specks, sigma))
    return frames + np.random.default_rng(1).normal(0, noise, frames.shape)


def blobs(shape, places, sigma):
    y, x = np.indices(shape)
    return sum(np.exp(-((x - u) ** 2 + (y - v) ** 2) / (2 * sigma**2)) for u, v in places)


FIELD = (144, 160)
PLACES = [(45, 50), (150, 60), (95, 90), (55, 135), (140, 130)]
FEW_BLOBS = 2 + blobs((180, 200), PLACES, 6)


@pytest.mark.parametrize(
    "truth",
    [steady_drift(FIELD, 12, (0.8, 0.5)), jitter(FIELD, 12, pixels=4, degrees=0.3)],
    ids=["drift", "jitter"],
)
def test_a_few_blobs_are_followed_under_dust(truth):
    """The dust has the finer detail, so one layer loses all the drift. Blobs score little."""
    found = surveyed(dusty(FEW_BLOBS, truth, FIELD, 0.02))
    links = found.templates.links
    assert (found.scene, np.mean(links["status"] == 0) > 0.5) == (Scene.PATTERNED, True)
    from_origin = truth @ np.linalg.inv(truth[found.templates.origin])
    assert errors(links["matrix"], from_origin, FIELD).max() < 0.25


def test_a_blurred_micrograph_is_followed_under_dust_or_flagged():
    """Left on, the finer dust costs 1.2 pixels."""
    from skimage.data import immunohistochemistry

    sample = gaussian_filter(immunohistochemistry()[100:300, 100:320].mean(axis=-1), 3)
    truth = steady_drift(FIELD, 12, (0.4, 0.3))
    frames = dusty(sample, truth, FIELD, 2)
    assert error_of(surveyed(frames), truth, frames, Scene.PATTERNED) < 0.3
    assert surveyed(dusty(sample, truth, FIELD, 2, sigma=2)).scene == Scene.TWO_MOTIONS


def test_a_pattern_as_coarse_as_the_sample_is_found_under_long_shifts():
    truth = jitter(FIELD, 16, pixels=6, degrees=0)
    frames = seen(texture((180, 200), 3), truth, FIELD) + 0.6 * texture(FIELD, 3, 7)
    frames += np.random.default_rng(1).normal(0, 0.05, frames.shape)
    assert error_of(surveyed(frames), truth, frames, Scene.PATTERNED) < 0.1


def test_blobs_that_noise_keeps_from_being_parted_from_dust_are_flagged():
    frames = dusty(FEW_BLOBS, steady_drift(FIELD, 24, (0.15, 0.1)), FIELD, 0.2)
    assert surveyed(frames).scene == Scene.TWO_MOTIONS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("light", [1e-6, 1e9])
def test_a_dark_frame_or_a_flash_does_not_upset_the_layers(light):
    truth = jitter(SHAPE, 9, pixels=3, degrees=0)
    frames = seen(texture((140, 150), 5), truth, SHAPE) + 0.3 * texture(SHAPE, 1.5, 1)
    frames[4] *= light
    found = surveyed(frames)
    links = found.templates.links
    is_right = errors(links["matrix"], truth, SHAPE)[links["status"] == 0] < 0.5
    assert found.scene == Scene.TWO_MOTIONS or is_right.all()


def test_cells_that_crawl_their_own_ways_do_not_draw_their_dish_along():
    steps = np.array([(0.5, 0), (0.3, 0.4), (0, -0.4), (0.5, 0.2), (0.2, 0.3)])
    cells = [blobs(FIELD, np.subtract(PLACES, 20) + k * steps, 6) for k in range(12)]
    frames = photons(2000 + 150 * texture(FIELD, 1.5) + 1500 * np.array(cells))
    assert error_of(surveyed(frames), np.tile(np.eye(3), (12, 1, 1)), frames, Scene.STILL) < 0.2


@pytest.mark.parametrize("change", ["fades into another", "blurs", "zooms"])
def test_a_drifting_sample_that_changes_has_no_pattern(change):
    """Two layers explain each of these, at a longer drift."""
    scene, other = texture((180, 200), 5), texture((180, 200), 3, seed=1)
    truth, frames = steady_drift(FIELD, 12, (0.4, 0.3)), []
    for k, matrix in enumerate(truth):
        changed = {
            "fades into another": (scene + k / 20 * other, [matrix]),
            "blurs": (gaussian_filter(scene, k / 4), [matrix]),
            "zooms": (scene, [matrix @ np.diag([1 + k / 400, 1 + k / 400, 1])]),
        }
        frames += list(seen(*changed[change], FIELD))
    assert surveyed(photons(2000 + 400 * np.array(frames))).scene == Scene.PLAIN


def test_a_pattern_over_a_sample_at_rest_is_no_second_motion():
    frames = under_white_noise(0)[0]
    assert surveyed(photons(20 * (frames + 5))).scene == Scene.STILL


def test_sharp_beads_that_tremble_are_no_second_motion():
    beads = gaussian_filter(1e4 * (np.random.default_rng(0).random((200, 200)) < 0.003), 1)
    frames = seen(beads, jitter((128, 128), 8, 0.3, 0.03), (128, 128))
    assert surveyed(frames).scene == Scene.STILL


def test_a_dish_that_trembles_or_has_a_crawling_cell_is_still():
    truth = jitter(SHAPE, 6, pixels=1, degrees=0)
    frames, (y, x) = seen(SCENE, truth, SHAPE), np.indices(SHAPE)
    cell = [4000 * np.exp(-((x - 30 - 6 * k) ** 2 + (y - 50) ** 2) / 60) for k in range(6)]
    for stack in (frames, frames + cell):
        found = surveyed(photons(stack))
        assert (found.scene, found.templates.links["status"].any()) == (Scene.STILL, False)
        assert errors(found.templates.links["matrix"], truth, SHAPE).max() < 0.1


def peak_of(work, *arguments):
    tracemalloc.start()
    try:
        work(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("grain", [None, 0, 0.5])
def test_the_estimate_covers_what_a_survey_allocates(grain):
    frames = photons(np.tile(np.exp(0.6 * texture((200, 200))), (5, 1, 1)))
    if grain is not None:
        frames = under_white_noise(2, grain=grain)[0][::4]
    surveyed(frames)  # Compiling allocates too.
    geometry = Correlator(frames.shape[1:]).geometry
    estimate = correlator_memory(geometry, 2, 1)
    estimate += survey_bytes(geometry, len(frames), 1)
    assert estimate / 3 < peak_of(surveyed, frames) <= estimate


def test_the_estimate_covers_what_the_check_of_a_model_allocates():
    frames = seen(SCENE, [np.eye(3), np.diag([1.02, 1.02, 1])], SHAPE)
    geometry = Correlator(SHAPE).geometry

    def check():
        return model_needed(geometry, *(clean(frame, None).plane for frame in frames), np.eye(3))

    assert check() == "similarity"
    assert misfit_bytes(geometry) / 4 < peak_of(check) <= misfit_bytes(geometry)
