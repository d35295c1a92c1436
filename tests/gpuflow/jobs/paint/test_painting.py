import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

import gpuflow
from gpukernels.paint.grading import accuracy
from gpukernels.paint.handover import Doubt
from gpukernels.paint.simulation import cartoon
from tests.gpuflow.jobs.paint.running import paint, save
from tests.gpukernels.paint.drawing import BLACK, COAT, PAPER, RED, WHITE, figure, on_white, walk

assert_equal = np.testing.assert_array_equal


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def test_the_sample_clip_from_its_first_drawing(sample_data, out):
    clip = sample_data("paint/dwanko")
    lines, truth = (gpuflow.open_frames(clip / name).fetch(())[1:] for name in ("line", "painted"))
    result = paint(clip / "line", out, clip / "painted/A0001.png")
    painted, doubtful = result.painted.values[1:], result.doubtful.values[1:]
    guessed, strict = accuracy(lines, painted, truth), accuracy(lines, painted, truth, doubtful)
    assert guessed.segments >= 0.93
    assert guessed.foreground >= 0.97
    assert strict.wrong <= 0.01
    assert strict.segments >= 0.65
    # Drawing 2 has a gap that would leak 5,073 pixels.
    assert np.count_nonzero((painted[0] != truth[0]).any(axis=-1)) < 2500


def test_a_generated_clip_with_large_motion_from_a_key_in_the_middle(out):
    lines, truth = cartoon(5, (360, 420), seed=101, gaps=3)
    result = paint(lines, out, {3: truth[2]}).drop_sel(frame=3)
    lines, truth, painted = np.delete(lines, 2, 0), np.delete(truth, 2, 0), result.painted.values
    assert min(accuracy(lines, painted, truth)[:2]) >= 0.9
    assert accuracy(lines, painted, truth, result.doubtful.values).wrong <= 0.01
    assert {*painted.view("u4").flat} <= {*truth.view("u4").flat}


