import numpy as np
import pytest
from scipy import ndimage

from gpukernels.pose import HeightCamera, cpu_sighting, cuda_sighting
from gpukernels.pose.following import Follower
from gpukernels.pose.sample import NoAnimalError
from gpukernels.pose.sighting import find_candidates, followed, sight
from gpukernels.pose.survey import Layout, Rules, survey
from tests.gpukernels.pose.scenes import (
    CAMERA,
    FLOOR,
    PLACE,
    WALL,
    animal,
    filmed,
    pinhole,
    ray_traced,
    walk,
)

CENTRES, HEIGHTS = walk(12)
CUP = 30.0 * (abs(PLACE + 60j) < 22)


def look(frames, camera=CAMERA, floor="auto", **options):
    seen = survey(frames.__getitem__, len(frames), camera, min_height=6, floor=floor, **options)
    return seen, sight(seen.layout, frames, device="cpu", threads=1)


def errors(sighted, centres):
    return abs(sighted.centre @ (1, 1j) - centres)


def assert_follows(frames, centres, within=2.0, **options):
    seen, sighted = look(frames, **options)
    np.testing.assert_array_equal(sighted.found, np.isfinite(centres))
    assert np.nanmax(errors(sighted, centres)) < within
    assert sighted.n_animals.max() == 1
    return seen, sighted


def test_the_outline_is_measured_and_the_floor_found():
    seen, sighted = assert_follows(filmed(HEIGHTS), CENTRES, 1.0)
    shrink = np.sqrt(1 - (seen.layout.rules.level / 28) ** 2)  # of the ellipsoid's section
    np.testing.assert_allclose(sighted.length, 80 * shrink, rtol=0.05)
    np.testing.assert_allclose(sighted.width, 34 * shrink, rtol=0.05)
    np.testing.assert_allclose(sighted.area, np.pi * 40 * 17 * shrink**2, rtol=0.06)
    np.testing.assert_allclose(sighted.height, 27.5, atol=1.5)
    turn = np.exp(2j * (np.radians(sighted.axis) - np.angle(1j * CENTRES)))
    assert np.degrees(abs(np.angle(turn))).max() / 2 < 3
    assert abs(seen.floor - FLOOR)[abs(PLACE) < 115].max() < 2
    assert seen.arena[abs(PLACE) < 140].all()
    assert not seen.arena[abs(PLACE) > 170].any()


def test_a_window_holds_the_animal_with_its_low_head_and_nothing_else():
    heads = np.array(
        [animal(c * (1 + 0.7j), np.degrees(np.angle(1j * c)), (25, 9, 9)) for c in CENTRES]
    )
    heights = np.maximum(HEIGHTS, heads).astype(np.float32)
    _, sighted = look(np.maximum(heights, 40 * (abs(PLACE) < 30), dtype=np.float32))
    side = sighted.window.shape[1]
    for frame, window, (x, y) in zip(heights, sighted.window, sighted.offset, strict=True):
        top, left = round(50 - y / 3 + side / 2), round(60 + x / 3 + side / 2)
        true = np.pad(frame, side)[top : top + side, left : left + side]
        np.testing.assert_array_equal(window[true > 6], true[true > 6])
        assert not np.nan_to_num(window)[true == 0].any()


@pytest.mark.parametrize(("centre", "n_frames"), [(30 + 40j, 1), (20, 8), (101, 8)])
def test_an_animal_that_never_moves_is_told_from_walls_and_objects(centre, n_frames):
    frames = filmed(np.array([animal(centre, 90)] * n_frames), np.where(CUP, CUP, WALL))
    seen, _ = assert_follows(frames, np.full(n_frames, centre))
    assert not seen.moves
    assert not seen.has_twin
    assert abs(seen.floor - FLOOR)[animal(centre, 90) > 0].max() < 3


def test_two_animals_that_never_move_are_named():
    assert look(filmed(np.array([animal(50j) + animal(-50j, 20)] * 3)))[0].has_twin


def test_an_animal_that_climbs_over_a_box_stays_one():
    centres, box = (
        np.linspace(-90, 90, 19) + 0j,
        50.0 * (np.maximum(abs(PLACE.real), abs(PLACE.imag)) < 40),
    )
    heights = np.array([animal(centre) for centre in centres])
    assert_follows(np.float32(heights + box), centres, 25)


def test_an_animal_that_turns_on_the_spot_leaves_nothing_in_the_floor():
    heights = np.array([animal(0, degrees) for degrees in range(0, 180, 15)])
    seen, _ = assert_follows(filmed(heights), np.zeros(12))
    assert abs(seen.floor - FLOOR)[abs(PLACE) < 50].max() < 3


