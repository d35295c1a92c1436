import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from gpukernels.device.arrays import is_device_array, to_host
from gpukernels.regions import Guide, Request, cuda_sampling, find_shifts, sample
from tests.gpukernels.regions.reference import runs_of, sample_by_pixel, shift_by_trial

EXAMPLE = (
    np.array([[7, 7, 1, 5, 1, 7], [7, 7, 1, 5, 5, 5]]),
    np.array([[0, 0, 1, 2, 3, 4], [0, 0, 1, 2, 2, 2]]),
    np.array([[8, 8, 11, 8, 11, 12], [8, 8, 11, 8, 8, 8]]),
)
MASK = [(0, 0, 6), (1, 0, 4)]


def random_case(seed, shape=(12, 20), n_requests=6):
    rng = np.random.default_rng(seed)

    def blotches(choices):
        coarse = rng.choice(choices, (shape[0], shape[1] // 2))
        return np.roll(coarse.repeat(2, axis=1), rng.integers(2), axis=1)

    planes = blotches([0, 3, 2**32 - 1]), blotches(9), blotches([0, 1, 4, 8, 8, 8, 11])
    requests = [
        Request(
            runs_of(rng.random(shape) < rng.choice([0, 0.05, 0.5, 1])) - 1,
            tuple(rng.integers(-6, 7, 2).tolist()),
            *rng.choice([0, 0, 0, 1, 4, 8, 9], 2).tolist(),
            by_label=bool(rng.integers(2)),
        )
        for _ in range(n_requests)
    ]
    return planes, requests


def test_the_worked_example(device):
    requests = [
        Request(MASK, ignore=1),
        Request(MASK, ignore=1, by_label=True),
        Request(MASK, (0, 1), ignore=1),
        Request(MASK, (2, 0), ignore=1),
    ]
    assert sample(Guide(*EXAMPLE), requests, device=device) == [
        (10, 7, 7, 5, 5, True, True, 0, 5),
        (10, 7, 0, 4, 4, False, True, 1, 0),
        (9, 6, 5, 3, 4, False, True, 1, 3),
        (0, 0, None, 0, 0, False, False, 0, 0),
    ]


@settings(max_examples=20)
@given(seed=st.integers(0, 10_000))
def test_samples_equal_a_loop_over_pixels(device, seed):
    planes, requests = random_case(seed)
    expected = [sample_by_pixel(*planes, request) for request in requests]
    assert sample(Guide(*planes), requests, device=device) == expected


def test_tables_too_large_for_shared_memory_in_several_launches(device, monkeypatch):
    monkeypatch.setattr(cuda_sampling, "_MEMORY_PER_BYTE_OF_TABLES", 2**18)
    (values, _, flags), requests = random_case(3, (66, 64), 3)
    labels = np.arange(values.size).reshape(values.shape)
    requests.append(Request(runs_of(values != 3)))
    assert labels.max() > cuda_sampling.SHARED_BINS
    expected = [sample_by_pixel(values, labels, flags, request) for request in requests]
    assert sample(Guide(values, labels, flags), requests, device=device) == expected


def test_shifts_may_be_on_the_device(gpu):
    import cupy

    planes, requests = random_case(5)
    guide, expected = Guide(*planes), [sample_by_pixel(*planes, each) for each in requests]
    shifts = cupy.asarray(np.int32([request.shift for request in requests]))
    each_its_own = [request._replace(shift=shifts[n]) for n, request in enumerate(requests)]
    assert sample(guide, each_its_own) == expected
    nudged = [request._replace(shift=(1, -2)) for request in requests]
    rest = to_host(shifts) - np.int32([1, -2])
    assert sample(guide, nudged, shifts=cupy.asarray(rest)) == expected
    assert sample(guide, nudged, shifts=rest, device="cpu") == expected
    far = cupy.asarray(np.int32([[2**31 - 1, -(2**31)]]))
    assert sample(guide, [Request(MASK, (5, -5))], shifts=far)[0].inside == 0


def test_nothing_to_sample(device):
    assert sample(Guide(*EXAMPLE), [], device=device) == []
    assert sample(Guide(*EXAMPLE), [Request([])], device=device)[0].winner is None
    assert sample(Guide(np.zeros((3, 0), int)), [Request(MASK)], device=device)[0].inside == 0


def test_default_labels_are_the_patches_of_equal_value():
    (values, _, flags), _ = random_case(1)
    patches = sum(
        np.where(values == value, ndimage.label(values == value)[0] + 1000 * n, 0)
        for n, value in enumerate(np.unique(values))
    )
    _, firsts, areas = np.unique(patches, return_index=True, return_counts=True)
    np.testing.assert_array_equal(Guide(values, flags=flags).areas, areas[np.argsort(firsts)])


def test_a_guide_keeps_no_link_to_its_arrays():
    values = EXAMPLE[0].copy()
    guide = Guide(values)
    values[:] = 9
    assert sample(guide, [Request(MASK)])[0].winner == 7
    assert not guide.areas.flags.writeable


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request([(0, 3, 3)]), "x0 must be below x1"),
        (Request([(1, 0, 1), (0, 0, 1)]), "raster order"),
        (Request([(0, 0, 3), (0, 2, 4)]), "overlaps"),
        (Request(MASK, (0, 2**31 - 2)), "overflows"),
        (Request(MASK, (2**70, 0)), "overflows"),
        (Request(MASK, (0.5, 0)), "integers"),
        (Request([0, 1, 2]), r"shape \(n, 3\)"),
        (Request(MASK, ignore=256), "ignore must be a whole number from 0 to 255"),
        (MASK, "must be a Request"),
    ],
)
def test_bad_requests_are_refused(request_, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample(Guide(*EXAMPLE), [request_])


@pytest.mark.parametrize(
    ("planes", "message"),
    [
        (([[1]], [[-1]]), "labels must lie"),
        (([[1]], [[10**9]]), "labels must lie"),
        (([[2**32]],), "values must lie"),
        (([[1]], None, [[0, 0]]), "flags must have shape"),
        (([[0.5]],), "integers"),
    ],
)
def test_bad_guides_are_refused(planes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Guide(*planes)


@pytest.mark.parametrize(("shape", "margin", "reach"), [((50, 60), 4, 5), ((9, 11), 0, 24)])
def test_the_shift_search_equals_trying_every_shift(device, shape, margin, reach):
    rng = np.random.default_rng(2)
    lines = rng.random(shape) < 0.06
    guide_lines = np.roll(lines, (3, -2), (0, 1)) ^ (rng.random(shape) < 0.03)
    boxes = [(0, 0, *shape[::-1]), (2, 1, 8, 7), (5, 5, 5, 5), (-9, 3, 4, 99)]
    found = find_shifts(lines, guide_lines, boxes, margin=margin, reach=reach, device=device)
    expected = [shift_by_trial(lines, guide_lines, box, margin, reach) for box in boxes]
    np.testing.assert_array_equal(np.column_stack(found), expected)


def test_tied_shifts_fall_the_same_way(device):
    lines, guide_lines = np.zeros((2, 15, 15), bool)
    lines[7, 7] = guide_lines[7, [3, 11]] = guide_lines[[3, 11], 7] = True
    found = find_shifts(lines, guide_lines, [(0, 0, 15, 15)], reach=6, device=device)
    assert (found.shifts.tolist(), found.scores.tolist()) == ([[-4, 0]], [1])


def test_found_shifts_stay_on_the_device_for_sampling(gpu):
    import cupy

    lines = np.zeros((12, 12), bool)
    lines[2, 2:7] = lines[2:7, 2] = True
    moved = np.roll(lines, (3, 4), (0, 1))
    found = find_shifts(cupy.asarray(lines), moved, [(2, 2, 7, 7)], reach=5)
    assert is_device_array(found.shifts)
    under = sample(Guide(moved), [Request(runs_of(lines))], shifts=found.shifts)[0]
    assert (under.winner, under.count) == (1, 9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reach": 128}, "reach must be"),
        ({"margin": -1}, "margin must be"),
        ({"boxes": [(3, 0, 1, 1)]}, "x0 <= x1"),
        ({"boxes": [1, 2, 3, 4]}, r"\(n, 4\) integers"),
        ({"guide_lines": np.zeros((3, 3))}, "must have the shape"),
    ],
)
def test_bad_searches_are_refused(change, message):
    search = {"lines": np.eye(4), "guide_lines": np.eye(4), "boxes": [(0, 0, 4, 4)]}
    with pytest.raises(ValueError, match=message):
        find_shifts(**search | change)