def test_keys_pair_with_drawings_by_number(tmp_path, out):
    # Each key has an eye of its own, so a key paired by position would show.
    eyes = {1: (200, 90, 90, 255), 5: (90, 200, 90, 255), 12: (90, 90, 200, 255)}
    poses = {n: 10 + 11 * ((n + 1) // 2) for n in range(1, 13)}
    lines = save(tmp_path / "lines", {f"A{n}.png": figure(x)[0] for n, x in poses.items()})
    keys = {f"key_{n:04d}.tga": figure(poses[n], eye=eye)[1] for n, eye in eyes.items()}
    result = paint(lines, out, save(tmp_path / "keys", keys))
    assert result.frame.values.tolist() == list(range(1, 13))
    assert result.frame[result.is_key].values.tolist() == [1, 5, 12]
    for n, x in poses.items():
        cel = result.painted.sel(frame=n).values
        nearest = [eyes[key] for key in ((1, 5) if n < 5 else (5, 12))]
        held = {2: 1, 6: 5, 11: 12}.get(n, n)
        choices = [eyes[held]] if held in eyes else nearest
        assert any(np.array_equal(cel, figure(x, eye=eye)[1]) for eye in choices)
    assert result.doubt_frame.values.tolist() == [3, 4, 7, 8, 9, 10]
    assert set(result.doubt_reason.values) == {Doubt.KEYS_DISAGREE}
    assert result.doubt_box.values[0].tolist() == [poses[3] + 18, 28, poses[3] + 29, 39]


def test_an_easy_cut_is_beyond_doubt_through_blanks_and_repeats(out):
    lines, truth = walk(4, step=24)[:, [0, 1, 1, 2, 2, 3, 1]]
    lines[3], truth[3] = WHITE, PAPER
    result = paint(lines, out, {1: truth[0]}, strict=True)
    assert_equal(result.painted, truth)
    assert result.sizes["doubt"] == 0


@pytest.mark.parametrize("strict", [False, True])
def test_a_shape_that_no_key_shows_is_listed(out, strict):
    lines, truth = walk(3)
    for drawing in lines[1:]:
        image = Image.fromarray(drawing)
        ImageDraw.Draw(image).polygon([(115, 20), (150, 30), (125, 70)], None, BLACK, 2)
        drawing[:] = image
    result = paint(lines, out, {1: truth[0]}, strict=strict)
    result = result.isel(doubt=np.argsort(result.doubt_frame.values))
    assert result.doubt_frame.values.tolist() == [2, 3]
    assert_equal(result.doubtful.sum(["row", "col"]), [0, *result.doubt_area.values])
    assert result.doubtful[2, 35, 130]
    assert_equal(result.painted[:, :, :110], truth[:, :, :110])
    expected = PAPER if strict else result.doubt_guess.values[1]
    assert_equal(result.painted.values[2, 35, 130, 3], expected[3])


def test_strict_blanks_keep_their_trace_lines(out):
    lines, truth = walk(2)
    result = paint(lines, out, {1: truth[0]}, strict=True, confidence=1)
    assert_equal(result.painted, [truth[0], lines[1]])


@pytest.mark.parametrize("background", ["transparent", "white"])
def test_a_noisy_key_gives_its_true_colours(out, background):
    lines, truth = walk(2) if background == "transparent" else on_white(walk(2))
    key = truth[0].copy()
    key[..., :3] = (key[..., :3] + np.random.default_rng(0).integers(-2, 3, (120, 160, 3))).clip(
        0, 255
    )
    result = paint(lines, out, {1: key})
    painted = result.painted.values[..., : key.shape[-1]]
    assert_equal(painted[0], key)
    shown = result.painted.values[1, ..., 3] > 0
    assert_equal(painted[1][shown], truth[1][shown])
    assert_equal(shown, truth[1, ..., 3] > 0 if background == "transparent" else True)
    assert result.attrs["warnings"] == []


def test_a_key_may_lack_its_lines(out):
    lines, truth = walk(2)
    is_line = (truth[0] == BLACK).all(axis=-1)
    key = truth[0][tuple(ndimage.distance_transform_edt(is_line, return_indices=True)[1])]
    assert_equal(paint(lines, out, {1: key}).painted, truth)


def test_white_lines_and_white_paint_on_transparency(out):
    lines, truth = walk(2, line=WHITE, eye=WHITE)
    lines[lines[..., 3] == 0] = (3, 200, 7, 0)
    assert_equal(paint(lines, out, {1: truth[0]}).painted, truth)


def test_a_key_off_its_lines_gives_a_warning(tmp_path, out):
    lines, truth = walk(1)
    keys = save(tmp_path / "keys", {"A1.png": np.roll(truth[0], 10, axis=1)})
    with pytest.warns(gpuflow.GpuflowWarning, match=r"A1\.png does not fit its lines"):
        paint(lines, out, keys)


def test_closing_gaps_leaves_red_lines_their_meaning(tmp_path):
    lines, truth = walk(2)
    lines[1, 80:83, 20:24] = PAPER  # the coat opens to the paper
    lines[1, 90:93, 63:66] = PAPER  # and to its shade
    closed = paint(lines, tmp_path / "closed", {1: truth[0]}).painted.values[1]
    is_gap = (lines[1] != walk(2)[0, 1]).any(axis=-1)
    assert_equal(closed[~is_gap], truth[1][~is_gap])
    leaking = paint(lines, tmp_path / "open", {1: truth[0]}, gap=0).painted.values[1]
    assert leaking[95, 40, 3] == 0


def test_trace_lines_stay_if_the_key_keeps_them(out):
    lines, truth = walk(2)
    truth[(lines == RED).all(axis=-1)] = RED
    assert_equal(paint(lines, out, {1: truth[0]}).painted, truth)


@pytest.mark.parametrize("background", ["transparent", "white"])
def test_soft_lines_are_laid_over_the_paint(out, background):
    hard, truth = walk(2)
    cover = ndimage.gaussian_filter(255.0 * (hard == BLACK).all(axis=-1), (0, 0.6, 0.7))
    cover = np.minimum(1.3 * cover, 255).round().astype(np.uint8)
    lines = np.where(cover[..., None], cover[..., None] * np.uint8([0, 0, 0, 1]), hard)
    given = lines if background == "transparent" else on_white(lines)
    cel = paint(given, out, {1: truth[0]}).painted.values[1]
    assert_equal(cel[cover[1] == 255], np.broadcast_to(BLACK, ((cover[1] == 255).sum(), 4)))
    inner, outer = (80, 23), (80, 20)  # beside the coat's left edge
    assert 0 < cover[1][inner] < 200
    assert_equal(cel[inner], [*np.rint(np.array(COAT[:3]) * (1 - cover[1][inner] / 255)), 255])
    assert_equal(cel[outer], lines[1][outer])


def test_lines_that_stop_short_of_the_border_can_be_extended(out):
    lines, truth = walk(2)[:, :, :100]
    lines[:, 88:] = PAPER
    key = np.where(np.arange(100)[:, None, None] < 88, truth[0], PAPER).astype(np.uint8)
    cel = paint(lines, out, {1: key}, extend_lines=20).painted.values[1]
    assert_equal(cel[:88], truth[1, :88])
    assert_equal(cel[99, [10, 40, 75, 100]], truth[1, 99, [10, 40, 75, 100]])


def test_cuts_run_side_by_side_and_export_under_their_names(tmp_path, out, threaded_cluster):
    cuts = {"c1": walk(2), "c2": walk(2, coat=(150, 60, 60, 255))[:, :, :110, :100]}
    for cut, (lines, truth) in cuts.items():
        save(tmp_path / "lines" / cut, {"A.07.png": lines[0], "A.09.tif": lines[1]})
        save(tmp_path / "keys" / cut, {"A.07.png": truth[0]})
    with threaded_cluster(2) as client:
        result = paint(tmp_path / "lines", out, tmp_path / "keys", client=client)
    assert result.cut.values.tolist() == ["c1", "c1", "c2", "c2"]
    gpuflow.export(out, tmp_path / "cels")
    for cut, (_, truth) in cuts.items():
        assert_equal(Image.open(tmp_path / "cels" / cut / "A.09.png"), truth[1])


@pytest.mark.cuda
def test_the_gpu_paints_the_same_cels(out, monkeypatch):
    monkeypatch.setattr("gpukernels.paint.motion.VIEW_PIXELS", 48)  # The emulator is slow.
    lines, truth = walk(2, step=4)[:, :, 10:64, 16:72]
    result = paint(lines, out, {1: truth[0]}, device="gpu")
    assert_equal(result.painted, paint(lines, f"{out}-cpu", {1: truth[0]}).painted)
    routes = {(row["work"], row["route"]) for row in result.attrs["summary"]["routes"]}
    steps = ("closing", "fits", "flow", "graphs", "sample", "shifts", "views")
    assert routes >= {(step, "gpu") for step in steps}
    assert all(route == "gpu" for _, route in routes)


def test_a_cut_with_nothing_to_paint(tmp_path):
    blank, solid = np.full((1, 9, 9, 4), PAPER, np.uint8), np.full((1, 9, 9, 4), BLACK, np.uint8)
    assert_equal(paint(blank, tmp_path / "blank", {1: blank[0]}).painted, blank)
    lines, truth = walk(1)
    lines = np.concatenate([lines, np.broadcast_to(solid[:, :1, :1], lines.shape)])
    assert_equal(paint(lines, tmp_path / "solid", {1: truth[0]}).painted[1], lines[1])
    lines[0] = PAPER
    with pytest.raises(gpuflow.InputError, match="is blank"):
        paint(lines, tmp_path / "no key", {1: lines[0]})


@pytest.mark.parametrize(
    "option", [{"gap": -1}, {"gap": 1.5}, {"threshold": 128}, {"confidence": float("nan")}]
)
def test_bad_options_are_refused(out, option):
    lines, truth = walk(1)
    with pytest.raises(gpuflow.InputError, match=f"{next(iter(option))} must be"):
        paint(lines, out, {1: truth[0]}, **option)
    assert not out.exists()
