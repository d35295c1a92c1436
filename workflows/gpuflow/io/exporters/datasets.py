"""Any result's arrays as HDF5, TIFF or npy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuflow.errors import InputError
from gpuflow.io.exporters.arrays import MAIN_ARRAYS, write_npy
from gpuflow.io.exporters.hdf5 import write_hdf5
from gpuflow.io.exporters.target import Target
from gpuflow.io.exporters.tiff import write_tiff

if TYPE_CHECKING:
    import xarray as xr

_FORMATS = {"h5": "hdf5", "hdf5": "hdf5", "tif": "tiff", "tiff": "tiff", "npy": "npy"}


def export_arrays(
    result: "xr.Dataset",
    target: Target,
    arrays: Sequence[str] | None = None,
    format: str | None = None,
) -> None:
    """Write all arrays to one HDF5 file, one array to a TIFF or npy file, or each to a folder.

    A TIFF's pages are maps, so counts get a page for each bin.
    """
    asked = str(format or "").lower().lstrip(".")
    extension = target.suffix[1:] or asked or "npy"
    if target.suffix and extension not in _FORMATS:
        raise target.unknown_format(".h5", ".tif", ".npy", "")
    if asked and (asked not in _FORMATS or _FORMATS[asked] != _FORMATS[extension]):
        raise InputError(
            f"Cannot write {target.path} as {format!r}; choose from h5, tif and npy, "
            "and for a file, by its suffix."
        )
    kind, names = _FORMATS[extension], _chosen(result, arrays)
    if kind == "hdf5":
        name = None if target.suffix else f"{result.attrs['workflow']}.{extension}"
        write_hdf5(target.file(name), result, names or [str(name) for name in result.data_vars])
        return
    write = write_tiff if kind == "tiff" else write_npy
    if target.suffix:
        main = [name for name in MAIN_ARRAYS if name in result][:1]
        names = names or main or [str(name) for name in result.data_vars]
        if len(names) != 1:
            raise InputError(f"{target.path} holds one array; name one, or export to a folder.")
        write(target.file(), result[names[0]])
        return
    everything = result.data_vars if kind == "tiff" else result.variables
    names = names or [str(name) for name in everything]
    # All paths first, so that a file in the way is refused before the long copies.
    for name, path in [(name, target.file(f"{name}.{extension}")) for name in names]:
        write(path, result[name])


def _chosen(result: "xr.Dataset", arrays: Sequence[str] | None) -> list[str]:
    names = [arrays] if isinstance(arrays, str) else list(dict.fromkeys(arrays or ()))
    for name in names:
        if name not in result.variables:
            known = ", ".join(sorted(map(str, result.variables)))
            raise InputError(f"The result has no array {name!r}; choose from {known}.")
    return names
