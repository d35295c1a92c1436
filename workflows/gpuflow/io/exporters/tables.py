"""Tables as CSV that spreadsheets and programs both read exactly."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike, absolute, filesystem

_CELLS_AT_A_TIME = 1 << 18
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


def write_table(path: PathLike, frame: pd.DataFrame) -> None:
    """Write `frame`, without its index, as CSV. A file at `path` is replaced.

    Floats get the fewest digits that read back exactly. Text is quoted, and text that a
    spreadsheet would run as a formula starts with an apostrophe. Columns that are named by
    tuples get a header row for each part.
    """
    location = absolute(path)
    system, inner = filesystem(location)
    texts = [frame.columns, *(column for _, column in frame.items() if not _is_numeric(column))]
    # Excel needs the byte-order mark to recognise UTF-8, but other programs trip over it.
    plain = all(str(text).isascii() for column in texts for text in column)
    # A header of several rows is for programs.
    encoding = "utf-8" if plain or frame.columns.nlevels > 1 else "utf-8-sig"
    headers = [frame.columns.get_level_values(level) for level in range(frame.columns.nlevels)]
    try:
        with system.open(inner, "w", encoding=encoding, errors="replace", newline="") as file:
            for header in headers:
                names = (str(n) if str(n).isidentifier() else _quoted(n) for n in header)
                file.write(",".join(names) + "\n")
            file.writelines(_lines(frame))
    except OSError as error:
        reason = error.strerror or type(error).__name__
        raise InputError(f"Cannot write {location} ({reason}); choose another place.") from error


def write_columns(path: PathLike, columns: Mapping[Any, Any]) -> None:
    """`write_table` for arrays by name."""
    write_table(path, pd.DataFrame(columns, copy=False))


def write_numbers(path: Path, names: Sequence[str], blocks: Iterable[Sequence[Any]]) -> None:
    """The same for a table of numbers that is larger than memory, given some rows at a time."""
    with path.open("w", encoding="ascii", newline="") as file:
        file.write(",".join(names) + "\n")
        for columns in blocks:
            file.writelines(_lines(pd.DataFrame(dict(enumerate(columns)), copy=False)))


def _lines(frame: pd.DataFrame) -> Iterator[str]:
    step = max(1, _CELLS_AT_A_TIME // max(1, frame.shape[1]))
    for start in range(0, len(frame), step):
        part = [_spelled(column) for _, column in frame.iloc[start : start + step].items()]
        yield "".join(",".join(row) + "\n" for row in zip(*part, strict=True))


def _is_numeric(column: pd.Series) -> bool:
    return bool(pd.api.types.is_numeric_dtype(column))


def _spelled(column: pd.Series) -> list[str]:
    if _is_numeric(column):
        return list(column.to_numpy().astype(str).tolist())
    return ["" if pd.isna(value) is True else _quoted(value) for value in column]


def _quoted(value: object) -> str:
    text = str(value).replace('"', '""')
    return f'"\'{text}"' if _FORMULA.match(text) else f'"{text}"'
