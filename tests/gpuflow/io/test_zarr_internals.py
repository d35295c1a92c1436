"""Each undocumented name of Zarr's, against the files that the real library writes."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import zarr

import gpuflow
from gpuflow.io import zarr_internals as internals
from gpuflow.io.chunk_files import codecs
from gpuflow.io.own_arrays import create_own_array, open_own_array


def test_no_other_module_reaches_into_zarr():
    private = re.compile(r"zarr\.core|array\.metadata\b|encode_chunk_key|to_buffer_dict")
    files = Path(gpuflow.__file__).parent.rglob("*.py")
    assert [f.name for f in files if private.search(f.read_text("utf-8"))] == ["zarr_internals.py"]


@pytest.mark.parametrize(
    ("layout", "key", "document"),
    [
        ({"dimension_names": ("y", "x")}, "c/1/2", "zarr.json"),
        ({"chunks": (1, 1), "shards": (2, 2)}, "c/1/2", "zarr.json"),
        ({"chunk_key_encoding": {"name": "default", "separator": "."}}, "c.1.2", "zarr.json"),
        ({"zarr_format": 2}, "1.2", ".zarray"),
    ],
)
def test_an_array_is_described_as_it_is_stored(tmp_path, layout, key, document):
    options = {"shape": (4, 6), "dtype": "u2", "chunks": (2, 2), "attributes": {"a": 1}, **layout}
    zarr.create_array(tmp_path, **options)[2, 4] = 1
    array = zarr.open_array(tmp_path, mode="r")

    assert internals.chunk_key(array, (1, 2)) == key
    assert (tmp_path / key).is_file()
    stored = json.loads((tmp_path / document).read_text())
    stored.pop("attributes", None)
    assert internals.metadata_document(array) == stored
    assert internals.dimension_names(array) == layout.get("dimension_names")


@pytest.mark.filterwarnings("error")
def test_a_group_is_listed_with_its_stray_files(tmp_path):
    inner = zarr.create_group(tmp_path).create_group("inner")
    inner.create_array("a", shape=(1,), dtype="u1")
    (tmp_path / "inner/.DS_Store").touch()
    assert sorted(internals.names_in(inner)) == [".DS_Store", "a", "zarr.json"]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f4", "c16", "M8[ns]", "T"])
@pytest.mark.parametrize("sides", [[], [("y", 0, 1)], [("y", 7, 3), ("x", 5, 5)]])
def test_an_array_is_laid_out_as_zarr_would(tmp_path, sides, dtype, shuffled):
    (tmp_path / "ours/c").mkdir(parents=True)
    create_own_array(f"{tmp_path}/ours", sides, np.dtype(dtype), {"a": [1]}, shuffled=shuffled)
    dims, shape, chunks = (tuple(side[k] for side in sides) for k in range(3))
    theirs = zarr.create_array(
        tmp_path / "theirs",
        shape=shape,
        dtype=np.dtype(dtype),
        chunks=chunks,
        compressors=codecs(shuffled=shuffled),
        dimension_names=dims,
        attributes={"a": [1]},
    )
    assert open_own_array(f"{tmp_path}/ours").metadata.to_dict() == theirs.metadata.to_dict()
    assert [file.name for file in (tmp_path / "ours").iterdir()] == ["zarr.json"]
