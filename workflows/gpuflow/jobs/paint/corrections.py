"""A painter's corrections: points with their colours, and pictures with dabs."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.tables import read_words
from gpuflow.io.text import is_table
from gpuflow.jobs.paint.inputs import Drawings, is_picture, number_in, open_painted
from gpuflow.jobs.paint.palette import COLOUR_COLUMNS, Palette

CorrectionsLike: TypeAlias = PathLike | Sequence[Any] | Mapping[int, Any] | Mapping[str, Any]

_DRAWING_COLUMNS = ("file", "drawing", "frame", "number")
_COORDINATE = re.compile(r"([0-9]{1,9})(?:[.,][0-9]*)?")
_THOUSANDS = re.compile(r"[1-9][0-9]?[.,][0-9]{3}")
_FORM = "give a drawing, x, y and a colour"


class _NoColumnsError(InputError):
    """The table is none of corrections."""


class Point(NamedTuple):
    """The region at x and y of the drawing at position `frame` is to have a packed colour."""

    frame: int
    x: int
    y: int
    colour: int


class Corrections(NamedTuple):
    """Where two of them meet in one region, the later counts. Points come after dabs."""

    points: list[Point]
    dabs: Drawings | None
    tables: list[str]


def open_corrections(
    given: CorrectionsLike | None, drawings: Drawings, palette: Palette
) -> Corrections:
    """From tables, pictures and rows of (drawing, x, y, colour), with the cut first if several."""
    if isinstance(given, Mapping):
        return Corrections([], open_painted(given, drawings, "correction"), [])
    entries = [given] if isinstance(given, str | os.PathLike) else list(given or ())
    points, pictures, tables = [], [], []
    for number, entry in enumerate(entries, 1):
        if is_table(entry):
            tables.append(absolute(entry))
            if not (rows := list(_rows_of(tables[-1]))):
                raise InputError(f"No row of {tables[-1]} has a colour; fill some in, and save it.")
            points += [_point(*row, drawings, palette) for row in rows]
        elif isinstance(entry, str | os.PathLike):
            pictures.append(entry)
        else:
            cells = list(map(_as_text, entry)) if isinstance(entry, Sequence) else []
            points.append(_point(f"Correction {number}", cells, drawings, palette))
    return Corrections(
        points, open_painted(pictures, drawings, "correction") if pictures else None, tables
    )


def has_corrections(table: PathLike) -> bool:
    """Whether some row of this table has a colour. One that cannot be read may have."""
    try:
        return any(_rows_of(absolute(table)))
    except _NoColumnsError:
        return False
    except InputError:
        return True


def _as_text(value: Any) -> str:
    """A colour may be given by its channels."""
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return str(value)
    return "#" + "".join(f"{int(channel):02x}" for channel in value)


def _rows_of(location: str) -> Iterator[tuple[str, list[str]]]:
    """Where each row is, and its cells in the order of `_point`. One with no colour is skipped."""
    rows = read_words(location, lambda cells: bool(_columns(cells)) or _is_bare_row(cells))
    first = next((line for line, cells in rows.items() if _columns(cells)), None)
    columns = _columns(rows[first]) if first else []
    if first is None and any(map(_is_bare_row, rows.values())):
        first = next(
            line - 1
            for line, cells in rows.items()
            if len(cells) >= 4 and re.search("[0-9]", cells[-2])
        )
    if first is None:
        raise _NoColumnsError(
            f"{location} has no columns named drawing, x, y and colour; add that header."
        )
    for line, cells in rows.items():
        chosen = [cells[at] if at < len(cells) else "" for at in columns] if columns else cells
        if line > first and chosen[-1]:
            yield f"{location}, line {line},", chosen


def _columns(cells: Sequence[str]) -> list[int]:
    """If this is the header, the places of any cut, the drawing, x, y and the colour."""
    names = [cell.casefold() for cell in cells]
    drawing = [name for name in _DRAWING_COLUMNS if name in names]
    colour = [name for name in names if name in COLOUR_COLUMNS]
    if not (drawing and colour and "x" in names and "y" in names):
        return []
    cut = ["cut"] if "cut" in names else []
    return [names.index(name) for name in (*cut, drawing[0], "x", "y", colour[0])]


def _is_bare_row(cells: Sequence[str]) -> bool:
    return len(cells) in (4, 5) and all(map(_COORDINATE.fullmatch, cells[-3:-1]))


def _point(where: str, cells: Sequence[str], drawings: Drawings, palette: Palette) -> Point:
    if not _is_bare_row(cells):
        raise InputError(f"{where} has {', '.join(cells)[:80]!r}; {_FORM}, with x and y in pixels.")
    *cut, name, x, y, text = (cell.removeprefix("'") for cell in cells)
    if doubtful := next(filter(_THOUSANDS.fullmatch, (x, y)), None):
        raise InputError(
            f"{where} has {doubtful}, which may be thousands or a fraction; give whole pixels."
        )
    cuts = drawings.cuts()
    if len(cuts) > 1 and not any(cut):
        raise InputError(f"{where} names no cut, and there are several; add a column named cut.")
    stem = name.rpartition(".")[0] if is_picture(name) else re.sub(r"^([0-9]+)[.,]0*$", r"\1", name)
    number, own_cut = number_in(stem), cut[0] if len(cuts) > 1 else next(iter(cuts))
    frame = drawings.find(own_cut, *number) if number else None
    if frame is None:
        inside = f" in the cut {own_cut!r}" if own_cut else ""
        raise InputError(f"{where} names the drawing {name!r}, but there is none{inside}; {_FORM}.")
    col, row = (int(re.split("[.,]", each)[0]) for each in (x, y))
    rows, cols = drawings.items[frame].shape
    if col >= cols or row >= rows:
        raise InputError(
            f"{where} has x {col} and y {row}, outside its drawing of {cols} x {rows} pixels; "
            "move it."
        )
    if (colour := palette.colour_of(text)) is None:
        names = "a name of the palette" if palette.names else "a name with --palette"
        raise InputError(
            f"{where} has the colour {text[:40]!r}; give a code such as #ffcc99, clear, or {names}."
        )
    return Point(frame, col, row, colour)
