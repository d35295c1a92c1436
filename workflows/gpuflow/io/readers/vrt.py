"""What a VRT names. It is looked at before GDAL, which would follow any name in it."""

import posixpath
import re
from math import ceil, floor
from typing import NamedTuple
from xml.etree import ElementTree

from gpuflow.errors import InputError
from gpuflow.io.paths import absolute, is_local
from gpuflow.io.readers import listing
from gpuflow.io.readers.files import reading
from gpuflow.io.readers.map_files import Entry

#: The first row and column, and those after the last.
Rectangle = tuple[int, int, int, int]

_NAMING = re.compile(r".*filename.*|sourcedataset|dempath")


class Contents(NamedTuple):
    """The rasters with their netCDF variables, the headerless files, and what a mosaic covers."""

    sources: list[tuple[Entry, str | None]]
    raw_files: list[str]
    covered: list[Rectangle] | None


def read_vrt(vrt: str) -> Contents:
    """Refuses one that runs code, or names a file that is missing or on a server."""
    text = Entry(vrt).head(-1)
    with reading(vrt):
        root = ElementTree.fromstring(text.lstrip())
    for element in root.iter():  # GDAL minds neither case nor namespace.
        element.tag = element.tag.rpartition("}")[2].lower()
        element.attrib = {key.lower(): value for key, value in element.attrib.items()}
    if any("python" in (each.text or "").lower() for each in root.iter("pixelfunctionlanguage")):
        raise InputError(
            f"{vrt} holds Python code, which gpuflow does not run; if you trust it, convert it "
            "to GeoTIFF with gdal_translate."
        )
    sources, raw_files = [], []
    for parent in root.iter():
        for element in parent:
            if _NAMING.fullmatch(element.tag) and element.text:
                is_raw = parent.get("subclass", "").lower() == "vrtrawrasterband"
                is_relative = element.get("relativetovrt", "1" if is_raw else "0") != "0"
                entry, variable = _source(vrt, element.text.strip(), is_relative)
                if is_raw:
                    raw_files.append(entry.file)
                else:
                    sources.append((entry, variable))
    with reading(vrt):
        return Contents(list(dict.fromkeys(sources)), raw_files, _covered(root))


def _source(vrt: str, name: str, is_relative: bool) -> tuple[Entry, str | None]:
    path, member, variable = name.removeprefix("/vsigzip/"), None, None
    if found := re.fullmatch(r'(?i)NETCDF:"?(.+?)"?:([^:]+)', name):
        path, variable = found.groups()
    elif found := re.fullmatch(r"(?i)/vsizip/\{?(.+?\.zip)\}?/(.+)", name):
        path, member = found.groups()
    if "://" in path or path.startswith("/vsi"):
        raise InputError(
            f"{vrt} names {name}, which is not a file beside it, and is not fetched; download "
            "its sources, and give their folder."
        )
    if is_relative:
        path = posixpath.join(absolute(vrt).rpartition("/")[0], path)
    if is_local(vrt) != is_local(path) or not listing.kind_of(path := absolute(path)):
        raise InputError(
            f"{vrt} names {path}, which is missing; restore it, or build the VRT anew."
        )
    return Entry(path, member), variable


def _covered(root: ElementTree.Element) -> list[Rectangle] | None:
    """None if that may be everything."""
    covered = []
    for source in root.iterfind("vrtrasterband/*[sourcefilename]"):
        if (place := source.find("dstrect")) is None:
            return None
        left, top, cols, rows = (float(place.attrib[k]) for k in ("xoff", "yoff", "xsize", "ysize"))
        # The cells whose centres lie within.
        first = ceil(top - 0.5), ceil(left - 0.5)
        covered.append((*first, floor(top + rows + 0.5), floor(left + cols + 0.5)))
    return covered or None
