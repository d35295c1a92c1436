"""Chooses the reader for a raster on a map: a file, an archive, or tiles."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuflow.errors import DamagedDataError, GpuflowError, InputError
from gpuflow.io.paths import absolute, is_local
from gpuflow.io.readers import listing, zarr_store
from gpuflow.io.readers.ascii_grid import AsciiGrid, is_ascii_grid
from gpuflow.io.readers.dispatch import open_stored, split_name
from gpuflow.io.readers.files import damaged
from gpuflow.io.readers.formats import format_by_content, format_by_name, is_unread
from gpuflow.io.readers.gdal import GdalFile, UnknownFormatError
from gpuflow.io.readers.layout import some
from gpuflow.io.readers.map_files import Entry, MapFile, members_of, words
from gpuflow.io.readers.mosaic import Mosaic

# A file with one of these suffixes is a tile, so it is never passed over for being unreadable.
_RASTERS = words(
    "tif tiff gtiff geotiff asc bil bip bsq flt img hgt nc nc4 dem dt0 dt1 dt2 jp2 sdat rst grd "
    "bt cub bag"
)
# These are tiles only where there are no others.
_PICTURES = words("png jpg jpeg bmp gif")
_POINT_CLOUDS = words("las laz e57 ply pcd")
_LAST_RESORTS = _PICTURES | _POINT_CLOUDS | {"vrt", "xyz", "gpkg"}
_SIDECARS = words(
    "aux ovr rrd msk prj hdr stx clr xml tfw tifw wld pgw pngw jgw blw j2w sgrd mgrd rdc ers "
    "lbl ige rde properties qml lyr shp shx dbf cpg sbn sbx qix json geojson kml kmz csv pdf "
    "html htm md md5 log db ini num zarr progress"
)
_COVERAGE = "hdr.adf"
_NETCDF = ("nc", "nc4", "grd")


def open_raster(source: Any) -> MapFile | Mosaic | None:
    """Open what GDAL reads, or return None for what `open_frames` does."""
    if isinstance(source, list | tuple):
        return _open_list(source)
    if not isinstance(source, str | os.PathLike):
        return None
    text, name = split_name(os.fspath(source))
    location = absolute(text)
    if text.startswith(("zip://", "tar://")) or zarr_store.is_zarr(location):
        return None
    kind = listing.kind_of(location)
    if kind == "file":
        return _open_file(_with_own_name(text, location), name)
    if name is not None or (kind is None and not listing.is_pattern(text)):
        return None
    found = listing.entries(location) if kind else listing.matches(location)
    tiles = _tiles_among(map(Entry, found))
    if kind and not tiles and not any(map(format_by_name, found)):
        held = some(list(map(listing.name_of, found)), 5) or "nothing"
        raise InputError(
            f"{location} holds no raster (found: {held}); for tiles in folders below it, give a "
            f"pattern in quotes, such as '{location}/**/*.tif'."
        )
    return _joined(location, tiles)


def _with_own_name(text: str, location: str) -> str:
    """A link's target may be called anything, and the sidecars may lie beside either."""
    if not Path(text).is_symlink() or format_by_content(location) == "TIFF":
        return location
    link = Entry(next(iter(listing.listed_files([text])), location))
    is_renamed = link.suffix != Entry(location).suffix
    return link.file if is_renamed or link.beside("hdr") or link.beside("prj") else location


def _open_list(paths: Any) -> MapFile | Mosaic | None:
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return None
    if len(paths) == 1:
        return open_raster(paths[0])
    files = listing.in_natural_order(set(listing.listed_files(paths)))
    for file in files:
        if not listing.kind_of(file):
            raise listing.not_found(file)
    if not files:
        return None
    found = {entry: _tiles_among([entry]) for entry in map(Entry, files)}
    tiles = [tile for each in found.values() for tile in each]
    for entry, held in found.items() if tiles else ():
        # A shell's pattern also brings the sidecars.
        if not held and entry.suffix not in _SIDECARS | _PICTURES | {"txt", "adf"}:
            raise InputError(f"{entry} is not a georeferenced raster; leave it out of the tiles.")
    return _joined(f"{files[0]} ... {listing.name_of(files[-1])}", tiles)


def _joined(location: str, tiles: list[MapFile]) -> MapFile | Mosaic | None:
    if len(tiles) != 1:
        return Mosaic(location, tiles) if tiles else None
    # A file is read alike by any route.
    return _open_hdf5(tiles[0].entry, None) if _is_netcdf4(tiles[0].entry) else tiles[0]


def _is_netcdf4(entry: Entry) -> bool:
    return entry.name == entry.file and entry.suffix in _NETCDF and entry.head(4) == b"\x89HDF"


