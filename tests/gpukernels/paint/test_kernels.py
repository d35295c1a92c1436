"""Closing, graphs and views, on both back ends, against `reference`."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from gpukernels.paint import closing, read_ink
from gpukernels.paint.closing import cut_at_necks, find_territories, spread
from gpukernels.paint.flow import find_flows
from gpukernels.paint.ink import MAIN, PAPER
from gpukernels.paint.motion import Motion, View, estimate_motions
from gpukernels.paint.sheet import Sheet, sum_by
from gpukernels.paint.tables import STRAIGHT
from gpukernels.regions import LINE, Guide, Session
from tests.gpukernels.paint import reference

same = np.testing.assert_array_equal
THIN = [(1, 1), (1, 70), (9, 1), (2, 3)]


@pytest.fixture
def session(device):
    with Session(device) as session:
        yield session


def scribble(seed, shape=(30, 70)):
    """Strokes of several pens and widths, which leave gaps, slivers and holes."""
    rng, image = np.random.default_rng(seed), Image.new("L", shape[::-1])
    for _ in range(min(shape) // 2):
        ends = (rng.uniform(-0.1, 1.1, (2, 2)) * shape[::-1]).ravel().tolist()
        pen, width = rng.choice([MAIN, MAIN, MAIN + 1, MAIN + 4]), rng.integers(1, 4)
        ImageDraw.Draw(image).line(ends, int(pen), int(width))
    return np.array(image)


def sheet_of(kinds, session=None):
    return Sheet(reference.find_territories(kinds, 1).astype(np.int32), kinds, session)


def seeds(device, on_cpu):
    return range(on_cpu if device == "cpu" else 1)


def test_spreading_takes_the_nearest_label_and_then_the_largest(session, device):
    for seed in seeds(device, 20):
        rng = np.random.default_rng(seed)
        for shape in (*THIN, (23, 67)):
            labels = rng.integers(1, 9, shape, np.int32) * (rng.random(shape) < 0.01)
            labels[0, 0] = 4
            allowed, before = rng.random(shape) < 0.7, labels.copy()
            same(spread(labels, allowed, session), reference.spread(before, allowed), strict=True)
            same(labels, before)


def test_spreading_follows_a_winding_passage_and_a_wide_front(session):
    allowed = np.ones((9, 40), bool)
    allowed[1::4, 1:] = allowed[3::4, :-1] = False
    labels = np.zeros(allowed.shape, np.uint8)
    labels[0, -1], labels[-1, -1] = 1, 2
    found = spread(labels, allowed, session)
    same(found[[2, 6]], [[1] * 40, [2] * 40])
    same(found, reference.spread(labels, allowed))
    labels = np.zeros((40, 30), np.uint8)
    labels[:, 0] = np.arange(1, 41)
    same(spread(labels, labels == 0, session), np.broadcast_to(labels[:, :1], labels.shape))


def test_a_front_of_more_pixels_than_a_block_has_threads_goes_on_to_the_end(session):
    labels = np.zeros((12, 1100), np.int32)
    labels[0] = np.arange(1, 1101)
    same(spread(labels, labels == 0, session), np.broadcast_to(labels[0], labels.shape))


def test_packed_colours_spread_in_their_own_order():
    labels = np.array([[2**32 - 1, 0, 2**31, 0, 2**31 - 1, 0, 0]], np.uint32)
    allowed = np.arange(7)[None] < 6
    same(spread(labels, allowed), reference.spread(labels, allowed), strict=True)


@pytest.mark.parametrize("gap", [0, 1, 2, 4])
def test_territories(session, device, gap):
    for seed in seeds(device, 8):
        ours, theirs = scribble(seed + gap), scribble(seed + gap)
        same(find_territories(ours, gap, session), reference.find_territories(theirs, gap))
        same(ours, theirs)


@pytest.mark.parametrize("pen", [PAPER, MAIN])
def test_a_drawing_without_lines_or_without_paper_is_one_region(session, pen):
    for shape in THIN:
        kinds = np.full(shape, pen, np.uint8)
        sheet = Sheet(find_territories(kinds, 50, session), kinds, session)
        assert (sheet.count, len(sheet.graph.owners), len(sheet.seams[0])) == (1, 0, 0)
        assert sheet.graph.areas.tolist() == [max(1, (kinds == PAPER).sum())]


@pytest.mark.parametrize("most", [3, 22, 25])
def test_the_smallest_regions_and_cores_give_way_in_a_crowd(monkeypatch, most):
    monkeypatch.setattr(closing, "MOST_REGIONS", most)
    ours, theirs = scribble(0), scribble(0)
    same(find_territories(ours, 1, None), reference.find_territories(theirs, 1, most))
    same(ours, theirs)


@pytest.mark.parametrize("radii", [[1], [2, 4]])
def test_areas_that_touch_are_cut_each_by_itself(session, device, radii):
    n_cut = 0
    for seed in seeds(device, 8):
        kinds = scribble(seed)
        # Specks in areas that touch everywhere, and whose numbers skip.
        areas = 2 * (1 + reference.find_territories(kinds, 0)) * (kinds != MAIN + 1)
        areas[areas == 4] = 0
        labels, parents = cut_at_necks(areas, radii, session)
        expected = reference.cut_at_necks(areas, radii)
        same(labels, expected[0])
        same(parents, expected[1])
        n_cut += len(parents) - len(set(parents))
    assert n_cut or (device, radii) == ("gpu", [2, 4])


@pytest.mark.parametrize(("neck", "n_pieces"), [(6, 2), (7, 1)])
def test_a_square_of_seven_slides_through_a_neck_of_seven(neck, n_pieces):
    areas = np.full((13, 30), 2)
    areas[1:12, 1:12] = areas[1:12, 18:29] = areas[3 : 3 + neck, 12:18] = 1
    labels, parents = cut_at_necks(areas, [3])
    assert sorted(parents) == [0, *[1] * n_pieces, 2]
    same(parents[labels], areas)
    assert len(cut_at_necks(areas, [3], least=26).parents) == 3  # Each core has 5 x 5 places.


def test_the_graph_and_all_that_it_is_made_from(session, device):
    for seed in seeds(device, 5):
        sheet = sheet_of(scribble(seed), session)
        images = sheet.territories, sheet.kinds
        for ours, theirs in zip(sheet.graph, reference.graph(*images), strict=True):
            same(ours, theirs)
        same(sheet.points, reference.points(*images))
        same(sheet.seams, reference.seams(sheet.territories))
        same(sheet.outlines[0], sheet.at(sheet.outlines[1]))
        for runs, paper in zip(sheet.runs, reference.paper_of(*images), strict=True):
            pixels = [[y, x] for y, x0, x1 in runs for x in range(x0, x1)]
            same(pixels, np.argwhere(paper))
        dense = Guide(sheet.territories, sheet.territories, sheet.lines * LINE)
        for ours, theirs in zip(sheet.guide.tables, dense.tables, strict=True):
            same(ours, theirs, strict=True)
        same(sheet.guide.palette, dense.palette, strict=True)


def test_the_table_of_contacts_grows_until_they_fit(session, monkeypatch):
    monkeypatch.setattr("gpukernels.paint.sheet._FIRST_SLOTS", 16)
    territories = np.random.default_rng(0).permutation(np.arange(99) % 60).reshape(9, 11)
    sheet = Sheet(territories, np.zeros((9, 11), np.uint8), session)
    for ours, theirs in zip(sheet.graph, reference.graph(territories, sheet.kinds), strict=True):
        same(ours, theirs)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (20,), (20, 1), (20, 2, 3)])
def test_sums_by_group(shape):
    rng = np.random.default_rng(0)
    groups, real = rng.integers(5, size=shape[0], dtype=np.uint8), rng.normal(size=shape)
    for values in (real, real * (1 + 2j), real > 0):
        same(sum_by(groups, values, 7), reference.sum_by(groups, values, 7), strict=True)


def assert_shows(view, sheet, centre, side):
    expected = reference.view(sheet.territories, sheet.kinds, centre, side, len(view.lines))
    # OpenCV sums its steps in float32, or in 65,536ths.
    np.testing.assert_allclose(view.distances / STRAIGHT, expected[0], rtol=2e-5)
    for picture, exact in zip((view.lines, view.masses), expected[1:], strict=True):
        assert (np.abs(picture + 0.5 - exact) < 0.501).all()


@pytest.mark.parametrize(
    ("centre", "side"),
    [(35 + 15j, 100.0), (20.3 + 9.1j, 17.7), (35 - 40j, 90.0), (-99 + 0j, 20.0)],
    ids=["whole", "enlarged", "lines at the bottom", "no lines"],
)
def test_views(session, centre, side):
    sheet = sheet_of(scribble(1), session)
    view = View.of(sheet, centre, side, 70)
    assert_shows(view, sheet, centre, side)
    on_cpu = View.of(Sheet(sheet.territories, sheet.kinds), centre, side, 70)
    for name in ("distances", "lines", "masses"):
        same(getattr(view, name), getattr(on_cpu, name))


def test_a_view_of_lone_dots_at_the_edges_and_of_a_row_of_many(session):
    kinds = np.zeros((70, 70), np.uint8)
    kinds[69, 20::2] = kinds[45, 0] = kinds[50, 69] = MAIN
    kinds[[21, 32], 30] = MAIN  # The lower is one nearer to row 27, and starts a word of marks.
    sheet = sheet_of(kinds, session)
    assert_shows(View.of(sheet, 35 + 35j, 70.0, 70), sheet, 35 + 35j, 70.0)


def test_the_fit_of_a_motion(session):
    one, other = sheet_of(scribble(2)), sheet_of(scribble(3))
    views = View.of(one, 30 + 14j, 61.0, 40), View.of(other, 36 + 17j, 77.0, 40)
    flow = np.random.default_rng(0).normal(0, 5, (40, 80)).astype(np.float32).view(np.complex64)
    motion = Motion(*views, flow)
    found = motion.fit(Sheet(one.territories, one.kinds, session))
    expected = reference.fit(motion, one.territories, views[1].distances / STRAIGHT)
    np.testing.assert_allclose(found, expected, atol=2e-7)  # Each hit is a float32.
    same(found, motion.fit(one))


def test_views_are_laid_round_the_lines_of_both_drawings():
    kinds = np.pad(scribble(4), [(3, 20), (30, 8)])
    one, other = sheet_of(kinds), sheet_of(np.roll(kinds, (11, -25), (0, 1)))
    (centred, _), _, (still, _) = estimate_motions(one, other)
    assert centred.goal.corner - centred.origin.corner == pytest.approx(-25 + 11j)
    ys, xs = ndimage.find_objects(np.uint8(one.lines | other.lines))[0]
    middle = complex(xs.start + xs.stop - 1, ys.start + ys.stop - 1) / 2
    assert_shows(still.goal, other, middle, 1.24 * (xs.stop - 1 - xs.start))


def test_a_real_drawing(sample_data):
    kinds = read_ink(np.array(Image.open(sample_data("paint/dwanko/line/A0002.png")))).kinds
    expected = reference.find_territories(kinds.copy(), 2)
    sheet = Sheet(find_territories(kinds, 2, None), kinds)
    same(sheet.territories, expected)
    for ours, theirs in zip(sheet.graph, reference.graph(expected, kinds), strict=True):
        same(ours, theirs)
    assert_shows(View.of(sheet, 600 + 400j, 900.0, 384), sheet, 600 + 400j, 900.0)


@pytest.mark.cuda
def test_a_session_that_compares_the_back_ends_finds_them_alike():
    kinds = scribble(0, (12, 20))
    with Session() as session:
        sheet = Sheet(find_territories(kinds, 1, session), kinds, session)
        view = View.of(sheet, 10 + 6j, 20.0, 16)
        Motion(view, view, np.zeros((16, 16), np.complex64)).fit(sheet)
        spread(kinds, kinds == PAPER, session)
        cut_at_necks(sheet.territories + 1, [2], session)
        find_flows(np.zeros((1, 2, 48, 48), np.uint8), session)
        assert session.fallback is None
        kinds = ("closing", "cutting", "fits", "flow", "graphs", "spreading", "views")
        routes = {kind: set(routes) for kind, routes in session.report().items()}
        assert routes == {kind: {"cpu", "gpu"} for kind in kinds}


ONES = np.ones((2, 3), np.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spread(-ONES, ONES), "labels must lie from 0"),
        (lambda: spread(ONES / 2, ONES), "labels must be integers"),
        (lambda: spread(ONES, ONES.T), r"allowed must have the shape \(2, 3\)"),
        (lambda: spread(ONES[0], ONES[0]), r"labels must be \(rows, cols\)"),
        (lambda: cut_at_necks(ONES, [0]), "radius must be a whole number of 1 or more"),
        (lambda: cut_at_necks(ONES << 30, [1]), "areas must lie from 0"),
        (lambda: find_territories(ONES, -1, None), "gap must be"),
        (lambda: Sheet(ONES, ONES.T).count, "kinds must have the shape"),
        (lambda: Sheet(-ONES, ONES).count, "territories must lie from 0"),
        (lambda: Sheet(ONES, 0 * ONES).graph, "and 0 has none"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
