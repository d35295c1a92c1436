"""Esri and GRASS ASCII grids.

GDAL would parse all that comes before a window, for each window, and reads a stray word as 0.
Here each process finds once where the values lie, and then parses only those that it needs.
"""

import re
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.georeferencing import Header
from gpuflow.io.readers.gdal import crs_in
from gpuflow.io.readers.map_files import Entry, MapFile
from gpuflow.io.source import Region, Stamp

_KEYS = (
    rb"n?cols|n?rows|[xy]llcorner|[xy]llcent(?:er|re)|cellsize|d[xy]|nodata_value|nodata|"
    rb"north|south|east|west|null|type|multiplier"
)
_HEADER_LINE = re.compile(rb"(?:\xef\xbb\xbf)?\s*(%s)[ \t:]+(\S+)[ \t]*(?=[\r\n])" % _KEYS, re.I)
_BLANK = re.compile(rb"\*|null|-?1\.#[a-z]+\d*", re.I)
_AS_ONE_LINE = bytes.maketrans(bytes(range(33)) + b",", b" " * 33 + b".")
_VALUES_PER_MARK = 256
_SCAN_BYTES = 1 << 20


def is_ascii_grid(head: bytes) -> bool:
    """By a file's first bytes."""
    return len(_header(head)[0]) > 2


def _header(head: bytes) -> tuple[dict[str, bytes], int]:
    """Its values by key, and its length."""
    said, end = {}, 0
    while line := _HEADER_LINE.match(head, end):
        said[line[1].decode().lower().replace("centre", "center")] = line[2]
        end = line.end()
    return said, end


class AsciiGrid(MapFile):
    """With the CRS of its .prj file. Rows need not be lines, and decimals may follow a comma."""

    def __init__(self, entry: Entry) -> None:
        said, self._start = _header(entry.head())
        said.pop("type", None)
        try:
            numbers = {key: float(_numbers(text)[0]) for key, text in said.items()}
            shape, transform = _place(numbers)
        except (KeyError, ValueError, OverflowError) as error:
            cause = f"has no {error.args[0]}" if isinstance(error, KeyError) else "is not valid"
            raise InputError(f"The header of the ASCII grid {entry} {cause}; mend it.") from None
        prj = entry.beside("prj")
        super().__init__(entry, shape, np.dtype(np.float64), [prj.file] if prj else [])
        self.header = Header(transform, prj and crs_in(prj), scale=numbers.get("multiplier", 1.0))
        if prj and not self.header.crs:
            self.warnings = [f"{prj} holds no CRS that GDAL knows; give one with --crs."]
        self.chunks = (1, 1, min(shape[1], _VALUES_PER_MARK))
        marks = (numbers[key] for key in ("nodata_value", "nodata", "null") if key in numbers)
        self._nodata = next(marks, np.nan)

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        (rows, cols), (_, height, width) = selection, self.shape
        marks, count = _marks(self.entry, self._start, next(self.stamps(selection)))
        with self.entry.opened() as file:
            if count != height * width:
                raise ValueError(f"it has {count:,} values, and its header {height:,} x {width:,}")
            # Neighbouring rows share a mark, and a packed file can only be read forwards.
            held, values = range(0), np.empty(0)
            for row, target in zip(range(rows.start, rows.stop), out, strict=True):
                first, stop = row * width + cols.start, row * width + cols.stop
                needed = range(first // _VALUES_PER_MARK, (stop - 1) // _VALUES_PER_MARK + 1)
                values = values[(needed.start - held.start) * _VALUES_PER_MARK :]
                if (unread := max(needed.start, held.stop)) < needed.stop:
                    values = np.concatenate(
                        [values, _read(file, marks[unread], marks[needed.stop])]
                    )
                held = needed
                target[:] = values[first % _VALUES_PER_MARK :][: len(target)]
        # The limit of float32 is often written with fewer digits in one place than in the other.
        tolerance = 1e-5 if abs(self._nodata) > 1e30 else 1e-7
        for row in out:
            row[np.abs(row - self._nodata) <= tolerance * abs(self._nodata)] = np.nan


def _place(said: dict[str, float]) -> tuple[tuple[int, int], tuple[float, ...]]:
    """The shape and the transform."""
    if "north" in said:
        rows, cols = int(said["rows"]), int(said["cols"])
        left, top = said["west"], said["north"]
        dx, dy = (said["east"] - left) / max(cols, 1), (top - said["south"]) / max(rows, 1)
    else:
        rows, cols = int(said["nrows"]), int(said["ncols"])
        dx, dy = (said["dx"], said["dy"]) if "dx" in said else (said["cellsize"],) * 2
        left = said["xllcenter"] - dx / 2 if "xllcenter" in said else said["xllcorner"]
        bottom = said["yllcenter"] - dy / 2 if "yllcenter" in said else said["yllcorner"]
        top = bottom + rows * dy
    if not min(rows, cols, dx, dy) > 0:
        raise ValueError
    return (rows, cols), (dx, 0.0, left, 0.0, -dy, top)


@lru_cache(maxsize=16)
def _marks(entry: Entry, start: int, _: Stamp) -> tuple[NDArray[np.int64], int]:
    """Where every 256th value starts and the file ends, and the number of values."""
    marks, count, position, last = [], 0, start, b" "
    with entry.opened() as file:
        file.seek(start)
        while text := file.read(_SCAN_BYTES):
            is_blank = np.frombuffer(last + text, np.uint8) <= ord(" ")
            starts = np.flatnonzero(is_blank[:-1] > is_blank[1:])
            marks.append(position + starts[-count % _VALUES_PER_MARK :: _VALUES_PER_MARK])
            count, position, last = count + len(starts), position + len(text), text[-1:]
    return np.concatenate([*marks, [position]]), count


def _read(file: BinaryIO, start: int, stop: int) -> NDArray[np.float64]:
    file.seek(start)
    return _numbers(file.read(stop - start))


def _numbers(text: bytes) -> NDArray[np.float64]:
    text = text.translate(_AS_ONE_LINE)
    try:
        return np.loadtxt([text], comments=None, ndmin=1)
    except ValueError:
        return np.array([float(word) for word in _BLANK.sub(b"nan", text).decode().split()])
