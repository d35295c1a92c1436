"""Small text files, in whichever encoding an editor or a spreadsheet saved them."""

import codecs
import os
from typing import TypeGuard

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike, absolute, filesystem

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def is_table(given: object) -> TypeGuard[PathLike]:
    """Whether `given` is the path of a table in a text file, going by its name."""
    is_path = isinstance(given, str | os.PathLike)
    return is_path and str(given).lower().endswith((".csv", ".tsv", ".txt"))


def read_text(path: PathLike, *, limit: int) -> str:
    """The text of a file of at most `limit` bytes, with plain newlines and no byte-order mark.

    UTF-8, UTF-16 and UTF-32 are recognised. Anything else is taken for Windows-1252.
    """
    location = absolute(path)
    system, inner = filesystem(location)
    try:
        if (size := system.size(inner)) > limit:
            raise InputError(
                f"{location} has {size:,} bytes, over the limit of {limit:,} for this kind of "
                "file; check that it is the right one."
            )
        content: bytes = system.cat_file(inner)
    except OSError as error:
        reason = error.strerror or type(error).__name__
        raise InputError(f"Cannot read {location} ({reason}); check the path.") from error
    if content.startswith(_WORKBOOKS):
        raise InputError(f"{location} is a workbook or an archive; save it as text, such as CSV.")
    try:
        text = content.decode(_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{location} is not a text file; check that it is the right one.")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _encoding(content: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    start = content[:256]
    if 0 in start:
        return "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    return "utf-8"
