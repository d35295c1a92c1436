"""The formats in which GDAL does not notice that the end of a file is missing."""

import struct
from math import prod
from typing import Any, BinaryIO

import numpy as np

from gpuflow.io.paths import is_local
from gpuflow.io.readers.files import check_holds, damaged, size_of
from gpuflow.io.readers.map_files import Entry

_ERDAS_START = 16
_ERDAS_NODE = struct.Struct("<6I")


def require_whole(entry: Entry, dataset: Any) -> None:
    """Refuse a file that is shorter than it says. GDAL has it open as `dataset`."""
    if dataset.driver == "ENVI":
        said = dataset.tags(ns="ENVI")
        if said.get("file_compression", "0") == "0":
            cells = prod(dataset.shape) * dataset.count
            needed = (
                int(said.get("header_offset", 0)) + cells * np.dtype(dataset.dtypes[0]).itemsize
            )
            with entry.opened() as file:
                check_holds(str(entry), needed, size_of(file), ratio=1)
    elif dataset.driver == "HFA" and entry.name == entry.file:
        with entry.opened() as file:
            _check_erdas(entry.file, file)
    elif dataset.driver == "netCDF" and entry.name == entry.file and is_local(entry.file):
        _check_classic_netcdf(entry)


def _check_erdas(name: str, file: BinaryIO) -> None:
    """Its place on the map is among the nodes of a tree, which often come last."""
    size = size_of(file)
    file.seek(_ERDAS_START)
    file.seek(int.from_bytes(file.read(4), "little") + 8)
    waiting, seen = {int.from_bytes(file.read(4), "little")}, {0}
    while waiting:
        seen.add(node := waiting.pop())
        check_holds(name, node + _ERDAS_NODE.size, size, ratio=1)
        file.seek(node)
        sibling, _, _, child, start, length = _ERDAS_NODE.unpack(file.read(_ERDAS_NODE.size))
        check_holds(name, start + length, size, ratio=1)
        waiting |= {sibling, child} - seen


def _check_classic_netcdf(entry: Entry) -> None:
    if entry.head(4) not in (b"CDF\x01", b"CDF\x02"):
        return
    from scipy.io import netcdf_file

    with entry.opened() as file:
        try:
            netcdf_file(file, mmap=True).close()  # It maps every variable, and reads none.
        except ValueError as error:
            raise damaged(entry.file, "it ends before its variables do") from error
