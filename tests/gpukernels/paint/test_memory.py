"""Each estimate covers its step's worst case, and is at most three times too high."""

import numpy as np
import pytest

from gpukernels import paint
from gpukernels.paint import motion
from gpukernels.paint.flow import find_flows
from gpukernels.regions import Session
from tests.gpukernels.paint.drawing import BLACK, RED
from tests.gpukernels.regions.peaks import emulated_gpu_peak, host_peak


def grid(side, step, pen):
    drawing = np.zeros((side, side, 4), np.uint8)
    drawing[::step] = drawing[:, ::step] = pen
    return drawing


def noise(side):
    return np.random.default_rng(0).integers(0, 256, (side, side, 4), np.uint8)


def sheet_of(drawing, session):
    kinds = paint.read_ink(drawing).kinds
    return paint.Sheet(paint.find_territories(kinds, 2, session), kinds, session)


def assert_covers(estimate, call):
    call()  # compiles
    assert 1 <= sum(estimate.values()) / host_peak(call) <= 3


@pytest.fixture
def session():
    with Session("cpu") as session:
        yield session


def test_reading_a_noisy_key(session):
    drawing, key = grid(160, 16, RED), noise(160)
    estimate = paint.memory_to_read(160**2)
    assert_covers(estimate, lambda: paint.read_key(key, sheet_of(drawing, session), session))


def test_rendering_a_drawing_that_is_a_quarter_trace_lines(session):
    drawing = grid(160, 8, RED)
    sheet = sheet_of(drawing, session)
    style = paint.Style(np.zeros(4, np.uint8), np.zeros((0, 5), int))
    colours, is_blank = np.arange(sheet.count, dtype=np.uint32), np.zeros(sheet.count, bool)

    def render():
        fresh = paint.Sheet(sheet.territories, sheet.kinds)
        paint.render(paint.read_ink(drawing), fresh, colours, is_blank, style)

    assert_covers(paint.memory_to_render(160**2), render)


def test_pairing_many_regions(session):
    one, other = (sheet_of(grid(140, 7, BLACK), session) for _ in range(2))
    session.find_shifts(one.lines, other.lines, one.graph.boxes[:1])  # compiles
    paint.read_key(noise(140), one, session)  # as does this
    peak = host_peak(lambda: paint.pair_up(one, other, session))
    assert 1 <= sum(paint.memory_to_pair(140**2, one.count, 2).values()) / peak <= 3


@pytest.mark.parametrize("side", [24, 1000], ids=["the flow", "the sheets"])
def test_pairing_drawings_that_are_a_quarter_lines(session, side):
    drawing = np.zeros((side, side, 4), np.uint8)
    drawing[:, np.arange(side) % 8 < 2] = BLACK
    count = sheet_of(drawing, session).count
    estimate = paint.memory_to_pair(side**2, count, 2)
    assert_covers(
        estimate, lambda: paint.pair_up(*(sheet_of(drawing, session) for _ in "ab"), session)
    )


def test_colouring_a_drawing_with_four_guides(session):
    sheet = sheet_of(grid(56, 7, BLACK), session)
    picture = np.full((56, 56, 4), 200, np.uint8)
    picture[..., 0] = sheet.territories % 30
    keys = dict.fromkeys([0, 1, 3, 4], paint.read_key(picture, sheet, session))
    plan = paint.schedule(dict(enumerate("abcde")), keys)
    graphs = dict.fromkeys(range(5), sheet.graph)
    candidates, _ = paint.pair_up(sheet, sheet, session)
    peak = host_peak(lambda: paint.colour_cut(plan, graphs, keys, lambda *pair: candidates))
    assert 1 <= sum(paint.memory_to_colour(5, sheet.count, 31).values()) / peak <= 3


@pytest.mark.cuda
@pytest.mark.emulator
def test_reading_a_noisy_key_on_the_gpu():
    drawing, key = grid(48, 24, BLACK), noise(48)
    with Session("gpu", max_guides=0) as session:
        peak = emulated_gpu_peak(lambda: paint.read_key(key, sheet_of(drawing, session), session))
    assert 1 <= paint.memory_on_gpu(48**2)["masks, labels and guides"] / peak <= 3


@pytest.mark.cuda
@pytest.mark.emulator
def test_the_optical_flow_on_the_gpu(monkeypatch):
    monkeypatch.setattr(motion, "VIEW_PIXELS", 48)
    with Session("gpu") as session:
        peak = emulated_gpu_peak(lambda: find_flows(np.zeros((3, 2, 48, 48), np.uint8), session))
    assert 1 <= paint.memory_on_gpu(0)["optical flow"] / peak <= 1.5
