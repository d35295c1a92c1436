"""What becomes of the arrays that a function returns."""

import operator
from collections import namedtuple

import numpy as np
import pytest

import gpuflow
from gpuflow.jobs.frames import mapping
from tests.gpuflow.helpers import random_frames, write_zarr

FRAMES = random_frames((300, 4, 5), high=120)
RUN = {"device": "cpu", "quiet": True}
Extremes = namedtuple("Extremes", "low high")


@pytest.mark.parametrize("combine", [np.add, operator.add, {"result": np.add}])
@pytest.mark.parametrize(
    ("dtype", "factor"), [("?", 1), ("u1", 2), ("i1", -1), ("i2", 270), ("u4", 1 << 25), ("f2", 16)]
)
def test_sums_are_those_of_exact_arithmetic(tmp_path, dtype, factor, combine):
    def narrow(block):
        return (block[0].astype("i8") * factor).astype(dtype)

    result = gpuflow.reduce_frames(FRAMES, tmp_path, narrow, combine, block_frames=1, **RUN)
    exact = sum(narrow(frame[None]).astype(object) for frame in FRAMES)
    assert result.result.values.tolist() == exact.tolist()


@pytest.mark.parametrize(
    ("value", "combine"),
    [
        (np.int64(1 << 62), np.add),
        (np.int64(-(1 << 62)), np.add),
        (np.uint64(1 << 63), np.add),
        (np.uint8(100), lambda a, b: a + b),
        (np.uint8(100), lambda a, b: np.stack([a[0] + b[0], max(a[1], b[1])])),
    ],
)
def test_a_sum_that_cannot_fit_is_refused(tmp_path, value, combine):
    with pytest.raises(gpuflow.InputError, match=f"overflows {value.dtype}"):
        gpuflow.reduce_frames(FRAMES, tmp_path, lambda _: np.full(2, value), combine, **RUN)


@pytest.mark.parametrize("combine", [np.bitwise_xor, lambda a, b: a ^ b])
def test_other_ways_to_combine_keep_their_dtype(tmp_path, combine):
    result = gpuflow.reduce_frames(
        FRAMES, tmp_path, lambda f: f[0].astype("u1") | 128, combine, block_frames=1, **RUN
    )
    expected = np.bitwise_xor.reduce(FRAMES.astype("u1") | 128)
    np.testing.assert_array_equal(result.result.values, expected, strict=True)


@pytest.mark.parametrize("block_frames", [1, 2, 3])
@pytest.mark.parametrize(
    "wrap",
    [
        tuple,
        Extremes._make,
        list,
        lambda pair: [a.tolist() for a in pair],
        lambda pair: {"both": tuple(pair)},
    ],
)
def test_two_measures_are_never_taken_for_two_frames(tmp_path, wrap, block_frames):
    def extremes(block):
        return wrap([block.min(axis=(1, 2)), block.max(axis=(1, 2))])

    with pytest.raises(gpuflow.InputError, match=r"dict of|entry for each frame"):
        gpuflow.map_frames(FRAMES, tmp_path, extremes, block_frames=block_frames, **RUN)


def test_a_list_with_an_entry_for_each_frame_is_taken_even_if_square(tmp_path):
    result = gpuflow.map_frames(
        FRAMES, tmp_path, lambda block: [f.sum(axis=1) for f in block], block_frames=4, **RUN
    )
    np.testing.assert_array_equal(result.result, FRAMES.sum(axis=2))


@pytest.mark.parametrize("n_workers", [0, 3])
@pytest.mark.parametrize("block_frames", [1, 7])
def test_chunks_follow_the_size_of_each_entry(
    tmp_path, monkeypatch, threaded_cluster, n_workers, block_frames
):
    monkeypatch.setattr(mapping, "_SMALL_CHUNK_BYTES", 200)
    source = write_zarr(tmp_path / "in", FRAMES, (1, 4, 5))

    def measures(block):
        first = np.full(len(block), block[0, 0, 0])
        return {"view": block[:, 0], "image": block.astype("c16"), "first": first}

    with threaded_cluster(n_workers) as client:
        where = {"client": client} if n_workers else {"workers": 0}
        result = gpuflow.map_frames(
            source, tmp_path / "out", measures, block_frames=block_frames, **where, **RUN
        )
    lengths = [result[name].encoding["chunks"][0] for name in ("image", "view", "first")]
    assert lengths == ([1, 20, 100] if block_frames == 1 else [7, 14, 98])
    np.testing.assert_array_equal(result.image, FRAMES)
    np.testing.assert_array_equal(result["view"], FRAMES[:, 0])
    firsts = FRAMES[::block_frames, 0, 0].repeat(block_frames)[: len(FRAMES)]
    np.testing.assert_array_equal(result["first"], firsts)


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (gpuflow.label_regions, {"threshold": 60}),
        (gpuflow.warp_stack, {"transforms": np.tile(np.eye(3), (300, 1, 1))}),
    ],
)
def test_other_jobs_gather_small_chunks_too(tmp_path, job, options):
    source = write_zarr(tmp_path / "in", FRAMES, (1, 4, 5))
    ours, of_an_array = (
        job(given, tmp_path / name, **options, **RUN)
        for given, name in ((source, "a"), (FRAMES, "b"))
    )
    assert ours.equals(of_an_array)
    assert sum(path.is_file() for path in (tmp_path / "a").rglob("*")) < 60


def test_parts_of_different_shapes_get_a_sentence(tmp_path):
    with pytest.raises(gpuflow.InputError, match="different shapes"):
        gpuflow.reduce_frames(FRAMES, tmp_path, lambda f: (f.sum(axis=0), len(f)), **RUN)
