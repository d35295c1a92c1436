"""Arrays of any size as npy or TIFF, copied a chunk at a time."""

import shutil
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, import_extra
from gpuflow.io.source import Region

if TYPE_CHECKING:
    import xarray as xr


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


def _fill_mapped(path: Path, array: "xr.DataArray", open_map: Callable[[], Any]) -> None:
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
    _fill_mapped(
        path, array, lambda: np.lib.format.open_memmap(path, "w+", array.dtype, array.shape)
    )


def write_tiff(path: Path, array: "xr.DataArray") -> None:
    """One array, with a page for each map."""
    tifffile = import_extra("tifffile", "tiff", "Writing TIFF")
    if not {"row", "col"} <= set(array.dims) or not array.size:
        raise InputError(f"{array.name} holds no image for a TIFF; export it as npy or HDF5.")
    channels = [dim for dim in array.dims if dim == "channel"]
    pages = array.transpose(..., "row", "col", *channels)
    is_rgb = array.sizes.get("channel") in (3, 4)
    layout = {
        "shape": pages.shape,
        "dtype": pages.dtype,
        "photometric": "rgb" if is_rgb else "minisblack",
        "planarconfig": "contig" if channels else None,
    }
    _fill_mapped(path, pages, lambda: tifffile.memmap(path, **layout))
