import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from gpukernels.paint.closing import find_territories
from gpukernels.paint.grading import accuracy
from gpukernels.paint.ink import MAIN, PAPER, read_ink
from gpukernels.paint.scheduling import schedule
from gpukernels.paint.traces import recolour_traces
from gpukernels.regions import Session
from tests.gpukernels.paint.drawing import COAT, WHITE, figure, walk


def kinds_of(*colours, threshold=0.0):
    row = np.array([[*colours, *[colours[0]] * 99]], np.uint8)
    return read_ink(row, threshold).kinds[0, : len(colours)].tolist()


def test_pens_are_told_apart():
    pens = [(48, 48, 48), (215, 60, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (214, 0, 0)]
    kinds = [MAIN, MAIN + 1, MAIN + 2, MAIN + 4, MAIN + 3, MAIN]
    assert kinds_of((255,) * 4, *[(*pen, 255) for pen in pens]) == [PAPER, *kinds]
    assert kinds_of((0, 0, 0, 0), (255, 255, 255, 255), (255, 0, 0, 9)) == [PAPER, MAIN, MAIN + 1]
    assert kinds_of((0, 0, 0, 0), (255, 0, 0, 8)) == [PAPER, PAPER]  # an eraser's trace
    assert kinds_of((0,) * 4, (0, 0, 0, 127), (0, 0, 0, 128), threshold=0.5) == [PAPER, PAPER, MAIN]


def test_few_shades_on_white_are_soft_only_if_they_are_tints_of_one_pen():
    def ink_of(*colours):
        row = [(*rgb, 255) for rgb in (*colours, *[(255, 255, 255)] * 99)]
        return read_ink(np.array([row], np.uint8)).colours.tolist()

    brown, green = [135, 75, 35], [20, 120, 60]
    assert ink_of(brown, green) == [[*brown, 255], [*green, 255]]
    assert ink_of(brown, [195, 165, 145]) == [[*brown, 255], [*brown, 128]]
    assert ink_of([255, 0, 0], [255, 127, 127]) == [[255, 0, 0, 255], [255, 0, 0, 128]]


def test_the_grain_of_a_scan_is_paper():
    scan = np.full((100, 140, 4), 255, np.uint8)
    scan[..., :3] = np.random.default_rng(0).normal(244, 2, (100, 140, 1)).round()
    scan[50, :, :3] = 120
    assert np.array_equal(np.flatnonzero(read_ink(scan).kinds), 50 * 140 + np.arange(140))


@pytest.mark.parametrize("degrees", [0, 20, 45, 70])
def test_a_gap_closes_at_any_slope(degrees):
    image, along = Image.new("L", (61, 61)), np.exp(1j * np.radians(degrees))
    for start, stop in ((-50, -2), (2, 50)):
        ends = [30 + 30j + at * along for at in (start, stop)]
        ImageDraw.Draw(image).line([(round(end.real), round(end.imag)) for end in ends], MAIN)
    with Session("cpu") as session:
        assert find_territories(np.array(image), 0, session).max() == 0
        territories = find_territories(np.array(image), 2, session)
    assert territories.max() == 1
    assert territories[5, 55] != territories[55, 5]


def test_a_thin_region_is_cut_off_at_a_narrow_gap():
    kinds = np.full((20, 40), PAPER, np.uint8)
    kinds[[0, 4]] = MAIN
    kinds[4, 20:22] = PAPER
    with Session("cpu") as session:
        territories = find_territories(kinds, 2, session)
    assert territories.max() == 1
    assert territories[2, 20] != territories[6, 20]


def test_thin_regions_survive_closing_and_holes_do_not():
    kinds = np.full((12, 30), MAIN, np.uint8)
    kinds[1, 1:20] = kinds[4:11, 1:20] = kinds[5:7, 21:23] = PAPER
    with Session("cpu") as session:
        territories = find_territories(kinds, 2, session)
    assert [territories[at] for at in ((1, 5), (6, 5), (5, 21))] == [0, 1, 1]
    assert territories.max() == 1


def test_drawings_are_painted_outwards_from_the_keys():
    plan = schedule({frame: str(frame) for frame in range(9)}, {1, 7})
    assert plan.order == [0, 2, 6, 8, 3, 5, 4]
    assert plan.guides[4] == {1: 3, 3: 1, 5: 1, 7: 3}
    assert plan.guides[0] == {1: 1}


def test_repeats_follow_their_first_drawing_or_their_nearest_key():
    plan = schedule(dict(enumerate("abbaaacb")), {0, 5})
    assert list(plan.models.values()) == [0, 1, 1, 5, 5, 5, 6, 1]
    assert plan.order == [1, 6]


def test_a_trace_line_between_new_colours_goes_to_the_one_that_takes_such_lines():
    light, shade, other, red, blue = 10, 20, 30, MAIN + 1, MAIN + 4
    seen = np.array([[red, light, shade, -2, 40], [red, shade, light, -1, 40]])
    cases = [(red, light, shade), (red, other, shade), (red, light, other), (blue, light, shade)]
    assert recolour_traces(*np.array(cases).T, seen).tolist() == [shade, shade, other, light]


def test_the_measure_counts_segments_and_their_area():
    lines, truth = walk(1)
    painted, blank = truth.copy(), (truth == figure()[1][30, 42]).all(axis=-1)  # the eye
    painted[(truth == COAT).all(axis=-1)] = WHITE
    areas = np.bincount(ndimage.label(lines[0, ..., 3] == 0)[0].ravel())[2:]
    right = areas.sum() - blank.sum() - (truth == COAT).all(axis=-1).sum()
    assert accuracy(lines, painted, truth, blank) == pytest.approx((0.6, right / areas.sum(), 0.2))
