"""Rasters that GDAL reads, by window."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.georeferencing import Header
from gpuflow.io.paths import filesystem, is_local
from gpuflow.io.projections import load_rasterio
from gpuflow.io.readers import listing
from gpuflow.io.readers.files import damaged, reading
from gpuflow.io.readers.layout import some
from gpuflow.io.readers.map_files import Entry, MapFile, words
from gpuflow.io.readers.truncation import require_whole
from gpuflow.io.readers.vrt import Rectangle, read_vrt
from gpuflow.io.source import Region

_CACHE_BYTES = 32 << 20
_SETTINGS = {
    "GDAL_CACHEMAX": _CACHE_BYTES,
    "GDAL_VRT_ENABLE_PYTHON": "NO",
    # A file can name others in many ways. With these, none of them is fetched: no remote name
    # is allowed, and curl gives up on such a proxy before it connects.
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_HTTP_PROXY": "offline://",
    "GDAL_HTTPS_PROXY": "offline://",
    # Settings do not reach the threads that GDAL would start.
    "VRT_NUM_THREADS": "1",
    "CPL_VSIL_GZIP_WRITE_PROPERTIES": "NO",
    # The other way to read a raw file takes its missing end for zeros.
    "GDAL_ONE_BIG_READ": "NO",
    # xarray writes x and y without the attributes that GDAL would ask for.
    "GDAL_NETCDF_IGNORE_XY_AXIS_NAME_CHECKS": "YES",
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "YES",
}
# Web services, and indexes of other rasters whose files could not be stamped.
_INDIRECT_DRIVERS = words(
    "DAAS DERIVED EEDA EEDAI GTI HTTP KMLSUPEROVERLAY MEM NGW OGCAPI PLMOSAIC PostGISRaster "
    "STACIT STACTA VRT WCS WMS WMTS"
)
_WORLD_FILES = (".tfw", ".tifw", ".tiffw", ".wld")


class UnknownFormatError(InputError):
    """No driver of GDAL's takes the file for its own."""


class GdalFile(MapFile):
    """GDAL knows the nodata value and any mask band. `variable` is that of a netCDF file."""

    def __init__(self, entry: Entry, variable: str | None = None) -> None:
        is_vrt = _is_vrt(entry)
        behind, covered = _behind_vrt(entry.file) if is_vrt else ([], None)
        with _opened(entry, variable, ["VRT"] if is_vrt else None) as dataset:
            _require_one_band(entry, dataset)
            stored = np.dtype(dataset.dtypes[0].replace("complex_int16", "complex64"))
            require_whole(entry, dataset)
            behind += _files_of(entry, dataset)
            crs = _shared(dataset.crs.to_wkt()) if dataset.crs else None
            is_placed = not dataset.transform.is_identity
            # GDAL looks for one beside only some formats.
            if is_placed and not crs and (prj := entry.beside("prj")):
                crs = crs_in(prj)
                behind.append(prj.file)
            super().__init__(entry, dataset.shape, stored, behind)
            self.header = Header(
                tuple(dataset.transform) if is_placed else None,
                crs,
                scale=dataset.scales[0],
                offset=dataset.offsets[0],
                height_unit=dataset.units[0],
            )
            self.chunks = (1, *map(min, dataset.block_shapes[0], dataset.shape))
            self.is_8_bit = stored == np.uint8
            self.has_palette = dataset.colorinterp[0].name == "palette"
            self._driver, self._variable = dataset.driver, variable
            self._is_masked = [flag.name for flag in dataset.mask_flag_enums[0]] != ["all_valid"]
            # In netCDF-4 without a fill value, GDAL reads NaN as 0.
            self.may_lose_nan = stored.kind == "f" and dataset.nodata is None
        self._covered = None if self._is_masked else covered
        if variable is not None:
            self.location = f"{self.location}::{variable}"
        if self._driver == "GTiff":  # As version 0.1 stamped it. The place is in the fingerprint.
            self.stamped = [f for f in self.stamped if not f.lower().endswith(_WORLD_FILES)]

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        rows, cols = selection
        # GDAL makes the mask from the values, so take no more at once than stay in its cache.
        row_bytes = (cols.stop - cols.start + 2 * self.chunks[2]) * self.dtype.itemsize
        step = max(1, _CACHE_BYTES // 2 // (row_bytes * self.chunks[1])) * self.chunks[1]
        with _opened(self.entry, self._variable, [self._driver]) as dataset:
            if dataset.shape != self.shape[1:]:
                raise ValueError("it was changed after it was opened")
            for start in range(rows.start - rows.start % step, rows.stop, step):
                first, stop = max(start, rows.start), min(start + step, rows.stop)
                window = ((first, stop), (cols.start, cols.stop))
                part = out[first - rows.start : stop - rows.start]
                part[...] = dataset.read(1, window=window)
                if self._is_masked:
                    np.copyto(part, np.nan, where=dataset.read_masks(1, window=window) == 0)
        if self._covered is not None:  # GDAL has zeros in the gaps.
            in_gap = np.ones(out.shape, bool)
            for corners in self._covered:
                top, left, bottom, right = np.subtract(corners, (rows.start, cols.start) * 2)
                in_gap[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)] = False
            out[in_gap] = np.nan


