import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from gpukernels import paint
from gpukernels.paint.flow import find_flows
from gpukernels.paint.motion import estimate_motions
from gpukernels.paint.tables import STRAIGHT
from gpukernels.regions import Session


def turned_texture(side):
    """A pair of pictures, and the true flow from the first to the second."""
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(side, side)), 3)
    ys, xs = np.indices(texture.shape)
    points = xs + 1j * ys
    moved = (points - points.mean()) * 1.02 * np.exp(0.05j) + points.mean() + 3 - 2j
    first = ndimage.map_coordinates(texture, [moved.imag, moved.real], mode="mirror")
    return np.uint8((128 + 400 * np.array([[first, texture]])).clip(0, 255)), moved - points


def by_opencv(pictures):
    import cv2

    solver = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flows = [[solver.calc(a, b, None), solver.calc(b, a, None)] for a, b in pictures]
    return np.array(flows).view(np.complex64)[..., 0]


@pytest.mark.parametrize("side", [64, 96, 256])
def test_a_known_motion_is_found_as_opencv_finds_it(side):
    pictures, truth = turned_texture(side)
    flows = find_flows(pictures)
    assert np.abs(flows[0, 0] - truth)[16:-16, 16:-16].mean() < 0.3
    assert np.median(np.abs(flows - by_opencv(pictures))) < 0.01


@pytest.mark.parametrize("pictures", [[0, 0], [0, 255]])
def test_flat_pictures_do_not_move(pictures):
    assert not find_flows(np.tile(np.uint8(pictures)[:, None, None], (1, 1, 48, 48))).any()


@pytest.mark.cuda
def test_the_gpu_gives_the_same_bits(gpu):
    pictures = np.zeros((1, 2, 96, 96), np.uint8)  # Flat parts take few steps, so emulate fast.
    pictures[..., :40, :30] = turned_texture(96)[0][..., :40, :30]
    pictures[..., -9:, -20:] = turned_texture(96)[0][..., :9, :20]
    # A patch on a ramp fixes no motion, and the steps of a faint one on noise run away.
    (ys, xs), noise = np.indices((40, 40)), np.random.default_rng(0).integers(256, size=(40, 40))
    pictures[0, :, :40, -40:] = 3 * xs + ys, noise
    pictures[0, :, -24:, :24] = noise[:24, :24] // 32, 10 * xs[:24, :24]
    with Session(gpu) as session:
        np.testing.assert_array_equal(find_flows(pictures, session), find_flows(pictures))


def test_real_drawings_move_as_opencv_has_it(sample_data):
    sheets = []
    for name in ("0019.png", "0021.png"):
        kinds = paint.read_ink(
            np.array(Image.open(sample_data(f"paint/children/line/{name}")))
        ).kinds
        sheets.append(paint.Sheet(paint.find_territories(kinds, 2, None), kinds))
    there, _ = estimate_motions(*sheets)[0]
    expected = by_opencv([(there.origin.lines, there.goal.lines)])[0, 0]
    on_lines = there.origin.distances < STRAIGHT
    assert np.abs(expected[on_lines]).mean() > 3
    # Rounding sends a few patches another way.
    assert np.percentile(np.abs(there.flow - expected)[on_lines], 80) < 0.1


@pytest.mark.parametrize(
    "pictures",
    [
        np.zeros((1, 2, 48, 48)),
        *(np.zeros(shape, np.uint8) for shape in [(2, 48, 48), (1, 2, 48, 64)]),
    ],
)
def test_only_pairs_of_square_byte_pictures_are_taken(pictures):
    with pytest.raises(ValueError, match=r"\(pairs, 2, side, side\) bytes"):
        find_flows(pictures)


@pytest.mark.parametrize("side", [0, 32, 50, 100, 2048])
def test_a_side_that_cannot_be_halved_is_refused(side):
    with pytest.raises(ValueError, match=f"side of {side} will not do"):
        find_flows(np.zeros((1, 2, side, side), np.uint8))
