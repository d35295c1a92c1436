"""Tables in text files, as people, programs and spreadsheets write them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.text import read_text

if TYPE_CHECKING:
    import pandas as pd

_MAX_BYTES = 2**31
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 2**20
_DELIMITERS = "\t;,| "  # On a tie the first wins.
_NO_VALUE = {"na", "n/a", "#n/a", "null", "none", "-", "?"}
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SUMMARIES = {"total", "totals", "grand total", "sum", "summe", "mean", "average"}


def _number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping}'\u2019\u00a0\u202f][0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return re.compile(rf"[-+]?(?:{digits}(?:e[-+]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)


_NUMBER = {".": _number_pattern(".", ", "), ",": _number_pattern(",", ". ")}
_TO_PYTHON = {
    ".": str.maketrans("", "", ", '\u2019\u00a0\u202f"),
    ",": str.maketrans(",", ".", ". '\u2019\u00a0\u202f"),
}


class _Row(NamedTuple):
    line: int
    cells: list[str]
    comment: bool

    def numeric(self) -> tuple[int, ...]:
        return tuple(index for index, cell in enumerate(self.cells) if _is_number(cell))


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    names: list[str] | None
    width: int
    lines_before_data: int


def read_table(path: PathLike, columns: Sequence[str] | None = None) -> "pd.DataFrame":
    """Read a table of numbers from a text file.

    The encoding, the delimiter (comma, semicolon, tab, bar or spaces), the decimal mark and the
    header row are worked out from the file. Titles, blank rows and ``# comments`` are skipped.

    Parameters
    ----------
    path
        A file or an fsspec URL.
    columns
        The columns wanted. They are found in the header in any order and letter case, and the
        other columns may hold text. A file with no header must have just these, in this order.

    Returns
    -------
    pandas.DataFrame
        Columns of float64, which may hold NaN or infinity if the file spells them out. They are
        named as in `columns`, else as in the header in lower case, else 0, 1, 2 and so on.

    Raises
    ------
    InputError
        If a cell is empty or not a number, or the file can be read in two ways.
    """
    name, text = absolute(path), _table_text(path)
    layout = _find_layout(name, text, columns or ())
    wanted = _choose_columns(name, layout, columns)
    values = _read_plain(text, layout)
    if values is None:
        values = _read_cells(name, text, layout, list(wanted.values()))
    else:
        values = values[:, list(wanted.values())]
    import pandas as pd

    return pd.DataFrame(values, columns=list(wanted))


def read_time_column(path: PathLike) -> npt.NDArray[np.float64]:
    """The times in a log: its first column, or the first that a header or a counter points to.

    The other columns may hold anything, and an empty file has no times.
    """
    name, text = absolute(path), _table_text(path)
    if not text.strip():
        return np.empty(0)
    layout = _find_layout(name, text, ())
    plain = _read_plain(text, layout)

    def column(position: int) -> npt.NDArray[np.float64]:
        if plain is not None:
            return plain[:, position]
        return _read_cells(name, text, layout, [position])[:, 0]

    named = [at for at, label in enumerate(layout.names or ()) if "time" in label]
    if named:
        return column(named[0])
    first = column(0)
    is_counter = layout.width > 1 and len(first) > 1 and np.median(np.diff(first)) == 1
    return column(1) if is_counter else first


def column_names(path: PathLike, expected: Sequence[str] = ()) -> list[str] | None:
    """The names in a table's header, in lower case, or None if it has no header.

    `expected` names help to tell the header from a title.
    """
    names = _find_layout(absolute(path), _table_text(path), expected).names
    return None if names is None else [name for name in names if name]


def text_columns(path: PathLike) -> set[str]:
    """The names of the columns in which fewer than half of the cells are numbers."""
    name, text = absolute(path), _table_text(path)
    layout = _find_layout(name, text, ())
    rows = _rows(name, text, layout.delimiter, layout.lines_before_data)
    data = list(islice((row for row in rows if not row.comment), _SAMPLE_LINES))
    numbers = Counter(index for row in data for index in row.numeric())
    return {
        label for i, label in enumerate(layout.names or ()) if 2 * numbers[i] < max(1, len(data))
    }


def read_words(path: PathLike, makes_sense: Callable[[list[str]], bool]) -> dict[int, list[str]]:
    """The cells of a table that holds text, by line number.

    The delimiter is the one with which the most rows make sense.
    """
    name, text = absolute(path), _table_text(path)

    def rows(delimiter: str) -> dict[int, list[str]]:
        return {row.line: row.cells for row in _rows(name, text, delimiter) if not row.comment}

    tables, errors = [], []
    for delimiter in _DELIMITERS:
        try:
            tables.append(rows(delimiter))
        except InputError as error:
            errors.append(error)
    if not tables:
        raise errors[0]
    return max(tables, key=lambda table: sum(map(makes_sense, table.values())))


def _table_text(path: PathLike) -> str:
    text = _TERMINAL_COLOUR.sub("", read_text(path, limit=_MAX_BYTES))
    # A true minus sign, and the apostrophe between thousands as Windows-1252 stores it.
    return text.replace("\u2212", "-").replace("\x92", "'")


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def _rows(name: str, text: str, delimiter: str, skip: int = 0) -> Iterator[_Row]:
    """The rows that are not blank, without their trailing empty cells."""
    lines: Iterator[str] = islice(io.StringIO(text), skip, None)
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    # A stray quote in a comment would otherwise swallow the rows below it.
    lines = (line.replace('"', "") if line.startswith("# ") else line for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if any("\n" in cell and len(cell.split(delimiter)) > 2 for cell in cells):
                raise csv.Error("a quoted cell spans what look like several rows")
            if cells and not cells[0].startswith("```"):
                comment = cells[0] == "#" if delimiter == " " else cells[0].startswith("# ")
                yield _Row(skip + reader.line_num, cells, comment)
    except csv.Error as error:
        line = skip + reader.line_num
        raise InputError(f"{name}, line {line}: {error}; check its quotes.") from error


def _find_delimiter(name: str, sample: str) -> str:
    """The delimiter that leaves the most digits in well-formed numbers."""

    def merit(delimiter: str) -> tuple[int, int]:
        rows = [row for row in _rows(name, sample, delimiter) if not row.comment]
        numbers = [row.cells[index] for row in rows for index in row.numeric()]
        if not numbers:
            return 0, len(rows[-1].cells) if rows and delimiter != " " else 0
        return sum(sign.isalnum() for number in numbers for sign in number), len(numbers)

    return max(_DELIMITERS, key=merit)


def _find_layout(name: str, text: str, columns: Sequence[str]) -> _Layout:
    if len(text) > _SAMPLE_CHARACTERS:
        text = text[:_SAMPLE_CHARACTERS].rpartition("\n")[0] or text
    lines = list(islice(filter(str.strip, io.StringIO(text)), _SAMPLE_LINES))
    if not lines:
        raise InputError(f"{name} is empty; give a table of numbers.")
    delimiter = _find_delimiter(name, "".join(lines))
    rows = list(islice(_rows(name, text, delimiter), _SAMPLE_LINES))
    data = [row for row in rows if row.numeric() and not row.comment]
    if not data:
        header = _find_header(rows if columns else rows[:1], delimiter, columns)
        if header is None or not (names := _names(header, delimiter)):
            raise InputError(f"{name} holds no numbers; give a table of numbers.")
        return _Layout(delimiter, names, len(names), header.line)

    patterns = Counter(row.numeric() for row in reversed(data))
    typical = next(row for row in data if row.numeric() == patterns.most_common(1)[0][0])
    header = _find_header([row for row in rows if row.line < typical.line], delimiter, columns)
    width = len(typical.cells)
    if header is not None:
        names = _names(header, delimiter)
        named = sum(map(bool, names))
        is_title = named == 1 and len(typical.numeric()) > 1 and names[0] != ""
        if is_title and delimiter == "," and width == 2 and _all_whole(data):
            raise InputError(
                f"{name}: line {typical.line} may be two numbers or one with a decimal comma; "
                f"name every column on line {header.line}, or use decimal points."
            )
        if not is_title and not (header.comment and len(names) != width):
            return _Layout(delimiter, names, len(names), header.line)
    counting = [str(index) for index in range(width)]
    if width > 1 and typical.cells == counting and not _all_whole(data):
        raise InputError(
            f"{name}: line {typical.line} may be column numbers or data; put a row of column "
            "names in its place or above it."
        )
    return _Layout(delimiter, None, width, header.line if header else 0)


def _all_whole(rows: list[_Row]) -> bool:
    return all(row.cells[index].lstrip("+-").isdigit() for row in rows for index in row.numeric())


def _find_header(rows: list[_Row], delimiter: str, columns: Sequence[str]) -> _Row | None:
    """Of the rows above the data, the last that has `columns`, or else the last made of words."""
    wanted = {column.casefold() for column in columns}
    worded = [
        row
        for row in reversed(rows)
        if not row.numeric() and not {cell.casefold() for cell in row.cells} <= _NO_VALUE
    ]
    worded.sort(key=lambda row: (not wanted <= set(_names(row, delimiter)), row.comment))
    return worded[0] if worded else None


def _names(row: _Row, delimiter: str) -> list[str]:
    # numpy.savetxt writes its header as a comment.
    cells = row.cells[1:] if row.comment and delimiter == " " else row.cells
    return [(cell.removeprefix("#").strip() or cell).casefold() for cell in cells]


def _choose_columns(
    name: str, layout: _Layout, columns: Sequence[str] | None
) -> dict[str | int, int]:
    """The label and the position in the file of each column to return."""
    names = layout.names
    if names is None:
        if columns is not None and len(columns) != layout.width:
            raise InputError(
                f"{name} has {layout.width} columns and no header; give it just "
                f"{', '.join(columns)}, in that order, or a header row with those names."
            )
        return {columns[index] if columns else index: index for index in range(layout.width)}
    # pandas and R write their row labels under an empty name.
    chosen = list(columns) if columns is not None else [label for label in names if label]
    for column in chosen:
        if (count := names.count(column.casefold())) != 1:
            raise InputError(
                f"{name} has {'several columns' if count else 'no column'} named {column!r} on "
                f"line {layout.lines_before_data} ({', '.join(names)[:200]}); it needs one each of "
                f"{', '.join(dict.fromkeys(chosen))}."
            )
    return {column: names.index(column.casefold()) for column in chosen}


def _read_plain(text: str, layout: _Layout) -> npt.NDArray[np.float64] | None:
    """The usual case at NumPy's speed: nothing but numbers with decimal points. Otherwise None."""
    body = "".join(text.split("\n", layout.lines_before_data)[layout.lines_before_data :])
    if layout.delimiter == ";" or not body or body.isspace():
        return None
    try:
        delimiter = layout.delimiter.strip(" ") or None
        values = np.loadtxt(io.BytesIO(body.encode()), delimiter=delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    return values if values.shape[1] == layout.width else None


def _read_cells(
    name: str, text: str, layout: _Layout, positions: list[int]
) -> npt.NDArray[np.float64]:
    lines: list[int] = []
    cells: list[str] = []
    for row in _rows(name, text, layout.delimiter, layout.lines_before_data):
        if row.comment:
            continue
        if row.cells[0].casefold().rstrip(":") in _SUMMARIES:
            raise InputError(f"{name}, line {row.line} looks like a summary row; remove it.")
        if len(row.cells) > layout.width or len(row.cells) <= max(positions):
            raise InputError(
                f"{name}, line {row.line}: there are {len(row.cells)} values for {layout.width} "
                "columns; give one in each, with semicolons between them if they hold commas."
            )
        lines.append(row.line)
        cells.extend(row.cells[position] for position in positions)

    def where(index: int) -> str:
        row, column = divmod(index, len(positions))
        return f"{name}, line {lines[row]}, column {positions[column] + 1}: {cells[index][:40]!r}"

    # For each decimal mark, the first cell that cannot be read with it.
    obstacle = {
        mark: next((i for i, cell in enumerate(cells) if not pattern.fullmatch(cell)), None)
        for mark, pattern in _NUMBER.items()
    }
    marks = [mark for mark, index in obstacle.items() if index is None]
    if not marks:
        last = max(index or 0 for index in obstacle.values())
        if _is_number(cells[last]):
            raise InputError(f"{where(last)} has another decimal mark than those above; use one.")
        raise InputError(f"{where(last)} is not a number; correct it or remove the row.")
    if len(marks) == 2:
        # Only whole numbers and the likes of 1.234 and 1,234 are left. The delimiter tells which
        # mark is at home in the file; the other may separate thousands or decimals.
        marks, foreign = ([","], ".") if layout.delimiter == ";" else (["."], ",")
        doubt = next((index for index, cell in enumerate(cells) if foreign in cell), None)
        if doubt is not None:
            raise InputError(
                f"{where(doubt)} may have a decimal mark or a thousands separator; save the table "
                "with commas between columns, decimal points and no thousands separators."
            )
    table = _TO_PYTHON[marks[0]]
    values = np.array([float(cell.translate(table)) for cell in cells], np.float64)
    return values.reshape(len(lines), len(positions))
