import numpy as np

from gpukernels.pose.floor import estimate_floor

ROW, COL = np.indices((90, 120))
FLOOR = 700 + 0.3 * ROW - 0.2 * COL


def film(scene, corners):
    """Noisy, gappy distances of an animal at each of `corners`."""
    rng = np.random.default_rng(0)
    frames = scene + rng.normal(0, 1.5, (len(corners), *scene.shape))
    for frame, (top, left) in zip(frames, corners, strict=True):
        frame[top : top + 16, left : left + 40] -= 30
    frames[rng.random(frames.shape) < 0.05] = np.nan
    frames[:, 0, 0] = np.nan
    return frames


def test_an_animal_that_stays_put_does_not_sink_into_a_tilted_floor():
    for corners in [(30, 40)], [(30, 40)] * 9, [(30 + k, 40 + k) for k in range(9)]:
        assert np.abs(estimate_floor(film(FLOOR, corners)) - FLOOR).max() < 0.3


def test_walls_and_objects_vanish():
    scene = FLOOR - 200 * ((np.abs(ROW - 45) > 38) | (np.abs(COL - 60) > 52))
    scene[12:28, 14:40] -= 40
    floor = estimate_floor(film(scene, [(40 + 12 * (k % 3), 15 + 6 * k) for k in range(9)]))
    error = np.abs(floor - scene).ravel()[1:]
    assert error.max() < 4
    assert np.median(error) < 0.3
