"""What the readers of georeferenced rasters share."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from gpuflow.io.georeferencing import Header
from gpuflow.io.paths import filesystem, is_local, version_of
from gpuflow.io.readers.files import FileSource, open_file, reading
from gpuflow.io.readers.layout import stack_layout
from gpuflow.io.readers.streams import open_unpacked
from gpuflow.io.source import Region, Stamp

_MEANING_IN_AUX_XML = re.compile(rb"<(SRS|GeoTransform|GeodataXform|NoData|Scale|Offset|UnitType)")


def words(text: str) -> frozenset[str]:
    """A long set of names, written short."""
    return frozenset(text.split())


class Entry(NamedTuple):
    """A file, which may be gzipped, or a `member` of a zip file."""

    file: str
    member: str | None = None

    def __str__(self) -> str:
        return self.file if self.member is None else f"{self.file}::{self.member}"

    @property
    def is_gzipped(self) -> bool:
        """By its name."""
        return self.file.lower().endswith(".gz")

    @property
    def name(self) -> str:
        """The path within the zip file, or that which the file has once it is unpacked."""
        return self.member or (self.file[:-3] if self.is_gzipped else self.file)

    @property
    def suffix(self) -> str:
        """Of `name`, in lower case and without the dot."""
        return Path(self.name).suffix[1:].lower()

    def beside(self, suffix: str) -> "Entry | None":
        """The file of the same name with another suffix, if there is one."""
        stem = self.name[: -len(self.suffix) - 1] if self.suffix else self.name
        names = (f"{stem}.{suffix}", f"{stem}.{suffix.upper()}")
        if self.member is None:
            return next((Entry(name) for name in names if version_of(*filesystem(name))), None)
        return next((each for each in members_of(self.file) if each.member in names), None)

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Its unpacked bytes. Any error meanwhile names it."""
        with reading(str(self)):
            if self.member is None:
                with open_unpacked(self.file) as file:
                    yield file
                return
            with zipfile.ZipFile(self.file) as archive, archive.open(self.member) as member:
                yield cast(BinaryIO, member)

    def head(self, n_bytes: int = 1024) -> bytes:
        """Its first bytes, or with -1 all."""
        with self.opened() as file:
            return file.read(n_bytes)


def members_of(archive: str) -> list[Entry]:
    """The files in a local zip file."""
    with reading(archive), zipfile.ZipFile(archive) as opened:
        return [Entry(archive, name) for name in opened.namelist() if not name.endswith("/")]


class MapFile(FileSource):
    """One band of a raster file, as floats with NaN where it has no data.

    Attributes
    ----------
    header
        Its place and packing.
    is_8_bit, has_palette
        How its values are stored.
    """

    header: Header
    is_8_bit = has_palette = False

    def __init__(
        self, entry: Entry, shape: tuple[int, int], stored: np.dtype[Any], behind: Iterable[str]
    ) -> None:
        layout = stack_layout(str(entry), shape, stored)
        super().__init__(entry.file, layout, np.result_type(stored, np.float32), entry.member)
        self.entry = entry
        self.files = list(dict.fromkeys([entry.file, *sorted(behind)]))
        self.stamped = [entry.file, *filter(_bears_on_values, self.files[1:])]

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of the file, and of those that it needs."""
        return (Stamp(file, version_of(*filesystem(file))) for file in self.stamped)

    def local_paths(self) -> list[str]:
        """The file and all that belong to it."""
        return list(filter(is_local, self.files))


def _bears_on_values(file: str) -> bool:
    """A GIS leaves overviews and statistics beside any raster that it shows."""
    if file.lower().endswith(".aux.xml"):
        with reading(file), open_file(file) as opened:
            return bool(_MEANING_IN_AUX_XML.search(opened.read()))
    return not file.lower().endswith((".ovr", ".rrd", ".stx"))
