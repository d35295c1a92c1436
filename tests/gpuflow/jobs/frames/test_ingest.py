import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuflow
from gpuflow.jobs.frames.ingest import IngestJob
from tests.gpuflow.helpers import random_frames, write_zarr


def test_any_chunking_on_any_workers_copies_every_value(tmp_path_factory, threaded_cluster):
    @settings(max_examples=15)
    @given(data=st.data())
    def check(data):
        shape = data.draw(st.tuples(st.integers(1, 16), st.integers(1, 5), st.integers(1, 5)))
        chunkings = st.tuples(*(st.integers(1, n + 1) for n in shape))
        frames = random_frames(shape) + 1
        folder = tmp_path_factory.mktemp("property")
        source = write_zarr(folder / "in.zarr", frames, data.draw(chunkings))
        chunks, client = data.draw(chunkings), data.draw(st.sampled_from(clients))

        gpuflow.ingest(source, folder / "out.zarr", chunks=chunks, client=client, quiet=True)

        stored = zarr.open_array(folder / "out.zarr/frames", mode="r")
        np.testing.assert_array_equal(stored[...], frames)
        assert stored.chunks == tuple(map(min, chunks, shape))

    with threaded_cluster(1) as one, threaded_cluster(2) as two, threaded_cluster(3) as three:
        clients = (one, two, three)
        check()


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
