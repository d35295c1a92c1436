"""Arrays of any size as npy or HDF5, copied a chunk at a time."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, import_extra
from gpuflow.io.result import as_json
from gpuflow.io.source import Region

if TYPE_CHECKING:
    import xarray as xr

_HDF5_CHUNK_BYTES = 1 << 20


def _blocks(array: "xr.DataArray") -> Iterator[tuple[Region, NDArray[Any]]]:
    if array.chunks is None:
        yield tuple(slice(0, n) for n in array.shape), array.to_numpy()
        return
    borders = (pairwise(accumulate(sizes, initial=0)) for sizes in array.chunks)
    cuts = [[slice(*pair) for pair in pairs] for pairs in borders]
    # Split once, or each block would cost a pass over the whole graph.
    for region, block in zip(product(*cuts), array.data.to_delayed().flat, strict=True):
        yield region, block.compute(scheduler="sync", optimize_graph=False)


def _fill_mapped(path: Path, array: "xr.DataArray", open_map: Callable[[], Any]) -> None:
    """Copy into a memory map. It has no way to report a full disk, so look first."""
    if array.nbytes > (free := shutil.disk_usage(path.parent).free):
        raise InputError(
            f"{array.name} takes {array.nbytes:,} bytes and the disk has {free:,} free; "
            "choose another destination."
        )
    mapped = open_map()
    for region, block in _blocks(array):
        mapped[region] = block
    mapped.flush()


def write_npy(path: Path, array: "xr.DataArray") -> None:
    """One array."""
    if not array.size:
        np.save(path, np.empty(array.shape, array.dtype))
        return
    _fill_mapped(
        path, array, lambda: np.lib.format.open_memmap(path, "w+", array.dtype, array.shape)
    )


def write_hdf5(path: Path, result: "xr.Dataset", names: Sequence[str]) -> None:
    """Some arrays, with the coordinates and all attributes."""
    h5py = import_extra("h5py", "hdf5", "Writing HDF5")
    with h5py.File(path, "w") as file:
        file.attrs.update(_plain(result.attrs))
        for name in dict.fromkeys([*map(str, result.coords), *names]):
            array = result[name]
            # Counts are mostly zeros, and gzip is the filter that every reader has.
            packed = name == "counts" and array.size
            storage = {"chunks": _spectra_chunk(array), "compression": 1} if packed else {}
            dataset = file.create_dataset(name, array.shape, array.dtype, **storage)
            for region, block in _blocks(array):
                dataset[region] = block
            dataset.attrs.update(_plain(array.attrs))
        for dim in result.indexes:
            file[dim].make_scale(dim)
        for name in names:
            for axis, dim in zip(file[name].dims, result[name].dims, strict=True):
                if dim in result.indexes and dim != name:
                    axis.attach_scale(file[dim])
                if dim != name:
                    axis.label = dim


def _spectra_chunk(counts: "xr.DataArray") -> tuple[int, ...] | bool:
    """Whole spectra of part of a row, so that one pixel is quick to read."""
    if counts.ndim != 3:
        return True
    _, cols, n_bins = counts.shape
    pixels = max(1, _HDF5_CHUNK_BYTES // (n_bins * counts.dtype.itemsize))
    return (1, min(cols, pixels), n_bins)


def _plain(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """HDF5 attributes hold numbers, text and lists of numbers. The rest becomes JSON text."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list):
            return bool(value) and all(isinstance(item, int | float) for item in value)
        return isinstance(value, str | int | float)

    return {k: v if is_plain(v) else json.dumps(v) for k, v in as_json(attributes).items()}