def _open_file(file: str, name: str | None) -> MapFile | Mosaic | None:
    entry = Entry(file)
    if entry.suffix == "zip" and is_local(file):
        members = [each for each in members_of(file) if name in (None, each.member)]
        if tiles := _tiles_among(members):
            return _joined(file, tiles)
        raise InputError(f"{file} holds no raster{f' {name}' if name else ''}; check its contents.")
    form = format_by_content(file)
    if form == "HDF5":
        return _open_hdf5(entry, name)
    if name is not None:
        return GdalFile(entry, name) if form == "netCDF classic" else None
    if _is_for_frames(entry, form):
        return None
    if entry.suffix in ("hdr", "prj"):
        raise InputError(f"{file} only describes a raster; give the file beside it with the cells.")
    return _open_entry(entry)


def _is_for_frames(entry: Entry, form: str | None) -> bool:
    if entry.member is not None:
        return False
    if entry.suffix in _PICTURES and form in ("PNG", "JPEG", "BMP"):
        suffix = entry.suffix
        places = (f"{suffix[0]}{suffix[-1]}w", f"{suffix}w", "wld", f"{suffix}.aux.xml")
        return not any(map(entry.beside, places))
    if form == "archive":
        return not (entry.is_gzipped and is_local(entry.file)) or entry.suffix == "tar"
    form = form or format_by_name(entry.file)
    return form not in (None, "TIFF", "HDF5", "archive") and not is_unread(form)


def _open_hdf5(entry: Entry, name: str | None) -> MapFile | None:
    """GDAL knows more ways in which netCDF-4 places a raster, but is needed only for those."""
    if entry.suffix not in (*_NETCDF, "bag") or not is_local(entry.file):
        return None
    with suppress(GpuflowError):
        place = open_stored(str(Entry(entry.file, name))).description.place
        if place and place.transform and (place.crs or place.in_degrees):
            return None
    with suppress(GpuflowError):
        raster = GdalFile(entry, name)
        if raster.header.transform is not None and not raster.may_lose_nan:
            return raster
    return None


def _open_entry(entry: Entry) -> MapFile:
    head = entry.head()
    if is_ascii_grid(head):
        return AsciiGrid(entry)
    points = InputError(
        f"{entry} is a point cloud, not a raster; grid it first, as with PDAL or gdal_grid."
    )
    if head.startswith(b"LASF") or entry.suffix in _POINT_CLOUDS:
        raise points
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) and entry.suffix in ("asc", "txt", "xyz", "vrt"):
        raise InputError(f"{entry} is text in UTF-16; save it as ASCII or UTF-8.")
    try:
        return GdalFile(entry)
    except UnknownFormatError:
        if entry.suffix in ("bil", "bip", "bsq", "flt") and not entry.beside("hdr"):
            raise InputError(f"{entry} has no .hdr file beside it; restore that.") from None
        if entry.suffix == "hgt":
            cause = "an SRTM tile has a name like N36W122.hgt, and 1201 or 3601 cells each way"
            raise damaged(str(entry), cause) from None
        if entry.suffix in _RASTERS:
            raise damaged(str(entry), "it does not start as such a raster does") from None
        raise UnknownFormatError(
            f"{entry} is not a raster that GDAL or gpuflow reads; give a GeoTIFF, an ASCII grid "
            "or the like, with any header file beside it."
        ) from None
    except DamagedDataError as error:
        if "Ungridded dataset" in str(error) or "spacing" in str(error):
            raise points from error
        raise


def _tiles_among(found: Iterable[Entry]) -> list[MapFile]:
    """Without sidecars, previews, and whatever else is no raster."""
    entries = [each for each in found if not listing.name_of(each.name).startswith(".")]
    first = [each for each in entries if each.suffix not in _LAST_RESORTS]
    last = [each for each in entries if each.suffix in _LAST_RESORTS]
    if tiles := list(_opened(first)):
        return tiles
    grids = [each for each in last if each.suffix not in _PICTURES | _POINT_CLOUDS]
    return list(_opened(grids or last))


def _opened(entries: list[Entry]) -> Iterator[MapFile]:
    for entry in entries:
        if entry.suffix in _SIDECARS:
            continue
        if entry.suffix == "adf":  # The files of an ArcInfo grid, for which one stands.
            if listing.name_of(entry.name).lower() == _COVERAGE:
                yield GdalFile(entry)
        elif entry.member is None and listing.kind_of(entry.file) == "directory":
            within = map(Entry, listing.entries(entry.file))
            yield from _opened([each for each in within if each.suffix == "adf"])
        elif entry.member is None and entry.suffix == "zip" and is_local(entry.file):
            yield from _tiles_among(members_of(entry.file))
        elif entry.suffix in _RASTERS:
            yield _open_entry(entry)
        elif not _is_for_frames(entry, None if entry.member else format_by_content(entry.file)):
            with suppress(UnknownFormatError):
                yield _open_entry(entry)
