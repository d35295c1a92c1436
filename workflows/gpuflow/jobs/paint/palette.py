"""Named colours, from a table, a GIMP palette or a model sheet."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.tables import read_words
from gpuflow.io.text import read_text
from gpuflow.jobs.paint.inputs import is_picture, open_sheet
from gpukernels.paint.ink import CLEAR, unpacked
from gpukernels.paint.palettes import swatches

_HEX = re.compile(r"(?:#|0x)([0-9a-f]{6}|[0-9a-f]{8})", re.IGNORECASE)
_BYTE = re.compile(r"([0-9]{1,3})(?:[.,]0*)?")
_PAPER = ("clear", "paper", "transparent")
_CHANNELS = ({"r", "red"}, {"g", "green"}, {"b", "blue"}, {"a", "alpha"})
COLOUR_COLUMNS = {"colour", "color", "hex", "rgb"}
_NAME_COLUMNS = {"name", "part", "label"}
_GPL_ENTRY = re.compile(r"\s*([0-9]+)\s+([0-9]+)\s+([0-9]+)(?:\s+(.*))?")
_GPL_REMARK = re.compile(r"\s*(#.*|GIMP Palette\s*|Name:.*|Columns:.*)?")
_MOST_BYTES, _MOST_COLOURS = 1 << 24, 4096


class Palette(NamedTuple):
    """Packed colours, and their names."""

    names: tuple[str, ...] = ()
    colours: NDArray[np.uint32] = np.zeros(0, np.uint32)

    def name_of(self, colour: int) -> str:
        """Its name, or else its code."""
        found = np.flatnonzero(self.colours == colour)
        return self.names[found[0]] if len(found) else "clear" if colour == CLEAR else code(colour)

    def colour_of(self, text: str) -> int | None:
        """The colour of a name or a code, if it is one."""
        wanted = text.strip().removeprefix("'").casefold()  # as a spreadsheet guards a formula
        for name, colour in zip(self.names, self.colours.tolist(), strict=True):
            if name.casefold() == wanted:
                return int(colour)
        return CLEAR if wanted in _PAPER else _from_code(wanted)


def code(colour: int) -> str:
    """As ``#rrggbbaa``."""
    return f"#{unpacked(np.asarray(colour)).tobytes().hex()}"


def read_palette(path: PathLike) -> Palette:
    """A colour without a name is called by its code, or on a sheet by its place from the top."""
    location = absolute(path)
    if is_picture(location):
        colours = swatches(open_sheet(location).items[0].read()).tolist()
        entries = [(f"swatch {number}", colour) for number, colour in enumerate(colours, 1)]
    elif (text := read_text(location, limit=_MOST_BYTES)).lstrip().startswith("GIMP Palette"):
        entries = _of_gimp(location, text)
    else:
        entries = _of_table(location)
    if not 0 < len(entries) <= _MOST_COLOURS:
        raise InputError(
            f"The palette {location} has {len(entries):,} colours; give a table of names and "
            "colours "
            f"such as #ffcc99, a GIMP .gpl or a picture of swatches, with 1 to {_MOST_COLOURS:,}."
        )
    named: dict[str, tuple[str, int]] = {}
    for given, colour in entries:
        name = code(colour) if given.casefold() in ("", "untitled") else given
        if named.setdefault(name.casefold(), (name, colour))[1] != colour:
            raise InputError(f"The palette {location} has two colours named {name!r}; rename one.")
    names, colours = zip(*named.values(), strict=True)
    return Palette(names, np.array(colours, np.uint32))


def _of_gimp(location: str, text: str) -> list[tuple[str, int]]:
    entries = []
    for number, line in enumerate(text.split("\n"), 1):
        if _GPL_REMARK.fullmatch(line):
            continue
        found = _GPL_ENTRY.fullmatch(line)
        if not found or (colour := _from_bytes(found.groups()[:3])) is None:
            raise InputError(
                f"The palette {location} has no colour on line {number}; give red, green and blue "
                "from 0 to 255, and then the name."
            )
        entries.append(((found[4] or "").strip(), colour))
    return entries


def _of_table(location: str) -> list[tuple[str, int]]:
    """Rows above the first colour are titles, or the header."""
    entries: list[tuple[str, int]] = []
    header: list[str] = []
    for line, cells in read_words(
        location, lambda row: _entry(row, []) is not None or _is_header(row)
    ).items():
        if entry := _entry(cells, header):
            entries.append(entry)
        elif entries or header:
            raise InputError(
                f"The palette {location} has no colour on line {line}; give a name, and a colour "
                "such as #ffcc99 or red, green and blue from 0 to 255."
            )
        elif _is_header(cells):
            header = [cell.casefold() for cell in cells]
    return entries


def _is_header(cells: Sequence[str]) -> bool:
    words = {cell.casefold() for cell in cells}
    return len(words) > 1 and (
        bool(words & COLOUR_COLUMNS) or all(words & c for c in _CHANNELS[:3])
    )


def _entry(cells: Sequence[str], header: Sequence[str]) -> tuple[str, int] | None:
    def under(names: set[str]) -> list[str]:
        return [cell for name, cell in zip(header, cells, strict=False) if name in names]

    codes = [cell for cell in cells if _HEX.fullmatch(cell)]
    codes += [f"#{cell}" for cell in under(COLOUR_COLUMNS) if _HEX.fullmatch(f"#{cell}")]
    numbers = (
        [cell for names in _CHANNELS for cell in under(names)]
        if header
        else [c for c in cells if _BYTE.fullmatch(c)]
    )
    if not header and len(numbers) != 3:  # A fourth could be an index or an opacity.
        numbers = []
    colour = _from_code(codes[0]) if codes else _from_bytes(numbers)
    words = [c for c in cells if c and not (_BYTE.fullmatch(c) or c in codes or f"#{c}" in codes)]
    name = next(iter(under(_NAME_COLUMNS) or words), "")
    return None if colour is None else (name.removeprefix("'"), colour)


def _from_code(text: str) -> int | None:
    found = _HEX.fullmatch(text)
    return _packed(bytes.fromhex(found[1])) if found else None


def _from_bytes(cells: Sequence[str]) -> int | None:
    found = [int(number[1]) for cell in cells if (number := _BYTE.fullmatch(cell))]
    is_whole = len(found) == len(cells) and len(found) in (3, 4) and max(found) <= 255
    return _packed(bytes(found)) if is_whole else None


def _packed(channels: bytes) -> int:
    rgba = channels.ljust(4, b"\xff")
    return int.from_bytes(rgba, "little") if rgba[3] else CLEAR
