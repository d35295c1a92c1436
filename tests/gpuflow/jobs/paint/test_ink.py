"""The keys show what the studio does with ink, and dirty paper is no ink."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from gpuflow import GpuflowWarning
from tests.gpuflow.jobs.paint.running import paint
from tests.gpukernels.paint.drawing import (
    BLACK,
    COAT,
    EYE,
    PAPER,
    RED,
    SHADE,
    SKIN,
    WHITE,
    on_white,
    walk,
)

LINES, CELS = walk(2)
BROWN, NAVY = (90, 40, 20, 255), (20, 30, 90, 255)


def having(pictures, colour):
    return (pictures == colour).all(axis=-1)


def swapped(pictures, where, colour):
    return np.where(where[..., None], np.uint8(colour), pictures)


def painted(lines, cels, tmp_path):
    result = paint(lines, tmp_path / "out", {1: cels[0]})
    assert not result.attrs["warnings"]
    return result.painted.values


def opaque(pictures):
    return np.insert(on_white(pictures), 3, 255, axis=-1)


def softened(pictures):
    """As if drawn at twice the size, and scaled down."""
    shifted = np.roll(on_white(pictures).repeat(2, -3).repeat(2, -2), (1, 1), (-3, -2))
    return np.array([np.array(Image.fromarray(each).reduce(2)) for each in shifted])


@pytest.mark.parametrize("paper", [np.asarray, opaque])
@pytest.mark.parametrize("pen", [(255, 140, 0), (0, 176, 80), (150, 200, 255), (160, 60, 200)])
def test_a_pen_that_the_key_paints_over_is_painted_over(tmp_path, pen, paper):
    lines = swapped(LINES, having(LINES, RED), (*pen, 255))
    np.testing.assert_array_equal(painted(paper(lines), paper(CELS), tmp_path), paper(CELS))


def test_the_tints_of_a_soft_pen_go_with_it(tmp_path):
    lines = softened(swapped(LINES, having(LINES, RED), (255, 140, 0, 255)))
    cel = painted(lines, softened(CELS), tmp_path)[1]
    inner = ndimage.distance_transform_edt(~having(LINES[1], BLACK)) > 2
    along = ndimage.binary_dilation(having(LINES[1], RED), iterations=2) & inner
    assert np.ptp(cel[along][:, 0]) <= COAT[0] - SHADE[0]


def test_a_pen_that_the_key_keeps_stays_beside_one_that_goes(tmp_path):
    lines, cels = swapped(LINES, having(LINES, RED), (255, 140, 0, 255)), CELS.copy()
    for pictures in (lines, cels):
        pictures[0, 70:72, 22:40] = pictures[1, 73:75, 31:49] = (150, 40, 140, 255)
    np.testing.assert_array_equal(painted(lines, cels, tmp_path), cels)


@pytest.mark.parametrize("paper", [np.asarray, opaque])
@pytest.mark.parametrize("has_a_line", [True, False])
@pytest.mark.parametrize("mark", [(188, 201, 251, 255), (200, 200, 200, 255), (0, 0, 255, 70)])
def test_marks_that_fill_a_shadow_are_painted_over(tmp_path, mark, has_a_line, paper):
    shadow = having(CELS, SHADE) & ~(having(LINES, RED) & has_a_line)
    lines = swapped(LINES, shadow, mark)
    np.testing.assert_array_equal(painted(paper(lines), paper(CELS), tmp_path), paper(CELS))


def test_solid_ink_that_the_key_keeps_is_no_mark(tmp_path):
    lines, cels = (
        swapped(each, having(CELS, SHADE), (200, 200, 200, 255)) for each in (LINES, CELS)
    )
    np.testing.assert_array_equal(painted(lines, cels, tmp_path), cels)


@pytest.mark.parametrize("finish", [BROWN, (12, 6, 0, 255), COAT])
def test_main_lines_get_the_colour_that_the_key_finishes_them_in(tmp_path, finish):
    cels = swapped(CELS, having(LINES, BLACK), finish)
    np.testing.assert_array_equal(painted(LINES, cels, tmp_path), cels)


def test_lines_are_finished_by_the_paint_beside_them(tmp_path):
    of_the_eye = ndimage.binary_dilation(having(CELS, EYE), [np.ones((3, 3))], 3)
    cels = swapped(CELS, having(LINES, BLACK), BROWN)
    cels = swapped(cels, having(LINES, BLACK) & of_the_eye, NAVY)
    np.testing.assert_array_equal(painted(LINES, cels, tmp_path), cels)


def test_soft_lines_are_finished_too(tmp_path):
    cels = softened(swapped(CELS, having(LINES, BLACK), BROWN))
    cel = painted(softened(LINES), cels, tmp_path)[1, ..., :3]
    core = softened(LINES)[1].max(axis=-1) == 0
    assert core.sum() > 200
    assert np.abs(cel[core].astype(int) - BROWN[:3]).max() <= 3


@pytest.mark.parametrize("under", ["paper", "paint"])
def test_a_layer_of_paint_alone_gets_its_lines(tmp_path, under):
    drawn = LINES[0, ..., 3] > 0
    nearest = ndimage.distance_transform_edt(drawn, return_distances=False, return_indices=True)
    layer = CELS[0][tuple(nearest)] if under == "paint" else swapped(CELS[0], drawn, PAPER)
    cels = painted(LINES, [layer], tmp_path)
    is_traced = having(LINES, RED)
    np.testing.assert_array_equal(cels[~is_traced], CELS[~is_traced])
    assert {tuple(colour) for colour in cels[is_traced]} <= {COAT, SHADE}


@pytest.mark.parametrize("colour", [SHADE, (40, 105, 75, 255), PAPER])
def test_paint_that_no_line_bounds_is_named_with_its_place(tmp_path, colour):
    key = CELS[0].copy()
    key[80:92, 22:34] = colour
    with pytest.warns(GpuflowWarning, match="no line bounds, such as .* at x 2[78], y 8[56]"):
        paint(LINES, tmp_path / "out", {1: key})


@pytest.mark.parametrize("dirt", [(0, 0, 0, 1), (255, 0, 0, 6), (251, 251, 251, 255)])
def test_what_an_eraser_left_is_paper(tmp_path, dirt):
    lines, cels = (opaque(each) if dirt[3] == 255 else each.copy() for each in (LINES, CELS))
    lines[1, 30:90, 10:70][LINES[1, 30:90, 10:70, 3] == 0] = dirt
    cel = painted(lines, cels, tmp_path)[1]
    assert np.abs(on_white(cel).astype(int) - on_white(CELS[1])).max() <= 6


@pytest.mark.parametrize("kept", [np.s_[:, 3:], np.s_[8:115, 12:100]])
def test_white_paper_may_have_a_clear_margin(tmp_path, kept):
    lines, white = np.zeros_like(LINES), opaque(LINES)
    lines[0], lines[1][kept] = white[0], white[1][kept]
    np.testing.assert_array_equal(painted(lines, opaque(CELS), tmp_path), opaque(CELS))


@pytest.mark.parametrize("quality", [70, 85, 95])
def test_the_ringing_of_a_jpeg_is_paper(tmp_path, quality):
    def compressed(drawing):
        file = io.BytesIO()
        Image.fromarray(on_white(drawing)).save(file, "JPEG", quality=quality)
        return np.array(Image.open(file))

    cel = painted(np.array(list(map(compressed, LINES))), opaque(CELS), tmp_path)[1]
    away = ndimage.distance_transform_edt(LINES[1, ..., 3] == 0) > 2
    assert (cel != opaque(CELS)[1]).any(axis=-1)[away].sum() <= 10
    inner = ndimage.distance_transform_edt(~having(LINES[1], BLACK)) > 2
    assert {tuple(c) for c in cel[inner & having(LINES[1], RED)]} <= {COAT, SHADE}


def test_white_that_is_drawn_on_transparency_is_ink(tmp_path):
    lines, cels = LINES.copy(), CELS.copy()
    for number, place in enumerate([(26, 34), (29, 43)]):
        for pictures in (lines, cels):
            image = Image.fromarray(pictures[number])
            ImageDraw.Draw(image).circle(place[::-1], 2, WHITE)
            pictures[number] = image
    assert having(cels[1], SKIN).any()
    np.testing.assert_array_equal(painted(lines, cels, tmp_path), cels)
