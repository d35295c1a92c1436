import numpy as np
import pytest
import zarr

import gpuflow
from gpuflow.jobs.frames.ingest import IngestJob
from tests.gpuflow.helpers import random_frames, write_zarr


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_any_chunking_on_any_workers_copies_every_value(tmp_path, threaded_cluster, workers):
    rng = np.random.default_rng(workers)
    with threaded_cluster(workers) as client:
        for example, shape in enumerate(rng.integers(1, (17, 6, 6), (5, 3))):
            frames, out = random_frames(tuple(shape)) + 1, tmp_path / f"out{example}"
            stored_chunks, chunks = map(tuple, rng.integers(1, shape + 2, (2, 3)).tolist())
            source = write_zarr(tmp_path / f"in{example}", frames, stored_chunks)

            gpuflow.ingest(source, out, chunks=chunks, client=client, quiet=True)

            stored = zarr.open_array(out / "frames", mode="r")
            np.testing.assert_array_equal(stored[...], frames)
            assert stored.chunks == tuple(map(min, chunks, shape))


def test_default_layout(tmp_path):
    result = gpuflow.ingest(np.zeros((60, 400, 400), np.uint16), tmp_path / "out.zarr", quiet=True)

    stored = zarr.open_array(tmp_path / "out.zarr/frames", mode="r")
    assert stored.chunks == (52, 400, 400)  # 16.6 MB
    assert [codec.to_dict()["name"] for codec in stored.compressors] == ["blosc", "crc32c"]
    assert stored.nchunks_initialized == 2  # although they hold only zeros
    assert result.frames.dims == ("frame", "row", "col")


@pytest.mark.parametrize(
    "frames",
    [
        random_frames((5, 6, 7, 3), "uint8"),
        random_frames((5, 6, 7), ">i4"),
        np.float64([[[np.nan, -np.inf, 1e-310]]]),
        np.zeros((0, 6, 7), np.uint16),
    ],
    ids=["colour", "big-endian", "special floats", "no frames"],
)
def test_values_and_dtype_are_kept(tmp_path, frames):
    np.save(tmp_path / "in.npy", frames)
    result = gpuflow.ingest(tmp_path / "in.npy", tmp_path / "out.zarr", chunks=2, quiet=True)
    np.testing.assert_array_equal(result.frames, frames)
    assert result.frames.dtype.name == frames.dtype.name


@pytest.mark.parametrize("chunks", [0, (2, 2), (1, 2, -3), 1.5, "2"])
def test_bad_chunks(tmp_path, chunks):
    with pytest.raises(gpuflow.InputError, match="FRAMES or FRAMES ROWS COLS"):
        gpuflow.ingest(random_frames(), tmp_path / "out.zarr", chunks=chunks)


@pytest.mark.parametrize(
    ("stored", "wanted", "step"), [(25, 10, 30), (4, 10, 10), (300, 10, 250), (5, 400, 400)]
)
def test_a_step_is_whole_chunks_that_span_one_of_the_source_up_to_256_mib(
    tmp_path, stored, wanted, step
):
    frame = (1024, 1024)
    zarr.create_array(tmp_path / "in", shape=(900, *frame), dtype="u1", chunks=(stored, *frame))
    assert IngestJob(gpuflow.open_frames(tmp_path / "in"), wanted).step_frames == step