@pytest.mark.parametrize("form", [filmed, np.float32], ids=["depth", "heights"])
@pytest.mark.parametrize("brought_in", [0, 2])
def test_an_object_like_an_animal_is_not_followed_before_the_animal_comes(form, brought_in):
    heights = np.concatenate([np.zeros((4, *CAMERA.shape)), HEIGHTS])
    heights[brought_in:] += animal(-75j)
    assert_follows(form(heights), np.r_[[np.nan] * 4, CENTRES])


def test_an_animal_that_sleeps_until_the_last_frame_is_no_object():
    order = [0] * 15 + [6]
    assert_follows(filmed(HEIGHTS[order]), CENTRES[order])


def test_a_hole_across_the_back_counts_as_body_of_unknown_height():
    holes = abs(PLACE - CENTRES[:, None, None]) < 18
    _, sighted = assert_follows(filmed(np.where(holes, np.nan, HEIGHTS)), CENTRES)
    np.testing.assert_allclose(sighted.area, look(filmed(HEIGHTS))[1].area, rtol=0.15)
    middle = sighted.window.shape[1] // 2
    assert np.isnan(sighted.window[:, middle, middle]).all()


def tethered(heights, centres):
    along = PLACE / centres[:, None, None]
    cable = (abs(along.imag * centres[:, None, None]) < 2.5) & (abs(along.real - 0.5) < 0.5)
    return np.where(cable, 45 + 300 * (1 - along.real), heights)


def test_a_tether_is_no_part_of_the_animal():
    _, sighted = assert_follows(filmed(tethered(HEIGHTS, CENTRES)), CENTRES)
    assert np.nanmax(sighted.window) < 35


def test_an_animal_rearing_against_the_wall_is_measured_from_the_floor():
    heights = np.concatenate([HEIGHTS, [animal(125, 0, (25, 17, 80))]])
    _, sighted = assert_follows(filmed(heights), np.r_[CENTRES, 125], 5.0)
    assert abs(np.nanmax(sighted.window[-1]) - 80) < 4


@pytest.mark.parametrize("beyond", [0, np.nan], ids=["mirrored floor", "dark wall"])
def test_a_reflection_is_outside_the_arena(beyond):
    centres = 45 + np.linspace(-40, 0, 10) + 1j * np.linspace(-80, 80, 10)
    heights = np.array([animal(c, 90) + animal(150 - c.conjugate(), 90) for c in centres])
    scenery = np.select([PLACE.real < 72, PLACE.real < 78], [0, np.nan], beyond)
    assert_follows(filmed(heights, scenery), centres)


def test_a_reflection_on_a_sloping_wall_is_no_second_animal():
    centres, heights = walk(8, radius=100)
    ghosts = np.array([animal(1.38 * c, np.angle(1j * c, deg=True), (40, 13, 28)) for c in centres])
    assert_follows(filmed(heights, np.fmax(2.5 * (abs(PLACE) - 120), 0) + ghosts), centres)


def test_two_animals_that_mostly_huddle_are_not_taken_for_one():
    others = CENTRES * np.r_[-1, -1, -1, [0.6] * 8, 0.1]
    turned = np.angle(1j * CENTRES, deg=True)
    heights = np.maximum(HEIGHTS, [animal(*pose) for pose in zip(others, turned, strict=True)])
    sighted = look(np.float32(heights))[1]
    assert (sighted.n_animals == 2).all()
    assert sighted.found.tolist() == [True] * 3 + [False] * 8 + [True]


def test_one_of_two_animals_is_kept_through_hiding_and_touching_in_any_pieces():
    own = np.linspace(-70, 70, 24) - 60j
    other = -own.real + 1j * np.where(abs(np.arange(24) - 16) < 2, -35, 60)
    other[[14, 18]] -= 55j
    other[13:20] += 2 * own.real[13:20]
    heights = np.array(
        [np.maximum(animal(a), animal(b) * 0.9) for a, b in zip(own, other, strict=True)]
    )
    heights[0], heights[5:9] = animal(own[0]), [animal(b) for b in other[5:9]]
    frames = heights.astype(np.float32)
    seen, sighted = look(frames)
    assert np.flatnonzero(~sighted.found).tolist() == [5, 6, 7, 8, 15, 16, 17]
    assert np.nanmax(errors(sighted, own)) < 1
    assert sighted.n_animals.tolist() == [1] + [2] * 4 + [1] * 4 + [2] * 15

    state = None
    for at in range(len(frames)):
        follower = Follower(seen.layout, state)
        one = followed(
            follower, 1, *find_candidates(seen.layout, frames[at : at + 1], device="cpu")
        )
        state = follower.state()
        np.testing.assert_equal([part[0] for part in one], [part[at] for part in sighted])


