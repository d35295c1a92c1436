"""Arrays of any size as npy, copied a chunk at a time."""

import shutil
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.source import Region

if TYPE_CHECKING:
    import xarray as xr

#: The first of these that a result has is what a file of one array holds, and NXdata's signal.
MAIN_ARRAYS = ("frames", "counts", "gain", "mu", "pedestal", "threshold", "energy", "photons")


def blocks(array: "xr.DataArray") -> Iterator[tuple[Region, NDArray[Any]]]:
    """Each chunk of an array, with where it lies."""
    if array.chunks is None:
        yield tuple(slice(0, n) for n in array.shape), array.to_numpy()
        return
    borders = (pairwise(accumulate(sizes, initial=0)) for sizes in array.chunks)
    cuts = [[slice(*pair) for pair in pairs] for pairs in borders]
    # Split once, or each block would cost a pass over the whole graph.
    for region, block in zip(product(*cuts), array.data.to_delayed().flat, strict=True):
        yield region, block.compute(scheduler="sync", optimize_graph=False)


def fill_mapped(path: Path, array: "xr.DataArray", open_map: Callable[[], Any]) -> None:
    """Copy into a memory map. It has no way to report a full disk, so look first."""
    if array.nbytes > (free := shutil.disk_usage(path.parent).free):
        raise InputError(
            f"{array.name} takes {array.nbytes:,} bytes and the disk has {free:,} free; "
            "choose another destination."
        )
    mapped = open_map()
    for region, block in blocks(array):
        mapped[region] = block
    mapped.flush()


def write_npy(path: Path, array: "xr.DataArray") -> None:
    """One array."""
    if not array.size:
        np.save(path, np.empty(array.shape, array.dtype))
        return
    fill_mapped(
        path, array, lambda: np.lib.format.open_memmap(path, "w+", array.dtype, array.shape)
    )