@cache
def _shared(wkt: str) -> str:
    """One object for equal texts, so that a pickle of many tiles holds their CRS once."""
    return wkt


@cache
def _direct_drivers() -> list[str]:
    with load_rasterio("Reading a raster").Env() as environment:
        return [name for name in environment.drivers() if name not in _INDIRECT_DRIVERS]


@contextmanager
def _opened(entry: Entry, variable: str | None, drivers: Sequence[str] | None) -> Iterator[Any]:
    rasterio = load_rasterio(f"Reading {entry}")
    settings, path = dict(_SETTINGS), entry.file
    if is_local(path):
        # Else each of a folder's tiles would list all the others.
        settings["GDAL_DISABLE_READDIR_ON_OPEN"] = "TRUE"
    if entry.member is not None:
        path = f"/vsizip/{path}/{entry.member}"
    elif entry.is_gzipped:
        path = f"/vsigzip/{path}"
    if variable is not None:
        path = f'NETCDF:"{path}":{variable}'
    with reading(str(entry)), rasterio.Env(**settings):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
                if is_local(entry.file):
                    dataset = rasterio.DatasetReader(path, driver=drivers or _direct_drivers())
                else:
                    system, path = filesystem(path)
                    driver = drivers[0] if drivers else _driver_by_name(entry)
                    dataset = rasterio.open(path, driver=driver, opener=system)
            with dataset:
                yield dataset
        except rasterio.errors.RasterioIOError as error:
            if drivers is None and "not recognized as" in str(error):
                raise UnknownFormatError(f"{entry} is in no format that GDAL knows.") from error
            raise damaged(str(entry), error.__cause__ or error) from error


def _driver_by_name(entry: Entry) -> str:
    """For a remote file, for which rasterio takes only one."""
    known = load_rasterio("Reading a raster").drivers.raster_driver_extensions()
    known |= {"tif": "GTiff", "tiff": "GTiff", "flt": "EHdr", "bil": "EHdr", "img": "HFA"}
    driver: str = known.get(entry.suffix, "GTiff")
    return "GTiff" if driver in _INDIRECT_DRIVERS else driver


def _is_vrt(entry: Entry) -> bool:
    if entry.name != entry.file or listing.kind_of(entry.file) != "file":
        return False
    return b"<VRTDataset" in entry.head()


def _files_of(entry: Entry, dataset: Any) -> list[str]:
    """Those that GDAL has found beside the raster."""
    if entry.member is not None or dataset.driver == "VRT":
        return []
    if not is_local(entry.file):
        folder = entry.file.rpartition("/")[0]
        own, *others = map(listing.name_of, dataset.files)
        return [f"{folder}/{name}" for name in others if name != own]
    files = (file.removeprefix("/vsigzip/") for file in dataset.files)
    return [file for file in files if Path(file).is_file()]


def _behind_vrt(vrt: str, within: tuple[str, ...] = ()) -> tuple[list[str], list[Rectangle] | None]:
    """All the files that a VRT draws on, each of them checked, and where it has data."""
    if vrt in within:
        raise InputError(f"{vrt} names itself as a source; build it again with gdalbuildvrt.")
    said = read_vrt(vrt)
    files = list(said.raw_files)
    for entry, variable in said.sources:
        files.append(entry.file)
        if _is_vrt(entry):
            files += _behind_vrt(entry.file, (*within, vrt))[0]
            continue
        with _opened(entry, variable, None) as dataset:
            require_whole(entry, dataset)
            files += _files_of(entry, dataset)
    return files, said.covered


def _require_one_band(entry: Entry, dataset: Any) -> None:
    bands = [kind.name for kind in dataset.colorinterp if kind.name != "alpha"]
    if len(bands) == 1:
        return
    if not bands:
        names = [name.rpartition(":")[2] for name in dataset.subdatasets]
        remedy = "take one out with gdal_translate"
        if names and dataset.driver == "netCDF":
            remedy = f"choose one, as in {entry}::{names[0]}"
        raise InputError(f"{entry} holds {len(names)} rasters ({some(names)}); {remedy}.")
    if bands == ["red", "green", "blue"] and dataset.dtypes[0] == "uint8":
        raise InputError(
            f"{entry} is a colour picture with 3 bands; give the one-band raster that it shows."
        )
    remedy = "take one out with gdal_translate -b"
    if dataset.driver == "GTiff":
        remedy = "choose one with --channel, from 0"
    raise InputError(f"{entry} has {len(bands)} bands; {remedy}.")


def crs_in(prj: Entry) -> str | None:
    """The WKT of an Esri .prj file. Only beside a grid does GDAL read its older form."""
    rasterio = load_rasterio(f"Reading {prj}")
    grid = b"ncols 1\nnrows 1\nxllcorner 1\nyllcorner 1\ncellsize 1\n0\n"
    text = re.sub(rb"\A\xef\xbb\xbf\s*", b"", prj.head(-1)) or b"\n"
    with rasterio.Env(), rasterio.MemoryFile(grid, filename="a.asc") as stub:
        folder = Path(stub.name).parent.name
        with (
            rasterio.MemoryFile(text, dirname=folder, filename="a.prj"),
            suppress(rasterio.errors.CRSError),
            stub.open() as dataset,
        ):
            return _shared(dataset.crs.to_wkt()) if dataset.crs else None
    return None