def test_a_rat_in_fine_pixels_gets_a_binned_window():
    fine = ndimage.zoom(HEIGHTS[::2], (1, 3, 3), order=1, grid_mode=True, mode="nearest") * 2.5
    frames = np.rint(9000 - 10 * fine).astype(">u2")
    camera = HeightCamera(frames.shape[1:], 2.5)
    seen, _ = assert_follows(frames, 2.5 * CENTRES[::2], camera=camera, unit=0.1)
    assert (seen.layout.pixel_size, seen.layout.side <= 96) == (5, True)


def test_masked_and_lost_pixels_are_unknown():
    frames = filmed(np.maximum(HEIGHTS, walk(12, start=180, turn=40, radius=90)[1][6]), missing=0)
    frames[:, ::7, ::5] = 9
    seen, _ = look(frames, mask=PLACE.imag > -45, invalid_value=9)
    _, sighted = assert_follows(frames[:6], CENTRES[:6], mask=PLACE.imag > -45, invalid_value=9)
    assert not seen.arena[PLACE.imag < -45].any()
    assert np.nanmax(sighted.window) < 35
    assert np.isnan(sighted.window[0, -1]).all()


@pytest.mark.parametrize(("tilt", "is_placed"), [(0, True), (12, True), (12, False)])
def test_perspective_is_taken_out(tilt, is_placed):
    camera, lens = pinhole(tilt)
    centres = np.linspace(-190, 190, 6) + 500j * np.tan(np.radians(tilt))
    depth = ray_traced(camera, centres)
    # Without perspective the outermost would be 8 mm too far out.
    seen, sighted = assert_follows(depth, centres, camera=camera if is_placed else lens)
    np.testing.assert_allclose(seen.camera.world_to_camera, camera.world_to_camera, atol=0.1)
    np.testing.assert_allclose(
        seen.camera.world_to_camera[2, :3], camera.world_to_camera[2, :3], atol=1e-3
    )
    steps = seen.layout.pixel_size * (np.arange(seen.layout.side) - (seen.layout.side - 1) / 2)
    for window, (x, y), centre in zip(sighted.window, sighted.offset, centres, strict=True):
        inside = ((x + steps - centre.real) / 17) ** 2 + (
            (y - steps[:, None] - centre.imag) / 40
        ) ** 2
        true = 28 * np.sqrt((1 - inside).clip(0))
        assert np.abs(window - true)[true > 20].mean() < 1
    # The camera cannot see the floor just behind the animal.
    assert np.isnan(sighted.window[-1, len(steps) // 2, len(steps) // 2 + 7])


def test_the_part_of_a_back_that_a_hump_hides_is_still_body():
    camera = pinhole(0)[0]
    centres = np.linspace(-190, 190, 4) + 0j
    depth = ray_traced(camera, centres)
    layout = look(depth, camera)[0].layout
    humped = np.minimum(depth, ray_traced(camera, centres * 0.97, (20, 9, 45)))
    plain, sighted = (sight(layout, frames, device="cpu") for frames in (depth, humped))
    hidden = [np.isnan(each.window[0, 8:-8, 8:-8]).sum() for each in (plain, sighted)]
    assert hidden[1] > hidden[0] + 15
    np.testing.assert_allclose(sighted.area, plain.area, rtol=0.06)


@pytest.mark.parametrize(
    ("frames", "options", "said"),
    [
        (filmed(0 * HEIGHTS), {}, "nothing stands 6 mm above the floor"),
        (filmed(0 * HEIGHTS, np.where(CUP, CUP, WALL)), {}, "flat on top and never moves"),
        (np.uint8(255) * (HEIGHTS > 0), {}, "only 0 and 255, as masks do"),
        (filmed(HEIGHTS) / 1000, {}, r"pixels are around 0\.7\d+ mm"),
        (filmed(HEIGHTS, 0 * FLOOR) / 10, {}, "floor lies 71 mm above"),
        (10 * HEIGHTS, {}, r"2\d\d mm high, which is too tall"),
        (HEIGHTS, {"camera": HeightCamera(CAMERA.shape, 0.3)}, r"7\.\d+ mm long.*too small"),
        (HEIGHTS, {"camera": HeightCamera(CAMERA.shape, 30)}, r"7\d\d mm long.*too large"),
        (np.nan * HEIGHTS, {}, "no valid pixel"),
    ],
)
def test_what_is_no_animal_is_refused_with_what_was_seen(frames, options, said):
    with pytest.raises(NoAnimalError, match=said):
        look(frames, **options)


def test_a_given_length_admits_an_animal_that_is_no_rodent():
    camera = HeightCamera(CAMERA.shape, 30)
    assert_follows(10 * HEIGHTS, 10 * CENTRES, 10, camera=camera, length=800)


@pytest.mark.cuda
@pytest.mark.parametrize("has_perspective", [False, True])
def test_the_gpu_gives_the_same_bits(gpu, has_perspective):
    if has_perspective:
        camera = pinhole(12)[0]
        frames = ray_traced(camera, np.array([190, -100, 0]) + 100j).round().astype(np.uint16)
        frames[0] = np.minimum(frames[0], ray_traced(camera, [184 + 115j], (15, 9, 45))[0])
        frames[0, 45:49, 172:180] = 0
        layout = look(frames, camera)[0].layout
        # Bin by two, which this small animal would not bring about.
        layout = layout._replace(binning=2)
        frames = frames[:1].repeat(2, 1).repeat(2, 2)
        frames[0, ::3, ::5] = 0
    else:
        layout = look(filmed(HEIGHTS))[0].layout
        crowd = sum(animal(75 * np.exp(1.25j * k), 70 * k, (25 + k, 15, 28)) for k in range(5))
        hurt = np.where(
            abs(PLACE - CENTRES[4] * (1 + 0.2j)) < 9, np.nan, tethered(HEIGHTS, CENTRES)[4]
        )
        frames = filmed(
            np.array([crowd, np.fmax(animal(-80j), animal(45 - 80j, 0, (25, 9, 9))) + hurt])
        )
    expected = find_candidates(layout, frames, device="cpu")
    assert expected[0].tolist() == ([0] if has_perspective else [0, 0, 0, 0, 1, 1])
    np.testing.assert_equal(find_candidates(layout, frames, device="gpu"), expected)


def rubble(n_frames, shape):
    """Small heaps up to every edge, with holes, spikes and heights right at the limits."""
    rng = np.random.default_rng(0)
    heaps = ndimage.gaussian_filter(rng.normal(size=(n_frames, *shape)), (0, 1.5, 1.5))
    frames = np.rint(2 + 12 * heaps / heaps.std()).clip(0).astype(np.float32)
    frames[rng.random(frames.shape) < 0.03] = 35
    frames[ndimage.gaussian_filter(rng.normal(size=frames.shape), (0, 1, 1)) > 0.4] = np.nan
    return frames


@pytest.mark.cuda
def test_the_gpu_cuts_the_same_windows_out_of_rubble(gpu):
    frames, level = rubble(12, (20, 23)), np.zeros((20, 23), np.float32)
    rules = Rules(3, 6, 40, 14, 4, radius=1, margin=1, reach=2, smallest=9, largest=400)
    overhead = np.array([[1.0, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    scenery = level.copy()
    scenery[3::8, ::2], scenery[6::8, 1::2] = 3, 6
    grid = level, level + 1, scenery, level == 0, overhead
    layout = Layout((0, 0), 1, 1.0, (np.nan, np.nan), *grid, 1.0, 16, rules, 8.0, 30.0, False)
    for largest in (18, 400):
        layout = layout._replace(rules=rules._replace(largest=largest))
        expected = cpu_sighting.cut_windows(layout, frames)
        assert len(expected[1]) > 8
        np.testing.assert_equal(cuda_sighting.cut_windows(layout, frames), expected)


@pytest.mark.parametrize("name", ["bucket", "odour_box", "chamber"])
def test_a_real_mouse_in_a_real_arena(sample_data, name):
    with np.load(sample_data("pose/real_arenas.npz")) as arenas:
        empty, floor = arenas[name], arenas[f"{name}_floor"]
    with np.load(sample_data("pose/real_mouse.npz")) as recording:
        mouse = recording["heights"][390:450:6, 40:140, 90:200]
    heights = np.zeros((len(mouse), *empty.shape))
    heights[:, 160:260, 215:325] = mouse
    noise = np.random.default_rng(0).normal(0, 1.5, heights.shape)
    frames = np.where(empty > 0, np.rint(empty - heights + noise), 0).astype(np.uint16)
    rows, cols = np.transpose([ndimage.center_of_mass(frame >= 12) for frame in heights])
    centres = 1.86 * (cols - 255.5 + 1j * (211.5 - rows))
    seen, _ = assert_follows(frames, centres, camera=HeightCamera(empty.shape, 1.86))
    assert np.abs(seen.floor - empty)[floor].max() < 3
