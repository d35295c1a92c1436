import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpukernels.device.arrays import is_device_array
from gpukernels.regions import cuda_labelling, label
from tests.gpukernels.regions.reference import assert_matches_scipy, runs_of


def noise(shape, density=0.55, seed=0):
    return np.random.default_rng(seed).random(shape) < density


@settings(max_examples=25)
@given(
    rows=st.integers(1, 14),
    cols=st.sampled_from([1, 3, 16, 31, 32, 33, 48, 63, 64, 65, 128, 131]),
    density=st.sampled_from([0, 0.1, 0.5, 0.6, 0.9, 1]),
    seed=st.integers(0, 1000),
)
def test_labels_equal_scipys(device, rows, cols, density, seed):
    mask = noise((rows, cols), density, seed)
    assert_matches_scipy(label(mask, device=device), mask)


@pytest.mark.parametrize("shape", [(3, 1040), (3, 1061), (300, 5)])
def test_rows_and_columns_longer_than_one_step_of_a_warp(device, shape):
    mask = noise(shape, 0.7)
    assert_matches_scipy(label(mask, device=device), mask)


def test_a_winding_path_is_one_region(device):
    mask = np.ones((21, 81), bool)
    mask[1:, 1::4] = mask[:-1, 3::4] = False
    index = label(mask, device=device)
    assert index.count == 1
    assert_matches_scipy(index, mask)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_a_checkerboard_of_512(backend):
    mask = np.indices((512, 512)).sum(axis=0) % 2 == 0
    index = label(mask, device=backend)
    assert index.count == 512 * 256
    assert_matches_scipy(index, mask)


@pytest.mark.cuda
def test_more_rows_than_one_round_of_the_scan():
    masks = noise((3, 2800, 1))
    for index, mask in zip(label(masks, device="gpu"), masks, strict=True):
        assert_matches_scipy(index, mask)


@pytest.mark.cuda
def test_the_scan_carries_its_sum_through_many_rounds():
    import cupy

    counts = np.random.default_rng(0).integers(9, size=1001, dtype=np.uint32)
    offsets, of_frames = cupy.asarray(counts), cupy.empty(5, np.uint32)
    cuda_labelling.MODULE.kernel("scan_rows").launch(
        offsets, 1000, 250, of_frames, blocks=1, block=32, stream=cupy.cuda.get_current_stream()
    )
    expected = np.cumsum(counts) - counts
    np.testing.assert_array_equal(offsets.get(), expected)
    np.testing.assert_array_equal(of_frames.get(), expected[::250])


def test_frames_of_a_stack_never_connect(device, monkeypatch):
    monkeypatch.setattr(cuda_labelling, "PIXELS_PER_BATCH", 3 * 6 * 36)
    masks = noise((5, 6, 36))
    masks[0] = masks[1] = True
    masks[2] = False
    stack = label(masks, device=device)
    for frame, mask in enumerate(masks):
        assert_matches_scipy(stack[frame], mask)
        np.testing.assert_array_equal(stack.labels[frame], stack[frame].labels)
    assert stack.counts[:3].tolist() == [1, 1, 0]
    assert stack.areas[1][1] == 6 * 36
    assert stack.boxes[1][1].tolist() == [0, 0, 36, 6]


def test_threads_share_out_a_stack(monkeypatch):
    monkeypatch.setattr("gpukernels.regions.cpu_labelling._PIXELS_WORTH_A_THREAD", 1)
    masks = noise((7, 40, 70))
    for index, mask in zip(label(masks, threads=3), masks, strict=True):
        assert_matches_scipy(index, mask)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (2, 0, 3), (0, 4, 4)])
def test_an_empty_mask_has_no_regions(device, shape):
    index = label(np.zeros(shape, bool), device=device)
    assert index.labels.shape == shape
    frames = [index] if len(shape) == 2 else list(index)
    assert [frame.count for frame in frames] == [0] * (1 if len(shape) == 2 else shape[0])


@pytest.mark.parametrize("dtype", ["uint8", "int8", ">u2", "float32"])
def test_any_nonzero_number_is_open_in_any_layout(device, dtype):
    values = np.random.default_rng(1).choice([0, 0, 1, 2, 128, 256], (64, 12)).astype(dtype)
    view = values.T[::2, ::-1]
    assert_matches_scipy(label(view, device=device), view != 0)


@pytest.mark.parametrize("dtype", [bool, np.int32])
def test_cupy_in_gives_cupy_out(gpu, dtype):
    import cupy

    mask = noise((9, 40))
    index = label(cupy.asarray(mask.astype(dtype))[1:, 3:35])
    assert all(map(is_device_array, (index.labels, index.areas, index.boxes, index.runs)))
    assert_matches_scipy(index, mask[1:, 3:35])


def test_runs_and_statistics_without_the_image(device):
    mask = noise((10, 40))
    dense, sparse = label(mask, device="cpu"), label(mask, dense=False, device=device)
    assert sparse.labels is None
    np.testing.assert_array_equal(sparse.boxes, dense.boxes)
    for region in range(1, dense.count + 1):
        np.testing.assert_array_equal(sparse.runs_of(region), runs_of(dense.labels == region))
    with pytest.raises(ValueError, match="label must be 1 to"):
        sparse.runs_of(0)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (np.zeros(4), ValueError, "must have shape"),
        (np.zeros((2, 2), complex), TypeError, "real numbers, not complex"),
        (np.ma.zeros((2, 2)), TypeError, "with 0 where masked"),
        (np.broadcast_to(True, (2**16, 2**15)), ValueError, "work on tiles"),
    ],
)
def test_bad_masks_are_refused(mask, error, message):
    with pytest.raises(error, match=message):
        label(mask)
