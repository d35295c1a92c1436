"""Gaps of any width, and closings that must not count. The truth is what each test drew."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from gpukernels.paint import cut_into_regions, find_territories, pair_up, schedule
from gpukernels.paint.handover import FREE, hand_over
from gpukernels.paint.ink import MAIN, PAPER
from gpukernels.paint.numba_kernels.leaks import trace_outlines
from gpukernels.regions import Session

CLEAR, SKIN, SHIRT, SHADE, TROUSERS = range(5)
GAPS = {
    "to the backdrop": [(50, 110)],
    "slanted": [(79, 19)],
    "in a trace line": [(120, 110)],
    "between two paints": [(92, 150)],
    "at a corner": [(50, 70)],
    "at a junction": [(65, 150)],
    "several": [(50, 110), (79, 19), (120, 110), (100, 205)],
}


def figure(dx=0, gaps=(), width=0, zoom=1, pen=2, fold=False):
    """Its kinds of line, and the colour of each pixel: -1 on a line and where one is missing."""
    images = [Image.new("L", (240 * zoom, 220 * zoom)) for _ in range(2)]
    lines, paint = map(ImageDraw.Draw, images)

    def at(x0, y0, x1, y1):
        return [zoom * n for n in (x0 + dx, y0, x1 + dx, y1)]

    paint.ellipse(at(70, 10, 130, 70), SKIN)
    paint.rectangle(at(50, 70, 150, 150), SHIRT)
    paint.rectangle(at(120, 70, 150, 150), SHADE)
    paint.rectangle(at(65, 149, 135, 205), TROUSERS)
    lines.ellipse(at(70, 10, 130, 70), None, MAIN, pen)
    lines.line(at(120, 70, 120, 150), MAIN + 4, pen)
    lines.rectangle(at(50, 70, 150, 150), None, MAIN, pen)
    lines.rectangle(at(65, 149, 135, 205), PAPER, MAIN, pen)
    if fold:
        lines.line(at(50, 125, 72, 145), MAIN, pen)
    kinds = np.array(images[0])
    colours = np.where(kinds, -1, np.array(images[1], int))
    ys, xs = np.ogrid[: len(kinds), : kinds.shape[1]]
    for x, y in gaps:
        kinds[np.hypot(xs - (x + dx) * zoom - 0.5, ys - y * zoom - 0.5) <= width / 2] = PAPER
    return kinds, colours


def painted(*figures, corrections=None):
    """The last figure's sheet and verdict, with the first as the key."""
    with Session("cpu") as session:
        sheets = [cut_into_regions(kinds.copy(), 2, session) for kinds, _ in figures]
        known = figures[0][1] >= 0
        votes = np.zeros((sheets[0].count, 5))
        np.add.at(votes, (sheets[0].territories[known], figures[0][1][known]), 1)
        verdicts = hand_over(
            schedule({n: str(n) for n in range(len(sheets))}, [0]),
            {n: sheet.graph for n, sheet in enumerate(sheets)},
            {0: votes.argmax(axis=1)},
            5,
            lambda target, guide: pair_up(sheets[target], sheets[guide], session)[0],
            corrections and corrections(sheets),
        )
    return sheets[-1], verdicts[len(sheets) - 1]


def wrong_pixels(*figures):
    (sheet, verdict), truth = painted(*figures), figures[-1][1]
    return np.count_nonzero((verdict.colours[sheet.territories] != truth) & (truth >= 0))


@pytest.mark.parametrize("place", GAPS)
@pytest.mark.parametrize("width", [8, 20])
def test_a_gap_loses_no_region_in_a_drawing_or_in_its_key(place, width):
    # Between the three ends of a junction lies a triangle of a quarter of the gap's square.
    assert wrong_pixels(figure(), figure(9, GAPS[place], width)) <= width**2 / 4
    assert wrong_pixels(figure(0, GAPS[place], width), figure(9)) == 0


def test_gaps_close_at_another_resolution():
    style = {"zoom": 3, "pen": 6}
    assert wrong_pixels(figure(**style), figure(9, GAPS["several"], 50, **style)) <= 50**2 / 4


@pytest.mark.parametrize("pen", [1, 2, 5])
def test_a_figure_keeps_its_silhouette_across_a_gap(pen):
    kinds, _ = figure(pen=pen)
    kinds[100:120, 45:60] = PAPER
    territories = cut_into_regions(kinds, 2, None).territories
    assert (territories[100:120, 50:60] == territories[110, 80]).all()
    assert (territories[100:120, 40:50] == territories[110, 20]).all()


def test_no_gap_is_closed_if_none_is_asked_for():
    kinds, _ = figure(0, GAPS["several"], 12)
    expected = find_territories(kinds.copy(), 0, None)
    np.testing.assert_array_equal(cut_into_regions(kinds, 0, None).territories, expected)


def test_bridges_only_divide_areas_and_are_not_drawn():
    kinds, _ = figure(0, GAPS["several"], 12, fold=True)
    sheet = cut_into_regions(kinds.copy(), 2, None)
    areas, n_areas = ndimage.label(kinds == PAPER)
    np.testing.assert_array_equal(sheet.kinds, kinds)
    pairs = np.unique([sheet.territories[areas > 0], areas[areas > 0]], axis=1)
    assert pairs.shape[1] == sheet.count > n_areas


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (3, 2), (50, 70)])
@pytest.mark.parametrize("ink", [0, 0.05, 0.5, 1])
def test_any_scribble_gives_regions_that_all_have_paper(shape, ink):
    kinds = (np.random.default_rng(0).random(shape) < ink).astype(np.uint8)
    sheet = cut_into_regions(kinds, 2, None)
    assert sheet.graph.areas.sum() == max(np.count_nonzero(kinds == PAPER), 1)


def test_outlines_are_closed_walks_over_all_ink_that_touches_paper():
    ink = ndimage.binary_dilation(np.random.default_rng(1).random((40, 50)) < 0.1)
    points, is_last = np.zeros(4 * ink.sum(), np.complex64), np.zeros(4 * ink.sum(), bool)
    n = trace_outlines(ink.view(np.uint8), np.zeros_like(ink), points, is_last)
    ys, xs = np.nonzero(ink & ~ndimage.binary_erosion(ink))
    assert set(points[:n].tolist()) == set((xs + 1j * ys).tolist())
    for outline in np.split(points[:n], np.flatnonzero(is_last)[:-1] + 1):
        assert np.abs(outline - np.roll(outline, 1)).max() < 1.5


def test_a_piece_that_a_fold_cuts_off_follows_its_area_unless_it_is_corrected():
    figures = figure(), figure(9, fold=True)
    sheet, _ = painted(*figures)
    piece = sheet.territories[144, 64]
    assert piece != sheet.territories[100, 90]
    assert wrong_pixels(*figures) == 0
    fixed = np.where(np.arange(sheet.count) == piece, SKIN, FREE)
    _, verdict = painted(*figures, corrections=lambda sheets: {1: fixed})
    assert verdict.colours[[piece, sheet.territories[100, 90]]].tolist() == [SKIN, SHIRT]


def test_a_backdrop_of_paper_is_never_a_doubt():
    stranger = np.zeros((220, 240), np.uint8)
    stranger[20:200:30, 20:201] = stranger[20:171, 20:201:30] = MAIN
    sheet, verdict = painted(figure(), (stranger, None))
    assert verdict.colours[sheet.territories[0, 0]] == CLEAR
    assert np.flatnonzero(verdict.confidences == 1).tolist() == [sheet.territories[0, 0]]


def test_a_painted_backdrop_stays_painted():
    figures = [(kinds, np.where(c == CLEAR, SHADE, c)) for kinds, c in (figure(), figure(9))]
    assert wrong_pixels(*figures) == 0
